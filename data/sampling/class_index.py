"""Which images show which classes: the index behind class-uniform sampling."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from leanseg.cache import cache_folder
from leanseg.data.io.cache_files import digest, locked, read_array, write_array
from leanseg.data.io.windows import histogram
from leanseg.data.source import IGNORE, Source


def images_by_class(source: Source) -> dict[int, NDArray[np.intp]]:
    """For each class that occurs, the indices of its images. Cached until a file changes."""
    if labels := getattr(source, "labels", None):  # a data set from Python, as the check saw it
        present = np.stack([np.bincount(row, minlength=IGNORE)[:IGNORE] > 0 for row in labels])
    else:
        present = _cached_scan(source)
    return {int(c): np.flatnonzero(present[:, c]) for c in np.flatnonzero(present.any(axis=0))}


def _cached_scan(source: Source) -> NDArray[np.bool_]:
    key = digest(source.name(i) + source.fingerprint(i) for i in range(len(source)))
    path = cache_folder("class-index") / f"{key}.npy"
    with locked(path):
        present = read_array(path)
        if present is None or present.shape != (len(source), IGNORE):
            present = _scan(source)
            write_array(path, present)
    return present


def _scan(source: Source) -> NDArray[np.bool_]:
    """Images × class ids."""

    def classes_in(index: int) -> NDArray[np.bool_]:
        return histogram(source.load_mask(index))[:IGNORE] > 0

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:  # decoders release the GIL
        rows = pool.map(classes_in, range(len(source)))
        bar = tqdm(rows, "Indexing classes", len(source), leave=False, disable=None, unit="mask")
        return np.stack(list(bar))
