"""The user's functions that get each line of metrics.jsonl."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from leanseg.engine.records.log import Listener
from leanseg.errors import Stopped
from leanseg.signals import StopRequest


@contextmanager
def calling(
    callbacks: Sequence[Callable[[dict[str, Any]], object]], stop: StopRequest
) -> Iterator[Listener]:
    """Yields a listener for the log, which calls the user's callbacks.

    A callback's error stops the run as a signal does, and is raised once the run is saved.
    """
    failures: list[BaseException] = []

    def listen(record: dict[str, Any]) -> None:
        if failures:
            return
        try:
            for callback in callbacks:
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
