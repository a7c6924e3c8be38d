"""Finds and reads a class table: names, with mask values, colours, both or neither."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leanseg.data.check.problems import Ambiguous
from leanseg.data.check.tables import CLASS_COLUMNS
from leanseg.data.custom.classes import cells
from leanseg.data.custom.classes.cells import Entry, as_title, parse_colour, parse_value, tidy_name
from leanseg.data.custom.classes.table_rows import parse_rows
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.io.tables import read_csv
from leanseg.data.io.text import MAX_TABLE_BYTES, fold, read_ends, read_json, read_text, read_yaml
from leanseg.errors import UserError

DECIDES = "It outranks data.mask_values, data.unlabelled and data.first_value."
OTHER = "(other)"  # in an exact table: every other value, or the pixels outside every shape
_LISTS = ("names", "classes", "labels", "categories", "classnames", "id2label", "colors", "colours")
_TABLE_NAME = re.compile(r"class|label|colou?r|categor|palette|legend|names|mapping|objectinfo")
# A program's settings may have such a key too, with null or a number.
_YAML_KEY = re.compile(rb"(?im)(^|,)\W*(names|classes)\W*:(?! *(null|\d+) *(#|$))")
_JSON_KEY = re.compile(rb'"(labels|classes)"\s*:\s*[\[{]')
_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".labels")


@dataclass(frozen=True)
class Table:
    """The rows of a class table, and where they come from."""

    origin: str  # the file, or the option
    entries: tuple[Entry, ...]
    plain_text: bool = False  # and so may have a title, unlike JSON, YAML or an option
    headings: tuple[str, ...] = ()  # the lines that name no class

    @property
    def exact(self) -> bool:
        """Whether it is like the check's classes.csv, which leaves nothing to be worked out."""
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


def find_table(
    tree: Tree, given: str | Sequence[object] | Table | None, labels: Iterable[File]
) -> Table | None:
    """Reads the table that `data.classes` gives, or else the one beside the label files."""
    if given is None:
        return _table_beside(tree, set(labels))
    if isinstance(given, Table):
        return given
    if isinstance(given, str):
        files = [] if fold(given) == "none" else tree.select("data.classes", given)
        return _fullest(tree, [_use(tree, file) for file in files[:100]])
    items = [str(item).strip() for item in given]
    if all(":" in item for item in items):  # name:value, or name:colour
        return _checked(parse_rows("\n".join(items), "data.classes"), "data.classes")
    return Table("data.classes", tuple(map(Entry, items)))


def _table_beside(tree: Tree, labels: set[File]) -> Table | None:
    """Looks for class tables in the folders at or above the label files."""
    above = {file.folders[:depth] for file in labels for depth in range(len(file.folders) + 1)}
    files = [f for f in tree.files if f not in labels and _is_table(f) and f.path not in tree.read]
    near = [file for file in files if file.folders in above] or (files if len(files) < 5 else [])
    if files and not near:
        tree.warn(files[0].path, "may be a class table. To use it, name it with data.classes.")
    found = []
    for file in near:
        try:
            table = _use(tree, file)
        except UserError as error:
            way_out = "Or pass data.classes=FILE, or data.classes=none."
            fault = str(error).removeprefix(f"{file.path}: ")
            raise Ambiguous(file.path, f"{fault} {way_out}") from None
        if any(re.search(r"\.(png|jpe?g|tiff?)\b", fold(entry.name)) for entry in table.entries):
            del tree.read[file.path]
            tree.warn(file.path, "lists files, so it is not used.")
        else:
            found.append(table)
    return _fullest(tree, found)


def _is_table(file: File) -> bool:
    """Whether a file's name or first keys are those of a class table."""
    name = fold(file.path.name)
    if file.suffix not in _TABLE_SUFFIXES or names.split_of([file.stem]) or "readme" in name:
        return False
    if _TABLE_NAME.search(name) or name == "data.yaml":  # which may be cut off before its names
        return True
    # YOLO's settings, Vistas' config.json and Supervisely's meta.json list the classes.
    is_json = file.suffix == ".json" and name.startswith(("config", "meta", "dataset"))
    key = _JSON_KEY if is_json else _YAML_KEY if file.suffix in (".yaml", ".yml") else None
    return bool(key and key.search(read_ends(file.path, 2**14)))


