"""Finds the images that show the same thing: copies, neighbouring frames and overlapping tiles.

No step compares all pairs. A k-d tree or the order of the names proposes a few for each image.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.check.likeness import Likeness
from leanseg.data.check.overlaps import place_tiles

Chosen = NDArray[np.bool_]  # one for each image

# Distances between thumbnails, as shares of that between two images of the set that differ.
ALIKE, NEXT_FRAME = 0.15, 0.5
SAME = 0.02  # the distance that saving again may make, in a set where all images look alike
MOST_LAG = 16  # frames


@dataclass(frozen=True)
class Relations:
    """The relations between a data set's images, which are numbered from 0."""

    units: NDArray[Any]  # the same number for copies, and for a group that the user named
    links: NDArray[Any]  # pairs × 2: images that look alike, or are frames of one shot
    scenes: NDArray[Any]  # the same number for tiles of one scene
    centres: NDArray[Any]  # images × 2: in its scene, as a multiple of the tiles' size
    sizes: NDArray[Any]  # images × 2

    def groups(self) -> NDArray[Any]:
        """Numbers the images so that all those joined by a chain of relations share a number."""
        pairs = [self.links, _to_first(self.units), _to_first(self.scenes)]
        return _components(len(self.units), np.concatenate(pairs))

    def with_units(self, chosen: Chosen) -> Chosen:
        """The chosen images, with their copies and the rest of their named groups."""
        return np.isin(self.units, self.units[chosen])

    def near(self, chosen: Chosen) -> Chosen:
        """The chosen images, and each that is directly related to one of them."""
        chosen = self.with_units(chosen)
        near = chosen.copy()
        near[self.links[chosen[self.links].any(axis=1)]] = True
        places = np.column_stack([2 * self.scenes, self.centres])
        tree = scipy.spatial.KDTree(places[chosen])
        gaps = tree.query(places, p=np.inf, distance_upper_bound=1)[0]
        return self.with_units(near | (gaps < 0.98))  # tiles that only touch are 1 apart

    def graph(self) -> Any:
        """The links and the copies, as a sparse matrix."""
        return _graph(len(self.units), np.concatenate([self.links, _to_first(self.units)]))


def relate(names: Sequence[str], looks: Sequence[Likeness], *keys: Sequence[str]) -> Relations:
    """Finds the related images. Those that share a value, other than "", in `keys` are copies."""
    copies, links = [np.empty((0, 2), int)], [np.empty((0, 2), int)]
    for values in keys:
        own = [value or f"\0{number}" for number, value in enumerate(values)]
        copies.append(_to_first(np.array(own, object)))
    textured = np.flatnonzero([look.levels.size for look in looks])
    if len(textured) > 1:
        small = np.array([_pooled(looks[number].thumbnail(), 16) for number in textured.tolist()])
        small -= small.mean(axis=(1, 2), keepdims=True)
        small /= np.linalg.norm(small, axis=(1, 2), keepdims=True) + 1e-30
        others = np.random.default_rng(0).integers(len(small), size=(2, 2000))
        usual = float(np.quantile(_distances(small[others[0]], small[others[1]]), 0.75))
        for is_turned, pairs in _look_alikes(small, max(SAME, ALIKE * usual)):
            (copies if is_turned else links).append(textured[pairs])
        for order in _orders([names[number] for number in textured.tolist()]):
            links += [textured[order[at]] for at in _frames(small[order], NEXT_FRAME * usual)]
    sizes = np.array([look.size for look in looks], float).reshape(-1, 2)
    scenes, centres, in_place = place_tiles(names, looks, sizes)
    units = _components(len(names), np.concatenate(copies))
    return Relations(units, np.concatenate([*links, in_place]), scenes, centres, sizes)


def _look_alikes(small: NDArray[Any], limit: float) -> Iterator[tuple[bool, NDArray[Any]]]:
    """Yields pairs that look alike, for each of the eight ways to flip and turn the first."""
    tree = scipy.spatial.KDTree(_pooled(small, 4).reshape(-1, 16))
    for way in range(8):
        turned = np.rot90(small if way < 4 else small[:, ::-1], way, axes=(1, 2))
        coarse = _pooled(turned, 4).reshape(-1, 16)
        nearest = tree.query(coarse, k=5, eps=3, distance_upper_bound=4 * limit, workers=-1)[1]
        for found in nearest.T:
            asked = np.flatnonzero(found < len(small))
            asked = asked[_distances(turned[asked], small[found[asked]]) < limit]
            # Any two plain gradients are close, so their details have to agree too.
            one, other = (np.diff(np.diff(x), axis=1) for x in (turned[asked], small[found[asked]]))
            asked = asked[_distances(one, other) < _distances(one, -other) / 3]
            yield way > 0, np.column_stack([asked, found[asked]])


def _pooled(pictures: NDArray[Any], side: int) -> NDArray[Any]:
    """Shrinks square pictures to `side`, so that no distance between two of them grows."""
    factor = pictures.shape[-1] // side
    blocks = pictures.reshape(*pictures.shape[:-2], side, factor, side, factor)
    return np.asarray(blocks.sum((-3, -1)) / factor)


def _orders(names: Sequence[str]) -> Iterator[NDArray[Any]]:
    """Yields the images as a video would have them: by path, and by file name across folders."""
    for texts in (names, [PurePath(name).name for name in names]):
        keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in texts]
        yield np.array(sorted(range(len(keys)), key=keys.__getitem__))


def _frames(small: NDArray[Any], limit: float) -> Iterator[NDArray[Any]]:
    """Yields pairs of frames that are near in one shot, and still look alike."""
    follows = _distances(small[:-1], small[1:]) < limit
    # Two photographs in a row may look alike by chance. In a video the next ones do too.
    follows &= np.convolve(follows, np.ones(5))[2:-2] >= 3
    shots = np.concatenate([[0], np.cumsum(~follows)])
    for lag in range(1, min(MOST_LAG + 1, len(small))):
        first = np.flatnonzero(shots[:-lag] == shots[lag:])
        first = first[_distances(small[first], small[first + lag]) < limit]
        yield np.column_stack([first, first + lag])


def _distances(one: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.linalg.norm(one - other, axis=(1, 2)))


def _to_first(values: NDArray[Any]) -> NDArray[Any]:
    """Pairs each place with the first that has its value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(values)), first[inverse]])


def _graph(count: int, pairs: NDArray[Any]) -> Any:
    return scipy.sparse.csr_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))


def _components(count: int, pairs: NDArray[Any]) -> NDArray[Any]:
    _, numbers = scipy.sparse.csgraph.connected_components(_graph(count, pairs), directed=False)
    return np.asarray(numbers)
