"""Unaugmented crops with data in every pixel, for recalibrating batch norm's statistics."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray
from torch.utils.data import Dataset

from leanseg.data.io.scaling import scaled, scaled_mask, scaled_size
from leanseg.data.io.windows import widened
from leanseg.data.sampling.crops import (
    SAMPLE,
    TRIES,
    draw_pixel,
    draw_placement,
    epoch_order,
    padded,
)
from leanseg.data.sampling.large import open_pair
from leanseg.data.source import IGNORE, Image, Source, absent_in
from leanseg.errors import UserError

FLAT_SIDE = 9
FEW = 0.01  # of a crop's pixels: so few holes are not worth another try


@dataclass(frozen=True)
class PlainCrops(Dataset[tuple[Image, int]]):
    """Item k is a crop and its source index. It depends on nothing but the seed and k.

    A crop is placed where the image has data. What still has none, or lies outside the image, is
    filled with the mirror image of its surroundings, which has their statistics. A flat area
    without labels has no data either, whether or not its file says so.
    """

    source: Source
    crop: tuple[int, int]
    seed: int
    image_scale: float = 1.0
    antialias: bool = False

    def __getitem__(self, k: int) -> tuple[Image, int]:
        cv2.setNumThreads(0)  # as for training's crops
        seed, count = self.seed % 2**64, len(self.source)
        rng, order = np.random.default_rng([SAMPLE, k, seed]), epoch_order(seed, k // count, count)
        for index in np.roll(order, -(k % count)).tolist():  # past any image that is all blank
            if (crop := self._crop(index, rng)) is not None:
                return crop, index
        raise UserError("No training image has a pixel with data. Check their no-data value.")

    def _crop(self, index: int, rng: np.random.Generator) -> Image | None:
        pair = open_pair(self.source, index, tells_absent=True)
        size = scaled_size(pair.image.shape[0], pair.image.shape[1], self.image_scale)
        image, pixel, tried = scaled(pair.image, size, self.antialias), None, []
        for _ in range(TRIES):
            source, target = draw_placement(size, self.crop, rng, pixel)
            wide, inner = widened(source, size, FLAT_SIDE)  # a flat area may only just enter it
            pixels, labels = image[wide], scaled_mask(pair.mask, size)[wide]
            pixels, holes = pixels[inner], _blank(pixels, labels == IGNORE)[inner]
            holes |= False if (absent := absent_in(image, source)) is None else absent
            tried.append((pixels, holes, target))
            # Pixels without data have no label, so a labelled one is a place to try.
            if holes.mean() < FEW or not (pixel := draw_pixel(pair, size, None, rng)):
                break
        pixels, holes, target = min(tried, key=lambda one: one[1].sum())
        if image is not pair.image:  # scaling has blended the holes into their neighbours
            wider = _grown(holes, 1 + 2 * math.ceil(self.image_scale))
            holes = holes if wider.all() else wider
        if holes.all():
            return None
        return _mirrored(padded(pixels, target, self.crop, 0), padded(holes, target, self.crop, 1))


def _blank(pixels: Image, unlabelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks the unlabelled pixels that lie in an area of one colour."""
    if not unlabelled.any():
        return unlabelled
    band, square = np.ascontiguousarray(pixels[..., 0]), np.ones((FLAT_SIDE,) * 2, np.uint8)
    spread = cv2.morphologyEx(band, cv2.MORPH_GRADIENT, square)
    flat = spread <= (2 if band.dtype == np.uint8 else 0)  # JPEG's noise
    inner = flat & ~_grown(~unlabelled, FLAT_SIDE)
    return _grown(inner, 2 * FLAT_SIDE + 1) & unlabelled


def _grown(pixels: NDArray[np.bool_], side: int) -> NDArray[np.bool_]:
    return np.asarray(cv2.dilate(pixels.astype(np.uint8), np.ones((side, side), np.uint8)), bool)


def _mirrored(pixels: Image, holes: NDArray[np.bool_]) -> Image:
    """Fills the holes in place, by reflecting the image in their nearest edge."""
    last = np.array(holes.shape)[:, None] - 1
    while holes.any():
        places = np.array(np.nonzero(holes))
        nearest = scipy.ndimage.distance_transform_edt(
            holes, return_distances=False, return_indices=True
        )[:, *places]
        opposite = 2 * nearest - places - np.sign(nearest - places)
        is_known = ((opposite >= 0) & (opposite <= last)).all(axis=0)
        is_known &= ~holes[*opposite.clip(0, last)]  # the edge's own neighbours always are
        pixels[*places[:, is_known]] = pixels[*opposite[:, is_known]]
        holes[*places[:, is_known]] = False
    return pixels
