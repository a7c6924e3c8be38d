"""One split after the check: which of its pairs are good, and what they hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.sample import Sample, count_pixels
from leanseg.data.source import Source, Subset


@dataclass(frozen=True)
class Split:
    source: Source
    good: dict[int, Sample]  # by index

    def pixels(self) -> NDArray[np.int64]:
        """Counts each label's pixels in the good pairs."""
        return count_pixels(self.good.values())

    def images(self) -> Counter[int]:
        """Counts the good pairs that show each label."""
        return Counter(label for sample in self.good.values() for label in sample.labels)

    def sketch(self, index: int) -> str:
        """The pair's `Likeness.sketch`, or "" if it is bad."""
        return self.good[index].likeness.sketch() if index in self.good else ""

    def part(self, indices: Sequence[int]) -> "Split":
        good = {at: self.good[index] for at, index in enumerate(indices) if index in self.good}
        return Split(Subset(self.source, tuple(indices)), good)

    def without_bad(self) -> Source:
        is_whole = len(self.good) == len(self.source)
        return self.source if is_whole else Subset(self.source, tuple(self.good))
