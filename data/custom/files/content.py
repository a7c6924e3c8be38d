"""Tells labels from pictures by their pixels, where names do not."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.custom.files.tree import File
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.masks import read_mask
from leanseg.errors import UserError

LONGEST = 2048  # a larger file is thinned to this
MASK_SUFFIXES = {".npy", *IMAGE_SUFFIXES}


def are_labels(files: list[File]) -> bool:
    with suppress(UserError):  # fractions, many bands or damage
        return all(looks_like_labels(grey_levels(file)) for file in sample(files))
    return False


def far_flatter(files: list[File]) -> str | None:
    """The suffix of the file with far fewer values than the other, as a mask has."""
    counts = {file.suffix: 2**16 for file in files}
    for file in files:
        with suppress(UserError):  # fractions, or many bands
            counts[file.suffix] = len(np.unique(grey_levels(file)))
    least = min(counts, key=counts.__getitem__)
    return least if max(counts.values()) > max(16, 2 * counts[least]) else None


def sample(files: list[File]) -> list[File]:
    """A few of the larger files, since the masks of a rare class are mostly empty."""
    spread = [file for file in files[:: 1 + len(files) // 200] if file.path.exists()]
    return sorted(spread, key=lambda file: -file.path.stat().st_size)[:3]


def grey_levels(file: File) -> NDArray[Any]:
    """A file's values, or the brightness of its colours."""
    values = read_mask(file.path, longest=LONGEST).values
    return values.astype(np.int64) if values.ndim == 2 else values @ np.array([77, 150, 29]) >> 8


def looks_like_labels(levels: NDArray[Any]) -> bool:
    """Whether the pixels have few values, or flat regions of a few values, as a JPEG mask has."""
    values, counts = np.unique(levels, return_counts=True)
    if np.mean(levels[1:] == levels[:-1]) < 0.5:
        return len(values) <= 8
    # A dark photo or a sparse depth map is flat too, but has many values where it stands out.
    marked = np.sort(counts[8 * abs(values - values[counts.argmax()]) > np.ptp(values)])
    return len(values) <= 32 or bool(3 * marked[-8:].sum() > 2 * marked.sum())


def same_regions(levels: NDArray[Any], mask: File) -> bool:
    """Whether the pixels are a copy of the mask, in any values or colours."""
    if mask.suffix not in MASK_SUFFIXES or (own := grey_levels(mask)).shape != levels.shape:
        return False
    return len({len(np.unique(one)) for one in (own, levels, own * 2**32 + levels)}) == 1
