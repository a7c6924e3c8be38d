"""Reads CSV files as spreadsheets save them, and writes them so that names stay text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from leanseg.data.io.text import fold, read_text
from leanseg.errors import UserError
from leanseg.files import Opener, atomic_file
from leanseg.wording import printable


def write_csv(path: Path, rows: Iterable[Sequence[object]], opened: Opener = atomic_file) -> None:
    with opened(path) as file:
        file.write(csv_bytes(rows))


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """Formats rows as CSV, in which no text can run as a spreadsheet's formula."""
    text = io.StringIO()
    # Every name is quoted, since some spreadsheets split at semicolons too.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the mark


def read_csv(
    path: Path, needed: Collection[str], encoding: str | None = None
) -> dict[int, dict[str, str]] | None:
    """Reads each row as a dict, by line number. None if no header has the `needed` titles."""
    lines = read_text(path, encoding=encoding).split("\n")
    try:
        for at, line in enumerate(lines[:10]):  # a title may stand above the header
            for mark in ",;\t|":
                titles = [fold(cell) for cell in _cells(next(_reader([line], mark), []))]
                if set(titles) >= set(needed):
                    return _records(path, lines, at + 1, mark, titles)
    except csv.Error as error:
        raise UserError(f"{path}: is not valid CSV ({error}). Check its quotes.") from None
    return None


def _records(
    path: Path, lines: list[str], start: int, mark: str, titles: list[str]
) -> dict[int, dict[str, str]]:
    if twice := [title for title in titles if title and titles.count(title) > 1]:
        raise UserError(f'{path}: has two columns called "{twice[0]}". Keep one.')
    records, reader = {}, _reader((f"{line}\n" for line in lines[start:]), mark)
    for cells in map(_cells, reader):
        line = start + reader.line_num
        if any(cells[len(titles) :]) or "\n" in "".join(cells):
            raise UserError(
                f"{path}: line {line} has more cells than the header, or a quote left open. "
                f"Put names that hold {mark!r} in quotes."
            )
        if any(cells) and [fold(cell) for cell in cells] != titles:
            records[line] = dict.fromkeys(titles, "") | dict(zip(titles, cells, strict=False))
    return records


def _reader(lines: Iterable[str], mark: str) -> Any:
    return csv.reader(lines, delimiter=mark, skipinitialspace=True)


def _cells(row: list[str]) -> list[str]:
    """Strips each cell's padding, and the apostrophe that kept it from being a formula."""
    return [re.sub(r"^'(?='*\s*[-=+@\d])", "", cell.replace("\u200b", "").strip()) for cell in row]


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    # No formulas. A name's own apostrophe gets another, where reading would take one off.
    return f"'{text}" if re.match(r"[\s\u200b]*[-=+@]|'+\s*[-=+@\d]", text) else text
