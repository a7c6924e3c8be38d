"""A large image at another size, of which only the window that is asked for is made."""

import math

import numpy as np
import PIL.Image

from leanseg.data.io.rasters import Raster
from leanseg.data.io.tiff_windows import Window
from leanseg.data.source import Image

CHUNK_PIXELS = 1 << 22  # of the source, at a time


class Scaled:
    """By Pillow's bilinear filter, which averages when it shrinks: across first, then down."""

    def __init__(self, source: Raster, height: int, width: int) -> None:
        self._source, self.shape = source, (height, width, source.shape[2])

    def __getitem__(self, window: Window) -> Image:
        (rows, top, bottom, height), (columns, left, right, width) = (
            self._reach(window[axis], axis) for axis in (0, 1)
        )
        step, narrowed = max(1, CHUNK_PIXELS // (columns.stop - columns.start)), []
        for start in range(rows.start, rows.stop, step):
            chunk = self._source[slice(start, min(start + step, rows.stop)), columns]
            narrowed.append(_resize(chunk, (width, len(chunk)), (left, 0, right, len(chunk))))
        return _resize(np.concatenate(narrowed), (width, height), (0, top, width, bottom))

    def _reach(self, span: slice, axis: int) -> tuple[slice, float, float, int]:
        """What the filter reads of the source, the span's ends within that, and its length."""
        start, stop, _ = span.indices(self.shape[axis])
        length = self._source.shape[axis]
        low, high = (edge * length / self.shape[axis] for edge in (start, stop))
        margin = max(1, length / self.shape[axis]) + 1
        first, last = max(0, int(low - margin)), min(length, math.ceil(high + margin))
        return slice(first, last), low - first, high - first, stop - start


def _resize(image: Image, size: tuple[int, int], box: tuple[float, float, float, float]) -> Image:
    bands = (PIL.Image.fromarray(band) for band in np.moveaxis(image, 2, 0))
    return np.dstack(
        [np.asarray(b.resize(size, PIL.Image.Resampling.BILINEAR, box)) for b in bands]
    )
