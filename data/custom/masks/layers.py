"""Paints several masks of one image into one, and warns where their classes overlap."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leanseg.data.check.sweep import Answer
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.masks.legend import MaskFile
from leanseg.data.io.windows import Windowed, histogram
from leanseg.data.source import IGNORE, Mask, Raster, Window
from leanseg.errors import UserError
from leanseg.wording import counted

_UNMARKED = 2**62  # more than any mask's area


@dataclass(frozen=True)
class Layers:
    """The labels of an image that has a mask for each class or object."""

    parts: tuple[tuple[MaskFile, int | None], ...]  # with the id of all that it marks, or its own
    outside: int

    @property
    def file(self) -> Path:
        return self.parts[0][0].file

    def key(self) -> str:
        return f"{[(part.key(), label) for part, label in self.parts]} {self.outside}"

    def draw(
        self, height: int, width: int, image: Path, clashes: Counter[int] | None = None
    ) -> Raster:
        """Paints the smaller mask on top. `clashes` counts overlaps, by 256 × id + other id."""
        opened = {0: self.parts[0][0].draw(height, width, image)}
        shape = opened[0].shape
        sizes: dict[int, int] = {}

        def paint(window: Window) -> Mask:
            mask = np.full([span.stop - span.start for span in window], self.outside, np.uint8)
            areas = np.full(mask.shape, _UNMARKED)  # of the mask that is on top
            for at, (part, label) in enumerate(self.parts):
                whole = opened[at] if at in opened else part.draw(height, width, image)
                if mask.shape != shape:  # more windows follow; if not, hundreds need not be held
                    opened[at] = whole
                if whole.shape != shape:
                    fault = f"has another size than {self.file}. Export both at one."
                    raise UserError(f"{part.file}: {fault}")
                blank = self.outside if label is None else 0
                marked = (ids := whole[window]) != blank
                if at not in sizes:
                    counts = histogram(ids if ids.shape == shape else whole)
                    sizes[at] = int(counts.sum() - counts[blank])
                area, ids, under, below = sizes[at], ids[marked], mask[marked], areas[marked]
                if label is not None:
                    ids[ids != IGNORE] = label
                if clashes is not None:
                    low, high = np.minimum(under, ids).astype(int), np.maximum(under, ids)
                    both = (256 * low + high)[(below < _UNMARKED) & (low < high) & (high < IGNORE)]
                    clashes.update(dict(zip(*np.unique(both, return_counts=True), strict=True)))
                wins = (area < below) | ((area == below) & (ids > under))
                mask[marked], areas[marked] = np.where(wins, ids, under), np.minimum(area, below)
            return mask

        return Windowed(shape, paint)


def warn_of_overlaps(tree: Tree, layers: Sequence[Layers], classes: Sequence[str]) -> None:
    """Warns of each two classes whose masks mark the same pixels."""

    def count(at: int) -> Answer:
        clashes: Counter[int] = Counter()
        histogram(layers[at].draw(0, 0, layers[at].file, clashes))  # on the first mask's grid
        return {"clashes": [[*divmod(int(ids), 256), int(n)] for ids, n in clashes.items()]}

    found: dict[str, dict[Path, int]] = defaultdict(dict)
    keys = {at: one.key() for at, one in enumerate(layers)}
    for at, answer in tree.ask("Comparing masks", keys, count).items():
        for first, second, pixels in answer["clashes"]:
            found[f'"{classes[first]}" and "{classes[second]}"'][layers[at].file] = pixels
    for both, files in found.items():
        size = f"{counted(sum(files.values()), 'pixel')} of {counted(len(files), 'image')}"
        fix = "The smaller mask is on top. If that is wrong, give each pixel one class."
        worst = max(files, key=files.__getitem__)
        tree.warn(worst, f"{both} overlap in {size}, most in this one. {fix}")
