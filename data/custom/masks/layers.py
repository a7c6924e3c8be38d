"""Several masks for one image, painted into one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leanseg.data.check.problems import Problem, counted
from leanseg.data.check.sweep import Answer, sweep
from leanseg.data.custom.masks.legend import MaskFile
from leanseg.data.io.windows import Windowed, histogram
from leanseg.data.source import IGNORE, Mask, Raster, Window
from leanseg.errors import UserError

Clashes = Counter[tuple[int, int]]  # the pixels that each two ids both claim


@dataclass(frozen=True)
class Layers:
    parts: tuple[tuple[MaskFile, int | None], ...]  # with the id of all that it marks, or its own
    outside: int

    @property
    def file(self) -> Path:
        return self.parts[0][0].file

    def key(self) -> str:
        return f"{[(part.key(), label) for part, label in self.parts]} {self.outside}"

    def draw(self, height: int, width: int, image: Path, clashes: Clashes | None = None) -> Raster:
        """Paints the smaller mask on top. Adds to `clashes` as windows are read."""
        opened = {0: self.parts[0][0].draw(height, width, image)}
        shape = opened[0].shape
        sizes: dict[int, int] = {}

        def paint(window: Window) -> Mask:
            mask = np.full([span.stop - span.start for span in window], self.outside, np.uint8)
            areas = np.zeros(mask.shape, np.int64)  # of the mask that is on top
            for at, (part, label) in enumerate(self.parts):
                whole = opened[at] if at in opened else part.draw(height, width, image)
                if mask.shape != shape:  # more windows follow; if not, hundreds need not be held
                    opened[at] = whole
                blank = self.outside if label is None else 0
                if whole.shape != shape:
                    message = f"has another size than {self.file}. Export both at one."
                    raise UserError(f"{part.file}: {message}")
                marked = (ids := whole[window]) != blank
                if at not in sizes:
                    counts = histogram(ids if ids.shape == shape else whole)
                    sizes[at] = int(counts.sum() - counts[blank])
                area, ids, under, below = sizes[at], ids[marked], mask[marked], areas[marked]
                if label is not None:
                    ids[ids != IGNORE] = label
                if clashes is not None:
                    clash = (below > 0) & (under != ids) & (under != IGNORE) & (ids != IGNORE)
                    pairs = np.sort([under[clash], ids[clash]], 0)
                    both, pixels = np.unique(pairs, return_counts=True, axis=1)
                    clashes.update(
                        dict(zip(map(tuple, both.T.tolist()), pixels.tolist(), strict=True))
                    )
                wins = (below == 0) | (area < below) | ((area == below) & (ids > under))
                mask[marked], areas[marked] = (
                    np.where(wins, ids, under),
                    np.where(wins, area, below),
                )
            return mask

        return Windowed(shape, paint)


def overlaps(layers: Sequence[Layers], classes: Sequence[str], root: Path) -> Iterator[Problem]:
    """Warns of each two classes whose masks mark the same pixels."""

    def count(index: int) -> Answer:
        clashes: Clashes = Counter()
        histogram(layers[index].draw(0, 0, layers[index].file, clashes))  # on the first one's grid
        return {"clashes": [[*ids, pixels] for ids, pixels in clashes.items()]}

    found: dict[tuple[int, int], dict[Path, int]] = defaultdict(dict)
    answers = sweep("Comparing masks", str(root), [one.key() for one in layers], count)
    for one, answer in zip(layers, answers, strict=True):
        for first, second, pixels in answer["clashes"] if isinstance(answer, dict) else ():
            found[first, second][one.file] = pixels
    for (first, second), files in found.items():
        message = (
            f'"{classes[first]}" and "{classes[second]}" overlap in '
            f"{counted(sum(files.values()), 'pixel')} of {counted(len(files), 'image')}, most in "
            "this one. The smaller mask is on top. If that is wrong, give each pixel one class."
        )
        yield Problem(str(max(files, key=files.__getitem__)), message, error=False)
