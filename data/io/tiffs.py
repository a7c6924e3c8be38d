"""Reads what GDAL cannot tell of a TIFF: its orientation, its colour space and a stack's axes."""

import math
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io.cache_files import stamp
from leanseg.data.io.images import reading, refuse_if_huge
from leanseg.data.io.pictures import ORIENTATION
from leanseg.errors import UserError

_PHOTOMETRIC = 262
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)


class Tiff(NamedTuple):
    """What a TIFF's tags say about its first image."""

    shape: tuple[int, int, int]  # height, width and bands, before it is turned
    rotation: int
    colours: str  # the name of its photometric interpretation
    is_stack: bool  # its bands or rows are pages
    others: str  # what it holds besides one image, if anything
    geo_tags: list[object]
    software: bytes
    is_float: bool


def tiff_of(path: Path) -> Tiff:
    """Reads a TIFF's tags. The answer is cached until the file changes."""
    return _tiff_of(path, stamp(path))


@lru_cache(maxsize=2**14)
def _tiff_of(path: Path, _stamp: str) -> Tiff:
    with reading(path), _opened(path) as tiff:
        page, (series, *rest) = tiff.pages.first, tiff.series
        if np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size:
            raise OSError("it ends before its pixels do")
        size = series.shape if _has_page_for_each_row(series) else page.shaped[2:4]
        sizes = dict(zip(series.axes, series.shape, strict=True))
        others = ""
        if sizes.get("Z", 1) * sizes.get("T", 1) > 1:
            others = f"is a volume or a time series of shape {series.shape} ({series.axes})"
        elif any(one.shape == series.shape and not one.keyframe.is_mask for one in rest):
            others = "holds several images of one size"
        tag = page.tags.valueof(ORIENTATION, 1)
        # Without the tag, tifffile says that 0 is white. libtiff, and so most viewers, say black.
        colours = page.photometric if _PHOTOMETRIC in page.tags else "MINISBLACK"
        return Tiff(
            (size[0], size[1], series.size // math.prod(size[:2])),
            int(tag) if tag in range(1, 9) else 1,
            str(getattr(colours, "name", colours)),
            series.size != page.size,
            others,
            [page.tags.valueof(code) for code in _GEO_TAGS],
            page.software.encode(errors="replace"),
            page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP,
        )


def read_stack(path: Path) -> NDArray[Any]:
    """Reads a TIFF of several pages whole, as height × width × bands."""
    refuse_if_huge(path, *tiff_of(path).shape)
    with reading(path), _opened(path) as tiff:
        series = tiff.series[0]
        pixels = series.asarray()
    if not _has_page_for_each_row(series):
        pixels = np.moveaxis(pixels, (series.axes.index("Y"), series.axes.index("X")), (0, 1))
    if sum(size > 1 for size in pixels.shape[2:]) > 1:
        raise UserError(
            f"{path}: is a stack of shape {series.shape} ({series.axes}), not one image. "
            "Save each slice or frame as a file."
        )
    return pixels.reshape(*pixels.shape[:2], -1)


def _opened(path: Path) -> tifffile.TiffFile:
    """Opens a TIFF, without its OME description if that tells of pages that are not in it."""
    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        if tiff.is_ome and len(tiff.series[0]) > len(tiff.pages):
            return tifffile.TiffFile(path, is_ome=False)
        stack.pop_all()
        return tiff


def _has_page_for_each_row(series: tifffile.TiffPageSeries) -> bool:
    """Whether it is an array of height × width × bands that tifffile saved without its axes."""
    return series.axes == "QYX" and series.shape[2] < min(*series.shape[:2], 33)
