"""Turns a file's stored pixels into the image that a network gets, and finds its no-data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.io.images import Stored
from leanseg.data.io.stored import open_stored
from leanseg.data.io.windows import LARGE_PIXELS, Windowed, bounded, windows_of
from leanseg.data.source import EVERYTHING, IGNORE, Absent, Image, Mask, Raster, Window
from leanseg.errors import UserError


def open_raster(
    path: Path | str,
    bands: int | None = None,
    chosen: Sequence[int] | None = None,
    no_data: float | None = None,
) -> Raster:
    """Opens an image file, as `as_raster` describes."""
    return as_raster(open_stored(Path(path)), path, bands, chosen, no_data)


def read_image(path: Path | str, bands: int | None = None) -> Image:
    return open_raster(path, bands)[EVERYTHING]


def as_raster(
    stored: Stored,
    name: Path | str,
    bands: int | None = None,
    chosen: Sequence[int] | None = None,
    no_data: float | None = None,
) -> Raster:
    """Converts stored pixels to height × width × bands: uint8, or float32 if they are deeper.

    8-bit grey, palette and CMYK become RGB, and alpha is dropped. `bands` is what the caller
    expects, if it knows: it settles whether grey is repeated and alpha is kept, and any other
    number is an error. `chosen` picks bands instead, counted from 1. `no_data` marks pixels without
    data, besides those that the file marks. In a deeper image they take their band's mean.
    """
    raster = _Image(_as_grey_or_rgb(stored, name), name, bands, chosen, no_data)
    is_plain = isinstance(stored.pixels, np.ndarray) and raster.no_data is None
    return raster[EVERYTHING] if is_plain and raster.absent(EVERYTHING) is None else raster


def is_no_data(pixels: Any, mark: float) -> Any:
    """Compares an array or a tensor with a no-data value.

    Files give the largest float with few digits, so all values near it are one, as for GDAL.
    """
    return pixels == mark if abs(mark) < 1e38 else pixels > 1e38 if mark > 0 else pixels < -1e38


def ignoring(mask: Mask, absent: Absent) -> Mask:
    """Gives the label IGNORE to the pixels that have no data."""
    return mask if absent is None else np.where(absent, np.uint8(IGNORE), mask)


class _Image:
    """A raster that picks a file's bands, and finds and fills its pixels without data."""

    def __init__(
        self,
        stored: Stored,
        name: Path | str,
        bands: int | None,
        chosen: Sequence[int] | None,
        no_data: float | None,
    ) -> None:
        self._stored, count = stored, stored.pixels.shape[2]
        self.no_data = stored.no_data if no_data is None and not stored.has_mask else no_data
        own = stored.no_data if stored.valid is None else None  # or GDAL's mask covers it
        self._marks = {m for m in (no_data, own) if m is not None}
        drops = stored.alpha and (count not in chosen if chosen else count != bands)
        self._hides = drops and stored.is_map and stored.once("alpha", lambda: _is_alpha(stored))
        if stored.is_map and not (bands or chosen):
            drops = self._hides
        self._picks = _picks(name, count - drops, stored.bits <= 8, bands, chosen)
        self.shape = (*stored.pixels.shape[:2], len(self._picks))
        self._last: tuple[Window, Image, Absent] | None = None
        self._means: NDArray[np.float32] | None = None

    def __getitem__(self, window: Window) -> Image:
        pixels = self._read(window)[0]
        if pixels.dtype == np.uint8 or (known := np.isfinite(pixels)).all():
            return pixels
        if self._means is None:
            self._means = self._stored.once((*self._picks, self.no_data), self._band_means)
        return np.where(known, pixels, self._means)

    def absent(self, window: Window) -> Absent:
        may_lack = self._hides or self.no_data is not None or self._stored.valid is not None
        return self._read(window)[1] if may_lack or self._stored.bits > 8 else None

    def _read(self, window: Window) -> tuple[Image, Absent]:
        """Reads a window, with NaN in a deep image's gaps. Callers ask twice, so it is kept."""
        window = bounded(window, self.shape)
        if self._last and self._last[0] == window:
            return self._last[1:]
        raw = self._stored.pixels[window]
        pixels = raw if self._picks == list(range(raw.shape[2])) else raw.take(self._picks, axis=2)
        with np.errstate(over="ignore"):
            gaps = [is_no_data(pixels, mark) for mark in self._marks]
            gaps += [np.isnan(pixels)] if pixels.dtype.kind == "f" else []
            pixels = np.ascontiguousarray(pixels, np.uint8 if raw.dtype == np.uint8 else np.float32)
        gaps += [raw[..., -1:] == 0] if self._hides else []
        if self._stored.valid is not None:
            gaps.append(self._stored.valid[window].take(self._picks, axis=2, mode="clip") == 0)
        absent = None
        if gaps := [gap for gap in gaps if gap.any()]:
            missing = np.any(np.broadcast_arrays(*gaps), axis=0) if gaps[1:] else gaps[0]
            absent = np.logical_and.reduce(np.moveaxis(missing, 2, 0).copy())
            if pixels.dtype != np.uint8:
                pixels = np.where(missing, np.float32("nan"), pixels)
        self._last = window, pixels, absent if absent is not None and absent.any() else None
        return self._last[1:]

    def _band_means(self) -> NDArray[np.float32]:
        sums, counts = np.zeros((2, self.shape[2]))
        for window in windows_of(self._stored.pixels):
            pixels = self._read(window)[0]
            known = np.isfinite(pixels)
            sums += pixels.sum(axis=(0, 1), dtype=np.float64, where=known)
            counts += known.sum(axis=(0, 1))
        return np.asarray(sums / np.maximum(counts, 1), np.float32)


