"""Which tensors to drop, and until when: the segments of `recompute`, chosen by their bytes.

A backbone is a chain of steps. A step has *narrow* tensors, which take most of its arithmetic to
make, and an *output*, which one convolution makes from the last narrow tensor and the step's input.

`light` holds the narrow tensors and cuts the chain into runs. It holds only the last output of a
run, and rebuilds the others when backward gets there.

`max` cuts the chain into segments and holds only the last output of each. When backward gets to a
segment, it rebuilds what `light` would have held of it, and goes on as `light` does.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from leanseg.ops.recompute.tape import ALWAYS

RECOMPUTE = ("none", "light", "max")


class TensorSizes(NamedTuple):
    """A step's tensors, in values for each pixel of the step's input."""

    stride: int
    narrow: float
    wide: float  # saved too, and as cheap to rebuild as the output
    output: float
    work: float  # what its backward adds at its worst moment


class HoldSchedule(NamedTuple):
    """For each kind of tensor in one step: the position from which backward holds it."""

    position: int = 0
    narrow: float = ALWAYS
    wide: float = ALWAYS
    shortcut: float = ALWAYS  # a projection
    output: float = ALWAYS
    normalised: float = ALWAYS  # the output of a norm whose input is at hand


@lru_cache(maxsize=64)
def plan(
    steps: tuple[TensorSizes, ...], head: float, taps: frozenset[int], recompute: str
) -> tuple[HoldSchedule, ...]:
    """A schedule for each step, and a last one for the heads.

    `head` is the heads' peak in values for each pixel of the image. `taps` are the steps whose
    outputs they read.
    """
    end = len(steps)
    if recompute == "none":
        return tuple(HoldSchedule(position, shortcut=position) for position in range(end + 1))

    def until(last: int) -> float:  # what is needed along with the heads is never dropped
        return ALWAYS if last == end else last

    chain = _Chain(steps, head, taps)
    limit = chain.light_peak(0, end) if recompute == "light" else chain.max_peak(0)
    schedules = []
    for first, last, room in chain.segments(limit):
        for start, stop in chain.runs(first, last, room):
            for position in range(start, stop + 1):
                output = ALWAYS if position == last else until(last if position == stop else stop)
                schedules.append(
                    HoldSchedule(
                        position,
                        narrow=until(last),
                        wide=until(stop),
                        shortcut=position if stop == end else stop,
                        output=output,
                        normalised=position,
                    )
                )
    return tuple(schedules)


class _Chain:
    """Least peaks by dynamic programming. Ranges include both ends; the heads are the last step."""

    def __init__(self, steps: tuple[TensorSizes, ...], head: float, taps: frozenset[int]) -> None:
        self.steps: list[TensorSizes] = []  # for each pixel of the image
        area = 1.0  # a power of two, so the sums below are exact
        for step in steps:
            self.steps.append(TensorSizes(step.stride, *(area * size for size in step[1:])))
            area /= step.stride**2
        self.steps.append(TensorSizes(1, 0, 0, 0, head))
        self.end, self.taps = len(steps), taps
        self.run_costs = cache(self._run_costs)
        self.light_peak = cache(self._light_peak)
        self.max_peak = cache(self._max_peak)

    def stops(self, first: int, last: int) -> Iterator[int]:
        """Where a part that starts at `first` may stop. What the heads read must be held."""
        tap = min((tap for tap in self.taps if tap >= first), default=last)
        yield from range(first, min(tap, last) + 1)
        if tap < last == self.end:
            yield last

    def _run_costs(self, start: int, stop: int) -> tuple[float, float]:
        """A run's peak in its own backward, and what it holds until then."""
        peak = alive = held = 0.0
        for step in self.steps[start : stop + 1]:
            alive += step.narrow + step.wide + step.output
            peak = max(peak, alive + step.work)
            held += step.narrow
        return peak, held + self.steps[stop].output

    def peak_with_run(self, start: int, stop: int, last: int) -> float:
        peak, held = self.run_costs(start, stop)
        return peak if stop == last else max(peak, held + self.light_peak(stop + 1, last))

    def _light_peak(self, first: int, last: int) -> float:
        return min(self.peak_with_run(first, stop, last) for stop in self.stops(first, last))

    def peak_with_segment(self, first: int, last: int) -> float:
        peak = self.light_peak(first, last)
        if last == self.end:
            return peak
        return max(peak, self.steps[last].output + self.max_peak(last + 1))

    def _max_peak(self, first: int) -> float:
        return min(self.peak_with_segment(first, last) for last in self.stops(first, self.end))

    def segments(self, room: float) -> Iterator[tuple[int, int, float]]:
        """Each with the room left to it. The last is never rebuilt, so it starts when it can."""
        first = 0
        while self.light_peak(first, self.end) > room:
            peaks = {at: self.peak_with_segment(first, at) for at in self.stops(first, self.end)}
            last = min(peaks, key=peaks.__getitem__)
            yield first, last, room
            room -= self.steps[last].output
            first = last + 1
        yield first, self.end, room

    def runs(self, first: int, last: int, room: float) -> Iterator[tuple[int, int]]:
        """Spare room goes to shorter runs, which rebuild less."""
        while first <= last:
            fitting = [
                stop
                for stop in self.stops(first, last)
                if self.peak_with_run(first, stop, last) <= room
            ]
            stop = self.end if self.end in fitting else fitting[0]
            yield first, stop
            room -= self.run_costs(first, stop)[1]
            first = stop + 1
