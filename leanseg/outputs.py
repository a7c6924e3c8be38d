"""Writes the commands' results without ever overwriting a user's work.

A file is replaced only if leanseg wrote it, from the same input, and nobody has changed it since.
To show that, each file has a record: one line with the digests of its bytes and of its sources. A
picture or an array ends with its record, where readers ignore it. Other formats allow no such
line, and have theirs in a hidden folder beside them. A record is written before its file gets its
name, and is never removed, so neither a kill nor a second command can leave a file without one.
"""

import hashlib
import itertools
import json
import os
import re
import socket
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from leanseg.errors import UserError
from leanseg.files import PARTIAL, CheckedFile, atomic_file, atomic_path, writing

RECORDS = ".leanseg-records"
_EARLIER = "earlier"
_UNRECORDED = "have no record, and may hold edits"
TAIL = 256  # the bytes at a file's end that hold its record, and what comes just before
_PICTURES = (".png", ".jpg", ".tif")
_CARRIERS = (*_PICTURES, ".npy")
_RECORD = re.compile(rb"\nleanseg ([0-9a-f]{32})((?: [0-9a-f]{32})+)\n")
# GDAL would show these overviews, statistics and masks in place of a new picture's own.
_GDAL_FILES = (".ovr", ".OVR", ".aux.xml", ".ovr.aux.xml", ".msk", ".MSK", ".msk.ovr")
_SIDECAR = ".aux.xml"  # GDAL may write one beside a new map, for its CRS

Inputs = Sequence[Sequence[str]]  # each input of a report, by names of which one must match


