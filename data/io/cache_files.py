"""Reads and writes the cache's files. A missing, damaged or unwritable one costs only time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from leanseg.errors import UserError
from leanseg.files import atomic_file


def digest(parts: Iterable[str]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode(errors="backslashreplace") + b"\0")
    return state.hexdigest()[:32]


def stamp(path: Path) -> str:
    """A key for caches, which changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return f"{path} missing"
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one rank make the file while the others wait. Without a lock, each makes it itself."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a read-only cache, or no locks
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> bool:
    """Writes a file so that others see all of it or none. Returns whether that worked."""
    try:
        with atomic_file(path, cached=True) as file:
            write(file)
    except UserError:
        return False
    return True


def read_array(path: Path) -> NDArray[Any] | None:
    """Memory-maps an array, so that only the parts in use are read. None if it is unreadable."""
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        return None


def write_array(path: Path, array: NDArray[Any]) -> bool:
    return write_whole(path, lambda file: np.save(file, array))
