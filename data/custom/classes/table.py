"""Reads a class table: names, with mask values, colours, both or neither."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leanseg.data.check.tables import CLASS_COLUMNS
from leanseg.data.custom.classes.cells import parse_colour, parse_value, tidy_name
from leanseg.data.custom.classes.entry import Entry, as_title, from_record
from leanseg.data.custom.classes.table_rows import parse_rows
from leanseg.data.io.tables import read_csv
from leanseg.data.io.text import MAX_TABLE_BYTES, fold, read_json, read_text, read_yaml
from leanseg.errors import UserError

DECIDES = "It outranks data.mask_values, data.unlabelled and data.first_value."
OTHER = "(other)"  # in an exact table: every other value, or the pixels outside every shape
_LISTS = ("names", "classes", "labels", "categories", "classnames", "id2label", "colors", "colours")


@dataclass(frozen=True)
class Table:
    origin: str  # the file, or the option
    entries: tuple[Entry, ...]
    plain_text: bool = False  # and so may have a title, unlike JSON, YAML or an option
    headings: tuple[str, ...] = ()  # the lines that name no class

    @property
    def exact(self) -> bool:
        """Whether it says what the files hold for each class, so that nothing is worked out."""
        return self.entries[0].source is not None

    @property
    def has_values(self) -> bool:
        return all(entry.value is not None for entry in self.entries)

    @property
    def has_colours(self) -> bool:
        return any(entry.colour is not None for entry in self.entries)


def class_rows(table: Table | None) -> list[Entry]:
    """The entries without LabelMe's __ignore__, which is not a class."""
    return [entry for entry in table.entries if entry.name != "__ignore__"] if table else []


def by_value(entries: Iterable[Entry]) -> dict[int, Entry]:
    """The entries by value. One without a value gets its row number."""
    return {row if entry.value is None else entry.value: entry for row, entry in enumerate(entries)}


def read_table(path: Path, encoding: str | None = None) -> Table:
    suffix, origin = path.suffix.lower(), str(path)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path}: is a spreadsheet. Save it as CSV.")
    if suffix == ".json":
        return _checked(_from_document(read_json(path, MAX_TABLE_BYTES, encoding), origin), origin)
    if suffix in (".yaml", ".yml"):
        return _checked(_from_document(read_yaml(path, encoding), origin), origin)
    text = read_text(path, MAX_TABLE_BYTES, encoding)
    if rows := read_csv(path, CLASS_COLUMNS[:2], encoding):
        return _exact(list(rows.values()), origin)
    table = parse_table(text, origin)
    lines = filter(re.compile(r"\w").search, map(tidy_name, text.split("\n")[:300]))
    headings = [line for line in lines if not any(e.name in line for e in table.entries[:300])]
    return replace(table, plain_text=True, headings=tuple(headings))


def _exact(rows: list[dict[str, str]], origin: str) -> Table:
    sources = [fold(row["in_export"]) for row in rows]
    if twice := [source for source, count in Counter(sources).items() if count > 1 or not source]:
        raise UserError(f'{origin}: in_export is empty or repeated ("{twice[0]}"). Keep one row.')
    entries = [
        Entry(row["class"], None, parse_colour(row.get("colour")), source)
        for row, source in zip(rows, sources, strict=True)
    ]
    return _checked(entries, origin)


def parse_table(text: str, origin: str) -> Table:
    return _checked(parse_rows(text, origin), origin)


def _from_document(document: Any, origin: str) -> list[Entry]:
    if isinstance(document, dict):
        parts = {as_title(key): part for key, part in document.items()}
        for key in _LISTS:
            if isinstance(parts.get(key), list | dict):
                return _from_document(parts[key], origin)
    items = list(document.items()) if isinstance(document, dict) else []
    items += [(None, item) for item in document] if isinstance(document, list) else []
    entries = []
    for key, item in items:
        if (entry := _from_item(key, item)) is None:
            raise UserError(
                f"{origin}: {str(item if key is None else {key: item})[:60]} is not a class. "
                "List names, or map each name to its value or colour."
            )
        entries.append(entry)
    return entries


def _from_item(key: Any, item: Any) -> Entry | None:
    """Reads a record, a name, value: name, name: value, name: colour or colour: name."""
    if isinstance(item, dict):
        record = {} if key is None else {"name" if parse_value(key) is None else "id": key}
        return from_record(record | {as_title(k): part for k, part in item.items()})
    if isinstance(item, str) and (key is None or parse_value(key) is not None):
        return Entry(item, parse_value(key))
    if key is not None and parse_value(item) is not None:
        return Entry(key, value=parse_value(item))
    if key is not None and parse_colour(item):
        return Entry(key, colour=parse_colour(item))
    if isinstance(item, str) and not str(key).isalpha() and parse_colour(key):
        return Entry(item, colour=parse_colour(key))
    return None


def _checked(entries: list[Entry], origin: str) -> Table:
    def tidy(name: str) -> str:
        name = tidy_name(name)
        return name[1:-1].strip() if len(name) > 2 and name[0] == name[-1] in "\"'" else name

    entries = [replace(entry, name=tidy(entry.name)) for entry in entries]
    if not entries or not all(entry.name for entry in entries):
        raise UserError(f"{origin}: a class has no name, or there is none. Write one class a line.")
    owners: dict[object, str] = {}
    for entry in entries:
        if entry.value is not None and owners.setdefault(entry.value, entry.name) != entry.name:
            raise UserError(
                f'{origin}: "{owners[entry.value]}" and "{entry.name}" both have the value '
                f"{entry.value}. Give each class its own."
            )
    return Table(origin, tuple(entries))
