"""Where to cut any forward pass into segments, from the bytes of the tensors that it made.

Forward keeps what crosses a cut. When backward gets to a segment, that is run again, and what its
layers saved stays until they have read it. A saved tensor that a few cheap calls make from other
saved ones, such as GELU's output, never stays: it is made when it is read.

`max` takes the cuts with the least peak. `light` does too, but also keeps whatever is dear.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

LONGEST_CHAIN = 3  # of cheap calls, for a tensor that is made when it is read


class Cost(IntEnum):
    """Of repeating a call, for each byte that it gives."""

    CHEAP = 0  # a pass or two over memory
    FAIR = 1
    DEAR = 2


class Made(NamedTuple):
    """A tensor. Positions count the calls of the pass, and tensors are in their order."""

    nbytes: int
    position: int
    cost: Cost
    sources: tuple[int, ...]  # among these tensors; weights and the like are always at hand
    saved_at: int  # negative if backward does not read it


class Plan(NamedTuple):
    kept: frozenset[int]
    segments: dict[int, int]  # of the tensors that stay while their segment's backward runs
    held: frozenset[int]  # by forward: what is kept, and the last segment's, which is not rebuilt


NO_PLAN = Plan(frozenset(), {}, frozenset())


@lru_cache(maxsize=8)
def plan(tensors: tuple[Made, ...], after: int, recompute: str) -> Plan:
    """`after` is the peak of whatever runs between this pass and its backward, in bytes."""
    staying, dear = _classify(tensors)
    always = staying & dear if recompute == "light" else set()
    blocks = _Blocks(tensors, staying, always, after)
    starts = list(blocks.best_starts())
    segment_at = list(accumulate(block in starts for block in range(blocks.count)))
    segment = [segment_at[block] for block in blocks.made_in]
    kept = always | {n for n, end in enumerate(blocks.ends_in) if segment_at[end] > segment[n]}
    last = {number for number in staying if segment[number] == len(starts)}
    return Plan(frozenset(kept), {n: segment[n] for n in staying}, frozenset(kept | last))


def _classify(tensors: tuple[Made, ...]) -> tuple[set[int], set[int]]:
    """The saved tensors that no short chain gives, and the tensors that need a dear call."""
    staying: set[int] = set()
    dear: set[int] = set()
    chain: list[float] = []  # the cheap calls that lie between each and what stays
    for number, tensor in enumerate(tensors):
        length = 1 + max((chain[source] for source in tensor.sources), default=0)
        if tensor.cost is not Cost.CHEAP:
            length = math.inf
        passing = (source in dear and source not in staying for source in tensor.sources)
        if tensor.cost is Cost.DEAR or (tensor.cost is Cost.CHEAP and any(passing)):
            dear.add(number)
        if tensor.saved_at >= 0 and length > LONGEST_CHAIN:
            staying.add(number)
            length = 0
        chain.append(length)
    return staying, dear


class _Blocks:
    """A block is a call that is not cheap, with the cheap ones after it. Cuts lie between blocks.

    The last block stands for what runs after the pass.
    """

    def __init__(
        self, tensors: tuple[Made, ...], staying: set[int], always: set[int], after: int
    ) -> None:
        ends = [max(tensor.position, tensor.saved_at) for tensor in tensors]
        for tensor in tensors:
            for source in tensor.sources:
                ends[source] = max(ends[source], tensor.position)
        costly = {tensor.position for tensor in tensors if tensor.cost is not Cost.CHEAP}
        block_at = list(accumulate(position in costly for position in range(max(ends) + 1)))
        self.count = block_at[-1] + 2
        self.made_in = [block_at[tensor.position] for tensor in tensors]
        self.ends_in = [block_at[end] for end in ends]

        self.staying, self.leaving = [0] * self.count, [0] * self.count  # bytes made in each
        self.ending: list[list[tuple[int, int]]] = [[] for _ in range(self.count)]
        change = [0] * (len(block_at) + 1)
        for number, tensor in enumerate(tensors):
            block = self.made_in[number]
            self.staying[block] += tensor.nbytes * (number in staying)
            if number in always or self.ends_in[number] > block:
                self.leaving[block] += tensor.nbytes
                if number not in always:
                    self.ending[self.ends_in[number]].append((block, tensor.nbytes))
            change[tensor.position] += tensor.nbytes
            change[ends[number] + 1] -= tensor.nbytes
        # A call's backward has its own tensors, and a gradient for whatever was alive.
        alive = list(accumulate(change))
        self.work = [0] * (self.count - 1) + [after]
        for block, tensor in zip(self.made_in, tensors, strict=True):
            made = sum(tensors[n].nbytes for n in tensor.sources if n not in staying)
            self.work[block] = max(self.work[block], alive[tensor.position] + made + tensor.nbytes)

    def _segments_from(self, first: int) -> Iterator[tuple[int, int, int]]:
        """For each end: the next segment's start, this one's peak, and the bytes that it leaves."""
        peak = staying = leaving = 0
        for block in range(first, self.count):
            staying += self.staying[block]
            peak = max(peak, staying + self.work[block])
            leaving += self.leaving[block]
            leaving -= sum(nbytes for made, nbytes in self.ending[block] if made >= first)
            yield block + 1, peak, leaving

    def best_starts(self) -> Iterator[int]:
        """By dynamic programming. The last segment is not rebuilt, so it starts when it can."""
        best = {self.count: (-math.inf, self.count, 0)}  # least peak from there, next start, left
        for first in reversed(range(self.count)):
            best[first] = math.inf, self.count, 0
            for start, peak, left in self._segments_from(first):
                if peak > best[first][0]:
                    break
                best[first] = min(best[first], (max(peak, left + best[start][0]), start, left))
        first, room = 0, best[0][0]
        yield first
        while any(peak > room for _, peak, _ in self._segments_from(first)):
            _, first, left = best[first]
            room -= left
            yield first