def _use(tree: Tree, file: File) -> Table:
    """Reads a table, and records the columns and title lines that are not used."""
    table = read_table(file.path, tree.encoding)
    tree.read[file.path] = None
    for title in table.entries[0].spare:
        tree.leave(file.path, "gives no name, value or colour", f'column "{title}"')
    for line in table.headings:
        titles = cells.TITLES.intersection(map(as_title, re.split(r"[,;:|]", line) + line.split()))
        if len(titles) < 2 and as_title(line) not in cells.TITLES:
            tree.leave(file.path, "is a title or a remark", f'line "{line[:60]}"')
    return table


def _fullest(tree: Tree, tables: list[Table]) -> Table | None:
    """Picks the table that holds every row of the others. Stops if they disagree."""

    def meanings(table: Table, by_colour: bool) -> set[tuple[object, str]]:
        if table.exact:
            return {(entry.source, entry.name) for entry in table.entries}
        if by_colour:
            return {(entry.colour, fold(entry.name)) for entry in class_rows(table)}
        return {(value, fold(entry.name)) for value, entry in by_value(class_rows(table)).items()}

    if not tables:
        return None
    fullest = max(tables, key=lambda t: (t.has_colours, len(t.entries), not t.plain_text))
    for table in tables:
        by_colour = table.has_colours and fullest.has_colours
        if not meanings(table, by_colour) <= meanings(fullest, by_colour):
            first, second = (shlex.quote(tree.relative(Path(t.origin))) for t in (fullest, table))
            raise Ambiguous(
                table.origin,
                f"lists other classes than {fullest.origin}. If one table fits all the masks, "
                f"choose it with data.classes={first} or data.classes={second}. "
                "data.classes=none does without.",
            )
    return fullest


def read_table(path: Path, encoding: str | None = None) -> Table:
    """Reads a class table from JSON, YAML, CSV or plain text."""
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
    table = _checked(parse_rows(text, origin), origin)
    lines = filter(re.compile(r"\w").search, map(tidy_name, text.split("\n")[:300]))
    headings = [line for line in lines if not any(e.name in line for e in table.entries[:300])]
    return replace(table, plain_text=True, headings=tuple(headings))


def _exact(rows: list[dict[str, str]], origin: str) -> Table:
    """Makes an exact table from the rows of a classes.csv."""
    sources = [fold(row["in_export"]) for row in rows]
    if twice := [source for source, count in Counter(sources).items() if count > 1 or not source]:
        raise UserError(f'{origin}: in_export is empty or repeated ("{twice[0]}"). Keep one row.')
    entries = [
        Entry(row["class"], None, parse_colour(row.get("colour")), source)
        for row, source in zip(rows, sources, strict=True)
    ]
    return _checked(entries, origin)


def _from_document(document: Any, origin: str) -> list[Entry]:
    """Reads the classes in parsed JSON or YAML."""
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
            shown = str(item if key is None else {key: item})[:60]
            fix = "List names, or map each name to its value or colour."
            raise UserError(f"{origin}: {shown} is not a class. {fix}")
        entries.append(entry)
    return entries


def _from_item(key: Any, item: Any) -> Entry | None:
    """Reads a record, a name, value: name, name: value, name: colour or colour: name."""
    if isinstance(item, dict):
        record = {} if key is None else {"name" if parse_value(key) is None else "id": key}
        return cells.from_record(record | {as_title(k): part for k, part in item.items()})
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
    """Makes a table with tidy names. Stops at a missing name or a repeated value."""

    def tidy(name: str) -> str:
        name = tidy_name(name)
        return name[1:-1].strip() if len(name) > 2 and name[0] == name[-1] in "\"'" else name

    entries = [replace(entry, name=tidy(entry.name)) for entry in entries]
    if not entries or not all(entry.name for entry in entries):
        raise UserError(f"{origin}: a class has no name, or there is none. Write one class a line.")
    owners: dict[object, str] = {}
    for entry in entries:
        if entry.value is not None and owners.setdefault(entry.value, entry.name) != entry.name:
            fault = f'"{owners[entry.value]}" and "{entry.name}" both have the value {entry.value}'
            raise UserError(f"{origin}: {fault}. Give each class its own.")
    return Table(origin, tuple(entries))
