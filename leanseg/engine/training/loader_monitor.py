"""Watches whether the loader keeps up with the steps: turns the cache on, or says what to do."""

from collections import deque
from collections.abc import Callable

from leanseg.engine.training.loader import Loader
from leanseg.engine.training.loader_settings import LoaderSettings
from leanseg.engine.training.world import World

MOST_WAIT = 0.1  # of the steps' own time
DECIDING_STEPS = 2  # timed before the cache is decided on: early, so that one epoch fills it
WINDOW = 32  # steps. Workers deliver in bursts, so a single step's wait says little


class LoaderMonitor:
    """Times the waits for data. With `advises=False` it only turns the cache on."""

    def __init__(
        self,
        settings: LoaderSettings,
        world: World,
        say: Callable[[str], None],
        *,
        advises: bool = True,
    ) -> None:
        self._settings, self._world, self._say, self._advises = settings, world, say, advises
        self._times: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self._decided = False
        self._excused = 0  # steps to come whose wait says nothing about the rest of the run

    def add(self, step_seconds: float, wait_seconds: float) -> None:
        if self._excused:
            self._excused -= 1
            return
        self._times.append((step_seconds, wait_seconds))
        if len(self._times) == WINDOW:
            self.advise()

    def faster_loader(self, steps_left: int) -> Loader | None:
        """Returns a loader with the cache on: once, and only if decoding cannot keep up."""
        if self._decided or len(self._times) < DECIDING_STEPS:
            return None
        self._decided, loader = True, None
        fastest = min(step for step, _ in self._times)
        if self._world.any(self._settings.is_limited_by_decoding(fastest)):
            loader = self._settings.cached_loader(steps_left, self._say)
        filling = self._settings.filling_steps()
        if loader or 0 < filling < steps_left:
            self._times.clear()
            self._excused = filling + 1  # a new loader's first step waits for its workers to start
        return loader

    def advise(self) -> None:
        """Warns once if the loader is too slow."""
        work, wait = (sum(times[column] for times in self._times) for column in (0, 1))
        if self._advises and len(self._times) > DECIDING_STEPS and wait > MOST_WAIT * work:
            self._advises = False
            self._say(
                f"Steps wait for data, for {wait / work:.0%} of their own time. "
                f"{self._settings.advice()}"
            )
