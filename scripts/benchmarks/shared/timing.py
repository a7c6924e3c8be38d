"""Times pieces of work, and lets rivals take turns."""

import time
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

Clock = Callable[[], float]
Timer = Callable[[], float]  # does its work once, and returns the seconds that count
T = TypeVar("T")


class Stopwatch:
    """Times a `with` block. Afterwards `seconds` holds the result."""

    seconds: float

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self.clock = clock

    def __enter__(self) -> Self:
        self.start = self.clock()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = self.clock() - self.start


def take_turns(
    timers: Mapping[str, Callable[[], T]],
    rounds: int,
    least_seconds: float = 0,
    alternate: bool = False,
) -> dict[str, list[T]]:
    """Calls every timer once a round, so that a busy spell of the machine slows all alike.

    More rounds follow until `least_seconds` have passed. With `alternate`, every second round
    runs in reverse order.
    """
    results: dict[str, list[T]] = {name: [] for name in timers}
    order, done = list(timers), 0
    deadline = time.perf_counter() + least_seconds
    while done < rounds or time.perf_counter() < deadline:
        for name in order:
            results[name].append(timers[name]())
        if alternate:
            order.reverse()
        done += 1
    return results
