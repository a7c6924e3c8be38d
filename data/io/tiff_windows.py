"""Any window of a TIFF's stored pixels, from the tiles or strips that it touches."""

import itertools
import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io import images
from leanseg.data.source import Window

HELD_BYTES = 2**28  # of decoded tiles or strips, for the windows that overlap them next
_ORIENTATION = 274


def can_read_windows(tiff: tifffile.TiffFile) -> bool:
    """One upright page, as GDAL writes them. Overviews may follow it."""
    page, series = tiff.pages.first, tiff.series[0]
    upright = page.tags.valueof(_ORIENTATION, 1) == 1
    return upright and series.axes in ("YX", "YXS", "SYX") and series.shape == page.shape


class StoredWindows:
    """Height × width × bands. The page's file must stay open."""

    def __init__(self, path: Path, page: tifffile.TiffPage) -> None:
        self._page = page
        self.shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
        self._planes, self._is_raw = page.shaped[0], page.is_final
        self._part = (page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth)
        if self._is_raw:  # however long its strips, any rows can be read
            self._part = (64, page.imagewidth)
        images.refuse_if_huge(path, min(self._part[0], self.shape[0]), self._part[1], self.shape[2])
        images.require_complete(path, page)
        self._grid = [math.ceil(self.shape[axis] / self._part[axis]) for axis in (0, 1)]
        self._held: OrderedDict[int, NDArray[Any]] = OrderedDict()
        self._bytes = 0

    def __getitem__(self, window: Window) -> NDArray[Any]:
        rows, columns = (range(*window[axis].indices(self.shape[axis])) for axis in (0, 1))
        pixels = np.empty((len(rows), len(columns), self.shape[2]), self._page.dtype)
        bands = self.shape[2] // self._planes
        parts = itertools.product(range(self._planes), self._cuts(rows, 0), self._cuts(columns, 1))
        for plane, (row, from_rows, to_rows), (column, from_columns, to_columns) in parts:
            part = self._decoded((plane * self._grid[0] + row) * self._grid[1] + column)
            target = pixels[to_rows, to_columns, plane * bands : (plane + 1) * bands]
            target[:] = part[from_rows, from_columns]
        return pixels

    def _cuts(self, span: range, axis: int) -> list[tuple[int, slice, slice]]:
        """Each part that the span touches: its number, and their overlap in it and in the span."""
        side, cuts = self._part[axis], []
        for at in range(span.start // side, math.ceil(span.stop / side)):
            low, high = max(span.start, at * side), min(span.stop, (at + 1) * side)
            inside = slice(low - at * side, high - at * side)
            cuts.append((at, inside, slice(low - span.start, high - span.start)))
        return cuts

    def _decoded(self, index: int) -> NDArray[Any]:
        if index not in self._held:
            self._held[index] = self._read_raw(index) if self._is_raw else self._decode(index)
            self._bytes += self._held[index].nbytes
            while self._bytes > HELD_BYTES and len(self._held) > 1:
                self._bytes -= self._held.popitem(last=False)[1].nbytes
        self._held.move_to_end(index)
        return self._held[index]

    def _decode(self, index: int) -> NDArray[Any]:
        page, file = self._page, self._page.parent.filehandle
        if not page.databytecounts[index]:  # a sparse file leaves out what is all no-data
            fill = np.array(page.nodata).astype(page.dtype)
            return np.broadcast_to(fill, (*self._part, self.shape[2] // self._planes))
        file.seek(page.dataoffsets[index])
        data = file.read(page.databytecounts[index])
        part = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
        assert part is not None
        return np.asarray(part[0])

    def _read_raw(self, index: int) -> NDArray[Any]:
        page, (height, width, bands) = self._page, self.shape
        assert page.dtype is not None
        plane, top = index // self._grid[0], index % self._grid[0] * self._part[0]
        rows, values = min(self._part[0], height - top), width * bands // self._planes
        file = page.parent.filehandle
        file.seek(page.dataoffsets[0] + (plane * height + top) * values * page.dtype.itemsize)
        stored = page.parent.byteorder + page.dtype.char
        return file.read_array(stored, rows * values).reshape(rows, width, -1)
