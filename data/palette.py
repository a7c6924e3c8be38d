"""Colours for classes, and masks drawn over their images."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.io.scaling import fitted_size
from leanseg.data.source import IGNORE, Colour, Image, Mask

PANEL = 384  # the most pixels that a picture in a sheet or a page is wide or high
OVERLAY_ROWS = 128  # that are tinted at once, since that takes 20 bytes a pixel


def default_colours(count: int) -> tuple[Colour, ...]:
    """PASCAL VOC's palette: all different, and black for class 0."""

    def channel(index: int, first_bit: int) -> int:
        # Every third bit of the index, from the channel's top bit down.
        return sum((index >> (first_bit + 3 * place) & 1) << (7 - place) for place in range(3))

    return tuple((channel(i, 0), channel(i, 1), channel(i, 2)) for i in range(count))


def colourise(mask: Mask, colours: Sequence[Colour]) -> NDArray[np.uint8]:
    """Paints a mask in its classes' colours. Ignored pixels are white."""
    table = np.full((256, 3), 255, np.uint8)
    table[: len(colours)] = colours
    return table.take(mask, axis=0)


def viewable(image: Image) -> NDArray[np.uint8]:
    """Makes any image 8-bit RGB: its first three bands or its first, stretched if deeper."""
    shown = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if shown.dtype == np.uint8:
        return np.ascontiguousarray(shown)
    shown = np.nan_to_num(shown)
    low, high = np.percentile(shown, (2, 98), axis=(0, 1))
    stretched = (shown - low) / np.where(high > low, high - low, 1)
    return np.asarray(stretched.clip(0, 1) * 255, np.uint8)


def shrunk(image: Image, *masks: Mask) -> tuple[NDArray[np.uint8], ...]:
    """Shrinks an image, as RGB, and its masks to one size that fits within PANEL."""
    height, width = (masks[0] if masks else image).shape[:2]
    size = fitted_size(height, width, min(PANEL, max(height, width)))[::-1]

    def thinned(array: Image) -> Image:  # first, since `viewable` would copy a huge image whole
        step = max(1, max(array.shape[:2]) // (2 * PANEL))
        return array[::step, ::step]

    ways = PIL.Image.Resampling
    picture = PIL.Image.fromarray(viewable(thinned(image))).resize(size, ways.BOX)
    labels = (PIL.Image.fromarray(thinned(mask).astype(np.uint8)) for mask in masks)
    return np.asarray(picture), *(np.asarray(one.resize(size, ways.NEAREST)) for one in labels)


def mistakes(picture: NDArray[np.uint8], truth: Mask, predicted: Mask) -> NDArray[np.uint8]:
    """Turns an RGB picture pale grey, and paints it red where the prediction is wrong."""
    wrong = (truth != predicted) & (truth != IGNORE)
    grey = np.asarray(PIL.Image.fromarray(picture).convert("L"))[..., None] // 2 + 112
    return np.where(wrong[..., None], np.array([255, 0, 0], np.uint8), grey)


def overlay(image: Image, mask: Mask, colours: Sequence[Colour]) -> NDArray[np.uint8]:
    """Tints an image with its classes' colours. Black classes and ignored pixels stay as they are.

    It adds each colour less a part of its grey. A blend would darken the image under dark colours.
    """
    own, shifts = np.array(colours).reshape(-1, 3), np.zeros((256, 3), np.int16)
    shifts[: len(own)] = 0.8 * (own - 0.75 * own.mean(axis=1, keepdims=True))
    picture, result = viewable(image), np.empty((*mask.shape, 3), np.uint8)
    for top in range(0, len(mask), OVERLAY_ROWS):
        rows = slice(top, top + OVERLAY_ROWS)
        result[rows] = (shifts.take(mask[rows], axis=0) + picture[rows]).clip(0, 255)
    return result
