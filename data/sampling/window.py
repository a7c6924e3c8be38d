"""Places a crop on an image, and pads it where the image is smaller."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leanseg.data.source import Image, Window


class Placement(NamedTuple):
    source: Window  # in the image
    target: Window  # in the crop: all of it, unless the image is smaller


def draw_placement(
    size: Sequence[int],
    crop: tuple[int, int],
    rng: np.random.Generator,
    pixel: Sequence[int] | None = None,
) -> Placement:
    """Places a crop uniformly, so that it covers `pixel` if there is one."""
    rows = _draw_span(size[0], crop[0], rng, pixel[0] if pixel else None)
    columns = _draw_span(size[1], crop[1], rng, pixel[1] if pixel else None)
    return Placement((rows[0], columns[0]), (rows[1], columns[1]))


def _draw_span(
    length: int, crop: int, rng: np.random.Generator, cover: int | None
) -> tuple[slice, slice]:
    if crop > length:
        start = int(rng.integers(crop - length + 1))
        return slice(0, length), slice(start, start + length)
    first, last = 0, length - crop
    if cover is not None:
        first, last = max(first, cover - crop + 1), min(last, cover)
    start = int(rng.integers(first, last + 1))
    return slice(start, start + crop), slice(0, crop)


def padded(
    pixels: Image, target: Window, crop: tuple[int, int], fill: Sequence[float] | float
) -> Image:
    """A new array of the crop's size, with `pixels` at `target` and `fill` around them."""
    if pixels.shape[:2] == crop:
        return np.array(pixels, order="C")
    whole = np.empty((*crop, *pixels.shape[2:]), pixels.dtype)
    whole[:] = np.round(fill) if pixels.dtype == np.uint8 else fill
    whole[target] = pixels
    return whole
