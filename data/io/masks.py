"""Reads mask files as they are stored. What their values mean is for the data set to say."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.io.gdal import place_of
from leanseg.data.io.images import Stored, from_array, reading, refuse_if_huge
from leanseg.data.io.stored import open_stored
from leanseg.data.io.windows import thinned
from leanseg.data.source import EVERYTHING, Absent, Window, blocks
from leanseg.errors import UserError

NO_DATA = -1  # what NaN in a mask is read as
NOISE = 40  # levels by which JPEG moves a pixel that is not on an edge
MOST_KINDS = 2**16  # of pixels, that are kept of a large mask with several bands
MULTI_LABEL = (
    "its channels overlap, so a pixel has several classes. That is multi-label data, which leanseg "
    "does not train. Give each pixel one class."
)


@dataclass(frozen=True)
class RawMask:
    """A mask's values as its file holds them, before they are given classes."""

    values: NDArray[Any]  # height × width integers, or height × width × 3 uint8 colours
    palette: NDArray[np.uint8] | None = None  # entries × 3, when the values index one
    lossy: bool = False  # compression has added noise to the values
    planes: int = 0  # how many the file has, if it has one for each class; the first is value 1
    no_data: int | None = None  # the value that its tag declares; it is still among the values
    hidden: Absent = None  # by GDAL's mask; their values mean nothing


