"""The CSV files that the check writes. Users edit them, so an edited one is never replaced."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from leanseg.data.io.tables import csv_bytes
from leanseg.outputs import Outputs

TABLES = Outputs(["the check's tables"])
OLD_RECORDS = ".leanseg-tables.json"  # where older releases kept each table's SHA-256
CLASS_COLUMNS = ("in_export", "class", "colour")
UNUSED_COLUMNS = ("file", "part", "reason")


@dataclass(frozen=True)
class Tables:
    files: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # rows, by name
    inputs: Collection[Path] = ()  # what the user passed back, and will pass again

    def write(self, folder: Path) -> list[Path]:
        """Writes each table. Where the user's file has the name, it takes NAME.new.csv."""
        _take_over_records(folder)
        paths = []
        for name, rows in self.files.items():
            path, content = folder / f"{name}.csv", csv_bytes(rows)
            while os.path.lexists(path) and not (_holds(path, content) or self._is_spare(path)):
                path = path.with_suffix(".new.csv")
            if not _holds(path, content):  # if the user wrote just this, it stays theirs
                TABLES.write(path, content)
            paths.append(path)
        return paths

    def replace_all(self, folder: Path) -> list[Path]:
        """Writes the tables, and removes those of an earlier check that nobody has edited."""
        paths = self.write(folder)
        TABLES.remove(path for path in self.earlier(folder) if path not in paths)
        return paths

    def earlier(self, folder: Path) -> list[Path]:
        """The tables in the folder that a check wrote, and that nobody edited or passed back."""
        _take_over_records(folder)
        return [path for path in folder.glob("*.csv") if self._is_spare(path)]

    def _is_spare(self, path: Path) -> bool:
        return TABLES.owns(path) and path.resolve() not in self._inputs

    @cached_property
    def _inputs(self) -> set[Path]:
        return {path.resolve() for path in self.inputs}


def written_tables(folder: Path, names: Collection[str]) -> set[str]:
    """Those of a folder's files that the check wrote as tables, even if they were edited since."""
    old = _old_records(folder) if OLD_RECORDS in names else {}
    tables = (name for name in names if name.endswith(".csv"))
    return {name for name in tables if name in old or TABLES.wrote(folder / name)}


def _holds(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False


def _take_over_records(folder: Path) -> None:
    with suppress(OSError):  # then the tables count as the user's
        for name, digest in _old_records(folder).items():
            TABLES.record(folder / name, digest[:32])
        (folder / OLD_RECORDS).unlink()


def _old_records(folder: Path) -> dict[str, str]:
    try:
        digests = dict(json.loads((folder / OLD_RECORDS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return {
        path.name: str(digests[path.name]) for path in folder.glob("*.csv") if path.name in digests
    }
