"""Opens any image file: a map with GDAL, and a photograph with Pillow.

An image is rotated by its EXIF orientation, as viewers and annotation tools show it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags

from leanseg.data.io import tiffs
from leanseg.data.io.gdal import (
    JPEG_2000,
    TIFF,
    MapReader,
    first_bytes,
    gdal,
    image_stamp,
    sidecars,
)
from leanseg.data.io.images import Stored, depth_of, reading, refuse_if_huge, unreadable, upright
from leanseg.data.io.pictures import open_picture, read_picture, rotation_tag, stored_of
from leanseg.data.io.windows import LARGE_PIXELS, Windowed, is_held
from leanseg.data.source import EVERYTHING, Raster
from leanseg.errors import UserError

MAX_MAP_PIXELS = 10**11
_COLOURS = {  # by TIFF's names
    **dict.fromkeys(("RGB", "LINEAR_RAW", "PALETTE"), "rgb"),
    "MINISBLACK": "unmarked",
    "MINISWHITE": "inverted",
    "SEPARATED": "cmyk",
}


def open_stored(path: Path, *, is_mask: bool = False) -> Stored:
    """Opens a file. A map's pixels are read as they are asked for, and a photograph's at once.

    Of several frames, an image is the first, and a mask is refused.
    """
    with reading(path):
        if (start := first_bytes(path)) in TIFF + JPEG_2000:
            tiff = tiffs.tiff_of(path) if start in TIFF else None
            if is_mask and tiff and tiff.others:
                raise UserError(f"{path}: {tiff.others}. Save each slice as a file.")
            with gdal():
                return _open_map(path, tiff)
        with open_picture(path) as picture:
            if is_mask and picture.format != "MPO" and getattr(picture, "is_animated", False):
                raise UserError(f"{path}: has several frames. Save each one as a file.")
            tag, stored = rotation_tag(picture), read_picture(path, picture)
        if not sidecars(path):
            return stored
        with gdal():
            stored = _with_validity(replace(stored, is_map=True), MapReader(path), tag)
        # GDAL calls a PNG's clear colour no-data, but it is read as it is without a sidecar.
        if "transparency" in picture.info and not stored.has_mask:
            return replace(stored, no_data=None, valid=None)
        return stored


def image_header(path: Path | str) -> tuple[int, int, int]:
    """Reads an image's height and width when upright, and its EXIF orientation."""
    with reading(path := Path(path)):
        if (start := first_bytes(path)) in TIFF:
            (height, width, _), tag, *_ = tiffs.tiff_of(path)
        elif start in JPEG_2000:
            (height, width, _), tag = open_stored(path).pixels.shape, 1
        else:
            with open_picture(path) as picture:
                (width, height), tag = picture.size, rotation_tag(picture)
    return (width, height, tag) if tag >= 5 else (height, width, tag)


def is_large_map(path: Path) -> bool:
    """Whether a file is too large to hold, and GDAL can read any window of it quickly."""
    with suppress(UserError), reading(path):  # loading it will say what is wrong
        if (start := first_bytes(path)) in TIFF + JPEG_2000:
            height, width, tag = image_header(path)
            is_stack = start in TIFF and tiffs.tiff_of(path).is_stack
            return height * width > LARGE_PIXELS and tag == 1 and not is_stack
    return False


