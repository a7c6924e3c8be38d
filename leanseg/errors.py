"""The errors that end a command without a traceback, and its exit status."""

import io
import sys
from collections.abc import Callable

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
)


class UserError(Exception):
    """The commands print the message, without a traceback, and exit with status 2.

    The message names the cause and the fix.
    """


class Stopped(Exception):
    """The work ended early, through nobody's mistake. The message says how to go on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def exit_status(job: Callable[[], int | None]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name may not fit the console's code page
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return job() or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Stopped as stop:
        if str(stop):
            print(stop, file=sys.stderr)
        return stop.status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        print(
            f"error: Out of memory ({cause}). End other programs that use the memory, or choose "
            "a smaller size or backbone: `leanseg fit` lists what fits.",
            file=sys.stderr,
        )
        return 2


def is_out_of_memory(error: BaseException) -> bool:
    # torch's class is known by its name, so that this module need not import torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
