"""Loads one pair as training would, and keeps the few facts that the check needs."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.io.images import image_header
from leanseg.data.source import IGNORE, Image, Mask, Source
from leanseg.errors import UserError

THUMBNAIL = 16
LINES = 32  # rows, and as many columns, along which the widths of classes are measured
CHUNK = 2**22  # pixels counted at a time: bincount widens each to eight bytes


@dataclass(frozen=True)
class Sample:
    height: int
    width: int
    bands: int
    deep: bool  # more than 8 bits
    rotation: int  # the EXIF tag; 1 is none
    labels: list[int]  # those present, IGNORE included
    pixels: list[int]  # of each label
    digest: str  # of the image's pixels
    thumbnail: str  # grey, in hex; empty for deep images
    mean: list[float]  # by band; empty for 8-bit RGB, which uses the data set's own figures
    variance: list[float]
    line_pixels: list[int] = field(default_factory=list)  # of each label, on the measured lines
    line_runs: list[int] = field(default_factory=list)  # the unbroken stretches that those form


def inspect(source: Source, index: int, classes: int) -> Sample:
    name = source.name(index)
    image, mask = source.load(index)
    height, width, bands = image.shape
    if mask.shape != (height, width):
        raise UserError(
            f"{name}: the image is {width}×{height} but its mask is "
            f"{mask.shape[1]}×{mask.shape[0]}. Export both at one size."
        )
    counts = histogram(mask)
    if len(unknown := np.flatnonzero(counts[classes:IGNORE])):
        raise UserError(
            f"{name}: its mask has the value {unknown[0] + classes}, but the classes go from 0 to "
            f"{classes - 1}. Correct the mask."
        )
    deep = image.dtype != np.uint8
    measured = list(np.moveaxis(image, 2, 0)) if deep or bands != 3 else []
    labels = np.flatnonzero(counts)
    line_pixels, line_runs = _along_lines(mask)[:, labels].tolist()
    return Sample(
        height,
        width,
        bands,
        deep,
        rotation=image_header(name)[2] if os.path.isfile(name) else 1,
        labels=labels.tolist(),
        pixels=counts[labels].tolist(),
        digest=hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24],
        thumbnail="" if deep else _thumbnail(image),
        mean=[float(band.mean(dtype=np.float64)) for band in measured],
        variance=[float(band.var(dtype=np.float64)) for band in measured],
        line_pixels=line_pixels,
        line_runs=line_runs,
    )


def _along_lines(mask: Mask) -> NDArray[np.int64]:
    """Pixels and runs, by label."""
    counts = np.zeros((2, 256), np.int64)
    gap = -(-max(mask.shape) // LINES)  # the same both ways, so that both count alike
    for plane in (mask, mask.T):
        lines = plane[(len(plane) - 1) % gap // 2 :: gap]
        starts = np.concatenate([lines[:, 0], lines[:, 1:][lines[:, 1:] != lines[:, :-1]]])
        counts += [histogram(lines), histogram(starts)]
    return counts


def histogram(values: NDArray[Any]) -> NDArray[np.int64]:
    """How often each byte occurs."""
    flat = values.reshape(-1)
    counts = np.zeros(256, np.int64)
    for start in range(0, len(flat), CHUNK):
        counts += np.bincount(flat[start : start + CHUNK], minlength=256)
    return counts


def _thumbnail(image: Image) -> str:
    small = cv2.resize(image[..., :3], (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    return bytes(np.atleast_3d(small).mean(axis=2).astype(np.uint8)).hex()
