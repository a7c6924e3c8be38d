"""Lists the files of an export, finds them by name, and records what was found out about them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from leanseg.data.check.problems import Problem
from leanseg.data.check.sweep import Answer, sweep
from leanseg.data.check.tables import written_tables
from leanseg.data.io.images import IMAGE_SUFFIXES, is_litter
from leanseg.data.io.text import fold
from leanseg.data.source import Area
from leanseg.errors import UserError
from leanseg.wording import printable

T = TypeVar("T")
MASK_SUFFIXES = {*IMAGE_SUFFIXES, ".npy"}
MAX_FILES = 2_000_000
_OUR_OUTPUT = {"check.json", "metrics.jsonl", "model.safetensors"}


@dataclass(frozen=True, slots=True, eq=False)
class File:
    """A file of an export. It is compared by identity: a `Tree` makes one for each path."""

    path: Path
    folders: tuple[str, ...]  # below the root
    stem: str
    suffix: str  # in lower case

    @property
    def parts(self) -> tuple[str, ...]:
        return *self.folders, self.path.name


class Row(NamedTuple):
    """An image with one file of its labels: a row of pairs.csv."""

    image: File
    mask: File | None  # or annotation file; None if the image shows no object
    split: str = ""
    label: str = ""  # the class of all that the mask marks
    group: str = ""
    area: Area | None = None  # of the image, if the row is not about all of it


class Tree:
    """The files below `data.root`, with the notes and problems that reading them brings up."""

    def __init__(self, root: Path, encoding: str | None = None) -> None:
        if not root.is_dir():
            fix = "Unpack it, or name its folder" if root.exists() else "Correct the path"
            raise UserError(f"data.root={root} is not a folder. {fix}.")
        self.root = root.resolve() if ".." in root.parts else root  # `select` compares paths
        self.files = list(_walk(self.root, ()))
        self.encoding = encoding  # of text that is not Unicode
        self.forget()

    def forget(self) -> None:
        """Starts the record of findings afresh."""
        self.read: dict[Path, None] = {}  # the tables, lists and documents in use
        self.unused: dict[tuple[Path, str], str] = {}  # reasons, by file and part
        self.notes: list[str] = []
        self.problems: list[Problem] = []

    def error(self, file: object, message: str, confirm: str = "") -> None:
        """Records an error. With `confirm`, it is a doubt that the table of that name settles."""
        self.problems.append(Problem(str(file), message, confirm=confirm))

    def warn(self, file: object, message: str) -> None:
        self.problems.append(Problem(str(file), message, error=False))

    def leave(self, path: Path, reason: str, part: str = "") -> None:
        """Records that a file, or a column, row or shape in it, is not used."""
        self.unused.setdefault((path, part), reason)

    def ask(self, title: str, keys: Mapping[T, str], job: Callable[[T], Answer]) -> dict[T, Answer]:
        """Runs a job on each item, or reuses its answer while the item's cache key stays the same.

        Items that cannot be read are left out, since the check will report them.
        """
        items = list(keys)
        answers = sweep(title, str(self.root), list(keys.values()), lambda at: job(items[at]))
        return {i: one for i, one in zip(items, answers, strict=True) if isinstance(one, dict)}

    def relative(self, path: Path) -> str:
        return str(path).removeprefix(os.path.join(self.root, "")).replace(os.sep, "/")

    @cached_property
    def by_name(self) -> dict[str, File]:
        """The files, by their paths as leanseg's tables write them."""
        return {printable(self.relative(file.path)): file for file in self.files}

    def named(self, written: str) -> File | None:
        """The file at exactly this path, since a near miss might be another image's file."""
        path = Path(os.path.normpath(self.root / os.path.expanduser(written.replace("\\", "/"))))
        name = written if written in self.by_name else self.relative(path)
        if name not in self.by_name and os.path.isfile(path):  # outside the root, or hidden
            self.by_name[name] = _file(path, Path(name).parts[:-1] if name != str(path) else ())
        return self.by_name.get(name)

    def select(self, key: str, text: str) -> list[File]:
        """The files that a folder, a file or a pattern names. `key` is the option, for errors."""
        path = Path(os.path.normpath(self.root / Path(text).expanduser()))
        if not os.path.exists(path) and os.path.exists(text):  # from the working directory
            path = Path(os.path.abspath(text))
        if os.path.exists(path):
            chosen = [file for file in self.files if file.path.is_relative_to(path)]
            if not chosen:  # outside the root
                chosen = list(_walk(path, (path.name,))) if path.is_dir() else [_file(path, ())]
        else:
            pattern = fold(text.replace("\\", "/").strip("/"))
            paths = {file: fold(f"/{'/'.join(file.parts)}/") for file in self.files}
            chosen = [file for file in paths if fnmatchcase(paths[file], f"*/{pattern}/*")]
        if not chosen:
            raise UserError(
                f"{key}={text} names no file under {self.root}. "
                "Give a folder, a file or a pattern such as '*/labels'."
            )
        return chosen


class Finder:
    """Finds files from paths written on another machine: the longest matching end wins."""

    def __init__(self, files: Iterable[File]) -> None:
        self.by_end: dict[tuple[str, ...], list[File]] = defaultdict(list)
        for file in files:
            folders = tuple(fold(folder) for folder in file.folders)
            for start in range(len(folders) + 1):
                for name in (file.path.name, file.stem):
                    self.by_end[*folders[start:], fold(name)].append(file)

    def find(self, written: str) -> list[File]:
        for text in dict.fromkeys((written, unquote(written))):
            *folders, name = (fold(part) for part in re.split(r"[\\/]+", text))
            stem, suffix = os.path.splitext(name)
            # People convert their images and keep the old list.
            for last in (name, stem) if suffix in IMAGE_SUFFIXES else (name,):
                for start in range(len(folders) + 1):
                    if found := self.by_end.get((*folders[start:], last)):
                        return found
        return []


def rasters(files: Iterable[File]) -> list[File]:
    """The files in an image format, be they images or masks."""
    return [file for file in files if file.suffix in IMAGE_SUFFIXES]


def shared_depth(one: Sequence[str], other: Sequence[str]) -> int:
    """How many leading items, such as folders, the two share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (a, b) in pairs if a != b), min(len(one), len(other)))


def _file(path: Path, folders: tuple[str, ...]) -> File:
    return File(path, folders, path.stem, path.suffix.lower())


def _walk(top: Path, prefix: tuple[str, ...]) -> Iterator[File]:
    """Yields the files below a folder. It follows links, but not in circles."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be listed ({error.strerror}). Make it readable.")

    count = 0
    above: dict[str, frozenset[str]] = {}  # the real paths of each folder and its parents
    for folder, children, names in os.walk(top, onerror=refuse, followlinks=True):
        parents, real = above.get(os.path.dirname(folder), frozenset()), os.path.realpath(folder)
        path = Path(folder)
        tables = written_tables(path, names)
        if real in parents or (parents and (tables or _OUR_OUTPUT.intersection(names))):
            children.clear()
            continue
        above[folder] = parents | {real}
        children[:] = sorted(c for c in children if not is_litter(c) and c != "lost+found")
        count += len(names)
        if count > MAX_FILES:
            raise UserError(f"{top}: holds over {MAX_FILES:,} files. Name the export's own folder.")
        folders = (*prefix, *path.relative_to(top).parts)
        own = sorted(set(names) - tables)
        yield from (_file(path / name, folders) for name in own if not is_litter(name))
