"""Describes an image by a thumbnail and landmarks, so that it can be recognised in other images.

A landmark is a strong blob, with the grey levels around it. It depends only on its surroundings,
so two images that show the same ground have the same landmarks there.
"""

import base64
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.source import Absent, Image

THUMBNAIL, SKETCH = 32, 8  # sides, in pixels
WORKING_SIDE = 1024  # larger images are halved until they are no larger
SPACING = 24  # a landmark is the strongest blob within this fraction of the longer side
AROUND = np.mgrid[-4:5:4, -4:5:4].reshape(2, -1)  # the 3×3 samples that describe a landmark
MARGIN = 7  # nearer to the edge, the blur would differ from that of the whole scene
SAME_SKETCH = 0.05  # the distance that JPEG or resizing may make, where unrelated ones have 1.4
_SKETCH_TEXT = re.compile(r"grey:[A-Za-z0-9+/]{86}==")
_NO_LANDMARKS = np.empty((0, 13), np.float16)


class Likeness(NamedTuple):
    """An image's thumbnail and landmarks. An image of one colour has neither."""

    size: tuple[int, int]  # in the landmarks' units
    range: tuple[float, float]  # the grey levels that 0 and 255 stand for in `levels`
    levels: NDArray[np.uint8] = np.empty(0, np.uint8)  # bytes, since every image's are held at once
    landmarks: NDArray[np.float16] = _NO_LANDMARKS  # for each: its row, column and description

    def thumbnail(self) -> NDArray[np.float32]:
        """The thumbnail's grey levels, in the image's own units."""
        low, high = self.range
        return self.levels * np.float32((high - low) / 255) + np.float32(low)

    def sketch(self) -> str:
        """A tiny thumbnail as text. A run stores it, to know an image that was saved again."""
        if not self.levels.size:
            return ""
        small = cv2.resize(self.thumbnail(), (SKETCH, SKETCH), interpolation=cv2.INTER_AREA)
        return f"grey:{base64.b64encode(_stretched(small).tobytes()).decode()}"


def shrink_factor(shape: Sequence[int]) -> int:
    """The power of two by which an image must shrink to fit within WORKING_SIDE."""
    return 1 << max(0, math.ceil(math.log2(max(shape[:2]) / WORKING_SIDE)))


def likeness_of(image: Image, absent: Absent) -> Likeness:
    """Describes an image by its grey levels."""
    factor = shrink_factor(image.shape)
    bands = reduced(image[..., :3], factor).astype(np.float32)
    if image.dtype != np.uint8:  # the square of a fill such as -3.4e38 would overflow
        bands = bands.clip(-1e12, 1e12)
    grey = cv2.transform(bands, np.ones((1, min(3, image.shape[2]))))
    if absent is not None:  # these take the mean, or maps with the same margin would look alike
        hidden = reduced(absent.view(np.uint8) * np.uint8(255), factor) > 0
        grey[hidden] = 0 if hidden.all() else grey[~hidden].mean()
    small = cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    low, high = float(small.min()), float(small.max())
    if high - low <= 1e-5 * max(-low, high):
        return Likeness(grey.shape, (low, high))
    return Likeness(grey.shape, (low, high), _stretched(small), _landmarks(grey))


def same_pictures(known: Sequence[str], asked: Sequence[str]) -> list[int | None]:
    """Finds, for each asked sketch, the index of a known one that shows the same picture."""

    def vectors(sketches: Sequence[str]) -> tuple[list[int], NDArray[Any]]:
        places = [at for at, text in enumerate(sketches) if _SKETCH_TEXT.fullmatch(text)]
        raw = b"".join(base64.b64decode(sketches[at].removeprefix("grey:")) for at in places)
        levels = np.frombuffer(raw, np.uint8).reshape(-1, SKETCH**2).astype(np.float32)
        levels -= levels.mean(axis=1, keepdims=True)
        return places, levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(1)

    (old, stored), (new, wanted) = vectors(known), vectors(asked)
    if not (old and new):  # as usual, and SciPy's trees are slow to import
        return [None] * len(asked)
    _, nearest = scipy.spatial.KDTree(stored).query(wanted, distance_upper_bound=SAME_SKETCH)
    found = {at: old[match] for at, match in zip(new, nearest, strict=True) if match < len(old)}
    return [found.get(at) for at in range(len(asked))]


def reduced(pixels: NDArray[Any], factor: int) -> NDArray[Any]:
    """Shrinks an image by exactly this factor, so that tiles of one scene keep one scale."""
    height, width = (max(1, side // factor) for side in pixels.shape[:2])
    whole = pixels[: height * factor, : width * factor]
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)


def _stretched(grey: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint((grey - grey.min()) * (255 / (np.ptp(grey) or 1))), np.uint8)


def _landmarks(grey: NDArray[Any]) -> NDArray[np.float16]:
    if min(grey.shape) <= 2 * MARGIN:
        return _NO_LANDMARKS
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
