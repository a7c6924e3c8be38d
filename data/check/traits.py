"""Measures the signs, in one pair, that its mask is no label or its image has a fill value."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import IGNORE, Absent, Image, Mask

SIDE = 64  # points along the longer side, at which the image is looked at
LAYOUT = 16  # the side of a mask's thumbnail


@dataclass
class Traits:
    """The measures of one pair that `judge` compares across a data set."""

    layout: NDArray[Any]  # a thumbnail of the mask
    pieces: int  # its connected patches, outside class 0
    fill: float | None  # a value of the image that seems to stand for no data
    grey: tuple[float, float] = (0, 1)  # the mean and deviation of the labelled pixels
    tones: dict[int, float] = field(default_factory=dict)  # each label's mean grey, standardised
    is_thresholded: bool = False  # the labels divide the image's greys into ranges
    is_edges: bool = False  # the mask marks only the image's edges


def traits_of(image: Image, mask: Mask, absent: Absent) -> Traits:
    """Measures a pair at a grid of points. `absent` marks the pixels without data."""
    step = math.ceil(max(mask.shape) / SIDE)
    points = np.s_[::step, ::step]
    layout = cv2.resize(mask[points], (LAYOUT, LAYOUT), interpolation=cv2.INTER_NEAREST_EXACT)
    fill = None if image.dtype == np.uint8 else _fill(image, mask, absent)
    traits = Traits(layout, _pieces(mask), fill)
    if not (known := mask[points] != IGNORE).any():
        return traits
    labels, grey = mask[points][known], _grey(image[points])[known]
    traits.grey = mean, deviation = float(grey.mean()), float(grey.std()) or 1
    greys = {int(label): (grey[labels == label] - mean) / deviation for label in np.unique(labels)}
    traits.tones = {label: round(float(own.mean()), 2) for label, own in greys.items()}
    ranges = [(own.min(), own.max()) for own in greys.values() if len(own) >= 30]
    traits.is_thresholded = _ranges_meet(*np.reshape(ranges, (-1, 2)).T)
    # Cracks and vessels lie on edges too, but are darker or brighter than their ground.
    is_faint = len(greys) == 2 and np.ptp([*traits.tones.values()]) < 1
    if is_faint and traits.pieces > 8 and min(mask.shape) > 2:
        traits.is_edges = _on_edges(image, mask, step)
    return traits


def _grey(pixels: Image) -> NDArray[np.float64]:
    if pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float64)
    return pixels[..., 0].astype(np.float64)


def _pieces(mask: Mask) -> int:
    step = math.ceil(max(mask.shape) / (2 * SIDE))
    small = np.ascontiguousarray(mask[::step, ::step])
    marked = np.where(small == IGNORE, np.uint8(0), small)
    # A pixel beside a higher label is cleared, which parts patches that touch.
    apart = (marked == cv2.dilate(marked, np.ones((3, 3), np.uint8))) & (marked > 0)
    return int(cv2.connectedComponents(apart.view(np.uint8))[0]) - 1


def _ranges_meet(lows: NDArray[Any], highs: NDArray[Any]) -> bool:
    """Whether the greys of most labels end just where another's begin, as at a threshold."""
    widths = highs - lows
    meet = np.abs(highs[:, None] - lows) < np.minimum.outer(widths, widths) / 5
    return bool(meet.any() and (meet.any(0) | meet.any(1)).mean() >= 0.5)


def _on_edges(image: Image, mask: Mask, step: int) -> bool:
    """Whether nearly all that a mask marks lies where its image changes fast."""
    across = _grey(image[1:-1:step, 2::step]) - _grey(image[1:-1:step, :-2:step])
    down = _grey(image[2::step, 1:-1:step]) - _grey(image[:-2:step, 1:-1:step])
    slopes = np.abs(across) + np.abs(down)
    steep = slopes[mask[1:-1:step, 1:-1:step] == 1] > np.median(slopes)
    return len(steep) > 20 and bool(steep.mean() > 0.9)


def fill_advice(value: float) -> str:
    return (
        f"If it stands for no data, pass data.no_data={str(value).removesuffix('.0')} to ignore "
        "those pixels. If the files use several such values, save them with one."
    )


def _fill(image: Image, mask: Mask, absent: Absent) -> float | None:
    """Finds a lowest or highest value that lies far from the others, and is no measurement."""
    known = image.reshape(-1, image.shape[2]) if absent is None else image[~absent]
    values = known[:: max(1, len(known) // SIDE**2) | 1].astype(np.float64)
    for value in (float(known.min()), float(known.max())) if known.size else ():
        if abs(value) < 99:  # such as a black border
            continue
        rest = values[values != value]
        is_usual = re.fullmatch(r"9+|3276[78]|6553[45]|\d{10,}", str(int(abs(value))))
        may_be_glare = 0 < value < 1e9
        # Resampling blends a fill with its neighbours, as glare fades into them.
        share = 0.25 if is_usual and not may_be_glare else 0
        low, high = np.quantile(rest, (share, 1 - share)) if rest.size else (0, 0)
        gap = max(low - value, value - high)
        if gap < (high - low) * (5 if share else 0.5 if is_usual else 20):
            continue
        if not may_be_glare and (is_usual or high > low):
            return value
        # A fill is a wide area that is no object.
        if high > low and ((image == value).all(axis=2) & (mask == 0)).mean() > 0.02:
            return value
    return None
