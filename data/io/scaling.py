"""Scales images and masks: the one way for training, validation and prediction.

A new pixel is the mean over a box around its centre. The box is one source pixel wide, which is
bilinear interpolation, unless the image shrinks to less than half: then it is as wide as the new
pixel. With `antialias` the weights are instead a triangle, which blurs more, as Pillow's do.
"""

import math
from functools import partial
from typing import Any

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.io.windows import Windowed, by_blocks
from leanseg.data.source import Absent, Image, Raster, Window, absent_in

Size = tuple[int, int]  # height, width

BLOCK = 2048  # the side of what is read from the source at a time


def fitted_size(height: int, width: int, longer_side: int | None, larger: Any = max) -> Size:
    """Scales a size to this longer side.

    It uses only integers, so that an ONNX graph rounds alike. A graph gives a traceable `larger`.
    """
    if not longer_side:
        return height, width
    longer = larger(height, width)
    down, across = ((2 * side * longer_side + longer) // (2 * longer) for side in (height, width))
    return larger(1, down), larger(1, across)


def scaled_size(height: int, width: int, factor: float | None, larger: Any = max) -> Size:
    """Scales a size by a factor, which counts to three decimals. `larger` is as above."""
    down, across = ((side * round(1000 * (factor or 1)) + 500) // 1000 for side in (height, width))
    return larger(1, down), larger(1, across)


def filter_weights(sources: Any, centres: Any, ratio: Any, length: int, antialias: bool) -> Any:
    """The weight of each source pixel in its new pixel, along one axis, in NumPy or in PyTorch.

    `sources` is new pixels × taps, and `centres` is a column, in source pixels. `ratio` is the
    source's `length` over the new one.
    """
    distance = abs(sources - centres)
    if antialias:
        weights = 1 - distance / (1 + (ratio - 1) * (ratio > 1))
    else:
        weights = 1 + (ratio - 1) * (ratio > 2) / 2 - distance
    weights = weights.clip(0, 1) * (sources >= 0) * (sources < length)
    return weights / weights.sum(1)[:, None]


def scaled(image: Raster, size: Size, antialias: bool = False) -> Raster:
    """Resizes an image lazily: only the windows that are asked for are computed."""
    if size == image.shape[:2]:
        return image
    ratios = [image.shape[axis] / size[axis] for axis in (0, 1)]
    side = math.ceil(BLOCK / max(ratios))  # a small window may stand for much of a map

    def holes(window: Window) -> NDArray[np.bool_]:
        found = absent_in(image, window)
        return np.zeros([s.stop - s.start for s in window], bool) if found is None else found

    def absent(window: Window) -> Absent:
        if not hasattr(image, "absent"):
            return None
        found = scaled_mask(Windowed(image.shape[:2], holes), size)[window]
        return found if found.any() else None

    pixels = partial(by_blocks, partial(_scaled_pixels, image, ratios, antialias), side)
    return Windowed((*size, image.shape[2]), pixels, absent, getattr(image, "no_data", None))


def scaled_mask(labels: Raster, size: Size) -> Raster:
    """Resizes a mask lazily. Each pixel takes the label under its centre."""

    def read(window: Window) -> NDArray[Any]:
        rows, columns = _nearest(labels.shape, size, window)
        part = labels[source_window(labels.shape, size, window)]
        return np.asarray(part.take(rows - rows[0], 0).take(columns - columns[0], 1))

    side = math.ceil(BLOCK / max(labels.shape[axis] / size[axis] for axis in (0, 1)))
    return labels if size == labels.shape else Windowed(size, partial(by_blocks, read, side))


def source_window(shape: tuple[int, ...], size: Size, window: Window) -> Window:
    """Finds the part of an image that lies under a window of its resized copy."""
    rows, columns = _nearest(shape, size, window)
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def _nearest(shape: tuple[int, ...], size: Size, window: Window) -> list[NDArray[Any]]:
    """The source's rows, and its columns, under the centres of a resized window's pixels."""
    lines = (np.arange(span.start, span.stop) for span in window)
    return [(2 * own + 1) * shape[axis] // (2 * size[axis]) for axis, own in enumerate(lines)]


def _scaled_pixels(image: Raster, ratios: list[float], antialias: bool, window: Window) -> Image:
    centres, reach = [], []
    for span, ratio, length in zip(window, ratios, image.shape, strict=False):
        own, margin = (np.arange(span.start, span.stop) + 0.5) * ratio - 0.5, math.ceil(ratio)
        first = max(0, math.floor(own[0]) - margin)
        reach.append(slice(first, min(length, math.ceil(own[-1]) + margin + 1)))
        centres.append(own - first)
    source = image[reach[0], reach[1]]
    if max(ratios) <= (1 if antialias else 2):
        return _bilinear(source, centres, ratios)
    pixels = source.astype(np.float32, copy=False)
    for own, ratio in zip(centres, ratios, strict=True):
        pixels = _filtered_rows(pixels, own, ratio, antialias).swapaxes(0, 1)
    return np.ascontiguousarray(
        pixels.round() if source.dtype == np.uint8 else pixels, source.dtype
    )


def _filtered_rows(pixels: Image, centres: NDArray[Any], ratio: float, antialias: bool) -> Image:
    reach, length = math.ceil(ratio), len(pixels)
    sources = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    weights = filter_weights(sources, centres[:, None], ratio, length, antialias)
    rows, taps = np.nonzero(weights)
    entries = weights[rows, taps].astype(np.float32), (rows, sources[rows, taps])
    product = scipy.sparse.csr_array(entries, (len(centres), length)) @ pixels.reshape(length, -1)
    return np.asarray(product).reshape(-1, *pixels.shape[1:])


def _bilinear(pixels: Image, centres: list[NDArray[Any]], ratios: list[float]) -> Image:
    """Interpolates with OpenCV: as `_filtered_rows` would both ways, in a tenth of its time."""
    matrix = np.array([[ratios[1], 0, centres[1][0]], [0, ratios[0], centres[0][0]]])
    size, flags = (len(centres[1]), len(centres[0])), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    # With other numbers of bands, OpenCV rounds positions to a 32nd of a pixel.
    parts = [pixels] if pixels.shape[2] in (1, 3, 4) else np.moveaxis(pixels, 2, 0)
    done = [cv2.warpAffine(one, matrix, size, None, flags, cv2.BORDER_REPLICATE) for one in parts]
    return np.atleast_3d(done[0]) if len(done) == 1 else np.dstack(done)
