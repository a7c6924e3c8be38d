"""Puts overlapping tiles back together into their scenes, by the landmarks that they share."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.check.likeness import MARGIN, THUMBNAIL, Likeness

NEIGHBOURS = 4  # the landmarks of other images that each is compared with
FARTHEST = 0.4  # between two descriptions of one landmark
MOST_MISMATCH = 0.45  # tiles saved as JPEG reach 0.4
LEAST_SHARED = 0.3  # of the landmarks in an overlap: JPEG moves many of the weaker ones
SLIP = 3  # pixels by which a tile may be misplaced, from compression or from halving
LEAST_SHIFT = 0.06  # of a tile's side

# The mismatch, two images, and where the second starts in the first.
Overlap = tuple[float, int, int, list[float]]


def place_tiles(
    names: Sequence[str], looks: Sequence[Likeness], sizes: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Finds each image's scene and its centre there, and the pairs that match without a shift.

    Those pairs are frames of a video. They are not placed, or a slow one would lie in one spot.
    """
    overlaps: dict[int, list[Overlap]] = defaultdict(list)
    in_place = []
    for miss, one, other, shift in _overlaps(looks):
        if max(map(abs, shift)) < LEAST_SHIFT * sizes[one].max():
            in_place.append((one, other))
        else:
            overlaps[one].append((miss, one, other, shift))
            overlaps[other].append((miss, other, one, [-step for step in shift]))
    scenes, corners = np.arange(len(looks)), np.zeros_like(sizes)
    for start in sorted(overlaps):
        waiting = sorted(overlaps[start]) if scenes[start] == start else []
        while waiting:  # the surest first, so that a false match misplaces no tile
            _, tile, other, shift = heapq.heappop(waiting)
            if scenes[other] != start:
                scenes[other], corners[other] = start, corners[tile] + shift
                for overlap in overlaps[other]:
                    heapq.heappush(waiting, overlap)
    _place_by_names(names, scenes, corners)
    tile_sizes = np.zeros_like(sizes)
    np.maximum.at(tile_sizes, scenes, sizes)
    centres = (corners + sizes / 2) / tile_sizes[scenes]
    return scenes, centres, np.array(in_place, int).reshape(-1, 2)


def _overlaps(looks: Sequence[Likeness]) -> Iterator[Overlap]:
    """Yields the overlaps. Two landmarks that agree propose a shift, and the pixels confirm it."""
    marks = [look.landmarks for look in looks]
    owners = np.repeat(np.arange(len(marks)), [len(own) for own in marks])
    if not len(owners):
        return
    every = np.concatenate(marks).astype(np.float32)
    tree = scipy.spatial.KDTree(every[:, 2:], balanced_tree=False)
    asked = tree.indices  # in the tree's own order, which keeps its nodes in the processor's cache
    found = tree.query(
        every[asked, 2:], NEIGHBOURS + 1, eps=3, distance_upper_bound=4 * FARTHEST, workers=-1
    )
    rows, columns = np.nonzero(found[0] < FARTHEST)
    first, second = asked[rows], found[1][rows, columns]
    codes = np.minimum(first, second) * len(every) + np.maximum(first, second)
    codes = np.sort(codes[owners[first] != owners[second]])  # np.unique hashes, six times as slowly
    first, second = np.divmod(codes[np.diff(codes, prepend=-1) > 0], len(every))
    shifts = every[:, :2].take(first, axis=0) - every[:, :2].take(second, axis=0)
    cells = np.rint(shifts / 4).astype(np.int64) + 256
    votes = ((owners[first] * len(marks) + owners[second]) * 512 + cells[:, 0]) * 512 + cells[:, 1]
    _, examples, counts = np.unique(votes, return_index=True, return_counts=True)
    for at in examples[counts > 1]:
        one, other = int(owners[first[at]]), int(owners[second[at]])
        miss = _mismatch(looks[one], looks[other], shifts[at])
        if miss < MOST_MISMATCH and _most_coincide(looks[one], looks[other], shifts[at]):
            yield miss, one, other, shifts[at].tolist()


def _mismatch(one: Likeness, other: Likeness, shift: NDArray[Any]) -> float:
    """Measures how two thumbnails differ in their overlap, relative to neighbouring pixels."""
    if math.prod(one.size) < math.prod(other.size):  # the larger image has the coarser thumbnail
        return _mismatch(other, one, -shift)
    (down, across), start = np.divide(one.size, other.size), shift * THUMBNAIL / other.size
    matrix = [[across, 0, (across - 1) / 2 - start[1]], [0, down, (down - 1) / 2 - start[0]]]
    ours, flags = one.thumbnail(), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    fine = cv2.blur(other.thumbnail(), [max(1, round(r) - 1) | 1 for r in (across, down)])
    theirs = cv2.warpAffine(fine, np.array(matrix), ours.shape, None, flags, borderValue=math.nan)
    inside = np.isfinite(theirs)
    steps = np.hypot(*np.gradient(ours))[inside].sum()
    is_enough = inside.sum() >= THUMBNAIL and steps > 0
    return float(np.abs(ours - theirs)[inside].sum() / steps) if is_enough else math.inf


def _most_coincide(one: Likeness, other: Likeness, shift: NDArray[Any]) -> bool:
    """Whether the overlap's landmarks agree, and not only those of one object on a plain ground."""
    low, high = np.maximum(shift, 0) + MARGIN, np.minimum(one.size, shift + other.size) - MARGIN
    places = one.landmarks[:, :2].astype(np.float32), other.landmarks[:, :2] + shift
    ours, theirs = (own[((own >= low) & (own < high)).all(axis=1)] for own in places)
    shared = (scipy.spatial.distance.cdist(ours, theirs, "chebyshev") < 2).any(axis=1).sum()
    return bool(shared >= LEAST_SHARED * min(len(ours), len(theirs)))


def _place_by_names(names: Sequence[str], scenes: NDArray[Any], corners: NDArray[Any]) -> None:
    """Adds the tiles that have no landmarks, such as open water, where names give positions.

    They do if the last two numbers in the names of a scene's tiles predict those tiles' corners.
    """
    families: dict[str, dict[int, tuple[float, float, float]]] = defaultdict(dict)
    for number, name in enumerate(names):
        if parts := re.fullmatch(r"(.*\D|)(\d{1,9})(\D+)(\d{1,9})(\D*)", name):
            families["\0".join(parts.group(1, 3, 5))][number] = float(parts[2]), float(parts[4]), 1
    for family in families.values():
        tiles, numbers = np.array(list(family)), np.array(list(family.values()))
        scene, count = Counter(scenes[tiles].tolist()).most_common(1)[0]
        if count < 4:  # any three fit
            continue
        known = scenes[tiles] == scene
        for _ in range(2):  # the second fit leaves out the few tiles that may be misplaced
            rule, _, rank, _ = np.linalg.lstsq(numbers[known], corners[tiles[known]])
            errors = np.abs(numbers @ rule - corners[tiles]).max(axis=1)
            known &= errors <= np.quantile(errors[known], 0.9, method="higher")
        if rank == 3 and errors[known].max() <= SLIP:
            scenes[tiles], corners[tiles] = scene, numbers @ rule
