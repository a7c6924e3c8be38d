"""CSV files in which names stay text when a spreadsheet opens them."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from leanseg.data.io.text import printable
from leanseg.files import atomic_file


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    # Every name is quoted, since some spreadsheets split at semicolons too.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    with atomic_file(path) as file:
        file.write(text.getvalue().encode("utf-8-sig"))  # Excel needs the mark


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # no formulas
