"""Images and masks that are too large to hold, and are made a window at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import EVERYTHING, Absent, Area, Raster, Window, absent_in, blocks

LARGE_PIXELS = 1 << 22  # a map with more is never read whole
CHUNK = 1 << 24  # pixels counted at a time: OpenCV gives its counts as float32


class Windowed:
    """A raster whose windows come from functions, which get slices with both ends set."""

    def __init__(
        self,
        shape: Sequence[int],
        read: Callable[[Window], Any],
        absent: Callable[[Window], Absent] = lambda _: None,
        no_data: float | None = None,
    ) -> None:
        self.shape, self._read, self._absent, self.no_data = tuple(shape), read, absent, no_data

    def __getitem__(self, window: Window) -> Any:
        return self._read(bounded(window, self.shape))

    def absent(self, window: Window) -> Absent:
        return self._absent(bounded(window, self.shape))


def bounded(window: Window, shape: Sequence[int]) -> Window:
    """Clips a window to the image, and sets both ends of its slices."""
    rows, columns = (slice(*window[axis].indices(shape[axis])[:2]) for axis in (0, 1))
    return rows, columns


def widened(window: Window, shape: Sequence[int], margin: int) -> tuple[Window, Window]:
    """Adds a margin to a window. Also returns the old window's place within the new one."""
    rows, columns = (slice(max(0, span.start - margin), span.stop + margin) for span in window)
    return bounded((rows, columns), shape), moved(window, -rows.start, -columns.start)


def moved(window: Window, down: int, across: int) -> Window:
    rows, columns = window
    return (
        slice(rows.start + down, rows.stop + down),
        slice(columns.start + across, columns.stop + across),
    )


def by_blocks(read: Callable[[Window], NDArray[Any]], side: int, window: Window) -> NDArray[Any]:
    """Reads a window in square blocks of this side, and joins them."""
    size = [span.stop - span.start for span in window]
    if max(size) <= side:
        return read(window)
    whole = np.empty(0)
    for block in blocks(size, side):
        part = read(moved(block, window[0].start, window[1].start))
        whole = whole if whole.size else np.empty((*size, *part.shape[2:]), part.dtype)
        whole[block] = part
    return whole


def is_held(raster: Raster) -> bool:
    """Whether a raster is in memory already, or is small enough to be read whole."""
    return isinstance(raster, np.ndarray) or raster.shape[0] * raster.shape[1] <= LARGE_PIXELS


def windows_of(raster: Raster) -> Iterable[Window]:
    """The windows in which to read all of a raster: one, unless it is a large map."""
    return [bounded(EVERYTHING, raster.shape)] if is_held(raster) else blocks(raster.shape)


def cropped(whole: Raster, area: Area) -> Raster:
    """Makes a raster of one area of another, without reading any pixels."""
    return Windowed(
        (area.bottom - area.top, area.right - area.left, *whole.shape[2:]),
        lambda window: np.ascontiguousarray(whole[moved(window, area.top, area.left)]),
        lambda window: absent_in(whole, moved(window, area.top, area.left)),
        getattr(whole, "no_data", None),
    )


def histogram(values: Raster) -> NDArray[np.int64]:
    """Counts how often each byte occurs."""
    counts = np.zeros(256, np.int64)
    for window in windows_of(values):
        flat = values[window].reshape(1, -1)
        for start in range(0, flat.size, CHUNK):
            part = flat[:, start : start + CHUNK]
            counts += cv2.calcHist([part], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    return counts


class Thinned:
    """Collects every `step`-th row and column of an array that arrives a window at a time."""

    def __init__(self, size: Sequence[int], step: int) -> None:
        self._size, self._step = [math.ceil(side / step) for side in size[:2]], step
        self.values: NDArray[Any] = np.empty(0)

    def write(self, window: Window, values: NDArray[Any]) -> None:
        if not self.values.size:
            self.values = np.zeros((*self._size, *values.shape[2:]), values.dtype)
        rows, columns = (slice(-span.start % self._step, None, self._step) for span in window)
        top, left = (math.ceil(span.start / self._step) for span in window)
        kept = values[rows, columns]
        self.values[top : top + kept.shape[0], left : left + kept.shape[1]] = kept


def thinned(raster: Raster, step: int, bands: int | None = None) -> NDArray[Any]:
    """Reads every `step`-th row and column, and at most the first `bands` bands."""
    kept = (..., slice(bands)) if bands else ...
    if is_held(raster):
        return raster[EVERYTHING][::step, ::step][kept]
    result = Thinned(raster.shape, step)
    for window in blocks(raster.shape):
        result.write(window, raster[window][kept])
    return result.values
