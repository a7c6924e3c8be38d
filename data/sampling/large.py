"""Opens a pair for cropping. From a large TIFF and its mask, only the crop's window is read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.cache import cache_folder
from leanseg.data.check.sample import histogram
from leanseg.data.io.cache_files import digest, locked, read_array, write_array, write_whole
from leanseg.data.io.images import reading
from leanseg.data.io.rasters import TIFF_SUFFIXES
from leanseg.data.io.tiff_windows import StoredWindows, can_read_windows
from leanseg.data.source import Raster, Source

LARGE_PIXELS = 1 << 22
TILE = (256, 256)


@dataclass(frozen=True)
class OpenPair:
    image: Raster
    mask: Raster  # height × width × 1
    row_counts: NDArray[Any] | None  # height × 256: the pixels of each label, for a large mask


def is_large(source: Source, index: int) -> bool:
    path = Path(source.name(index))
    if path.suffix.lower() not in TIFF_SUFFIXES or source.is_scaled():
        return False
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.imagelength * page.imagewidth > LARGE_PIXELS and can_read_windows(tiff)
    except (OSError, ValueError, IndexError):  # loading it whole will say what is wrong
        return False


@contextmanager
def open_pair(source: Source, index: int, *, tells_absent: bool = False) -> Iterator[OpenPair]:
    """Opens a pair. Without `tells_absent`, a small one may come from the decoded cache."""
    with ExitStack() as stack:
        if is_large(source, index) and (cached := _cached_mask(source, index)):
            path, counts = cached
            with reading(path):
                tiles = StoredWindows(
                    path, stack.enter_context(tifffile.TiffFile(path)).pages.first
                )
            yield OpenPair(stack.enter_context(source.open(index))[0], tiles, counts)
            return
        if tells_absent:
            image, draw = stack.enter_context(source.open(index))
            mask = draw()
        else:
            image, mask = source.load(index)
        yield OpenPair(image, mask[..., None], None)


def _cached_mask(source: Source, index: int) -> tuple[Path, NDArray[Any]] | None:
    """Labels of any format, as class ids in compressed tiles. They are drawn once."""
    path = cache_folder("masks") / f"{digest([source.name(index), source.fingerprint(index)])}.tif"
    rows = path.with_suffix(".npy")  # written last
    if not (rows.exists() and path.exists()):
        with locked(path):
            if not (rows.exists() and path.exists()):
                mask = source.load_mask(index)
                counts = np.array([histogram(row[None]) for row in mask], np.uint32)
                if write_whole(
                    path, lambda file: tifffile.imwrite(file, mask, tile=TILE, compression="zlib")
                ):
                    write_array(rows, counts)
    found = read_array(rows)
    return None if found is None or not path.exists() else (path, found)
