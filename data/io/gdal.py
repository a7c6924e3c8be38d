"""Opens files with GDAL, which says what a map's pixels, no-data and coordinates are."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from numpy.typing import NDArray

from leanseg.data.io.cache_files import stamp
from leanseg.data.io.images import reading, refuse_if_huge
from leanseg.data.source import BLOCK, Window
from leanseg.errors import UserError

HELD_BYTES = 2**24  # of decoded tiles, for the windows that overlap them next
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # how a file starts
JPEG_2000 = (b"\0\0\0\x0c", b"\xff\x4f\xff\x51")
# The drivers are named, so that no file can stand for others, as a VRT does.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "GIF", "WEBP", "PNM"]


class Place(NamedTuple):
    """Where an image lies on the ground."""

    transform: Any  # an Affine, from column and row to coordinates
    crs: Any  # None if the file names none


def first_bytes(path: Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4)


def sidecars(path: Path) -> list[str]:
    """Lists the files beside an image that give GDAL its no-data mask or its coordinates."""
    stem, suffix = os.path.splitext(name := str(path))
    ends = [f"{suffix[:2]}{suffix[-1:]}w".lower(), f"{suffix}w".lower(), ".wld"]
    ends += [end.upper() for end in ends]
    names = (f"{name}.aux.xml", f"{name}.msk", *(stem + end for end in ends))
    return [] if suffix == ".avif" else [one for one in names if os.access(one, os.F_OK)]


def image_stamp(path: Path) -> str:
    """A key for caches, which changes when an image or one of its sidecars does."""
    return " ".join([stamp(path), *(stamp(Path(name)) for name in sidecars(path))])


def is_map(path: Path) -> bool:
    """Whether the file is one for GDAL: a TIFF, a JPEG 2000, or a picture with a sidecar."""
    with reading(path):
        return first_bytes(path) in TIFF + JPEG_2000 or bool(sidecars(path))


def gdal() -> Any:
    """A context for using GDAL, which sends its messages to a logger and not to the terminal."""
    return rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True)  # or each opening lists the folder


class _Reader(rasterio.io.DatasetReader):  # type: ignore[misc]
    def _has_gcps_or_rpcs(self) -> bool:
        return True  # or rasterio would warn of every file without coordinates


def open_map(path: Path, **options: str) -> Any:
    """Opens a rasterio data set, which closes when it is dropped. Use it under `gdal()`."""
    if str(path.absolute()).encode(errors="ignore") == os.fsencode(path.absolute()):
        return _Reader(path.absolute(), driver=_DRIVERS, **options)
    if sidecars(path):
        raise UserError(f"{path}: GDAL needs a path in UTF-8 to find its sidecars. Rename it.")
    with open(path, "rb") as file:  # rasterio takes only names in UTF-8
        return _Reader(f"/dev/fd/{file.fileno()}", driver=_DRIVERS, **options)


def place_of(path: Path) -> Place | None:
    """An image's coordinates, or None if it has none."""
    return _place_of(path, image_stamp(path)) if is_map(path) else None


@lru_cache(maxsize=256)
def _place_of(path: Path, _stamp: str) -> Place | None:
    with reading(path), gdal(), open_map(path) as file:
        transform, crs = file.transform, file.crs
    # GIS programs give a plain picture the coordinates of its own pixels.
    is_at_origin = max(abs(transform.c), abs(transform.f)) <= 0.5
    is_pixels = not crs and is_at_origin and transform.a == abs(transform.e) == 1
    return None if transform.is_identity or is_pixels else Place(transform, crs)


class MapReader:
    """Reads windows of a file's bands or of their masks, as height × width × bands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._open()
        # A file in strips decodes its whole width for any window, so a row of blocks is kept.
        pixel = self.file.count * np.dtype(self.file.dtypes[0]).itemsize
        self._room = max(HELD_BYTES, BLOCK * self.file.block_shapes[0][1] * pixel)

    def read(self, window: Window, bands: int, *, masks: bool = False) -> NDArray[Any]:
        size = [span.stop - span.start for span in window]
        refuse_if_huge(self._path, size[0], size[1], bands)
        with reading(self._path), gdal():
            # GDAL's cache is one for the process, and may grow to a share of the machine's memory.
            # Closing a file is the way to free its part without changing the user's setting.
            if self._bytes > self._room:
                self._open()
            numbers, area = list(range(1, bands + 1)), rasterio.windows.Window.from_slices(*window)
            if masks:  # GDAL 3.10 gets a mask of bytes wrong if it has to interleave the bands
                pixels = np.moveaxis(self.file.read_masks(numbers, window=area), 0, 2)
            else:
                pixels = np.empty((*size, bands), self.file.dtypes[0])
                self.file.read(numbers, out=np.moveaxis(pixels, 2, 0), window=area)
        self._bytes += pixels.nbytes
        return np.asarray(pixels)

    def _open(self) -> None:
        # Looking up a file's own CRS takes longer than reading a small tile.
        self.file, self._bytes = open_map(self._path, GEOREF_SOURCES="PAM"), 0
