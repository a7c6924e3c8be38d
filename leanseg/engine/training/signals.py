"""Ctrl-C and SIGTERM become a request that the loop answers between two steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0

    def __bool__(self) -> bool:
        return self.signal != 0

    def ask(self, number: int, _frame: Any = None) -> None:
        # A second Ctrl-C means now. One key press can arrive twice, from the terminal and from a
        # launcher that passes it on, hence the second's grace.
        if not self:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        allowed = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self.ask) for number in SIGNALS if allowed}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def deaf_children() -> Iterator[None]:
    """Processes started in this block never hear the two signals.

    Terminals and schedulers signal a whole process group, but workers and the twin must last
    until their parent has saved and ends them itself.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_ctrl_c(_worker: int = 0) -> None:
    """For the child itself to call, since Windows has no signal masks to inherit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
