"""Finds the objects of a mask that arrives in strips, and removes the small ones.

An object is a set of pixels of one class that touch, at a side or at a corner. The work is done on
runs of equal pixels along rows, so it takes no longer for many classes than for two. Each strip is
labelled with the last row of the strip before, so an object that crosses a seam stays one.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leanseg.data.source import IGNORE, Mask, Window

CHUNK = 1 << 20  # pixels labelled at a time
SPOOLED_BYTES = 2**26  # of a mask that waits for its cleaning; the rest goes to a temporary file
Array = NDArray[Any]
Strips = Iterable[tuple[Window, Mask]]  # in order; each spans the mask's width, or each its height


class Pieces(NamedTuple):
    """The objects that reach into some rows of a mask, as far as they are known by then."""

    labels: Mask  # each piece's class
    sums: Array  # 3 × pieces: its pixels, and the sums of their x and y, with earlier rows
    is_open: Array  # whether it reaches the last row, and so may go on
    successors: Array  # the piece that each of the earlier open pieces has become
    contacts: Array  # 2 × n: pieces that touch
    runs: Array  # 2 × n: the piece and the length of each run of pixels


class Labeller:
    """Labels a mask of this size strip by strip. It keeps one row, and the objects in that."""

    def __init__(self, size: Sequence[int]) -> None:
        self._width, self._top = size[1], 0
        self._row = np.empty(0, np.uint8)
        self._owners = np.empty(0, np.intp)  # the open piece of each run in that row
        self._sums: Array = np.empty((3, 0))  # of the open pieces

    def is_turned(self, strip: Mask) -> bool:
        """Whether the strip is a set of columns, which are then labelled as if they were rows."""
        return bool(strip.shape[1] != self._width)

    def add(self, strip: Mask) -> Iterator[Pieces]:
        turned = self.is_turned(strip)
        rows = strip.T if turned else strip
        step = max(1, CHUNK // rows.shape[1])
        for top in range(0, len(rows), step):
            yield self._label(rows[top : top + step], turned)

    def _label(self, rows: Mask, turned: bool) -> Pieces:
        width, old = rows.shape[1], len(self._owners)
        flat = np.concatenate([self._row, rows.ravel()])
        changes = np.concatenate([[True], flat[1:] != flat[:-1]])
        changes[::width] = True
        starts = np.flatnonzero(changes)
        values, lengths = flat[starts], np.diff(starts, append=len(flat))
        y, x = np.divmod(starts, width)

        # Of two runs that touch, one holds a neighbour of the other's first pixel.
        left = starts - (x > 0)
        places = np.stack([left, left - width, left + width, starts - width, starts + width])
        inside = (places >= 0) & (places < len(flat))
        others = np.searchsorted(starts, places[inside], side="right") - 1
        pairs = np.stack([np.nonzero(inside)[1], others])
        is_alike = values[pairs[0]] == values[pairs[1]]
        # The open pieces are nodes after the runs, and join their runs in the row that was kept.
        links = np.hstack([pairs[:, is_alike], [np.arange(old), len(starts) + self._owners]])
        count, nodes = _components(links, len(starts) + self._sums.shape[1])
        owners, successors = np.split(nodes, [len(starts)])

        along, across = x + (lengths - 1) / 2, y + self._top - bool(old)
        centres = (across, along) if turned else (along, across)
        added = np.hstack([(lengths * [np.ones(len(x)), *centres])[:, old:], self._sums])
        sums = np.stack([np.bincount(nodes[old:], each, count) for each in added])
        labels, is_open = np.empty(count, np.uint8), np.zeros(count, bool)
        labels[owners] = values
        still_open, self._owners = np.unique(owners[y == y[-1]], return_inverse=True)
        is_open[still_open] = True
        self._row, self._sums = flat[-width:].copy(), sums[:, still_open]
        self._top += len(rows)
        runs = np.stack([owners[old:], lengths[old:]])
        return Pieces(labels, sums, is_open, successors, owners[pairs[:, ~is_alike]], runs)


class Tally:
    """Counts each class's pixels and objects. Only with `listed` does it keep the objects."""

    def __init__(self, size: Sequence[int], listed: bool = False) -> None:
        self._labeller, self._listed = Labeller(size), listed
        self._totals = np.zeros((2, 256))
        self._closed: list[Array] = []
        self._open = np.empty((4, 0))

    def add(self, strip: Mask) -> None:
        for pieces in self._labeller.add(strip):
            table = np.vstack([pieces.labels, pieces.sums])
            self._open, closed = table[:, pieces.is_open], table[:, ~pieces.is_open]
            self._totals += _totals(*closed[:2])
            self._closed += [closed] * self._listed

    def totals(self) -> Array:
        """Returns the pixels of each class id, and in a second row its objects."""
        return np.asarray(self._totals + _totals(*self._open[:2]), np.int64)

    def objects(self) -> Iterator[tuple[int, int, float, float]]:
        """Yields each object's class, pixels and centre, by class and then from the largest."""
        if not self._listed:
            return
        labels, pixels, xs, ys = np.hstack([*self._closed, self._open])
        for at in np.lexsort((xs, ys, -pixels, labels))[: np.sum(labels != IGNORE)]:
            size = int(pixels[at])
            yield int(labels[at]), size, float(xs[at] / size), float(ys[at] / size)