def _open_map(path: Path, tiff: tiffs.Tiff | None) -> Stored:
    reader = MapReader(path)
    file, structure = reader.file, reader.file.tags(ns="IMAGE_STRUCTURE")
    is_converted = "SOURCE_COLOR_SPACE" in structure  # GDAL gives RGB, and alpha that it made up
    bands, colours = (3, "rgb") if is_converted else (file.count, _colours(path, file, tiff))
    bits = int(file.tags(1, "IMAGE_STRUCTURE").get("NBITS", depth_of(np.dtype(file.dtypes[0]))))
    if is_converted and tiff and bits < 8:
        raise unreadable(path, f"the colour space {tiff.colours}, with {bits} bits")
    if is_converted and tiff and tiff.colours == "CIELAB":  # GDAL would make white yellow
        with open_picture(path) as picture:
            return stored_of(picture)  # Pillow turns a TIFF as it loads it
    if file.height * file.width > MAX_MAP_PIXELS:
        raise UserError(
            f"{path}: {file.width}×{file.height} is over the limit of "
            f"{MAX_MAP_PIXELS // 10**9} gigapixels for a map. Cut it into tiles."
        )
    block_height, block_width = file.block_shapes[0]
    refuse_if_huge(path, min(block_height, file.height), block_width, bands)
    pixels: Raster = Windowed((*file.shape, bands), partial(reader.read, bands=bands))
    is_jpeg = "JPEG" in structure.get("COMPRESSION", "")
    if tiff and tiff.is_stack:
        pixels = _whole(tiff.shape, lambda: tiffs.read_stack(path))
    elif tiff and tiff.rotation != 1 and is_converted and not is_jpeg:
        pixels = _whole(pixels.shape, lambda: _converted_by_libtiff(path, tiff))
    if (tag := tiff.rotation if tiff else 1) != 1:
        pixels = _turned(pixels, tag)
    palette = None
    if file.colorinterp[0] == ColorInterp.palette and colours != "cmyk":
        palette = np.array(list(file.colormap(1).values()), np.uint8)
        palette[:, 3] = 255  # GDAL clears the entry of the no-data value
    # JPEG 2000 seldom says what its bands are.
    is_marked = file.colorinterp[-1] == ColorInterp.alpha or not tiff
    stored = Stored(
        pixels,
        is_marked and pixels.shape[2] in (2, 4) and colours != "cmyk",
        None if colours == "inverted" and bits > 8 else palette,
        colours,
        bits,
        lossy=is_jpeg or structure.get("COMPRESSION_REVERSIBILITY") == "LOSSY",
        is_map=True,
        stamp="" if is_held(pixels) else image_stamp(path),
    )
    if tiff and tiff.is_stack:  # GDAL knows only its first page
        return replace(stored, no_data=file.nodata)
    return _with_validity(stored, reader, tag)


def _with_validity(stored: Stored, reader: MapReader, tag: int) -> Stored:
    """Adds the no-data value and GDAL's mask. One from alpha is left out: that may be infrared."""
    file, flags = reader.file, {flag for own in reader.file.mask_flag_enums for flag in own}
    if MaskFlags.alpha in flags or flags == {MaskFlags.all_valid}:
        return stored
    has_mask = MaskFlags.per_dataset in flags
    is_plain = stored.palette is None and stored.colours in ("rgb", "unmarked") and stored.bits >= 8
    if is_plain and not has_mask and "int" in file.dtypes[0] and len(set(file.nodatavals)) == 1:
        return replace(stored, no_data=file.nodata)  # GDAL would read the pixels again, to compare
    bands = 1 if has_mask else file.count
    valid: Raster = Windowed((*file.shape, bands), partial(reader.read, bands=bands, masks=True))
    if tag != 1 or isinstance(stored.pixels, np.ndarray):  # a PNG is decoded from its top each time
        valid = _turned(valid, tag)
    return replace(stored, no_data=file.nodata, valid=valid, has_mask=has_mask)


def _colours(path: Path, file: Any, tiff: tiffs.Tiff | None) -> str:
    """Finds a file's `Stored.colours`, and refuses a colour space that cannot be converted."""
    if file.dtypes[0].startswith("complex"):
        raise unreadable(path, "complex numbers")
    if tiff is None:
        # GDAL does not report JPEG 2000's CMYK. Pillow opens only some of these files.
        with suppress(PIL.UnidentifiedImageError, UserError), open_picture(path) as picture:
            return "cmyk" if picture.mode == "CMYK" else "rgb"
        return "rgb"
    colours = _COLOURS.get(tiff.colours)
    if colours is None or (colours == "cmyk" and (file.dtypes[0], file.count > 3) != ("uint16", 1)):
        raise unreadable(path, f"the colour space {tiff.colours}, as {file.dtypes[0]}")
    return colours


def _converted_by_libtiff(path: Path, tiff: tiffs.Tiff) -> NDArray[Any]:
    """Decodes a turned CMYK or YCbCr TIFF, unturned. GDAL would mirror each strip by itself."""
    refuse_if_huge(path, *tiff.shape)
    with reading(path):
        pixels = imagecodecs.tiff_decode(path.read_bytes(), asrgb=True)[..., :3]
    return upright(pixels, (tiff.rotation - 1) % 4 + 1)  # libtiff takes 5 to 8 for 1 to 4


def _turned(raster: Raster, tag: int) -> Raster:
    height, width, bands = raster.shape
    shape = (width, height, bands) if tag >= 5 else raster.shape
    return _whole(shape, lambda: upright(raster[EVERYTHING], tag))


def _whole(shape: tuple[int, ...], read: Callable[[], NDArray[Any]]) -> Raster:
    """Makes a raster that is read whole when its first window is asked for."""
    held = cache(read)
    return Windowed(shape, lambda window: held()[window])
