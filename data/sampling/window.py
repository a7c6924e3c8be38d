"""Random scaling and cropping, done the cheap way round: cut the window first, then scale it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from leanseg.data.source import IGNORE, Image, Mask

Slices = tuple[slice, slice]  # rows, columns


class Window(NamedTuple):
    source: Slices  # in the image
    target: Slices  # in the crop: all of it, unless the scaled image is smaller


def draw_window(
    size: Sequence[int],
    crop: tuple[int, int],
    scale: float,
    rng: np.random.Generator,
    pixel: tuple[int, int] | None = None,
) -> Window:
    """A uniformly placed crop of the image as if scaled, which covers `pixel` if there is one."""
    rows = _draw_span(size[0], crop[0], scale, rng, pixel[0] if pixel else None)
    columns = _draw_span(size[1], crop[1], scale, rng, pixel[1] if pixel else None)
    return Window((rows[0], columns[0]), (rows[1], columns[1]))


def _draw_span(
    length: int, crop: int, scale: float, rng: np.random.Generator, cover: int | None
) -> tuple[slice, slice]:
    taken = max(1, round(crop / scale))
    if taken > length:
        scaled = min(crop, max(1, round(length * scale)))
        start = int(rng.integers(crop - scaled + 1))
        return slice(0, length), slice(start, start + scaled)
    first, last = 0, length - taken
    if cover is not None:
        first, last = max(first, cover - taken + 1), min(last, cover)
    start = int(rng.integers(first, last + 1))
    return slice(start, start + taken), slice(0, crop)


def cut(
    image: Image, mask: Mask, window: Window, crop: tuple[int, int], fill: Sequence[float]
) -> tuple[Image, Mask]:
    """New arrays of the crop's size. Padding has the colour `fill`, and is ignored."""
    rows, columns = window.target
    size = (rows.stop - rows.start, columns.stop - columns.start)
    image, mask = resize(image[window.source], mask[window.source], size)
    if size == crop:
        return image, mask
    padded = np.empty((*crop, image.shape[2]), image.dtype)
    padded[:] = np.round(fill) if image.dtype == np.uint8 else fill
    padded[window.target] = image
    labels = np.full(crop, IGNORE, np.uint8)
    labels[window.target] = mask
    return padded, labels


def resize(image: Image, mask: Mask, size: tuple[int, int]) -> tuple[Image, Mask]:
    """Both at `size` (height, width), with their pixel centres still aligned."""
    # Below a half, linear interpolation skips pixels. OpenCV averages four bands at most.
    method = cv2.INTER_AREA if 2 * size[0] < mask.shape[0] else cv2.INTER_LINEAR
    parts = [
        np.atleast_3d(cv2.resize(image[..., band : band + 4], size[::-1], interpolation=method))
        for band in range(0, image.shape[2], 4)
    ]
    return parts[0] if len(parts) == 1 else np.dstack(parts), resize_mask(mask, size)


def resize_mask(mask: Mask, size: tuple[int, int]) -> Mask:
    # Plain INTER_NEAREST would shift the mask by half a pixel against its image.
    return np.asarray(cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
