"""The CSV files that the check writes. Users edit them, so an edited one is never replaced."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from leanseg.data.io.tables import csv_bytes
from leanseg.outputs import Outputs

TABLES = Outputs(["the check's tables"])
CLASS_COLUMNS = ("in_export", "class", "colour")
UNUSED_COLUMNS = ("file", "part", "reason")


@dataclass(frozen=True)
class Tables:
    """The tables of one check: pairs.csv, classes.csv and unused.csv."""

    files: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # rows, by name
    inputs: Collection[Path] = ()  # what the user passed back, and will pass again

    def write(self, folder: Path) -> list[Path]:
        """Writes the tables, and removes an earlier check's others. Returns their paths.

        Where a user's file has a table's name, the table becomes NAME.new.csv.
        """
        spare, paths = self.earlier(folder), []
        for name, rows in self.files.items():
            path, content = folder / f"{name}.csv", csv_bytes(rows)
            while os.path.lexists(path) and not (path in spare or _holds(path, content)):
                path = path.with_suffix(".new.csv")
            if not _holds(path, content):  # if the user wrote just this, it stays theirs
                TABLES.write(path, content)
            paths.append(path)
        TABLES.remove(path for path in spare if path not in paths)
        return paths

    def earlier(self, folder: Path) -> list[Path]:
        """Lists the folder's tables that a check wrote, and that nobody edited or passed back."""
        unedited = list(filter(TABLES.owns, folder.glob("*.csv")))
        inputs = {path.resolve() for path in self.inputs if unedited}
        return [path for path in unedited if path.resolve() not in inputs]


def written_tables(folder: Path, names: Collection[str]) -> set[str]:
    """Picks out the file names that are the check's tables, even if they were edited since."""
    return {name for name in names if name.endswith(".csv") and TABLES.wrote(folder / name)}


def _holds(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False
