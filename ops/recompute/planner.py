"""Chooses which tensors of a recorded forward pass to keep, by playing its backward pass through.

The plan starts as stock's: every saved tensor is kept. Each round finds the moment at which
backward needs the most memory, and drops the tensors that wait there and are cheapest to make
again. The level says how much time a saving may cost, and so which round is the best.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from leanseg.ops.recompute.history import ALWAYS, NEVER

Plan = tuple[float, ...]  # for each tensor, the position from which backward holds it

LEVELS = ("none", "lean", "light", "max")

# The share of stock's memory that a level must save for each share of time that it adds.
PRICES = {"lean": 1.5, "light": 1.4, "max": 0.15}
# The lean level drops what needs no arithmetic. Then, until it needs only this share of stock's
# memory, it repeats convolutions and products, for at most this share of the step's time.
LEAN_ENOUGH, LEAN_ARITHMETIC = 0.44, 0.04
# How much a long wait for its next use speaks for dropping a tensor, as an exponent. The search is
# greedy, and which of these does best varies with the network.
WAITS = {"lean": (0.3,), "light": (0.2, 0.4, 0.6), "max": (0.5, 0.7, 1.0)}
MOST_SIZES = 8  # that get plans of their own; a loop whose sizes go on changing keeps the last
SHRINK = 0.04  # of the peak, in one round
PATIENCE = 24  # rounds without a better plan, since several moments may be about as bad


class Step(NamedTuple):
    """One call of the forward pass. Backward visits positions in falling order."""

    position: int
    cost: float  # of repeating it
    inputs: tuple[int, ...]  # the tensors' numbers; weights are left out
    is_costly: bool
    reusing: int  # its first inputs whose gradients need no new memory: 1 for a norm, 2 for a sum


class Made(NamedTuple):
    """One tensor of the forward pass."""

    nbytes: float
    step: int  # that made it, or -1 if it cannot be made again
    reads: tuple[int, ...]  # the positions at which backward asks for it
    has_gradient: bool


class Plans:
    """One model's latest plan, and the pass that it was made for."""

    def __init__(self) -> None:
        self.latest: Plan = ()
        self._pass: object = None
        self._structure: object = None
        self._resized = 0  # how often the same operators have come with other sizes

    def update(
        self, steps: list[Step], tensors: list[Any], after: float, level: str, is_estimate: bool
    ) -> Plan:
        """Plans a pass whose `tensors` have Made's fields. `after` is as `recomputing` has it."""
        if (this := (steps, tensors, after, level)) == self._pass:
            return self.latest
        structure = [step.inputs for step in steps], [tensor[1:] for tensor in tensors], level
        self._resized = self._resized + 1 if structure == self._structure else 0
        self._pass, self._structure = this, structure
        if is_estimate or self._resized <= MOST_SIZES:
            # Rounded to shares of the largest, the passes of other batch sizes are the same.
            made = [Made(*tensor) for tensor in tensors]
            size = max(tensor.nbytes for tensor in made) or 1
            cost = max(step.cost for step in steps) or 1
            self.latest = _search(
                tuple(step._replace(cost=_rounded(step.cost / cost)) for step in steps),
                tuple(tensor._replace(nbytes=_rounded(tensor.nbytes / size)) for tensor in made),
                _rounded(after / size),
                level,
            )
        return self.latest


def _rounded(share: float) -> float:
    return 0.0 if share < 2**-10 else 2 ** (round(8 * math.log2(share)) / 8)


@lru_cache(maxsize=64)
def _search(steps: tuple[Step, ...], made: tuple[Made, ...], after: float, level: str) -> Plan:
    return min(_greedy(_Backward(steps, made, after, wait), level) for wait in WAITS[level])[1]


