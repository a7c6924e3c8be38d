"""Paints polygons and run-length masks by COCO's rules."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from leanseg.data.source import Mask

Runs = NDArray[np.int64]  # lengths of off and on runs in turn, down each column


def polygon_runs(polygons: Sequence[Any], height: int, width: int) -> Runs:
    """The union of polygons, each x, y, x, y, ... in pixels. Raises ValueError for a bad one."""
    kept = []
    for polygon in polygons:
        points = np.asarray(polygon, np.float64).reshape(-1)
        if len(points) % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        if not (np.abs(points) <= 10 * max(height, width)).all():  # NaN fails too
            raise ValueError("a polygon has a point far outside the image")
        if len(points) >= 6:  # fewer enclose nothing, and pycocotools would take four for a box
            kept.append(points.tolist())
    if not kept:
        return np.array([height * width])
    merged = coco_mask.merge(coco_mask.frPyObjects(kept, height, width))
    return encoded_runs(merged["counts"], height, width)


def encoded_runs(counts: str | bytes | list[int], height: int, width: int) -> Runs:
    """Either kind of RLE. pycocotools' decoder makes a whole image of each, and does not notice
    one that is too short."""
    if isinstance(counts, list):
        runs = np.array(counts, np.int64)
    else:
        # Five bits a letter, lowest first; bit 5 says that more follow, and bit 4 of the last is
        # the sign. From the fourth on, a run is stored as its difference from the last but one.
        raw = counts.encode("ascii") if isinstance(counts, str) else counts
        letters = np.frombuffer(raw, np.uint8).astype(np.int64) - 48
        ends = np.flatnonzero(letters & 32 == 0) + 1
        if not len(ends) or ends[-1] != len(letters):
            raise ValueError("a run-length mask is cut off")
        sizes = np.diff(ends, prepend=0)
        shifts = 5 * (np.arange(len(letters)) - np.repeat(ends - sizes, sizes))
        runs = np.add.reduceat((letters & 31) << shifts, ends - sizes)
        runs -= (letters[ends - 1] >> 4 & 1) << 5 * sizes
        runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    if runs.ndim != 1 or (runs < 0).any() or runs.sum() != height * width:
        raise ValueError(f"a run-length mask does not fill {width}×{height} pixels")
    return runs


def paint(shapes: Iterable[tuple[int, Runs]], height: int, width: int, outside: int) -> Mask:
    """These formats give overlaps no order, so a small shape is painted over a large one."""
    flat = np.full(height * width, outside, np.uint8)
    for label, runs in sorted(shapes, key=lambda shape: -int(shape[1][1::2].sum())):
        inner = runs[1 : len(runs) - len(runs) % 2]  # from the first on run to the last
        covered = np.repeat(np.arange(len(inner)) % 2 == 0, inner)
        flat[runs[0] : runs[0] + len(covered)][covered] = label
    return np.ascontiguousarray(flat.reshape(width, height).T)
