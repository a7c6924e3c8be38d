"""Several masks for one image, painted into one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leanseg.data.check.problems import Problem, counted
from leanseg.data.check.sweep import Answer, sweep
from leanseg.data.custom.masks.legend import MaskFile
from leanseg.data.source import IGNORE, Mask
from leanseg.errors import UserError


@dataclass(frozen=True)
class Layers:
    parts: tuple[tuple[MaskFile, int | None], ...]  # with the id of all that it marks, or its own
    outside: int

    @property
    def file(self) -> Path:
        return self.parts[0][0].file

    def key(self) -> str:
        return f"{[(part.key(), label) for part, label in self.parts]} {self.outside}"

    def draw(self, height: int, width: int, image: Path) -> Mask:
        return self.painted()[0]

    def painted(self) -> tuple[Mask, Counter[tuple[int, int]]]:
        """The smaller mask goes on top. Also gives the pixels that each two ids both claim."""
        clashes: Counter[tuple[int, int]] = Counter()
        for at, (part, label) in enumerate(self.parts):
            path, ids = part.file, part.legend.apply(part.file)
            if at == 0:
                mask = np.full_like(ids, self.outside)
                areas = np.zeros(ids.shape, np.int32)  # of the mask that is on top
            elif ids.shape != mask.shape:
                raise UserError(f"{path}: has another size than {self.file}. Export both at one.")
            marked = ids != (self.outside if label is None else 0)
            area, ids = np.count_nonzero(marked), ids[marked]
            if label is not None:
                ids[ids != IGNORE] = label
            under, below = mask[marked], areas[marked]
            clash = (below > 0) & (under != ids) & (under != IGNORE) & (ids != IGNORE)
            both = np.unique(np.sort([under[clash], ids[clash]], 0), return_counts=True, axis=1)
            clashes.update(dict(zip(map(tuple, both[0].T.tolist()), both[1].tolist(), strict=True)))
            wins = (below == 0) | (area < below) | ((area == below) & (ids > under))
            mask[marked], areas[marked] = np.where(wins, ids, under), np.where(wins, area, below)
        return mask, clashes


def overlaps(layers: Sequence[Layers], classes: Sequence[str], root: Path) -> Iterator[Problem]:
    def count(index: int) -> Answer:
        return {"clashes": [[*ids, pixels] for ids, pixels in layers[index].painted()[1].items()]}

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
