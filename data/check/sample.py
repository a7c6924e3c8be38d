"""Loads one pair as training would, and keeps the few facts that the check needs."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.likeness import Likeness, likeness_of, reduced, shrink_factor
from leanseg.data.check.traits import Traits, fill_advice, traits_of
from leanseg.data.io.stored import image_header
from leanseg.data.io.windows import Thinned, histogram, is_held, windows_of
from leanseg.data.source import (
    BLOCK,
    IGNORE,
    Absent,
    Image,
    Mask,
    Source,
    Subset,
    Window,
    absent_in,
)
from leanseg.errors import UserError

LINES = 32  # rows, and as many columns, along which the widths of classes are measured
SAMPLED_SIDE, TILT_SIDE = 256, 64
# The halves of street and indoor scenes differ in 0.75 of their labels or more. Those of aerial,
# microscope and retinal images differ in 0.03 or less, and in light by at most 0.16 deviations.
UPRIGHT_SHARE, UPRIGHT_LIGHT = 0.1, 0.3


@dataclass(frozen=True)
class Sample:
    """What the check knows of a pair that it could read."""

    height: int
    width: int
    bands: int
    deep: bool  # more than 8 bits
    rotation: int  # the EXIF orientation; 1 is none
    labels: list[int]  # those present, IGNORE included
    pixels: list[int]  # of each label
    lines: NDArray[np.int64]  # 2 × labels: its pixels on the measured lines, and their runs
    tilt: NDArray[Any]  # by label and then for brightness: the upper half's, less the lower's
    digest: str  # of the image's pixels
    no_data: float | None  # the value that marks it in the file
    known: int  # pixels that have data
    mean: list[float]  # of those, by band; empty for 8-bit RGB, which has its weights' figures
    variance: list[float]
    levels: tuple[float, float] | None  # its peak and its mean value; None for 8-bit RGB too
    likeness: Likeness
    traits: Traits
    remark: str  # a warning about the pair, or ""


@dataclass(frozen=True)
class Split:
    """One split after the check: its source, and the facts of the pairs that could be read."""

    source: Source
    good: dict[int, Sample]  # by index

    def pixels(self) -> NDArray[np.int64]:
        """Counts each label's pixels in the good pairs."""
        return count_pixels(self.good.values())

    def images(self) -> Counter[int]:
        """Counts the good pairs that show each label."""
        return Counter(label for sample in self.good.values() for label in sample.labels)

    def sketch(self, index: int) -> str:
        """The pair's `Likeness.sketch`, or "" if it is bad."""
        return self.good[index].likeness.sketch() if index in self.good else ""

    def part(self, indices: Sequence[int]) -> "Split":
        good = {at: self.good[index] for at, index in enumerate(indices) if index in self.good}
        return Split(Subset(self.source, tuple(indices)), good)

    def without_bad(self) -> Source:
        is_whole = len(self.good) == len(self.source)
        return self.source if is_whole else Subset(self.source, tuple(self.good))


def inspect(source: Source, index: int, classes: int) -> Sample:
    """Reads a pair once: a large map block by block, and any other whole."""
    name, (raster, labels) = source.name(index), source.open(index)
    height, width, bands = raster.shape
    if labels.shape != (height, width):
        raise UserError(
            f"{name}: the image is {width}×{height} but its mask is "
            f"{labels.shape[1]}×{labels.shape[0]}. Export both at one size."
        )
    counts, lines, known = np.zeros(256, np.int64), np.zeros((2, 256), np.int64), 0
    digest, parts = hashlib.sha256(str(raster.shape).encode()), []
    overview = None if is_held(raster) else _Overview(raster.shape)
    for window in windows_of(raster):
        image, absent, mask = raster[window], absent_in(raster, window), labels[window]
        counts += histogram(mask)
        lines += _along_lines(mask)
        digest.update(np.ascontiguousarray(image).data)
        count = mask.size - (0 if absent is None else int(np.count_nonzero(absent)))
        known += count
        if count and (image.dtype != np.uint8 or bands != 3):
            planes = (p.copy() if absent is None else p[~absent] for p in np.moveaxis(image, 2, 0))
            each = [(plane.mean(dtype=np.float64), plane.var(dtype=np.float64)) for plane in planes]
            parts.append((count, [mean for mean, _ in each], [variance for _, variance in each]))
        if overview:
            overview.add(window, image, mask, absent)
    if len(unknown := np.flatnonzero(counts[classes:IGNORE])):
        raise UserError(
            f"{name}: its mask has the value {unknown[0] + classes}, but the classes go from 0 to "
            f"{classes - 1}. Correct the mask."
        )
    averaged, image, mask, absent = overview.arrays() if overview else (image, image, mask, absent)
    traits = traits_of(image, mask, absent)
    if abs(fill := traits.fill or 0) > 1e30:
        raise UserError(f"{name}: holds {fill:g}, which no network can take. {fill_advice(fill)}")
    mean, variance = pooled(parts) if parts else ([], [])
    present, no_data = np.flatnonzero(counts), getattr(raster, "no_data", None)
    return Sample(
        height,
        width,
        bands,
        deep=image.dtype != np.uint8,
        rotation=image_header(name)[2] if os.path.isfile(name) else 1,
        labels=present.tolist(),
        pixels=counts[present].tolist(),
        lines=lines[:, present],
        tilt=_tilt(image, mask, present),
        digest=f"pixels:{digest.hexdigest()[:24]}",
        no_data=no_data if no_data is not None and math.isfinite(no_data) else None,
        known=known,
        mean=mean,
        variance=variance,
        levels=levels_of(image) if parts else None,
        likeness=likeness_of(averaged, absent),
        traits=traits,
        remark=source.remark(index),
    )


