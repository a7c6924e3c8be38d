"""Opens a pair for cropping. From a large map and its mask, only the crop's window is read."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.cache import cache_folder
from leanseg.data.io.cache_files import digest, locked, read_array, write_array, write_whole
from leanseg.data.io.stored import is_large_map, open_stored
from leanseg.data.io.windows import Windowed, histogram
from leanseg.data.source import Mask, Raster, Source

TILE = 512
DRAWN = 8 * TILE  # the width that is drawn at a time, since each window of polygons has its cost


class OpenPair(NamedTuple):
    """An image and its mask, ready to give windows."""

    image: Raster
    mask: Raster
    row_counts: NDArray[Any] | None = None  # height × 256: a large mask's pixels by label


def is_large(source: Source, index: int) -> bool:
    """Whether a sample is a map that is read by window, and never whole."""
    name = source.name(index)
    return os.path.isfile(name) and not source.is_scaled() and is_large_map(Path(name))


def open_pair(source: Source, index: int) -> OpenPair:
    """Opens a pair. A small one may come from the decoded cache."""
    if not is_large(source, index):
        pixels, labels = source.load(index)
        return OpenPair(pixels, labels)
    image, mask = source.open(index)
    path = cache_folder("masks") / f"{digest([source.name(index), source.fingerprint(index)])}.tif"
    rows = path.with_suffix(".npy")  # written last
    if not (rows.exists() and path.exists()):
        with locked(path):
            if not (rows.exists() and path.exists()):
                _store(mask, path, rows)
    if (counts := read_array(rows)) is None or not path.exists():  # the cache is full
        return OpenPair(image, mask)
    stored = open_stored(path).pixels
    return OpenPair(image, Windowed(mask.shape, lambda at: stored[at][..., 0]), counts)


def _store(mask: Raster, path: Path, rows: Path) -> None:
    """Caches a large mask as a tiled TIFF of class ids, so that polygons are drawn only once."""
    counts = np.zeros((mask.shape[0], 256), np.uint32)

    def tiles() -> Iterator[Mask]:
        height, width = mask.shape
        for top, left in product(range(0, height, TILE), range(0, width, DRAWN)):
            part = mask[top : top + TILE, left : left + DRAWN]
            for label in np.flatnonzero(histogram(part)):
                counts[top : top + TILE, label] += (part == label).sum(axis=1, dtype=np.uint32)
            yield from np.split(part, range(TILE, part.shape[1], TILE), axis=1)

    form: Any = {"shape": mask.shape, "dtype": "uint8", "tile": (TILE, TILE), "compression": "zlib"}
    if write_whole(path, lambda file: tifffile.imwrite(file, tiles(), **form)):
        write_array(rows, counts)
