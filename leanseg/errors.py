"""The errors that end a command without a traceback, and its exit status."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",  # the CPU allocator on Linux and macOS
    "not enough memory",  # and on Windows
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "_ALLOCATION_FAILED",
    "unable to find an engine",  # cuDNN, when no algorithm's workspace fits
    "Unable to find a valid cuDNN algorithm",
    "miopenStatusAllocFailed",
    # CUDA operators that refuse a tensor of 2**31 elements. A smaller size is the cure here too.
    "less than INT_MAX elements",
    "32-bit index math",
    "canUse32BitIndexMath",
    "numel() < std::numeric_limits<int32_t>::max()",
    "numel() <= std::numeric_limits<int32_t>::max()",
)
# A pipe that `head` has closed, on POSIX and on Windows, and a terminal that has hung up.
_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL, errno.EIO)


class UserError(Exception):
    """A mistake in the input. Its message names the cause and the fix; the exit status is 2."""


class Stopped(Exception):
    """The work ended early, through nobody's mistake. The message says how to go on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Output:
    """A standard stream that goes silent at its first failed write, and raises nothing."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream or io.StringIO()  # None if the process was started without it
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._try(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self.stream.flush)

    def _try(self, method: Callable[..., object], *text: str) -> None:
        try:
            method(*text)
        except OSError as error:
            self.failure = error
            # What is left in the buffer would fail again when Python exits.
            with suppress(OSError), open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self.stream.fileno())


@contextmanager
def lasting_output() -> Iterator[_Output]:
    """Lets the work in this block go on when its output cannot be written. Yields stdout."""
    out: Any = _Output(sys.stdout)
    err: Any = _Output(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield out
        finally:
            out.flush()


@contextmanager
def quiet_readers() -> Iterator[None]:
    """Hides the file readers' warnings about metadata, which name no file and change no pixel."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.|pyogrio")
        warnings.filterwarnings("ignore", "The dataset's nodata attribute is shadowing")
        yield


@dataclass
class Exit:
    status: int = 0


@contextmanager
def exit_status() -> Iterator[Exit]:
    """Runs the block as a command: its errors become a message and the yielded `status`.

    The command goes on to its end, whether or not anyone still reads what it prints.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name may not fit the console's code page
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    end = Exit()
    with lasting_output() as out, quiet_readers():
        try:
            yield end
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            end.status = 2
        except Stopped as stop:
            if str(stop):
                print(stop, file=sys.stderr)
            end.status = stop.status
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            end.status = 130
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            cause = first_line(error) or type(error).__name__
            print(
                f"error: Out of memory ({cause}). End other programs that use the memory, or "
                "choose a smaller size or backbone: `leanseg fit` lists what fits.",
                file=sys.stderr,
            )
            end.status = 2
        out.flush()
        if out.failure and out.failure.errno not in _READER_IS_GONE:
            print(f"error: Some output was lost: {out.failure.strerror}.", file=sys.stderr)
            end.status = end.status or 2


def is_out_of_memory(error: BaseException) -> bool:
    # torch's class is known by its name, so that this module need not import torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
