"""Finds pictures that are in both train and val, even when saved again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Problem
from leanseg.data.check.sample import THUMBNAIL, Sample
from leanseg.data.check.split import Split

SAME_LOOK = 2  # grey levels by which the thumbnails of one picture, saved twice, may differ


def repeats(train: Split, val: Split) -> Iterator[Problem]:
    advice = "so validation will flatter the model. Keep it in one split."
    first = {(s.digest, s.width): index for index, s in reversed(train.good.items())}
    rest = {}
    for index, sample in val.good.items():
        name = val.source.name(index)
        if (copy := first.get((sample.digest, sample.width))) is None:
            rest[index] = sample
            continue
        other = train.source.name(copy)
        also = "" if other == name else f" (a duplicate of {other})"
        yield Problem(name, f"the same image is in train and val{also}, {advice}", error=False)
    for index, copy in _look_alikes(train.good, rest):
        message = f"is in val and looks the same as {train.source.name(copy)} in train, {advice}"
        yield Problem(val.source.name(index), message, error=False)


def _look_alikes(train: dict[int, Sample], val: dict[int, Sample]) -> Iterator[tuple[int, int]]:
    """Pictures saved again at another size or quality. A k-d tree avoids comparing all pairs."""

    def thumbnails(samples: dict[int, Sample]) -> tuple[list[int], NDArray[Any], NDArray[Any]]:
        indices = [index for index, sample in samples.items() if sample.thumbnail]
        raw = bytes.fromhex("".join(samples[index].thumbnail for index in indices))
        fine = np.frombuffer(raw, np.uint8).reshape(-1, THUMBNAIL**2).astype(np.int16)
        blocks = fine.reshape(-1, 4, THUMBNAIL // 4, 4, THUMBNAIL // 4)
        return indices, fine, blocks.mean(axis=(2, 4)).reshape(-1, 16)

    known, known_fine, known_coarse = thumbnails(train)
    asked, asked_fine, asked_coarse = thumbnails(val)
    if not known or not asked:
        return
    from scipy.spatial import KDTree

    # Nearly flat pictures all look the same, and would put every image in one leaf.
    textured = np.flatnonzero(asked_fine.std(axis=1) > 5 * SAME_LOOK)
    _, nearest = KDTree(known_coarse).query(
        asked_coarse[textured], k=4, p=np.inf, distance_upper_bound=SAME_LOOK
    )
    for row, candidates in zip(textured, nearest, strict=True):
        for other in candidates[candidates < len(known)]:
            if np.abs(asked_fine[row] - known_fine[other]).max() <= SAME_LOOK:
                yield asked[row], known[other]
                break