def _picks(
    name: Path | str, count: int, is_8_bit: bool, bands: int | None, chosen: Sequence[int] | None
) -> list[int]:
    """Chooses the stored band, counted from 0, for each band of the image."""
    if chosen and count == 1 and is_8_bit and max(chosen) <= 3:
        return [0] * len(chosen)  # a grey photograph among colour ones
    if chosen and max(chosen) > count:
        raise UserError(
            f"{name}: has {count} band{'s' * (count > 1)}, but data.bands={list(chosen)} needs "
            f"band {max(chosen)}. Bands count from 1, and each image needs all those named."
        )
    if chosen:
        return [band - 1 for band in chosen]
    if count == 1 and (bands == 3 or (bands is None and is_8_bit)):
        return [0] * 3
    if bands not in (None, count):
        raise UserError(
            f"{name}: has {count} bands where {bands} are expected. "
            "Use images with the same bands as the training images."
        )
    return list(range(count))


def _is_alpha(stored: Stored) -> bool:
    """Whether the last band is mostly opaque where it is not clear.

    GDAL and tifffile call any fourth band alpha, near infrared included.
    """
    if isinstance(stored.pixels, np.ndarray):  # a PNG, which has no other fourth band
        return True
    opaque = [255] if stored.bits <= 8 else [2**bits - 1 for bits in (1, *range(8, 33))]
    shown = full = 0
    for window in windows_of(stored.pixels):
        band = stored.pixels[window][..., -1]
        band = band[band > 0]  # which leaves out NaN too
        shown += band.size
        full += int((band == band.max()).sum()) if band.size and band.max() in opaque else 0
        if shown > LARGE_PIXELS:
            break
    return 2 * full >= shown


def _as_grey_or_rgb(stored: Stored, name: Path | str) -> Stored:
    """Converts palette, CMYK and white-is-zero pixels. Depths under 8 bits become 0 to 255."""
    (height, width, count), source = stored.pixels.shape, stored.pixels
    has_palette = stored.palette is not None and stored.colours == "rgb"
    if not (has_palette or stored.colours in ("inverted", "cmyk") or stored.bits < 8):
        return stored
    if has_palette and count > 1 + stored.alpha:
        raise UserError(f"{name}: is a stack of {count} palette images. Save each as a file.")
    top, grey = 2 ** max(stored.bits, 8) - 1, count - stored.alpha

    def show(window: Window) -> NDArray[Any]:
        raw = source[window]
        if has_palette and stored.palette is not None:
            return np.dstack([stored.palette[raw[..., 0], :3], raw[..., 1:].astype(np.uint8)])
        if stored.bits < 8:
            raw = np.rint(np.linspace(0, 255, 2**stored.bits)).astype(np.uint8)[raw]
        if stored.colours == "cmyk":
            paper = top - raw[..., :4].astype(np.float32)
            return np.asarray(np.rint(paper[..., :3] * paper[..., 3:] / top), raw.dtype)
        if stored.colours == "inverted" and raw.dtype.kind == "u":  # no other value means black
            return np.dstack([top - raw[..., :grey], raw[..., grey:]])
        return raw

    shape = height, width, count + 2 if has_palette else 3 if stored.colours == "cmyk" else count
    pixels = show(EVERYTHING) if isinstance(source, np.ndarray) else Windowed(shape, show)
    return replace(stored, pixels=pixels, bits=8 if has_palette else stored.bits, no_data=None)
