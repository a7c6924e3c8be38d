"""Opens files with GDAL, which says what a map's pixels, no-data and coordinates are."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import rasterio
from rasterio.errors import NotGeoreferencedWarning

# The drivers are named, so that no file can stand for others, as a VRT does.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "GIF", "WEBP", "PNM"]
_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0c", b"\xff\x4f\xff\x51")


class Place(NamedTuple):
    """Where an image lies on the ground."""

    transform: Any  # an Affine, from column and row to coordinates
    crs: Any  # None if the file names none


def sidecars(path: Path) -> list[str]:
    """The files beside an image from which GDAL takes its no-data or its coordinates."""
    stem, suffix = os.path.splitext(path)
    worlds = (f"{stem}{end}" for end in (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"))
    return [name for name in (f"{path}.aux.xml", f"{path}.msk", *worlds) if os.path.exists(name)]


def is_map(path: Path) -> bool:
    """Whether GDAL reads the file: a TIFF, a JPEG 2000, or a picture with one of its sidecars."""
    with path.open("rb", buffering=0) as file:
        return file.read(4) in _MAGIC or bool(sidecars(path))


@contextmanager
def gdal() -> Iterator[None]:
    """GDAL's settings. Its messages go to rasterio's logger, and not to the terminal."""
    # Without the setting, each opening would list the file's whole folder.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        yield


def open_map(path: Path) -> Any:
    """Opens a rasterio data set. Call it, and use the result, under `gdal()`."""
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)
    return rasterio.io.DatasetReader(path.absolute(), driver=_DRIVERS)


def place_of(path: Path) -> Place | None:
    """An image's coordinates, or None if it has none."""
    if not is_map(path):
        return None
    with gdal(), open_map(path) as file:
        return None if file.transform.is_identity else Place(file.transform, file.crs)
