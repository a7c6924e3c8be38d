"""Images and masks that are in memory already: arrays, tensors and PIL images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.io.images import Stored, from_array, refuse_if_huge, upright
from leanseg.data.io.pictures import stored_of
from leanseg.data.io.rasters import as_raster
from leanseg.data.source import IGNORE, Mask, Raster
from leanseg.errors import UserError

FEW_BANDS = 16  # an axis this short is taken for the bands, and not for the height


def raster_of(
    value: Any,
    name: str,
    bands: int | None = None,
    chosen: Sequence[int] | None = None,
    tag: int = 1,
    no_data: float | None = None,
) -> Raster:
    """Converts an image as `open_raster` would from a file with the EXIF orientation `tag`.

    A pixel has no data if all its bands are NaN, masked or `no_data`. `value` is never written to.
    """
    is_picture = isinstance(value, PIL.Image.Image)
    pixels = None if is_picture else _numbers(value, f"{name}: the image")
    stored = stored_of(value) if pixels is None else _stored(pixels, name, bands, chosen)
    refuse_if_huge(name, *stored.pixels.shape)
    stored = replace(stored, pixels=upright(np.asarray(stored.pixels), tag))
    return as_raster(stored, name, bands, chosen, no_data)


def _stored(
    pixels: NDArray[Any], name: str, bands: int | None, chosen: Sequence[int] | None
) -> Stored:
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise UserError(
            f"{name}: has the shape {pixels.shape}. Give one image, as height × width × bands."
        )
    first, last = pixels.shape[0], np.atleast_3d(pixels).shape[2]
    is_bands_first = bands and last not in (1, bands) and first in (1, bands)
    if max(chosen) <= first <= FEW_BANDS < last if chosen else is_bands_first:
        raise UserError(f"{name}: {bands_first(pixels.shape)}")
    valid = np.atleast_3d(~np.ma.getmaskarray(pixels)) if np.ma.is_masked(pixels) else None
    return from_array(np.ma.getdata(pixels), valid=valid)


def bands_first(shape: tuple[int, ...]) -> str:
    """The error message for an image whose bands are its first axis."""
    return (
        f"has the shape {shape}, with the bands first. Give height × width × bands, as "
        "image.permute(1, 2, 0) or np.moveaxis(image, 0, -1) does."
    )


def mask_of(value: object, name: str) -> Mask:
    """Converts a mask to bytes, and refuses any value that would turn into another label."""
    labels = _numbers(value, f"{name}: the mask")
    if labels.ndim == 3 and 1 in (labels.shape[0], labels.shape[2]):
        labels = labels[..., 0] if labels.shape[2] == 1 else labels[0]
    if labels.ndim != 2:
        raise UserError(
            f"{name}: the mask has the shape {labels.shape}. Give height × width, with one class "
            "id a pixel: neither colours nor a plane for each class."
        )
    unknown = np.ma.getmask(labels)
    labels = np.ma.filled(labels, 0)
    if labels.dtype == np.bool_:  # not a cast: Pillow's true is the byte 255
        labels = np.where(labels, np.uint8(1), np.uint8(0))
    with np.errstate(invalid="ignore"):
        mask = labels.astype(np.uint8, order="C")
    if (lost := mask != labels).any():
        raise UserError(
            f"{name}: the mask has the value {labels[lost][0]:g}. Give class ids from 0, and "
            f"{IGNORE} for pixels to ignore. ToTensor and smooth resizing both spoil a mask."
        )
    mask[unknown] = IGNORE
    return mask


def _numbers(value: Any, what: str) -> NDArray[Any]:
    if hasattr(value, "detach"):  # a tensor; this package imports no torch
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    array: NDArray[Any] = np.asanyarray(value) if hasattr(value, "shape") else np.asarray(value)
    if array.dtype.kind not in "buif":
        kind = array.dtype if array is value else type(value).__name__
        raise UserError(f"{what} is a {kind}. Give an array, a tensor or a PIL image.")
    return array
