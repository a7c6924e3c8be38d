"""Reads mask files as they are stored. What their values mean is for the data set to say."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io import images
from leanseg.errors import UserError

NO_DATA = -1  # what NaN in a mask is read as
MULTI_LABEL = (
    "its channels overlap, so a pixel has several classes. That is multi-label data, which leanseg "
    "does not train. Give each pixel one class."
)


@dataclass(frozen=True)
class RawMask:
    values: NDArray[Any]  # height × width integers, or height × width × 3 uint8 colours
    palette: NDArray[np.uint8] | None = None  # entries × 3, when the values index one
    lossy: bool = False  # compression has added noise to the values
    planes: int = 0  # how many the file has, if it has one for each class; the first is value 1
    no_data: int | None = None  # the value that its tag declares; it is still among the values


def read_mask(path: Path | str, longest: int = 2**31) -> RawMask:
    """Palette files keep their indices, and colour files that are all grey become one band.

    A mask is turned by its own rotation tag, if it has one. Transparent pixels are 0.
    """
    path = Path(path)
    with images.reading(path):
        if path.suffix.lower() == ".npy":
            raw = _read_array(path)
        else:
            raw = _read_tiff(path) if images.is_tiff(path) else _read_picture(path)
    step = -(-max(raw.values.shape[:2]) // longest)
    values, palette = raw.values[::step, ::step], raw.palette
    if values.ndim == 3:
        if (raw.planes and not (raw.planes == 3 and _is_grey(values))) or _is_planes(values):
            return RawMask(_from_planes(path, values), planes=values.shape[2])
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
    return replace(raw, values=np.ascontiguousarray(values), palette=palette, planes=0)


def _read_array(path: Path) -> RawMask:
    with path.open("rb") as file:
        if b"'|O'" in file.read(128):
            raise UserError(
                f"{path}: holds pickled objects, as Cellpose's _seg.npy does, and these are not "
                "opened. Save the masks as PNG, or as plain arrays."
            )
    values = np.squeeze(np.load(path, mmap_mode="r"))
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: holds {values.dtype} of shape {values.shape}, not a mask. "
            "Save height × width class ids, with a file for each slice of a volume."
        )
    first = values.ndim == 3 and values.shape[0] < values.shape[2]
    values = np.moveaxis(values, 0, 2) if first else values
    images.refuse_if_huge(path, *values.shape)
    values = np.array(values, values.dtype.newbyteorder("="))
    if values.ndim == 2:
        return RawMask(values)
    is_rgb = not first and values.shape[2] == 3 and values.max() > 1
    if is_rgb and values.dtype.kind in "iu" and 0 <= values.min() <= values.max() <= 255:
        return RawMask(values.astype(np.uint8))
    return RawMask(values, planes=values.shape[2])


def _read_picture(path: Path) -> RawMask:
    with images.open_picture(path) as picture:
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise UserError(f"{path}: has several frames. Save each one as a file.")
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
    return RawMask(images.upright(values, tag), palette, lossy)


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


def _read_tiff(path: Path) -> RawMask:
    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        sizes = dict(zip(series.axes, series.shape, strict=True))
        if sizes.get("Z", 1) * sizes.get("T", 1) > 1:
            raise UserError(
                f"{path}: is a volume or a time series of shape {series.shape} ({series.axes}). "
                "Save each slice as a file."
            )
        if any(other.shape == series.shape for other in tiff.series[1:]):
            raise UserError(
                f"{path}: holds several images of one size. Save one band of class ids, or one "
                "stack with a plane for each class."
            )
        values, palette = images.tiff_pixels(path, tiff), None
        if page.photometric == kinds.PALETTE and page.colormap is not None:
            palette = images.tiff_palette(page.colormap)
        elif page.photometric == kinds.MINISWHITE and page.bitspersample <= 8:
            greys = np.linspace(255, 0, 2**page.bitspersample).round().astype(np.uint8)
            palette = np.repeat(greys[:, None], 3, axis=1)
        lossy = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
        bands, alpha = values.shape[2], tuple(page.extrasamples) in ((1,), (2,))
        if bands == 3:  # ImageJ keeps colours on three pages
            bare = page.samplesperpixel == 1 or page.photometric == kinds.MINISBLACK
            planes = (bare or values.max() == 1) and _is_binary(values)
        else:
            planes = bands > 1 and not (alpha and bands in (2, 4))
        try:
            no_data = int(float(page.tags.valueof("GDAL_NODATA")))
        except (TypeError, ValueError, OverflowError):  # none, or NaN
            no_data = None
    return RawMask(values, palette, lossy, bands * planes, no_data)


def _is_binary(values: NDArray[Any]) -> bool:
    return bool(((values == 0) | (values == values.max())).all())


def _is_planes(values: NDArray[Any]) -> bool:
    """Four one-hot planes are often saved as colour and alpha."""
    if values.shape[2] != 4 or values[..., 3].max() > 1 or values.max() != 1:
        return False
    colour, alpha = values[..., :3], values[..., 3]
    return not (colour.any() and (_is_grey(colour) or np.array_equal(colour.any(2), alpha)))


def _is_grey(values: NDArray[Any]) -> bool:
    bands = range(1, values.shape[2])
    return all(np.array_equal(values[..., 0], values[..., band]) for band in bands)


def _from_planes(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    """0 where no plane is set, and otherwise the plane's number from 1."""
    if not _is_binary(values) or (values.dtype.kind == "f" and values.max() % 1):
        raise UserError(
            f"{path}: has {values.shape[2]} planes that are not just on or off. Save one band of "
            "class ids, with a file for each slice of a volume."
        )
    covered = np.count_nonzero(values, axis=2)
    if covered.max() > 1:
        raise UserError(f"{path}: {MULTI_LABEL} If they are slices, save each as a file.")
    return np.asarray((values.argmax(axis=2) + 1) * covered, np.uint16)


def _merge_bands(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    bands = values.shape[2]
    if bands in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
        if not values.any() and not alpha.all():  # black paint on a transparent layer
            return alpha
        if alpha.any() and values.any() and not values[alpha != 0].any():
            raise UserError(
                f"{path}: is black where it is opaque, so all that it marks is hidden. Save one "
                "band of class ids."
            )
        # With no opaque pixel, white is an empty layer. Other values are ids with alpha left at 0.
        if alpha.any() or (values == 255).all():
            values = values * (alpha != 0)[..., None]
    if _is_grey(values):
        return values[..., 0]
    if values.dtype == np.uint16:
        return np.asarray(values >> (8 if values.max() > 255 else 0), np.uint8)
    if values.dtype != np.uint8:
        raise UserError(f"{path}: a colour mask of type {values.dtype}. Save it with 8 bits.")
    return values
