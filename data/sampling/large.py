"""Opens a pair for cropping. From a large map and its mask, only the crop's window is read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.cache import cache_folder
from leanseg.data.io.cache_files import digest, locked, read_array, write_array, write_whole
from leanseg.data.io.stored import is_large_map, open_stored
from leanseg.data.io.windows import Windowed, histogram
from leanseg.data.source import EVERYTHING, Mask, Raster, Source

TILE = 512
DRAWN = 8 * TILE  # the width that is drawn at a time, since each window of polygons has its cost


@dataclass(frozen=True)
class OpenPair:
    image: Raster
    mask: Raster  # height × width × 1
    row_counts: NDArray[Any] | None  # height × 256: the pixels of each label, for a large mask


def is_large(source: Source, index: int) -> bool:
    """Whether a sample is a map that is read by window, and never whole."""
    name = source.name(index)
    return os.path.isfile(name) and not source.is_scaled() and is_large_map(Path(name))


def open_pair(source: Source, index: int, *, tells_absent: bool = False) -> OpenPair:
    """Opens a pair. Without `tells_absent`, a small one may come from the decoded cache."""
    if not is_large(source, index):
        image, mask = source.open(index) if tells_absent else source.load(index)
        return OpenPair(image, mask[EVERYTHING][..., None], None)
    image, mask = source.open(index)
    path = cache_folder("masks") / f"{digest([source.name(index), source.fingerprint(index)])}.tif"
    rows = path.with_suffix(".npy")  # written last
    if not (rows.exists() and path.exists()):
        with locked(path):
            if not (rows.exists() and path.exists()):
                _store(mask, path, rows)
    if (counts := read_array(rows)) is None or not path.exists():  # the cache is full
        return OpenPair(image, Windowed((*mask.shape, 1), lambda at: mask[at][..., None]), None)
    return OpenPair(image, open_stored(path).pixels, counts)


def _store(mask: Raster, path: Path, rows: Path) -> None:
    """Keeps labels of any format as class ids in compressed tiles, so that they are drawn once."""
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
