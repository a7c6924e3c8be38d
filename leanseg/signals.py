"""Turns Ctrl-C, SIGTERM and their like into a request to stop, which waits for the step's end."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

ORDERS = (signal.SIGINT, signal.SIGTERM)
# A terminal has closed, or a scheduler will soon end the job. Windows has none of these.
NOTICES = tuple(s for s in signal.Signals if s.name in ("SIGHUP", "SIGUSR1", "SIGUSR2"))
SIGNALS = (*ORDERS, *NOTICES)


def audible_signals() -> list[signal.Signals]:
    """Lists the signals that stop a run. A notice that is ignored, as under nohup, stays so."""
    return [*ORDERS, *(s for s in NOTICES if signal.getsignal(s) not in (signal.SIG_IGN, None))]


class StopRequest:
    """A flag that a signal sets. `signal` is the number of the first one, or 0."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._notices: set[int] = set()

    def __bool__(self) -> bool:
        return self.signal != 0

    def ask(self, number: int, _frame: Any = None) -> None:
        if number in NOTICES:
            self._notices.add(number)
        # A second Ctrl-C means now. One key press can arrive twice, from the terminal and from a
        # launcher that passes it on, hence the second's grace.
        if not self:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self, numbers: Sequence[int] = SIGNALS) -> Iterator[None]:
        """Takes over the signals for this block.

        Afterwards, with the work saved, each notice goes on to the handler that it had before.
        That is how submitit comes to requeue its job.
        """
        audible = audible_signals() if threading.current_thread() is threading.main_thread() else []
        before = {n: signal.signal(n, self.ask) for n in numbers if n in audible}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            notices, self._notices = self._notices, set()
            for number in notices:
                if callable(handler := before.get(number)):
                    handler(number, None)


@contextmanager
def deaf_children() -> Iterator[None]:
    """Blocks the signals that stop a run, in every process that this block starts.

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
    """Ignores Ctrl-C. A child calls it itself, since Windows has no signal masks to inherit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
