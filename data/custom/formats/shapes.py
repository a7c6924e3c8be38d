"""Paints polygons, run-length masks and brush strokes into a mask, by COCO's rules."""

import base64
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.io.cache_files import digest
from leanseg.data.io.images import refuse_if_huge
from leanseg.data.source import IGNORE, Mask
from leanseg.errors import UserError

Runs = NDArray[np.int64]  # lengths of off and on runs in turn, down each column
_ONLY_BOX = "an object has a key point or a box but no outline, and is not in data.ignore"


@dataclass(frozen=True)
class CocoShapes:
    """The labels of an image in a COCO or Label Studio file."""

    file: Path
    size: tuple[int, int] | None  # height and width, as the file records them
    shapes: str  # [class id, segmentation] as JSON, which takes less memory
    outside: int
    prompts: bool  # a box around an outline of its class only told a model where to draw that

    def draw(self, height: int, width: int, image: Path) -> Mask:
        height, width = self.size or (height, width)
        refuse_if_huge(self.file, height, width)
        try:
            outlines, ignored, boxes = [], [], []
            for label, shape in json.loads(self.shapes):
                if not is_box(shape):
                    outlines.append((label, _runs(shape, height, width)))
                elif label == IGNORE:  # an ignored object lies somewhere in its box
                    x, y, across, down = shape["bbox"] or (0, 0, 0, 0)
                    corners = [x, y, x + across, y, x + across, y + down, x, y + down]
                    ignored.append((label, _runs(corners, height, width)))
                else:
                    boxes.append((label, shape["bbox"] if self.prompts else (0, 0, 0, 0)))
            mask = paint(outlines, height, width, self.outside, beneath=ignored)
            for label, (x, y, across, down) in boxes:
                top, bottom, left, right = (max(0, round(v)) for v in (y, y + down, x, x + across))
                if label not in mask[top:bottom, left:right]:
                    raise ValueError(_ONLY_BOX)
        except (ValueError, TypeError, KeyError, OverflowError, OSError) as error:
            message = f"in the annotations of {image.name}, {error}. Correct them."
            raise UserError(f"{self.file}: {message}") from None
        return mask

    def key(self) -> str:
        return f"{self.size} {self.outside} {self.prompts} {digest([self.shapes])}"


def _runs(shape: Any, height: int, width: int) -> Runs:
    """Converts a polygon, an RLE, a brush stroke or a bitmask to run lengths."""
    if isinstance(shape, dict):
        if "fault" in shape:
            raise ValueError(shape["fault"])
        if "brush" in shape:
            return brush_runs(shape["brush"], height, width)
        if "bitmask" in shape:
            return bitmask_runs(shape["bitmask"], height, width)
        if [parse_value(side) for side in shape["size"]] != [height, width]:
            raise ValueError(f"a run-length mask has the size {shape['size']}, not the image's")
        return encoded_runs(shape["counts"], height, width)
    several = isinstance(shape[0], list) and any(len(part) != 2 for part in shape)  # or x, y pairs
    polygons = shape if several else [shape]
    runs = polygon_runs(polygons, height, width)
    if runs[1::2].sum() <= 1 and all(np.ptp(p) > 0 and np.max(p) <= 1 for p in polygons if p):
        raise ValueError("a polygon is in fractions of the image, not in pixels")
    return runs


def is_box(shape: Any) -> bool:
    return isinstance(shape, dict) and shape.keys() == {"bbox"}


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
        if any(np.size(p) == 4 and np.ptp(np.reshape(p, (2, 2)), axis=0).all() for p in polygons):
            raise ValueError("an object has two corners, and no outline")
        return np.array([height * width])
    merged = coco_mask.merge(coco_mask.frPyObjects(kept, height, width))
    return encoded_runs(merged["counts"], height, width)


def encoded_runs(counts: str | bytes | list[int], height: int, width: int) -> Runs:
    """Decodes COCO's two kinds of RLE. pycocotools would not notice one that is too short."""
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


def brush_runs(encoded: list[int], height: int, width: int) -> Runs:
    """Decodes Label Studio's brush: the bytes of an RGBA picture, run-length coded in bits.

    The head gives the count of bytes, their width, and four widths for run lengths. Each run has a
    flag for "one value repeats", which of those widths, its length, and then its values.
    """
    bits, at = "".join(f"{byte:08b}" for byte in bytes(map(int, encoded))), 0

    def take(count: int) -> int:
        nonlocal at
        if (at := at + count) > len(bits):
            raise ValueError("a brush mask is cut off")
        return int(bits[at - count : at], 2)

    total, word, widths = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != 4 * height * width or word > 8:
        raise ValueError(f"a brush mask does not fill {width}×{height} pixels")
    values, done = np.zeros(total, np.uint8), 0
    while done < total:
        repeats, length = take(1), take(widths[take(2)]) + 1
        values[done : done + length] = [take(word) for _ in range(1 if repeats else length)]
        done += length
    return _opaque_runs(values[3::4].reshape(height, width))


def bitmask_runs(url: str, height: int, width: int) -> Runs:
    """Decodes Label Studio's bitmask: a PNG in a data URL, clear where nothing is painted."""
    data = io.BytesIO(base64.b64decode(url.rpartition(",")[2]))
    with PIL.Image.open(data, formats=["PNG"]) as picture:
        if picture.size != (width, height):
            raise ValueError(f"a bitmask does not fill {width}×{height} pixels")
        shown = picture.convert("LA").getchannel(int(picture.has_transparency_data))
    return _opaque_runs(np.array(shown))


def _opaque_runs(alpha: Mask) -> Runs:
    painted = alpha.T.reshape(-1) > alpha.max() // 2  # strokes have soft edges
    changes = np.flatnonzero(np.diff(painted, prepend=False))
    return np.diff(changes, prepend=0, append=len(painted))


def paint(
    shapes: Iterable[tuple[int, Runs]],
    height: int,
    width: int,
    outside: int,
    beneath: Iterable[tuple[int, Runs]] = (),
) -> Mask:
    """Paints small shapes over large ones, since these formats give overlaps no order."""
    flat = np.full(height * width, outside, np.uint8)
    for label, runs in [*beneath, *sorted(shapes, key=lambda shape: -int(shape[1][1::2].sum()))]:
        inner = runs[1 : len(runs) - len(runs) % 2]  # from the first on run to the last
        covered = np.repeat(np.arange(len(inner)) % 2 == 0, inner)
        flat[runs[0] : runs[0] + len(covered)][covered] = label
    return np.ascontiguousarray(flat.reshape(width, height).T)