def read_mask(path: Path | str, longest: int = 2**31) -> RawMask:
    """Reads a whole mask, or only every nth row and column if a side is over `longest`."""
    reader = MaskReader(Path(path))
    return reader.read(EVERYTHING, step=-(-max(reader.shape) // longest))


class MaskReader:
    """Reads windows of a mask, turned by its own rotation tag.

    Palette files keep their indices, and colour files that are all grey become one band.
    Transparent pixels are 0.
    """

    def __init__(self, path: Path) -> None:
        self.path, is_array = path, path.suffix.lower() == ".npy"
        self._stored = _open_array(path) if is_array else open_stored(path, is_mask=True)
        self.pixels, self.shape = self._stored.pixels, self._stored.pixels.shape[:2]
        self.lossy = self._stored.lossy

    def read(self, window: Window, step: int = 1) -> RawMask:
        stored = self._stored
        no_data = int(mark) if (mark := stored.no_data) is not None and mark % 1 == 0 else None
        values = _part(self.pixels, window, step)
        hidden = values[..., -1] == 0 if self._alpha_hides else np.zeros(values.shape[:2], bool)
        if stored.valid is not None and (stored.has_mask or no_data is None):
            hidden |= ~_part(stored.valid, window, step).any(axis=2)
        if is_hiding := hidden.any():  # what they hold must not make the file unreadable
            shown = 0 if hidden.all() else values[~hidden][0]
            values = np.where(hidden[..., None], shown, values)
        planes, bands = 0, values.shape[2]
        if bands == 1:
            values = values[..., 0]
        elif values.shape == self.pixels.shape:
            values, planes = self._merged(values)
        else:  # how bands are merged depends on all that the file holds, not only on this part
            kinds, size = self._kinds, values.shape[:2]
            row, planes = self._merged(np.concatenate([values.reshape(-1, bands), kinds])[None])
            values = row[0, : size[0] * size[1]].reshape(*size, *row.shape[2:])
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values) & (np.abs(values) < 2**31), values, NO_DATA)
            if (values != np.rint(values)).any():
                raise UserError(f"{self.path}: holds fractions, not class ids. Save whole numbers.")
            values = values.astype(np.int32)
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        palette = None if planes or values.ndim == 3 else _palette(stored, values)
        no_data, absent = None if planes else no_data, hidden if is_hiding else None
        return RawMask(values, palette, stored.lossy, planes, no_data, absent)

    @cached_property
    def _alpha_hides(self) -> bool:
        """Whether clear pixels lie outside a map's labels, whose background is opaque."""
        if not (self._stored.alpha and self._stored.is_map and place_of(self.path)):
            return False
        marks = self._kinds[self._kinds[:, -1] > 0, :-1].any(axis=1)
        return bool(marks.any() and not marks.all())

    @cached_property
    def _kinds(self) -> NDArray[Any]:
        """The distinct pixels of the whole file, as pixels × bands."""
        return self._stored.once("kinds", self._distinct_pixels)

    def _distinct_pixels(self) -> NDArray[Any]:
        found: list[NDArray[Any]] = []
        for window in blocks(self.shape):
            pixels = self.pixels[window].reshape(-1, self.pixels.shape[2])
            starts = np.concatenate([[True], (pixels[1:] != pixels[:-1]).any(axis=1)])
            every = np.unique(np.concatenate([*found, pixels[starts]]), axis=0)
            found = [every[:: len(every) // MOST_KINDS + 1]]
        return found[0]

    def _merged(self, values: NDArray[Any]) -> tuple[NDArray[Any], int]:
        """Merges bands into one value or colour. Also returns the number of class planes."""
        if self._has_planes(values):
            return _from_planes(self.path, values), values.shape[2]
        values = _merge_bands(self.path, values)
        if self._stored.lossy and values.ndim == 3:  # a JPEG may be grey apart from its noise
            red, green, blue = cv2.split(values)
            if max(cv2.absdiff(red, green).max(), cv2.absdiff(blue, green).max()) <= NOISE // 2:
                return green, 0
        return values, 0

    def _has_planes(self, values: NDArray[Any]) -> bool:
        """Whether each band is a class's own mask, and not a channel of a colour."""
        stored, bands = self._stored, values.shape[2]
        if bands == 3:  # ImageJ keeps colours on three pages
            is_bare = stored.colours == "unmarked" or (stored.is_map and values.max() == 1)
            return is_bare and _is_binary(values) and not _is_grey(values)
        if not stored.alpha:
            return True
        # Four one-hot planes are often saved as colour and alpha.
        colour, alpha = values[..., :3], values[..., -1]
        if bands != 4 or values.max() != 1:
            return False
        return not (colour.any() and (_is_grey(colour) or np.array_equal(colour.any(2), alpha)))


def _part(raster: Any, window: Window, step: int) -> NDArray[Any]:
    return np.asarray(raster[window]) if step == 1 else thinned(raster, step)


def _open_array(path: Path) -> Stored:
    with reading(path), path.open("rb") as file:
        if b"'|O'" in file.read(128):
            raise UserError(
                f"{path}: holds pickled objects, as Cellpose's _seg.npy does, and these are not "
                "opened. Save the masks as PNG, or as plain arrays."
            )
        values = np.squeeze(np.load(path, mmap_mode="r"))
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: holds {values.dtype} of shape {values.shape}, not a mask. "
            "Save height × width class ids, with a file for each slice of a volume."
        )
    first = values.ndim == 3 and values.shape[0] < values.shape[2]
    values = np.atleast_3d(np.moveaxis(values, 0, 2) if first else values)
    refuse_if_huge(path, *values.shape)
    is_rgb = values.shape[2] == 3 and not first and values.dtype.kind in "iu"
    if is_rgb and values.min() >= 0 and 1 < values.max() <= 255:
        return from_array(values.astype(np.uint8))
    return from_array(np.array(values), colours="unmarked")


def _palette(stored: Stored, values: NDArray[Any]) -> NDArray[np.uint8] | None:
    """The colours that the values show as. Clear ones are black, except 255: it means "ignore"."""
    if stored.palette is None:  # among masks of greys or colours, a bit's 1 is white
        return np.array([(0, 0, 0), (255, 255, 255)], np.uint8) if stored.bits == 1 else None
    palette, clear = stored.palette[:, :3].copy(), np.flatnonzero(stored.palette[:255, 3] == 0)
    if len(clear) and (is_clear := np.isin(values, clear)).any():
        paint = np.unique(values[~is_clear])
        if len(paint) == 1 and not palette[paint].any():  # black paint on a transparent layer
            palette[paint] = 255
        palette[clear] = 0
    return palette


def _is_binary(values: NDArray[Any]) -> bool:
    return bool(((values == 0) | (values == values.max())).all())


def _is_grey(values: NDArray[Any]) -> bool:
    bands = range(1, values.shape[2])
    return all(np.array_equal(values[..., 0], values[..., band]) for band in bands)


def _from_planes(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    """Turns one-hot planes into labels: the plane's number from 1, or 0 where none is set."""
    if not _is_binary(values) or (values.dtype.kind == "f" and values.max() % 1):
        raise UserError(
            f"{path}: has {values.shape[2]} planes that are not just on or off. Save one band of "
            "class ids, with a file for each slice of a volume."
        )
    covered = np.count_nonzero(values, axis=2)
    if covered.max() > 1:
        raise UserError(f"{path}: {MULTI_LABEL} If they are slices, save each as a file.")
    return np.asarray((values.argmax(axis=2) + 1) * covered, np.uint16)


def _merge_bands(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    """Applies and drops alpha. Returns one band if the mask is grey, and otherwise 8-bit RGB."""
    bands = values.shape[2]
    if bands in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
        if not values.any() and not alpha.all():  # black paint on a transparent layer
            return alpha
        if alpha.any() and values.any() and not values[alpha != 0].any():
            raise UserError(
                f"{path}: is black where it is opaque, so all that it marks is hidden. Save one "
                "band of class ids."
            )
        # With no opaque pixel, white is an empty layer. Other values are ids with alpha left at 0.
        if alpha.any() or (values == 255).all():
            values = values * (alpha != 0)[..., None]
    if _is_grey(values):
        return values[..., 0]
    if values.dtype == np.uint16:
        return np.asarray(values >> (8 if values.max() > 255 else 0), np.uint8)
    if values.dtype != np.uint8:
        raise UserError(f"{path}: a colour mask of type {values.dtype}. Save it with 8 bits.")
    return values
