"""Colours for classes, and masks drawn over their images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import IGNORE, Colour, Image, Mask


def default_colours(count: int) -> tuple[Colour, ...]:
    """PASCAL VOC's palette: all different, and black for class 0."""

    def channel(index: int, first_bit: int) -> int:
        # Every third bit of the index, from the channel's top bit down.
        return sum((index >> (first_bit + 3 * place) & 1) << (7 - place) for place in range(3))

    return tuple((channel(i, 0), channel(i, 1), channel(i, 2)) for i in range(count))


def colourise(mask: Mask, colours: Sequence[Colour]) -> NDArray[np.uint8]:
    """The mask as an RGB picture. Ignored pixels are white."""
    table = np.full((256, 3), 255, np.uint8)
    table[: len(colours)] = colours
    return table[mask]


def viewable(image: Image) -> NDArray[np.uint8]:
    """Any image as 8-bit RGB: its first three bands, or the first alone, stretched if deeper."""
    shown = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if shown.dtype == np.uint8:
        return np.ascontiguousarray(shown)
    shown = np.nan_to_num(shown)
    low, high = np.percentile(shown, (2, 98), axis=(0, 1))
    stretched = (shown - low) / np.where(high > low, high - low, 1)
    return np.asarray(stretched.clip(0, 1) * 255, np.uint8)


def overlay(image: Image, mask: Mask, colours: Sequence[Colour]) -> NDArray[np.uint8]:
    """Half image and half class colour, as RGB. Ignored pixels show the image alone."""
    picture = viewable(image)
    blend = (picture >> 1) + (colourise(mask, colours) >> 1)
    return np.where((mask == IGNORE)[..., None], picture, blend)
