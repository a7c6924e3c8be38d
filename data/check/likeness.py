"""What the check remembers of an image's look, to recognise it in other images."""

import base64
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.source import Absent, Image

THUMBNAIL = 32
WORKING_SIDE = 1024  # larger images are halved until they are no larger
SPACING = 24  # a landmark is the strongest blob within this fraction of the longer side
AROUND = np.mgrid[-4:5:4, -4:5:4].reshape(2, -1)  # the 3×3 samples that describe a landmark
MARGIN = 7  # nearer to the edge, the blur would differ from that of the whole scene
COLUMNS = 13  # of a landmark: its row, its column and its description
SKETCH = 8
SAME_SKETCH = 0.05  # the distance that JPEG or resizing may make, where unrelated ones have 1.4
_SKETCH_TEXT = re.compile(r"grey:[A-Za-z0-9+/]{86}==")


class Likeness(NamedTuple):
    """The arrays are in base 64, since the check's cache is JSON. A flat image has neither."""

    thumbnail: str
    range: tuple[float, float]  # the grey levels that the thumbnail's 0 and 255 stand for
    landmarks: str
    size: tuple[int, int]  # in the landmarks' units


def likeness_of(image: Image, absent: Absent) -> Likeness:
    """Describes an image by its grey levels, with no-data given their mean."""
    halvings = max(0, math.ceil(math.log2(max(image.shape[:2]) / WORKING_SIDE)))
    bands = _reduced(image[..., :3], 2**halvings).astype(np.float32)
    if image.dtype != np.uint8:  # the square of a fill such as -3.4e38 would overflow
        bands = bands.clip(-1e12, 1e12)
    grey = cv2.transform(bands, np.ones((1, min(3, image.shape[2]))))
    if absent is not None:  # or maps with the same margin would all look alike
        hidden = _reduced(absent.view(np.uint8) * np.uint8(255), 2**halvings) > 0
        grey[hidden] = 0 if hidden.all() else grey[~hidden].mean()
    small = cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    low, high = float(small.min()), float(small.max())
    if high - low <= 1e-5 * max(-low, high):
        return Likeness("", (low, high), "", grey.shape)
    small = np.rint((small - low) * (255 / (high - low))).astype(np.uint8)
    return Likeness(_text(small), (low, high), _text(_landmarks(grey)), grey.shape)


def thumbnail(likeness: Likeness) -> NDArray[np.float32]:
    """The thumbnail's grey levels, in the image's own units."""
    levels = np.frombuffer(base64.b64decode(likeness.thumbnail), np.uint8).reshape(THUMBNAIL, -1)
    low, high = likeness.range
    return levels * np.float32((high - low) / 255) + np.float32(low)


def sketch(likeness: Likeness) -> str:
    """A far smaller thumbnail, by which a run knows an image that has been saved again."""
    if not likeness.thumbnail:
        return ""
    small = cv2.resize(thumbnail(likeness), (SKETCH, SKETCH), interpolation=cv2.INTER_AREA)
    levels = (small - small.min()) * (255 / (np.ptp(small) or 1))
    return f"grey:{_text(np.rint(levels).astype(np.uint8))}"


def same_pictures(known: Sequence[str], asked: Sequence[str]) -> list[int | None]:
    """Finds, for each asked sketch, the place of a known one that shows the same picture."""
    from scipy.spatial import KDTree

    def vectors(sketches: Sequence[str]) -> tuple[list[int], NDArray[Any]]:
        places = [at for at, text in enumerate(sketches) if _SKETCH_TEXT.fullmatch(text)]
        raw = b"".join(base64.b64decode(sketches[at].removeprefix("grey:")) for at in places)
        levels = np.frombuffer(raw, np.uint8).reshape(-1, SKETCH**2).astype(np.float32)
        levels -= levels.mean(axis=1, keepdims=True)
        return places, levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(1)

    (old, stored), (new, wanted) = vectors(known), vectors(asked)
    nearest = KDTree(stored).query(wanted, distance_upper_bound=SAME_SKETCH)[1].tolist()
    found = {at: old[match] for at, match in zip(new, nearest, strict=True) if match < len(old)}
    return [found.get(at) for at in range(len(asked))]


def landmarks(likeness: Likeness) -> NDArray[np.float16]:
    """A row for each landmark: its position, then its description."""
    return np.frombuffer(base64.b64decode(likeness.landmarks), np.float16).reshape(-1, COLUMNS)


def _reduced(pixels: NDArray[Any], factor: int) -> NDArray[Any]:
    """Shrinks by exactly this factor, so that tiles of one scene keep one scale."""
    if factor == 1:
        return pixels
    height, width = (max(1, side // factor) for side in pixels.shape[:2])
    whole = pixels[: height * factor, : width * factor]
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)


def _landmarks(grey: NDArray[Any]) -> NDArray[np.float16]:
    """The strongest blobs. They depend only on their surroundings, so two images that show the
    same ground find the same ones there.
    """
    if min(grey.shape) <= 2 * MARGIN:
        return np.empty((0, COLUMNS), np.float16)
    smooth = cv2.GaussianBlur(grey, (5, 5), 1.2)
    strength = cv2.absdiff(smooth, cv2.blur(smooth, (9, 9)))[MARGIN:-MARGIN, MARGIN:-MARGIN]
    reach = max(3, max(grey.shape) // SPACING)
    peaks = strength == cv2.dilate(strength, np.ones((2 * reach + 1,) * 2, np.uint8))
    peaks &= strength > 1e-4 * cv2.norm(smooth, cv2.NORM_INF)
    rows, columns = np.divmod(np.flatnonzero(peaks), peaks.shape[1])
    # Equal peaks lie along a drawn line or repeat in a pattern, and so fix no position.
    _, first, counts = np.unique(strength[rows, columns], return_index=True, return_counts=True)
    rows, columns = (each[first[counts == 1], None] + MARGIN for each in (rows, columns))
    samples = smooth[rows + AROUND[0], columns + AROUND[1]]
    level = samples.mean(axis=1, keepdims=True)
    contrast = np.linalg.norm(samples - level, axis=1, keepdims=True) + 1e-20
    scales = np.log(contrast), 4 * np.log(np.abs(level) + contrast)  # whatever the units
    return np.hstack([rows, columns, (samples - level) / contrast, *scales], dtype=np.float16)


def _text(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()