def _greedy(backward: "_Backward", level: str) -> tuple[float, Plan]:
    """The best round's sum of memory and priced time, as shares of stock's, and its plan."""
    stock_peak = backward.peak or 1.0
    stock_time = 3 * sum(step.cost for step in backward.steps) or 1.0  # with backward's

    def loss(enough: float) -> float:
        return max(backward.peak / stock_peak, enough) + PRICES[level] * backward.time / stock_time

    stages = [(0.0, math.inf)]  # the share of memory that is enough, and of time for arithmetic
    if level == "lean":
        backward.drop_activations()
        stages = [(0.0, 0.0), (LEAN_ENOUGH, LEAN_ARITHMETIC)]
    for enough, allowance in stages:
        best, least, waited = backward.hold_from.copy(), loss(enough), 0
        while waited < PATIENCE and backward.drop_at_peak(only_cheap=not allowance):
            if backward.arithmetic > allowance * stock_time:
                break
            waited += 1
            if loss(enough) < least:
                best, least, waited = backward.hold_from.copy(), loss(enough), 0
        backward.hold_from = best
        backward.play()
    return least, tuple(p if n in backward.uses else NEVER for n, p in enumerate(best))


class _Backward:
    """A model of one backward pass. Its clock ticks for each position and each repeated call."""

    def __init__(
        self,
        steps: tuple[Step, ...],
        made: tuple[Made, ...],
        after: float,
        wait: float,
    ) -> None:
        self.steps, self.made, self.wait = steps, made, wait
        self.outputs: list[list[int]] = [[] for _ in steps]
        self.readers: list[list[int]] = [[] for _ in made]  # the steps
        self.wanted = defaultdict[int, list[int]](list)  # by position
        for number, tensor in enumerate(made):
            if tensor.step >= 0:
                self.outputs[tensor.step].append(number)
            for position in tensor.reads:
                self.wanted[position].append(number)
        for index, step in enumerate(steps):
            for number in step.inputs:
                self.readers[number].append(index)
        self.positions = sorted({*self.wanted, *(step.position for step in steps)}, reverse=True)
        self.positions.insert(0, self.positions[0] + 1)  # for what runs after the pass
        self.waiting, self.fresh = self._gradients()
        self.fresh[self.positions[0]] = after
        # An unsaved tensor takes memory only once a dropped one depends on it.
        self.hold_from = [
            ALWAYS if t.reads or t.step < 0 or steps[t.step].is_costly else NEVER for t in made
        ]
        self.play()

    def _gradients(self) -> tuple[dict[int, float], dict[int, float]]:
        """By position, the bytes of the gradients that exist already and of those that it makes."""
        change, fresh = defaultdict[int, float](float), defaultdict[int, float](float)
        for tensor, readers in zip(self.made, self.readers, strict=True):
            if tensor.has_gradient and tensor.step >= 0:
                first = self.steps[tensor.step].position
                last = self.steps[readers[-1]].position if readers else first
                change[last] += tensor.nbytes
                change[first] -= tensor.nbytes
        for step in self.steps:
            inputs = (self.made[number] for number in step.inputs[step.reusing :])
            fresh[step.position] += sum(tensor.nbytes for tensor in inputs if tensor.has_gradient)
        totals = accumulate((change[position] for position in self.positions), initial=0.0)
        return dict(zip(self.positions, totals, strict=False)), fresh

    def play(self) -> None:
        """Works out the time, the peak, and when each tensor is held and used."""
        steps, made, hold_from = self.steps, self.made, self.hold_from
        self.since = since = {n: 0 for n, position in enumerate(hold_from) if position == ALWAYS}
        self.uses = uses = defaultdict[int, list[int]](list)  # the ticks
        self.clock: list[int] = []  # each tick's position
        self.time = self.arithmetic = 0.0  # of all repeated calls, and of the costly ones
        gradients, spans = [], []
        for position in self.positions:
            wanted = self.wanted[position]
            passing: dict[int, list[int]] = {}  # the first tick and the last
            for index in sorted(self._missing(wanted, since)):
                tick = len(self.clock)
                self._use(steps[index].inputs, tick, passing)
                for number in self.outputs[index]:
                    if number in since:
                        continue
                    if position <= hold_from[number]:
                        since[number] = tick
                    else:
                        passing[number] = [tick, tick]
                self.time += steps[index].cost
                self.arithmetic += steps[index].cost * steps[index].is_costly
                self.clock.append(position)
                gradients.append(self.waiting[position])
            self._use(wanted, len(self.clock), passing)
            self.clock.append(position)
            gradients.append(self.waiting[position] + self.fresh[position])
            spans += [(number, *span) for number, span in passing.items()]
        spans += [(n, first, uses[n][-1]) for n, first in since.items() if n in uses]
        change = [0.0] * (len(self.clock) + 1)
        for number, first, last in spans:
            if last >= first:
                change[first] += made[number].nbytes
                change[last + 1] -= made[number].nbytes
        memory = [held + more for held, more in zip(accumulate(change), gradients, strict=False)]
        self.peak = max(memory)
        self.peak_tick = memory.index(self.peak)

    def _use(self, numbers: Sequence[int], tick: int, passing: dict[int, list[int]]) -> None:
        for number in numbers:
            self.uses[number].append(tick)
            if number in passing:
                passing[number][1] = tick

    def _missing(self, numbers: Sequence[int], held: Container[int]) -> set[int]:
        """The steps that make these tensors from the held ones."""
        found: set[int] = set()
        waiting = list(numbers)
        while waiting:
            number = waiting.pop()
            if number not in held and (index := self.made[number].step) not in found:
                found.add(index)
                waiting += self.steps[index].inputs
        return found

    def drop_activations(self) -> None:
        """Drops each activation that a norm of ours alone gives, as a hand-placed layer would.

        That pays even where it lowers no peak here, since the loss may need the room.
        """
        chains: dict[int, list[int]] = {}  # the saved tensors from a norm's output to each
        for index, step in enumerate(self.steps):
            if step.is_costly or len(step.inputs) != 1:
                continue
            if (before := [] if step.reusing == 1 else chains.get(step.inputs[0])) is None:
                continue
            size = self.made[step.inputs[0]].nbytes  # a pooling or a resize is no activation
            for number in (n for n in self.outputs[index] if self.made[n].nbytes == size):
                reads = self.made[number].reads
                chains[number] = [*before, number] if reads else before
                for link in chains[number] if reads else ():
                    self.hold_from[link] = max(reads)
        self.play()

    def drop_at_peak(self, only_cheap: bool) -> bool:
        """Drops some of what waits at the peak. False if nothing can go."""
        tick = self.peak_tick
        held = {number for number, first in self.since.items() if first <= tick}
        choices = sorted(
            choice for number in held for choice in self._ways_to_drop(number, held, only_cheap)
        )
        freed = 0.0
        for index, (_, number, _) in enumerate(choices):
            # Its neighbours may have gone since, which makes it dearer.
            ways = sorted(self._ways_to_drop(number, held, only_cheap)) if number in held else []
            if not ways or (freed and ways[0][0] > 1.5 * choices[index][0]):
                continue
            for dropped in ways[0][2]:
                self.hold_from[dropped] = self.clock[tick] - 1
                held.discard(dropped)
            freed += self.made[number].nbytes
            if freed >= SHRINK * self.peak:
                break
        self.play()
        return freed > 0

    def _ways_to_drop(
        self, number: int, held: set[int], only_cheap: bool
    ) -> Iterator[tuple[float, int, list[int]]]:
        """The price of a byte, the tensor, and what goes: it alone, or its unused sources too."""
        tensor, uses, tick = self.made[number], self.uses.get(number, ()), self.peak_tick
        done = bisect_left(uses, tick)
        if tensor.step < 0 or not tensor.nbytes or done == len(uses):
            return
        if self.clock[uses[done]] == self.clock[tick]:
            return
        going = [number]
        for _ in range(2):
            held.difference_update(going)
            before = self._missing([number], held)
            held.update(going)
            if only_cheap and any(self.steps[i].is_costly for i in before):
                return
            sources = {n for index in before for n in self.steps[index].inputs}
            unused = [n for n in sources if n in held and n not in self.uses and n not in going]
            gain = tensor.nbytes - sum(self.made[n].nbytes / len(self.readers[n]) for n in unused)
            if gain > 0:
                cost = (1 + done) * sum(self.steps[index].cost for index in before)
                yield cost / gain / (1 + uses[done] - tick) ** self.wait, number, going
            if not (unused := [n for n in unused if self.made[n].step >= 0]):
                return
            going = [number, *unused]