class Sieve:
    """Collects a mask's objects and which of them touch, to give the small ones another class."""

    def __init__(self, size: Sequence[int]) -> None:
        self.labeller, self._count = Labeller(size), 0
        self._open = np.empty(0, np.intp)
        self._pieces: list[tuple[Array, Array, Array, Array]] = []

    def add(self, strip: Mask) -> Array:
        """Returns the strip's runs, with the pieces numbered through the whole mask."""
        runs = []
        for pieces in self.labeller.add(strip):
            first, count = self._count, len(pieces.labels)
            codes = np.unique(pieces.contacts.min(0) * count + pieces.contacts.max(0))
            contacts = np.stack(np.divmod(codes, count)) + first
            links = np.stack([self._open, pieces.successors + first])
            self._pieces.append((pieces.labels, pieces.sums[0].astype(np.int64), contacts, links))
            self._open, self._count = np.flatnonzero(pieces.is_open) + first, first + count
            runs.append(np.add(pieces.runs, [[first], [0]]))
        return np.hstack(runs)

    def classes(self, min_area: int) -> Mask:
        """Gives each piece its class once objects of fewer than `min_area` pixels are gone."""
        return np.asarray(self._sieved(min_area)[self._objects[0]])

    def totals(self, min_area: int) -> Array:
        """Returns what `Tally.totals` would for the mask that is cleaned with `min_area`."""
        (_, _, pixels, contacts), labels = self._objects, self._sieved(min_area)
        is_alike = labels[contacts[0]] == labels[contacts[1]]
        _, merged = _components(contacts[:, is_alike], len(labels))
        return _totals(labels[np.unique(merged, return_index=True)[1]], np.bincount(merged, pixels))

    @cached_property
    def _objects(self) -> tuple[Array, Mask, Array, Array]:
        """Each piece's object; each object's class and pixels; and the objects that touch."""
        labels, sizes, contacts, links = map(np.hstack, zip(*self._pieces, strict=True))
        count, objects = _components(links, len(labels))
        classes, pixels = np.empty(count, np.uint8), np.zeros(count, np.int64)
        classes[objects] = labels
        np.maximum.at(pixels, objects, sizes)  # a piece's size includes the pieces before it
        return objects, classes, pixels, objects[contacts[:, (labels[contacts] != IGNORE).all(0)]]

    def _sieved(self, min_area: int) -> Mask:
        """Joins each small object to its largest neighbour that is large, or has joined one."""
        _, labels, pixels, contacts = self._objects
        # One number holds a size and a class, so that the greatest of them names the winner.
        ranks = np.where(pixels >= min_area, 256 * pixels + labels, 0)
        pairs = np.hstack([contacts, contacts[::-1]])
        while ranks[(pairs := pairs[:, ranks[pairs[0]] == 0])[1]].any():
            np.maximum.at(ranks, pairs[0], ranks[pairs[1]])
        return np.where(ranks, ranks % 256, labels).astype(np.uint8)


def cleaned(strips: Strips, size: Sequence[int], min_area: int) -> Strips:
    """Gives objects and holes of fewer than `min_area` pixels the class around them.

    An object's size is known only at its end, so no strip comes out before the last has gone in.
    """
    if min_area <= 1:
        yield from strips
        return
    sieve, waiting = Sieve(size), []
    with SpooledTemporaryFile(SPOOLED_BYTES) as file:
        for window, strip in strips:
            pickle.dump(sieve.add(strip), file)
            waiting.append((window, strip.shape, "F" if sieve.labeller.is_turned(strip) else "C"))
        file.seek(0)
        classes = sieve.classes(min_area)
        for window, shape, order in waiting:
            pieces, lengths = pickle.load(file)
            pixels: Any = np.repeat(classes[pieces], lengths)
            yield window, pixels.reshape(shape, order=order)


def _components(links: Array, nodes: int) -> tuple[int, Array]:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (nodes, nodes))
    count, members = connected_components(graph, directed=False)
    return count, members.astype(np.intp)


def _totals(labels: Array, pixels: Array) -> Array:
    ids = labels.astype(np.intp)
    return np.array([np.bincount(ids, pixels, 256), np.bincount(ids, minlength=256)], np.int64)
