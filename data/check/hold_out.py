"""Holds out validation images, or an area of one image, that show nothing that train shows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.check.related import MOST_LAG, Chosen, Relations
from leanseg.data.source import IGNORE, UNUSED, Area, Raster, blocks


def hold_out(
    relations: Relations,
    draws: NDArray[Any],
    pixels: NDArray[Any],
    share: float,
    fixed: NDArray[Any],
) -> NDArray[Any]:
    """Gives each image its split: train, val or unused.

    `draws` has a number from 0 to 1 for each image, and a group of related images goes to val if
    that of its first is below `share`. `pixels` is images × classes. `fixed` holds the splits that
    an earlier run or the user has settled, and "" for the images that are free.
    """
    groups, free = relations.groups(), fixed == ""
    splits = np.where(free, "train", fixed).astype(object)
    in_train, in_val = (np.isin(groups, groups[fixed == name]) for name in ("train", "val"))
    splits[free & in_val & ~in_train] = "val"
    if in_val.any():
        splits[free & in_train & relations.near(fixed == "val")] = UNUSED
    pool = free & ~in_train & ~in_val
    total = np.isin(splits, ("train", "val")).sum()
    sizes = np.bincount(groups[pool], minlength=len(groups))[groups]
    draws = draws[np.unique(groups, return_index=True)[1]][groups]
    if in_val.any() or not pool.any() or not share:
        splits[pool & (draws < share)] = "val"
        return splits
    # One video or one scene may be most of the data, and the other images would not stand for it.
    large = pool & (sizes > max(1, total / 2))
    if large.any() and (cut := _cut(relations, large, pixels, share)):
        splits[cut[0]], splits[cut[1]] = "val", UNUSED
        others = pool & ~large
        if others.sum() > large.sum() / 3:
            splits[others & (draws < share)] = "val"
        elif others.sum() <= large.sum() / 10 and _is_scene(relations, large):
            # These are probably tiles of the scene that were too plain to be placed in it.
            size = np.median(relations.sizes[large], axis=0)
            splits[others & (relations.sizes == size).all(axis=1)] = UNUSED
    elif (val := _whole_groups(groups, draws, pool & ~large, share, total)).any():
        splits[val] = "val"
    return splits


def _whole_groups(
    groups: NDArray[Any], draws: NDArray[Any], pool: Chosen, share: float, total: int
) -> Chosen:
    """Chooses whole groups for val, which come near to their share of the `total` images."""
    val, wanted = pool & (draws < share), share * total
    if wanted / 2 <= val.sum() <= wanted * 1.5 and (pool & ~val).any():
        return val
    # In a small set, chance may be far off. Groups that are too large come last.
    numbers, first, sizes = np.unique(groups[pool], return_index=True, return_counts=True)
    order = np.lexsort([draws[pool][first], np.where(sizes > wanted * 1.5, sizes, 0)])
    misses = np.abs(np.cumsum(sizes[order]) - round(wanted))
    misses = misses[:-1] if sizes.sum() == total else misses  # train needs one
    return pool & np.isin(groups, numbers[order[: misses.argmin() + 1]] if len(misses) else [])


def _cut(
    relations: Relations, members: Chosen, pixels: NDArray[Any], share: float
) -> tuple[Chosen, Chosen] | None:
    """Chooses one end of a video or a scene as val. Also returns the gap between it and train."""
    cuts: list[tuple[float, int, Chosen, Chosen]] = []
    for order in _ends(relations, members):
        # By units, since an image's copies go with it.
        first = np.sort(np.unique(relations.units[order], return_index=True)[1])
        taken = order[first[: max(1, round(share * len(first)))]]
        val = relations.with_units(np.isin(np.arange(len(members)), taken)) & members
        near = relations.near(val) & members
        # A gap that is wider than both val and a shot shows that all the frames are alike.
        is_narrow = _is_scene(relations, members) or near.sum() <= 2 * val.sum() + 4 * MOST_LAG
        if is_narrow and (train := members & ~near).sum() >= val.sum():
            imbalance = _imbalance(pixels[train].sum(axis=0), pixels[val].sum(axis=0))
            cuts.append((imbalance + near.sum() / members.sum(), len(cuts), val, near & ~val))
    return min(cuts)[2:] if cuts else None


def _is_scene(relations: Relations, members: Chosen) -> bool:
    """Whether the images are tiles that lie side by side, and not frames in one place."""
    return bool(np.ptp(relations.centres[members], axis=0).max() > 0.5)


def _ends(relations: Relations, members: Chosen) -> Iterator[NDArray[Any]]:
    """Yields the members in orders that start at one end: of a scene, or of a chain of frames."""
    down, across = relations.centres.round(2).T
    for order in (
        np.lexsort([across, down, relations.scenes]),
        np.lexsort([down, across, relations.scenes]),
        scipy.sparse.csgraph.reverse_cuthill_mckee(relations.graph()),
    ):
        yield from (order[members[order]][::way] for way in (-1, 1))


def held_out_area(mask: Raster, share: float) -> tuple[Area, Area] | None:
    """Divides one image into train and val, which is a strip with that share of its labels.

    Of the four edges, the strip lies at the one where the classes are most like the rest's.
    """
    cuts: list[tuple[float, int, Area, Area]] = []
    for axis, lines in enumerate(_pixels_by_line(mask)):
        counts = lines.cumsum(axis=0)
        total, labelled = counts[-1], counts.sum(axis=1)
        for val_first in (False, True):
            aim = total.sum() * (share if val_first else 1 - share)
            at = int(np.abs(labelled - aim).argmin()) + 1
            before, after = [0, 0, *mask.shape], [0, 0, *mask.shape]
            before[2 + axis] = after[axis] = at
            areas = Area(*before), Area(*after)
            if 0 < labelled[at - 1] < total.sum():
                imbalance = _imbalance(counts[at - 1], total - counts[at - 1])
                cuts.append((imbalance, len(cuts), areas[val_first], areas[not val_first]))
    return min(cuts)[2:] if cuts else None


def _pixels_by_line(mask: Raster) -> list[NDArray[Any]]:
    """Counts the pixels of each class that occurs, as rows × classes and as columns × classes."""
    height, width = mask.shape
    counts: dict[int, NDArray[Any]] = defaultdict(lambda: np.zeros(height + width, np.int64))
    for rows, columns in blocks(mask.shape):
        block = mask[rows, columns]
        is_plain = block.min() == block.max()  # as most of a map is, and far quicker to tell
        labels = block[0, :1] if is_plain else np.flatnonzero(np.bincount(block.ravel()))
        for label in labels[labels != IGNORE].tolist():
            marked = block == label
            counts[label][:height][rows] += marked.sum(axis=1, dtype=np.uint16)
            counts[label][height:][columns] += marked.sum(axis=0, dtype=np.uint16)
    table = np.reshape([counts[label] for label in sorted(counts)], (-1, height + width))
    return np.split(table.T, [height])


def _imbalance(one: NDArray[Any], other: NDArray[Any]) -> float:
    """Measures from 0 to 1 how two sets' class shares differ, with each class counted alike."""
    one, other = (counts / max(1, counts.sum()) for counts in (one, other))
    present = one + other > 0
    return float(np.abs(one - other)[present] @ (1 / (one + other)[present]) / max(1, sum(present)))
