"""One split after the check: which of its pairs are good, and what they hold."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.sample import Sample
from leanseg.data.source import Image, Mask, Raster, Source


@dataclass(frozen=True)
class Subset(Source):
    """Some of a source's samples."""

    source: Source
    indices: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.source.name(self.indices[index])

    def load(self, index: int) -> tuple[Image, Mask]:
        return self.source.load(self.indices[index])

    def open(self, index: int) -> tuple[Raster, Raster]:
        return self.source.open(self.indices[index])

    def load_mask(self, index: int) -> Raster:
        return self.source.load_mask(self.indices[index])

    def is_scaled(self) -> bool:
        return self.source.is_scaled()

    def fingerprint(self, index: int) -> str:
        return self.source.fingerprint(self.indices[index])


@dataclass(frozen=True)
class Split:
    source: Source
    good: dict[int, Sample]  # by index

    def pixels(self) -> NDArray[np.int64]:
        """By label, over the good pairs."""
        return count_pixels(self.good.values())

    def images(self) -> Counter[int]:
        """By label, how many good pairs show it."""
        return Counter(label for sample in self.good.values() for label in sample.labels)

    def part(self, indices: Sequence[int]) -> "Split":
        good = {at: self.good[index] for at, index in enumerate(indices) if index in self.good}
        return Split(Subset(self.source, tuple(indices)), good)

    def without_bad(self) -> Source:
        whole = len(self.good) == len(self.source)
        return self.source if whole else Subset(self.source, tuple(self.good))


def count_pixels(samples: Iterable[Sample]) -> NDArray[np.int64]:
    counts = np.zeros(256, np.int64)
    for sample in samples:
        counts[sample.labels] += sample.pixels
    return counts