class _Overview:
    """A large map at a size that can be held, put together from its blocks."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._step = min(shrink_factor(shape), BLOCK)
        self._parts = [Thinned(shape, self._step) for _ in range(4)]

    def add(self, window: Window, image: Image, mask: Mask, absent: Absent) -> None:
        absent = np.zeros(mask.shape, bool) if absent is None else absent
        for part, values in zip(self._parts, (image[..., :3], image, mask, absent), strict=True):
            part.write(window, values)
        # Overlapping maps are recognised by averages, which do not depend on where a map starts.
        at = tuple(slice(span.start // self._step, span.stop // self._step) for span in window)
        self._parts[0].values[at] = np.atleast_3d(reduced(image[..., :3], self._step))

    def arrays(self) -> tuple[Image, Image, Mask, Absent]:
        """The image averaged. Then every nth line of the image, its mask and its no-data mask."""
        averaged, image, mask, absent = (part.values for part in self._parts)
        return averaged, image, mask, absent if absent.any() else None


def pooled(parts: Sequence[tuple[int, Any, Any]]) -> tuple[list[float], list[float]]:
    """Computes each band's mean and variance from the pixels, means and variances of parts."""
    weights, means, variances = (np.array(each, np.float64) for each in zip(*parts, strict=True))
    mean = np.average(means, 0, weights)
    return mean.tolist(), np.average(variances + (means - mean) ** 2, 0, weights).tolist()


def count_pixels(samples: Iterable[Sample]) -> NDArray[np.int64]:
    """Sums the pixels of each label, from 0 to 255."""
    counts = np.zeros(256, np.int64)
    for sample in samples:
        counts[sample.labels] += sample.pixels
    return counts


def class_widths(samples: Iterable[Sample]) -> NDArray[Any]:
    """Each label's mean run of pixels along rows and columns, or 0 if no measured line has it."""
    totals = np.zeros((2, 256))
    for sample in samples:
        totals[:, sample.labels] += sample.lines
    return np.asarray(totals[0] / np.maximum(totals[1], 1))


def are_upright(samples: Sequence[Sample]) -> bool:
    """Whether the images have an "up": on the whole, their halves differ in classes or in light."""
    mean, square = np.zeros((2, 257))
    for sample in samples:
        mean[[*sample.labels, -1]] += sample.tilt / len(samples)
        square[[*sample.labels, -1]] += sample.tilt**2 / len(samples)
    error = np.sqrt(np.maximum(square - mean**2, 0) / len(samples))
    sure = np.maximum(np.abs(mean) - 2 * error, 0)  # a few images' halves differ by chance too
    return bool(sure[:-1].sum() / 2 > UPRIGHT_SHARE or sure[-1] > UPRIGHT_LIGHT)


def _tilt(image: Image, mask: Mask, labels: NDArray[np.intp]) -> NDArray[Any]:
    """Compares the halves: in each label's share, and in brightness over its standard deviation."""
    step = math.ceil(max(mask.shape) / TILT_SIDE)
    grey, mask = image[::step, ::step].mean(2, dtype=np.float64), mask[::step, ::step]
    half = max(1, len(mask) // 2)
    shares = (histogram(mask[:half]) - histogram(mask[-half:])) / mask[:half].size
    return np.append(shares[labels], (grey[:half] - grey[-half:]).mean() / (grey.std() or 1))


def levels_of(image: Image) -> tuple[float, float] | None:
    """Measures how large an image's values are: its brightest, without hot pixels, and its mean.

    Zeros do not count, since they are the same in every unit. None if there is nothing else.
    """
    step = math.ceil(max(image.shape[:2]) / SAMPLED_SIDE)
    sizes = np.abs(image[::step, ::step].astype(np.float32))
    if not (sizes := sizes[sizes > 0]).size:
        return None
    return float(np.quantile(sizes, 0.999)), float(sizes.mean(dtype=float))


def _along_lines(mask: Mask) -> NDArray[np.int64]:
    """Counts each label's pixels on a few rows and columns, and the runs that those form."""
    counts = np.zeros((2, 256), np.int64)
    gap = -(-max(mask.shape) // LINES)  # the same both ways, so that both count alike
    for plane in (mask, mask.T):
        lines = plane[(len(plane) - 1) % gap // 2 :: gap]
        starts = np.concatenate([lines[:, 0], lines[:, 1:][lines[:, 1:] != lines[:, :-1]]])
        counts += [histogram(lines), histogram(starts[None])]
    return counts