@dataclass(frozen=True)
class Outputs:
    """Writes and removes the files that are made from one input, such as an image's masks."""

    sources: Sequence[str] = ()
    """Names or digests of the input. One match is enough. With none, the file's name stands in."""
    overwrite: Collection[Path] = ()
    """The files to replace whoever wrote them."""
    fix: str = "Move it away, or name another out=."

    def claim(self, paths: Collection[Path]) -> None:
        """Refuses before the work starts, if any of these files may not be written."""
        self.require(paths)
        remove_abandoned({path.parent for path in paths})

    def require(self, paths: Iterable[Path]) -> None:
        """Raises, unless each name is free or its file may be replaced."""
        faults = []
        for path in paths:
            if os.path.isfile(path.parent):
                raise UserError(f"{path.parent}: is a file. Move it away, or name another out=.")
            if path not in self.overwrite and (fault := self._fault(path)):
                faults.append((path, fault))
        if faults:
            (path, fault), *others = faults
            names = ", ".join(os.path.relpath(other, path.parent) for other, _ in others[:12])
            also = f" The same goes for {names}{', and more' * (len(others) > 12)}."
            raise UserError(f"{path}: {fault}. {self.fix}{also * bool(others)}")

    def owns(self, path: Path) -> bool:
        """Whether the file is there, is from this input, and is as leanseg wrote it."""
        return os.path.lexists(path) and not self._fault(path)

    def wrote(self, path: Path) -> bool:
        """Whether the hidden folder has a record from this input, though the file may differ."""
        return any(self._is_source(path, record) for record in _records(path))

    def write(self, path: Path, content: bytes) -> None:
        with self.file(path) as file:
            file.write(content)

    @contextmanager
    def file(self, path: Path) -> Iterator[BinaryIO]:
        """Opens a file to write, which gets its name and its record once it is whole."""
        with self.path(path) as partial, CheckedFile(partial) as file:
            yield file

    @contextmanager
    def path(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path that becomes `path`, for a library that opens files itself."""
        name = f"{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        try:
            with atomic_path(path, name=name, rename=self._rename) as partial:
                yield partial
                self.record(path, file_digest(partial), partial)
        finally:
            with suppress(OSError):
                path.with_name(name + PARTIAL + _SIDECAR).unlink()

    def record(self, path: Path, digest: str, partial: Path | None = None) -> None:
        """Notes that `path` is ours while it has this digest. `partial` is about to become it."""
        line = b"\nleanseg %s %s\n" % (digest.encode(), b" ".join(self._keys(path)))
        if path.suffix in _CARRIERS:
            with open(partial or path, "ab") as file:
                file.write(line)
        elif line not in (record[0] for record in _records(path)):
            _records_file(path).parent.mkdir(exist_ok=True)
            with open(_records_file(path), "ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())

    def remove(self, paths: Iterable[Path]) -> list[Path]:
        """Deletes those of the files that it owns, so that they do not pass for new ones."""
        owned = list(filter(self.owns, paths))
        for path in owned:
            with writing(path):
                _remove_gdal_files(path)
                path.unlink(missing_ok=True)
        return owned

    def _rename(self, partial: Path, path: Path) -> None:
        # A link takes a free name in one step, so of two commands only one gets it.
        with suppress(OSError):
            os.link(partial, path)
        self.require([path])  # the work took time, in which somebody may have saved a file here
        _remove_gdal_files(path)
        with suppress(FileNotFoundError):
            os.replace(f"{partial}{_SIDECAR}", f"{path}{_SIDECAR}")
        os.replace(partial, path)

    def _fault(self, path: Path) -> str | None:
        """Says why the file of this name may not be replaced, or returns None if it may."""
        if os.path.exists(path) and not os.path.isfile(path):
            return "is not a file"
        try:
            with open(path, "rb") as file:  # once, since another command may replace it meanwhile
                if path.suffix in _CARRIERS:
                    records, size = _carried(file)
                else:
                    records, size = _records(path), None
                if not records:
                    return "has no record that leanseg wrote it, or was edited since"
                digest = _digest(file, size).encode()
        except (FileNotFoundError, NotADirectoryError):
            return "is a broken link" if path.is_symlink() else None
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        if not (matching := [record for record in records if record[1] == digest]):
            return "was edited since leanseg wrote it"
        is_ours = any(self._is_source(path, record) for record in matching)
        return None if is_ours else "was made from another input"

    def _keys(self, path: Path) -> list[bytes]:
        return [_hashed(source).encode() for source in self.sources or [path.name]]

    def _is_source(self, path: Path, record: re.Match[bytes]) -> bool:
        return any(key in record[2] for key in self._keys(path))


REPORTS = Outputs()  # those of `check` and `evaluate`, whose inputs `clear_report` compares


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return _digest(file)


def remove_abandoned(folders: Iterable[Path]) -> None:
    """Deletes the unfinished files of killed commands. Those of running ones stay."""
    for folder in folders:
        with suppress(OSError):
            for partial in folder.glob(f"{_host()}-*{PARTIAL}*"):
                process = partial.name.split("-")[1]
                if process.isdecimal() and not psutil.pid_exists(int(process)):
                    partial.unlink(missing_ok=True)


def set_aside(folder: Path, paths: Iterable[Path], why: str = _UNRECORDED) -> None:
    """Moves files from below `folder` into a subfolder `earlier` that has none of their names."""
    if not (names := [path.relative_to(folder) for path in paths]):
        return
    homes = (folder / (_EARLIER if n == 1 else f"{_EARLIER}_{n}") for n in itertools.count(1))
    home = next(home for home in homes if not any(os.path.lexists(home / name) for name in names))
    if why != _UNRECORDED or not os.path.exists(home):  # `predict` comes here for every image
        print(f"Earlier results {why}. They move to {home}")
    for name in names:
        with writing(home / name), suppress(FileNotFoundError):  # another command was first
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(home / name)


def unrecorded_report(summary: Path, keys: Collection[str], others: Iterable[Path]) -> list[Path]:
    """Lists the files of a report without records, such as an older release's. It may hold edits.

    The report is recognised by the `keys` of its JSON file, `summary`.
    """
    try:
        held = dict(json.loads(summary.read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    if REPORTS.wrote(summary) or not held.keys() >= set(keys):
        return []
    # The summary goes last, so that after a kill the rest is still known by it.
    return [path for path in (*others, summary) if path.is_file()]


def is_report_of(summary: Path, inputs: Inputs) -> bool:
    """Whether the last report of this name was made from these inputs."""
    try:
        held = json.loads(_inputs_file(summary).read_bytes())
        return all(set(old) & set(map(_hashed, new)) for old, new in zip(held, inputs, strict=True))
    except (OSError, ValueError, TypeError):
        return False


def clear_report(
    summary: Path, inputs: Inputs, files: Iterable[Path], more: Iterable[Path] = ()
) -> None:
    """Removes the last report's unchanged `files`, or sets them aside if it had other inputs.

    `more` files are set aside with them, but never removed.
    """
    if is_report_of(summary, inputs):
        REPORTS.remove(files)
    else:
        set_aside(summary.parent, [*more, *filter(REPORTS.owns, files)], "are of another input")
    marks = json.dumps([list(map(_hashed, one)) for one in inputs])
    with atomic_file(_inputs_file(summary), cached=True) as file:
        file.write(marks.encode())


def _inputs_file(summary: Path) -> Path:
    return summary.parent / RECORDS / f"{summary.name}.inputs"


def _records_file(path: Path) -> Path:
    return path.parent / RECORDS / path.name


def _records(path: Path) -> list[re.Match[bytes]]:
    """Reads the records in the hidden folder, one for each content that this name has had."""
    try:
        return list(_RECORD.finditer(_records_file(path).read_bytes()))
    except OSError:
        return []


def _carried(file: BinaryIO) -> tuple[list[re.Match[bytes]], int]:
    """Returns the record that the file ends with, if any, and the size of what precedes it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - TAIL))
    tail = file.read()
    records = [record for record in _RECORD.finditer(tail) if record.end() == len(tail)]
    return records, size - sum(len(record[0]) for record in records)


def _digest(file: BinaryIO, size: int | None = None) -> str:
    """Hashes the file's first `size` bytes, or all of them."""
    state, size = hashlib.sha256(), file.seek(0, os.SEEK_END) if size is None else size
    file.seek(0)
    while block := file.read(min(2**20, size - file.tell())):
        state.update(block)
    return state.hexdigest()[:32]


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _host() -> str:
    """Names this machine, since a process id means nothing on another that shares the folder."""
    return _hashed(socket.gethostname())[:8]


def _remove_gdal_files(path: Path) -> None:
    for ending in _GDAL_FILES if path.suffix in _PICTURES else ():
        if os.path.isfile(stale := f"{path}{ending}"):
            Path(stale).unlink(missing_ok=True)
