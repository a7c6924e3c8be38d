"""Turns a mask file's values or colours into class ids, and refuses those that have no class.

A "code" is a stored value, a grey level, or a colour packed into one number as 0xRRGGBB.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.custom.classes.table import OTHER
from leanseg.data.io.gdal import image_stamp
from leanseg.data.io.grids import on_grid
from leanseg.data.io.masks import NOISE, MaskReader, RawMask
from leanseg.data.io.rasters import ignoring
from leanseg.data.io.windows import Windowed, histogram, widened
from leanseg.data.source import IGNORE, Colour, Mask, Raster, Window
from leanseg.errors import UserError
from leanseg.wording import counted, some

BLEND = 5  # pixels that no blend between two classes is as wide as
GREY = 0x010101  # times a level, its packed colour
WHITE = 255 * GREY
_UNKNOWN = -1
_FORMS = {"stored": "{}", "grey": "grey {}", "colour": "#{:06x}"}


def pack(colour: Colour) -> int:
    return colour[0] << 16 | colour[1] << 8 | colour[2]


def unpack(code: int) -> Colour:
    return code >> 16, code >> 8 & 255, code & 255


def distances(codes: NDArray[Any], to: int, colours: bool) -> NDArray[Any]:
    """How many levels each code is from another. For colours, the largest gap in any channel."""
    codes = codes.astype(np.int64)
    if not colours:
        return np.asarray(np.abs(codes - to))
    gaps = [np.abs((codes >> shift & 255) - (to >> shift & 255)) for shift in (0, 8, 16)]
    return np.asarray(np.max(gaps, axis=0))


def packed(colours: NDArray[Any]) -> NDArray[Any]:
    """Packs an array of RGB colours into one number each."""
    red, green, blue = (colours[..., band].astype(np.int32) for band in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


def runs(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Run-length codes a mask: its distinct values, each run's place among them, and its length."""
    # Masks are long runs of one value, so this sorts thousands of numbers and not millions.
    flat = values.reshape(-1)
    starts = np.flatnonzero(np.concatenate(([True], flat[1:] != flat[:-1])))
    codes, places = np.unique(flat[starts], return_inverse=True)
    return codes, places, np.diff(starts, append=len(flat))


@dataclass(frozen=True)
class Legend:
    """The class id of each code in a set of mask files."""

    view: str  # what is read: "stored" values, "grey" levels or "colour", through any palette
    ids: dict[int, int]  # by value or packed colour
    tolerance: int = 0
    soft: bool = False  # edges are blends, by JPEG or by smoothing
    rest: int = _UNKNOWN  # the id of every other value
    advice: str = ""  # for an unknown value

    @cached_property
    def key(self) -> str:
        return sha256(repr(self).encode(errors="replace")).hexdigest()

    def sources(self) -> dict[str, int]:
        """The ids, by each code as an exact table writes it."""
        ids = {_FORMS[self.view].format(code): label for code, label in self.ids.items()}
        return ids if self.rest == _UNKNOWN else ids | {OTHER: self.rest}

    def apply(self, raw: RawMask, path: Path) -> Mask:
        """Turns the pixels of a mask file into class ids."""
        if raw.hidden is not None and raw.hidden.all():
            return np.full(raw.hidden.shape, IGNORE, np.uint8)
        values = packed(raw.values) if raw.values.ndim == 3 else raw.values
        if values.dtype == np.uint8:
            codes = np.flatnonzero(histogram(values))
        else:
            codes, places, lengths = runs(values)

        def spread(by_code: NDArray[Any]) -> Mask:
            if values.dtype != np.uint8:
                return np.repeat(by_code.astype(np.uint8)[places], lengths).reshape(values.shape)
            table = np.zeros(256, np.uint8)
            table[codes] = by_code
            return np.asarray(cv2.LUT(values, table))

        seen = self._view(codes.astype(np.int64), raw, path)
        ids, gaps = self._nearest(seen)
        if self.rest != _UNKNOWN:
            ids[gaps > 0], gaps[:] = self.rest, 0
        soft = self.soft or (raw.lossy and self.view == "colour")
        far = gaps > (max(NOISE, self.tolerance) if soft else self.tolerance)
        strays = spread(far) if far.any() else None
        # Blends form thin lines. A whole patch of an unknown value is a missing class.
        if strays is not None and (not soft or _erode(strays, BLEND, outside=0).any()):
            raise UserError(self._unknown_message(path, seen[far], int(np.count_nonzero(strays))))
        mask = spread(ids)
        if soft and len(self.ids) > 2:  # a blend of two classes may look like a third
            edges = cv2.dilate(mask, np.ones((3, 3), np.uint8)) != _erode(mask, 3, outside=255)
            mask[edges & (spread(gaps > self.tolerance) > 0)] = IGNORE
            mask[spread(far) > 0] = IGNORE
        return ignoring(mask, raw.hidden)

    def _view(self, codes: NDArray[Any], raw: RawMask, path: Path) -> NDArray[Any]:
        if raw.values.ndim == 2:
            if self.view == "stored" or (raw.palette is None and self.view == "grey"):
                return codes
            if raw.palette is None and not 0 <= codes[0] <= codes[-1] <= 255:
                raise UserError(f"{path}: holds values, and the other masks colours. Convert it.")
            codes = codes * GREY if raw.palette is None else packed(raw.palette)[codes]
        if self.view == "colour":
            return codes
        if self.rest == _UNKNOWN and not self.soft and (codes != (codes & 255) * GREY).any():
            raise UserError(
                f"{path}: holds colours, but the other masks hold values. Save it as they are. "
                "If their greys are colours too, pass data.mask_values=colours."
            )
        return distances(codes, 0, colours=True)  # the brightest channel

    def _nearest(self, codes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        if len(codes) <= len(self.ids) and self.ids.keys() >= set(codes.tolist()):
            return np.array([self.ids[code] for code in codes.tolist()]), np.zeros_like(codes)
        ids = np.full(len(codes), IGNORE, np.int64)
        gaps = np.full(len(codes), 2**40, np.int64)
        for code, label in self.ids.items():
            gap = distances(codes, code, self.view == "colour")
            ids[gap < gaps], gaps = label, np.minimum(gap, gaps)
        no_data = (codes < 0) & (gaps > 0)
        ids[no_data], gaps[no_data] = IGNORE, 0
        return ids, gaps

    def _unknown_message(self, path: Path, codes: NDArray[Any], pixels: int) -> str:
        listed = codes[:1000].tolist()
        if self.view == "colour":
            what = f"colour {some((f'#{code:06x} {unpack(code)}' for code in listed), 3)}"
        else:
            what = f"value {some(listed)}"
        blends = " If they are smoothed edges, pass data.soft_edges=true." * (len(codes) > 3)
        return f"{path}: unknown {what} in {counted(pixels, 'pixel')}. {self.advice}{blends}"


def _erode(values: Mask, side: int, outside: int) -> NDArray[Any]:
    kernel = np.ones((side, side), np.uint8)
    return cv2.erode(values, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(outside,))


@dataclass(frozen=True)
class MaskFile:
    """The labels of an image that has one mask."""

    file: Path
    legend: Legend

    def draw(self, height: int, width: int, image: Path) -> Raster:
        reader = MaskReader(self.file)

        def read(window: Window) -> Mask:
            wide, inner = widened(window, reader.shape, BLEND * (self.legend.soft or reader.lossy))
            return self.legend.apply(reader.read(wide), self.file)[inner]

        return on_grid(Windowed(reader.shape, read), self.file, image)

    def key(self) -> str:
        return f"{image_stamp(self.file)} {self.legend.key}"
