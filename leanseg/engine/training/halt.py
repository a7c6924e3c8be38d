"""Stops all ranks between the same two steps."""

from leanseg.engine.training.world import World
from leanseg.errors import Stopped, UserError
from leanseg.signals import StopRequest


class Halt(Exception):
    """Raised on every rank between two steps, where the run can be saved."""

    def reason(self, done: int) -> Exception:
        problem, signal = self.args
        if problem:
            return UserError(f"{problem}\nThe run is saved, and stopped after step {done}.")
        status = 128 + signal  # the shells' convention
        return Stopped(f"Saved, and stopped after step {done}.", status)


def halt_together(world: World, stop: StopRequest, problem: str | None) -> None:
    """Raises `Halt` on all ranks at once, if any has had a signal or met a bad file."""
    if world.any(bool(problem or stop)):
        problems, signals = zip(*world.gather((problem, stop.signal)), strict=True)
        raise Halt(next(filter(None, problems), None), max(signals))
