"""Reads mask files as they are stored. What their values mean is for the data set to say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io import images
from leanseg.errors import UserError

NO_DATA = -1  # what NaN in a mask is read as


@dataclass(frozen=True)
class RawMask:
    values: NDArray[Any]  # height × width integers, or height × width × 3 uint8 colours
    palette: NDArray[np.uint8] | None = None  # entries × 3, when the values index one
    lossy: bool = False  # compression has added noise to the values


def read_mask(path: Path | str) -> RawMask:
    """Palette files keep their indices, and colour files that are all grey become one band.

    A mask is turned by its own rotation tag, if it has one. Transparent pixels are 0.
    """
    path = Path(path)
    with images.reading(path):
        values, palette, lossy = _read_tiff(path) if images.is_tiff(path) else _read_picture(path)
    if values.ndim == 3:
        values = _merge_bands(path, values)
    if values.dtype == np.bool_:
        values = np.where(values, np.uint8(1), np.uint8(0))  # Pillow's True is the byte 255
        if palette is None:  # among masks of greys or colours, its 1 is white
            palette = np.array([(0, 0, 0), (255, 255, 255)], np.uint8)
    elif values.dtype.kind == "f":
        values = np.where(np.isfinite(values) & (np.abs(values) < 2**31), values, NO_DATA)
        if (values != np.rint(values)).any():
            raise UserError(f"{path}: holds fractions, not class ids. Save whole numbers.")
        values = values.astype(np.int32)
    return RawMask(np.ascontiguousarray(values), palette, lossy)


def _read_picture(path: Path) -> tuple[NDArray[Any], NDArray[np.uint8] | None, bool]:
    with images.open_picture(path) as picture:
        tag = images.rotation_tag(picture)
        lossy = picture.format in ("JPEG", "MPO", "AVIF")
        if picture.format == "WEBP":
            lossy = b"VP8L" not in path.read_bytes()[:4096]
        palette = None
        values = images.direct_png(path, picture)
        if values is None:
            values = np.array(picture.convert("RGB") if picture.mode == "CMYK" else picture)
        if picture.mode == "P":
            entries = np.array(picture.getpalette("RGB") or [], np.uint8).reshape(-1, 3)
            palette = np.zeros((256, 3), np.uint8)
            palette[: len(entries)] = entries
            _blacken_clear(palette, values, picture.info.get("transparency"))
    return images.upright(values, tag), palette, lossy


def _blacken_clear(palette: NDArray[np.uint8], values: NDArray[Any], alpha: object) -> None:
    """`alpha` is the clear index, or each entry's opacity. 255 is left: it means "ignore"."""
    if isinstance(alpha, bytes):
        clear = [index for index, opacity in enumerate(alpha[:255]) if not opacity]
    else:
        clear = [alpha] if isinstance(alpha, int) and alpha < 255 else []
    if not clear or not (is_clear := np.isin(values, clear)).any():
        return
    paint = np.unique(values[~is_clear])
    if len(paint) == 1 and not palette[paint].any():  # black paint on a transparent layer
        palette[paint] = 255
    palette[clear] = 0


def _read_tiff(path: Path) -> tuple[NDArray[Any], NDArray[np.uint8] | None, bool]:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        values = images.tiff_pixels(path, tiff)
        palette = None
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            palette = images.tiff_palette(page.colormap)
        lossy = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
    return values, palette, lossy


def _merge_bands(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    bands = values.shape[2]
    if bands > 4:
        raise UserError(f"{path}: a mask with {bands} bands. Save one band of class ids.")
    if bands in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
        if not values.any() and not alpha.all():  # black paint on a transparent layer
            return alpha
        # With no opaque pixel, white is an empty layer. Other values are ids with alpha left at 0.
        if alpha.any() or (values == 255).all():
            values = values * (alpha != 0)[..., None]
    first = values[..., 0]
    if all(np.array_equal(first, values[..., band]) for band in range(1, values.shape[2])):
        return first
    if values.dtype == np.uint16:
        return np.asarray(values >> (8 if values.max() > 255 else 0), np.uint8)
    if values.dtype != np.uint8:
        raise UserError(f"{path}: a colour mask of type {values.dtype}. Save it with 8 bits.")
    return values
