"""Stops a run in good order: all ranks between the same two steps, with the command to resume."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from leanseg.config.given import Callback
from leanseg.config.saved import CONFIG_FILE, network_overrides
from leanseg.config.schema import Config
from leanseg.engine.training.world import RunContext, failing_alone, is_lost_rank, spans_machines
from leanseg.errors import Stopped, UserError
from leanseg.processes import python_line, train_line
from leanseg.signals import StopRequest


class Halt(Exception):
    """Raised on every rank between two steps, where the run can be saved."""

    def reason(self, done: int) -> Exception:
        problem, number = self.args
        if problem:
            return UserError(f"{problem}\nThe run is saved, and stopped after step {done}.")
        return Stopped(f"Saved, and stopped after step {done}.", 128 + number)  # as shells count


@contextmanager
def halting_together(context: RunContext) -> Iterator[None]:
    """Raises `Halt` on all ranks after this block, if any has met a bad file or had a signal."""
    (_, world, stop), problem = context, ""
    try:
        yield
    except UserError as error:
        problem = str(error)
    if world.any(bool(problem or stop)):
        problems, numbers = zip(*world.gather((problem, stop.signal)), strict=True)
        raise Halt(next(filter(None, problems), None), max(numbers))


@contextmanager
def calling(callbacks: Sequence[Callback], stop: StopRequest) -> Iterator[Callback]:
    """Yields a function that passes a record to the user's callbacks.

    A callback's error stops the run as a signal does, and is raised once the run is saved.
    """
    failures: list[BaseException] = []

    def listen(record: dict[str, Any]) -> None:
        try:
            for callback in () if failures else callbacks:
                callback(deepcopy(record))  # the run keeps some of its records
        except (Exception, KeyboardInterrupt) as error:
            failures.append(error)
            stop.ask(signal.SIGTERM)

    try:
        yield listen
    except Stopped:
        if not failures:
            raise
    if failures:
        failures[0].add_note("A callback raised this. The run is saved, and can be resumed.")
        raise failures[0]


@contextmanager
def saying_how_to_resume(cfg: Config, context: RunContext) -> Iterator[None]:
    """Adds the command that continues the run to whatever ends this block early."""
    folder, world, _ = context

    def advice() -> str:
        if not (folder / CONFIG_FILE).exists():
            return ""
        shared = f"\nEvery machine must see {folder / CONFIG_FILE}." if spans_machines() else ""
        network = [] if "network" in cfg.from_python else network_overrides(cfg)
        words = [f"resume={folder}", *network]
        line = python_line(words, cfg.from_python) if cfg.given else train_line(*words)
        return f"\nTo continue: {line}{shared}"

    try:
        with failing_alone():
            yield
    except UserError as error:
        raise UserError(f"{error}{advice()}") from None
    except Stopped as stop:
        raise Stopped(f"{stop}{advice()}" if world.is_first else "", stop.status) from None
    except KeyboardInterrupt:
        raise Stopped(f"Interrupted.{advice()}", 130) from None
    except RuntimeError as error:  # a traceback would not explain another process's death
        if world.size > 1 and is_lost_rank(error):
            cause = f"Rank {world.rank} lost contact with another rank, which has died or frozen."
        elif str(error).startswith("DataLoader worker") or "</torch_" in str(error):
            cause = (
                "A loader worker died, or shared memory is full. Lower data.workers, or give the "
                "run more memory and shared memory (Docker's --shm-size)."
            )
        else:
            raise
        raise Stopped(f"error: {cause}{advice()}", 1) from None
