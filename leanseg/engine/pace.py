"""Watches whether the loader keeps up with the steps: turns the cache on, or says what to do."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from leanseg.engine.feed import Feed
from leanseg.engine.world import World

MOST_WAIT = 0.1  # of the steps' own time
DECIDING_STEPS = 2  # timed before the cache is decided on: early, so that one epoch fills it
WINDOW = 32  # steps. Workers deliver in bursts, so a single step's wait says little


class Supply(Protocol):
    def is_limited_by_decoding(self, step_seconds: float) -> bool: ...

    def cached_feed(self, say: Callable[[str], None]) -> Feed | None: ...

    def steps_until_full_speed(self) -> int: ...

    def advice(self) -> str: ...


class Pace:
    """Every rank gives it the same steps."""

    def __init__(self, supply: Supply, world: World, say: Callable[[str], None]) -> None:
        self._supply, self._world, self._say = supply, world, say
        self._times: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self._steps = 0
        self._decided = self._said = False

    def add(self, step_seconds: float, wait_seconds: float) -> None:
        self._steps += 1
        if not self._decided or self._steps > self._supply.steps_until_full_speed():
            self._times.append((step_seconds, wait_seconds))
        if len(self._times) == WINDOW:
            self.advise()

    def faster_feed(self) -> Feed | None:
        """The same samples from the cache: once, and only if decoding cannot keep up."""
        if self._decided or self._steps < DECIDING_STEPS:
            return None
        self._decided, feed = True, None
        fastest = min(step for step, _ in self._times)
        if self._world.any(self._supply.is_limited_by_decoding(fastest)):
            feed = self._supply.cached_feed(self._say)
        if self._supply.steps_until_full_speed():
            self._times.clear()
        return feed

    def advise(self) -> None:
        """Also for the end of a run that is shorter than the window."""
        work, wait = (sum(times[column] for times in self._times) for column in (0, 1))
        if not self._said and len(self._times) > DECIDING_STEPS and wait > MOST_WAIT * work:
            self._said = True
            self._say(
                f"Steps wait for data, for {wait / work:.0%} of their own time. "
                f"{self._supply.advice()}"
            )
