"""Images that are read a window at a time, and that know which of their pixels hold no data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io import images, samples
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.tiff_windows import StoredWindows, can_read_windows
from leanseg.data.source import IGNORE, Absent, Area, Image, Mask, Raster, Window, absent_in, blocks

TIFF_SUFFIXES = (".tif", ".tiff")
_MEANS: dict[str, NDArray[np.float32]] = {}  # by file, which training opens for each crop


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in TIFF_SUFFIXES and images.is_tiff(path)


def ignore_absent(mask: Mask, raster: Raster) -> Mask:
    """`mask` has the raster's size. It is copied before it is changed."""
    result = mask
    for window in blocks(raster.shape) if hasattr(raster, "absent") else ():
        if (absent := absent_in(raster, window)) is not None:
            result = mask.copy() if result is mask else result
            result[window][absent] = IGNORE
    return result


@contextmanager
def open_raster(
    path: Path | str,
    bands: int | None,
    chosen: Sequence[int] | None = None,
    no_data: float | None = None,
) -> Iterator[Raster]:
    """The pixels of `read_image`, or with `chosen` those of `read_bands`.

    `no_data` is the value that marks it in a file that has no tag for that.
    """
    path = Path(path)
    with ExitStack() as stack:
        with images.reading(path):
            tiff = stack.enter_context(tifffile.TiffFile(path)) if _is_tiff(path) else None
            raster: Raster
            if tiff and not samples.needs_libtiff(tiff.pages.first):
                raster = TiffRaster(path, tiff, bands, chosen, no_data)
            else:
                pixels = (
                    images.read_bands(path, chosen) if chosen else images.read_image(path, bands)
                )
                raster = pixels if no_data is None else with_gaps(pixels, no_data)
        yield raster


def with_gaps(pixels: Image, no_data: float | None) -> Raster:
    """An image in memory, with NaN and the no-data value treated as those of a TIFF are."""
    is_deep = pixels.dtype != np.uint8
    if no_data is None and (not is_deep or np.isfinite(pixels).all()):
        return pixels
    missing = np.isnan(pixels) | (pixels == no_data)
    if is_deep:
        pixels = images.fill_gaps(np.where(missing, np.float32("nan"), pixels))
    return Gapped(pixels, missing.all(axis=2))


class Gapped:
    """An image in memory, with the pixels that had no data before they were filled."""

    def __init__(self, pixels: Image, absent: NDArray[np.bool_]) -> None:
        self._pixels, self._absent, self.shape = pixels, absent, pixels.shape

    def __getitem__(self, window: Window) -> Image:
        return self._pixels[window]

    def absent(self, window: Window) -> Absent:
        return self._absent[window] if self._absent[window].any() else None


class Cropped:
    """An area of another raster."""

    def __init__(self, whole: Raster, area: Area) -> None:
        self._whole, self._area, self.no_data = whole, area, getattr(whole, "no_data", None)
        self.shape = (area.bottom - area.top, area.right - area.left, whole.shape[2])

    def __getitem__(self, window: Window) -> Image:
        return np.ascontiguousarray(self._whole[self._in_whole(window)])

    def absent(self, window: Window) -> Absent:
        return absent_in(self._whole, self._in_whole(window))

    def _in_whole(self, window: Window) -> Window:
        rows, columns = (range(self._area[i], self._area[i + 2])[window[i]] for i in (0, 1))
        return slice(rows.start, rows.stop), slice(columns.start, columns.stop)


class TiffRaster:
    """A pixel is absent if all its bands are NaN or the no-data value, or if alpha or GDAL's
    mask hides it. A stack of pages, or a file with a rotation tag, is held whole.
    """

    def __init__(
        self,
        path: Path,
        tiff: tifffile.TiffFile,
        bands: int | None,
        chosen: Sequence[int] | None,
        no_data: float | None,
    ) -> None:
        self._path, self._page, self._bands, self._chosen = path, tiff.pages.first, bands, chosen
        self._stored: Raster
        self._mask: Raster | None = None
        if can_read_windows(tiff):
            self._stored = StoredWindows(path, self._page)
            for page in tiff.pages:
                if isinstance(page, tifffile.TiffPage) and _masks(page, self._page):
                    self._mask = StoredWindows(path, page)
        else:
            self._stored = images.tiff_pixels(path, tiff)
        self.no_data = no_data if (tagged := images.no_data_value(self._page)) is None else tagged
        corner, alpha = self._colours((slice(0, 1), slice(0, 1)))
        last = corner.shape[2]
        self._drops_last = alpha and (last not in chosen if chosen else last != bands)
        if self._drops_last and not bands and not chosen:
            self._drops_last = self._last_is_alpha
        self.shape = (*self._stored.shape[:2], self._selected(corner).shape[2])
        self._has_floats = corner.dtype.kind == "f"

    def __getitem__(self, window: Window) -> Image:
        with images.reading(self._path):
            pixels = self._selected(self._colours(window)[0])
            if self._has_floats and not (known := np.isfinite(pixels)).all():
                key = f"{stamp(self._path)} {self._chosen} {self.shape} {self.no_data}"
                if key not in _MEANS:
                    _MEANS[key] = self._band_means()
                pixels = np.where(known, pixels, _MEANS[key])
        return pixels

    def absent(self, window: Window) -> Absent:
        found: list[NDArray[np.bool_]] = []
        with images.reading(self._path):
            if self._mask:
                found.append(self._mask[window][..., 0] == 0)
            if self._drops_last and self._last_is_alpha:
                found.append(self._stored[window][..., -1] == 0)
            if self.no_data is not None or self._has_floats:
                stored = self._stored[window]
                stored = stored[..., :-1] if self._drops_last else stored
                if self._chosen and max(self._chosen) <= stored.shape[2]:
                    stored = stored[..., [band - 1 for band in self._chosen]]
                missing = stored != stored
                if self.no_data is not None:
                    with np.errstate(over="ignore"):
                        missing |= stored == self.no_data
                found.append(missing.all(axis=2))
        absent = np.any(found, axis=0)
        return absent if absent.any() else None

    @cached_property
    def _last_is_alpha(self) -> bool:
        """GDAL and tifffile call any fourth band alpha, near infrared included."""
        lasts = (self._colours(window)[0][..., -1] for window in blocks(self._stored.shape))
        return all(map(images.is_opaque_or_clear, lasts))

    def _band_means(self) -> NDArray[np.float32]:
        sums, counts = np.zeros((2, self.shape[2]))
        for window in blocks(self.shape):
            pixels = self._selected(self._colours(window)[0])
            known = np.isfinite(pixels)
            sums += pixels.sum(axis=(0, 1), dtype=np.float64, where=known)
            counts += known.sum(axis=(0, 1))
        return np.asarray(sums / np.maximum(counts, 1), np.float32)

    def _colours(self, window: Window) -> tuple[NDArray[Any], bool]:
        return images.tiff_values(
            self._path, self._page, np.array(self._stored[window]), self.no_data
        )

    def _selected(self, pixels: NDArray[Any]) -> Image:
        if self._chosen:
            return images.with_bands(pixels, self._chosen, self._path, fill=False)
        return images.as_image(pixels, self._drops_last, self._bands, self._path, fill=False)


def _masks(page: tifffile.TiffPage, image: tifffile.TiffPage) -> bool:
    sizes = {(one.imagelength, one.imagewidth) for one in (page, image)}
    return page.is_mask and len(sizes) == 1
