"""Loads one pair as training would, and keeps the few facts that the check needs."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.likeness import Likeness, likeness_of, sketch
from leanseg.data.check.traits import traits_of
from leanseg.data.io.images import image_header, refuse_if_huge
from leanseg.data.source import EVERYTHING, IGNORE, Image, Mask, Source, absent_in
from leanseg.errors import UserError

LINES = 32  # rows, and as many columns, along which the widths of classes are measured
SAMPLED_SIDE = 256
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
    likeness: Sequence[Any]  # the fields of a `Likeness`
    no_data: float | None  # the value that marks it in the file
    known: int  # pixels that have data
    mean: list[float]  # of those, by band; empty for 8-bit RGB, which has its weights' figures
    variance: list[float]
    levels: Sequence[float]  # see `levels_of`; empty for 8-bit RGB too
    line_pixels: list[int]  # of each label, on the measured lines
    line_runs: list[int]  # the unbroken stretches that those form
    traits: dict[str, Any]  # see `traits_of`

    @property
    def sketch(self) -> str:
        return sketch(Likeness(*self.likeness))


def inspect(source: Source, index: int, classes: int) -> Sample:
    name = source.name(index)
    with source.open(index) as (raster, draw):
        refuse_if_huge(name, *raster.shape)
        image, absent, mask = raster[EVERYTHING], absent_in(raster), draw()
        no_data = getattr(raster, "no_data", None)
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
    known = height * width - (0 if absent is None else int(absent.sum()))
    measured = list(np.moveaxis(image, 2, 0)) if known and (deep or bands != 3) else []
    where = True if absent is None else ~absent
    labels = np.flatnonzero(counts)
    line_pixels, line_runs = _along_lines(mask)[:, labels].tolist()
    pixels = hashlib.sha256(str(image.shape).encode())
    pixels.update(np.ascontiguousarray(image).data)
    return Sample(
        height,
        width,
        bands,
        deep,
        rotation=image_header(name)[2] if os.path.isfile(name) else 1,
        labels=labels.tolist(),
        pixels=counts[labels].tolist(),
        digest=f"pixels:{pixels.hexdigest()[:24]}",
        likeness=likeness_of(image, absent),
        no_data=no_data if no_data is not None and math.isfinite(no_data) else None,
        known=known,
        mean=[float(band.mean(dtype=np.float64, where=where)) for band in measured],
        variance=[float(band.var(dtype=np.float64, where=where)) for band in measured],
        levels=(levels_of(image) or ()) if measured else (),
        line_pixels=line_pixels,
        line_runs=line_runs,
        traits=traits_of(image, mask, absent),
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


def levels_of(image: Image) -> tuple[float, float] | None:
    """How large an image's values are: its brightest, without hot pixels, and its mean.

    Zeros do not count, since they are the same in every unit. None if there is nothing else.
    """
    step = math.ceil(max(image.shape[:2]) / SAMPLED_SIDE)
    sizes = np.abs(image[::step, ::step].astype(np.float32))
    sizes = sizes[sizes > 0]
    return (
        (float(np.quantile(sizes, 0.999)), float(sizes.mean(dtype=float))) if sizes.size else None
    )
