"""Images and masks that are in memory already: arrays, tensors and PIL images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.io.images import as_image, picture_pixels, refuse_if_huge, upright, with_bands
from leanseg.data.io.rasters import Gapped, with_gaps
from leanseg.data.source import IGNORE, Image, Mask, Raster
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
    """An image as `open_raster` would give it from a file with the EXIF orientation `tag`.

    A pixel has no data if all its bands are NaN, masked or `no_data`. `value` is never written to.
    """
    pixels = upright(
        _bands_of(value, name, chosen) if chosen else _image_of(value, name, bands), tag
    )
    if pixels.dtype == np.uint8 and np.ma.is_masked(value):
        return Gapped(pixels, np.asarray(np.atleast_3d(np.ma.getmaskarray(value)).all(axis=2)))
    return with_gaps(pixels, no_data)


def _image_of(value: object, name: str, bands: int | None = None) -> Image:
    if isinstance(value, PIL.Image.Image):
        pixels, alpha = picture_pixels(value)
    else:
        pixels, alpha = _numbers(value, f"{name}: the image"), False
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise UserError(
            f"{name}: has the shape {pixels.shape}. Give one image, as height × width × bands."
        )
    if (
        bands
        and not alpha
        and pixels.shape[2:] not in ((), (1,), (bands,))
        and pixels.shape[0] in (1, bands)
    ):
        raise UserError(f"{name}: {bands_first(pixels.shape)}")
    refuse_if_huge(name, *pixels.shape)
    if pixels.dtype != np.uint8 and pixels.dtype != np.bool_:  # a copy, whose gaps get filled
        pixels = np.ma.filled(pixels.astype(np.float32), np.nan)
    return as_image(np.asarray(pixels), alpha, bands, name, fill=False)


def _bands_of(value: object, name: str, chosen: Sequence[int]) -> Image:
    if isinstance(value, PIL.Image.Image):
        value = picture_pixels(value)[0]
    shape = _numbers(value, f"{name}: the image").shape
    if len(shape) == 3 and max(chosen) <= shape[0] <= FEW_BANDS < shape[2]:
        raise UserError(f"{name}: {bands_first(shape)}")
    return with_bands(_image_of(value, name), chosen, name, fill=False)


def bands_first(shape: tuple[int, ...]) -> str:
    return (
        f"has the shape {shape}, with the bands first. Give height × width × bands, as "
        "image.permute(1, 2, 0) or np.moveaxis(image, 0, -1) does."
    )


def mask_of(value: object, name: str) -> Mask:
    """Refuses any value that a byte would turn into another label."""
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
