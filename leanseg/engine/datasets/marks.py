"""Fingerprints of a command's inputs, by which it knows them after they have moved or changed."""

import os
from contextlib import suppress
from pathlib import Path

from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.data.io.cache_files import digest
from leanseg.data.source import DataSet
from leanseg.outputs import file_digest


def weights_marks(files: list[Path], out: Path) -> list[str]:
    """Identifies weights by content, which a move keeps, and by path, which training keeps."""
    each = ([file_digest(file), *_places(file, out)] for file in files)
    return ["\n".join(marks) for marks in zip(*each, strict=False)]


def data_marks(data: DataConfig, data_set: DataSet | None, out: Path) -> list[str]:
    """Identifies a built-in data set by name, and any other by its path and its images."""
    tables = data_set and data_set.tables
    if not (tables or isinstance(data, CustomDataConfig)):
        return [f"data={data.name}"]
    marks = _places(Path(data.root).expanduser(), out) if data.root else []
    if tables:
        marks.append(digest(sorted({entry.image_checksum for entry in tables.pairs})))
    return marks


def _places(path: Path, out: Path) -> list[str]:
    """Gives a path in full, and relative to `out`, which still holds if both move together."""
    places = [os.path.realpath(path)]
    with suppress(ValueError):  # they are on two drives
        places.append(os.path.relpath(places[0], os.path.realpath(out)))
    return places
