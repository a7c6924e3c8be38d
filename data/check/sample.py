"""Loads one pair as training would, and keeps the few facts that the check needs."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.likeness import WORKING_SIDE, Likeness, likeness_of, sketch
from leanseg.data.check.traits import fill_advice, traits_of
from leanseg.data.io.stored import image_header
from leanseg.data.io.windows import Thinned, histogram, is_held, windows_of
from leanseg.data.source import BLOCK, IGNORE, Absent, Image, Mask, Source, Window, absent_in
from leanseg.errors import UserError

LINES = 32  # rows, and as many columns, along which the widths of classes are measured
SAMPLED_SIDE = 256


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
    remark: str  # a warning about the pair, or ""

    @property
    def sketch(self) -> str:
        return sketch(Likeness(*self.likeness))


def inspect(source: Source, index: int, classes: int) -> Sample:
    """Reads a pair once: a large map block by block, and any other whole."""
    name, (raster, labels) = source.name(index), source.open(index)
    height, width, bands = raster.shape
    if labels.shape != (height, width):
        raise UserError(
            f"{name}: the image is {width}×{height} but its mask is "
            f"{labels.shape[1]}×{labels.shape[0]}. Export both at one size."
        )
    counts, lines = np.zeros(256, np.int64), np.zeros((2, 256), np.int64)
    digest, moments = hashlib.sha256(str(raster.shape).encode()), []
    overview = None if is_held(raster) else _Overview(height, width)
    for window in windows_of(raster):
        image, absent, mask = raster[window], absent_in(raster, window), labels[window]
        counts += histogram(mask)
        lines += _along_lines(mask)
        digest.update(np.ascontiguousarray(image).data)
        known = mask.size - (0 if absent is None else int(np.count_nonzero(absent)))
        is_measured = known and (image.dtype != np.uint8 or bands != 3)
        planes = np.moveaxis(image, 2, 0) if is_measured else ()
        values = (plane.copy() if absent is None else plane[~absent] for plane in planes)
        each = [(one.mean(dtype=np.float64), one.var(dtype=np.float64)) for one in values]
        moments.append((known, [mean for mean, _ in each], [variance for _, variance in each]))
        if overview:
            overview.add(window, image, mask, absent)
    if len(unknown := np.flatnonzero(counts[classes:IGNORE])):
        raise UserError(
            f"{name}: its mask has the value {unknown[0] + classes}, but the classes go from 0 to "
            f"{classes - 1}. Correct the mask."
        )
    likeness = overview.likeness() if overview else likeness_of(image, absent)
    image, mask, absent = overview.thinned() if overview else (image, mask, absent)
    traits = traits_of(image, mask, absent)
    if abs(fill := traits.get("fill") or 0) > 1e30:
        raise UserError(f"{name}: holds {fill:g}, which no network can take. {fill_advice(fill)}")
    mean, variance = pooled([one for one in moments if one[1]])
    present, no_data = np.flatnonzero(counts), getattr(raster, "no_data", None)
    return Sample(
        height,
        width,
        bands,
        deep=image.dtype != np.uint8,
        rotation=image_header(name)[2] if os.path.isfile(name) else 1,
        labels=present.tolist(),
        pixels=counts[present].tolist(),
        digest=f"pixels:{digest.hexdigest()[:24]}",
        likeness=likeness,
        no_data=no_data if no_data is not None and math.isfinite(no_data) else None,
        known=sum(one[0] for one in moments),
        mean=mean,
        variance=variance,
        levels=(levels_of(image) or ()) if mean else (),
        line_pixels=lines[0, present].tolist(),
        line_runs=lines[1, present].tolist(),
        traits=traits,
        remark=source.remark(index),
    )


def pooled(parts: Sequence[tuple[int, Any, Any]]) -> tuple[list[float], list[float]]:
    """Each band's mean and variance, from the pixels, means and variances of several parts."""
    if not parts:
        return [], []
    weights, means, variances = (np.array(each, np.float64) for each in zip(*parts, strict=True))
    mean = np.average(means, 0, weights)
    return mean.tolist(), np.average(variances + (means - mean) ** 2, 0, weights).tolist()


class _Overview:
    """A large map at a size that can be held, put together from its blocks."""

    def __init__(self, height: int, width: int) -> None:
        halvings = max(0, math.ceil(math.log2(max(height, width) / WORKING_SIDE)))
        self._step = min(2**halvings, BLOCK)
        self._parts = [Thinned((height, width), self._step) for _ in range(4)]

    def add(self, window: Window, image: Image, mask: Mask, absent: Absent) -> None:
        absent = np.zeros(mask.shape, bool) if absent is None else absent
        for part, values in zip(self._parts, (image, mask, absent, image[..., :3]), strict=True):
            part.write(window, values)
        # Overlapping maps are recognised by averages, which do not depend on where a map starts.
        rows, columns = (
            slice(span.start // self._step, span.stop // self._step) for span in window
        )
        if (target := self._parts[3].values[rows, columns]).size:
            size, step = target.shape[1::-1], self._step
            whole = image[: size[1] * step, : size[0] * step, :3]
            target[:] = np.atleast_3d(cv2.resize(whole, size, interpolation=cv2.INTER_AREA))

    def likeness(self) -> Likeness:
        return likeness_of(self._parts[3].values, self.thinned()[2])

    def thinned(self) -> tuple[Image, Mask, Absent]:
        image, mask, absent, _ = (part.values for part in self._parts)
        return image, mask, absent if absent.any() else None


def _along_lines(mask: Mask) -> NDArray[np.int64]:
    """Pixels and runs, by label."""
    counts = np.zeros((2, 256), np.int64)
    gap = -(-max(mask.shape) // LINES)  # the same both ways, so that both count alike
    for plane in (mask, mask.T):
        lines = plane[(len(plane) - 1) % gap // 2 :: gap]
        starts = np.concatenate([lines[:, 0], lines[:, 1:][lines[:, 1:] != lines[:, :-1]]])
        counts += [histogram(lines), histogram(starts[None])]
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
