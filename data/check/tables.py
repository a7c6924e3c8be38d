"""The CSV files that the check writes. Users edit them, so an edited one is never replaced."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from leanseg.data.io.tables import csv_bytes
from leanseg.files import atomic_file

MARKER = ".leanseg-tables.json"  # the digest of each file as the check wrote it
CLASS_COLUMNS = ("in_export", "class", "colour")
UNUSED_COLUMNS = ("file", "part", "reason")


@dataclass(frozen=True)
class Tables:
    files: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # rows, by name
    inputs: Collection[Path] = ()  # what the user passed back, and will pass again

    def write(self, folder: Path) -> list[Path]:
        digests, paths = written_tables(folder), []
        inputs = {path.resolve() for path in self.inputs}
        for name, rows in self.files.items():
            path, content = folder / f"{name}.csv", csv_bytes(rows)
            while path.exists() and (held := path.read_bytes()) != content:
                if _digest(held) == digests.get(path.name) and path.resolve() not in inputs:
                    break
                path = path.with_suffix(".new.csv")
            paths.append(path)
            if path.exists() and held == content:  # if the user wrote it, it stays theirs
                continue
            with atomic_file(path) as file:
                file.write(content)
            digests[path.name] = _digest(content)
            with atomic_file(folder / MARKER) as file:
                file.write(json.dumps(digests).encode())
        return paths


def written_tables(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
