"""Writes files so that a crash or a full disk leaves either the old one or the new one."""

import io
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from leanseg.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTIAL = ".partial"
Opener = Callable[[Path], AbstractContextManager[BinaryIO]]


class WriteFailed(UserError):
    """A file could not be written. Unlike a bad input, that would stop the next file too."""


class CheckedFile(io.BufferedWriter):
    """A new file whose every write is whole, or raises.

    It hides its descriptor: Pillow's JPEG encoder and NumPy would write to that themselves, and
    can miss that the disk took only a part.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write to `path` into a `WriteFailed` that says what to do."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save hides the system's error behind one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise WriteFailed(
            f"Cannot write {path}: {cause.strerror or cause}. Free some space or make the folder "
            "writable, or choose another with out=. Files written earlier are intact."
        ) from None


@contextmanager
def atomic_file(path: Path, *, cached: bool = False) -> Iterator[BinaryIO]:
    """Opens a file for writing, which gets its name only once it is whole.

    Several processes may write a `cached` file at once, and a power cut may lose it.
    """
    name = uuid.uuid4().hex if cached else None
    with atomic_path(path, name=name, lasting=not cached) as partial, CheckedFile(partial) as file:
        yield file


@contextmanager
def atomic_path(
    path: Path,
    *,
    name: str | None = None,
    rename: Callable[[Path, Path], None] | None = None,
    lasting: bool = True,
) -> Iterator[Path]:
    """Yields a temporary path. At the end its file becomes `path`, by `rename` if that is given.

    Writers that may run at once must each give the unfinished file a `name` of their own.
    """
    partial = path.with_name((name or path.name) + PARTIAL)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            (rename or os.replace)(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    if not lasting:
        return
    # The new name lasts only once the folder is synced. Windows and some mounts cannot do that.
    with suppress(OSError), ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


def write_text(path: Path, text: str, opened: Opener = atomic_file) -> None:
    with opened(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, opened: Opener = atomic_file) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n", opened)


def write_figure(figure: "Figure", path: Path, opened: Opener = atomic_file) -> None:
    with opened(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=100)
