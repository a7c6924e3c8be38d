"""Reads a class table: names, with mask values, colours, both or neither."""

import csv
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leanseg.data.source import Colour
from leanseg.data.text import MAX_TABLE_BYTES, fold, read_json, read_text, read_yaml
from leanseg.errors import UserError

# Column titles, the likelier first.
_NAME = (
    *("readable", "name", "classname", "labelname", "names", "classnames", "title", "class"),
    *("label", "category", "classes", "labels", "categories", "description"),
)
_VALUE = (
    *("pixelvalue", "pixelvalues", "value", "maskvalue", "labelvalue", "classvalue", "greyvalue"),
    *("grayvalue", "greylevel", "graylevel", "intensity", "pixel", "grey", "gray", "maskid", "id"),
    *("idx", "index", "classid", "labelid", "categoryid", "classindex", "labelindex", "code"),
    *("number", "no", "label", "class"),
)
_COLOUR = (
    *("color", "colour", "rgb", "colorrgb", "colourrgb", "rgbcolor", "rgbcolour", "rgbvalue"),
    *("rgbvalues", "rgbcode", "colorcode", "colourcode", "hex", "hexcode", "hexcolor", "hexcolour"),
)
_TITLES = {*_NAME, *_VALUE, *_COLOUR, "r", "g", "b", "red", "green", "blue"}
_LIST_TITLES = {*_NAME, "pixelvalue"} - {"title", "description"}  # those two are likelier classes

_NUMBER = r"[+-]?\d{1,10}(?:[.,]0+)?"
_GAP = r"[\s,;:|\"']"
_LEVEL = r"(\d{1,3})(?:\.0+)?"
_TRIPLE = rf"(?:rgb)?[(\[]?\s*{_LEVEL}{_GAP}+{_LEVEL}{_GAP}+{_LEVEL}\s*[)\]]?"
_HEX = r"#([0-9a-fA-F]{2})([0-9a-fA-F]{2})([0-9a-fA-F]{2})"
_FORMS = [  # of a row without a header, the fuller first
    re.compile(f"{_GAP}*" + f"(?: *= *|{_GAP}+)".join(parts) + f"{_GAP}*")
    for value in [rf"(?P<value>{_NUMBER})[.)]?"]
    for colour in [f"(?P<colour>{_TRIPLE}|{_HEX})"]
    for name in [r"(?P<name>(?=.*[^\d\s.,;:|=\"])[^\s,;:|].*?)"]
    for parts in (
        (value, colour, name),
        (value, name, colour),
        (colour, name),
        (name, f"{colour}(?::.*)?"),  # CVAT adds ":parts:actions"
        (value, name),
        (name, value),
    )
]
_CVAT = re.compile(r"(?P<name>[^:]+):\s*(?P<colour>\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*")


@dataclass(frozen=True)
class Entry:
    name: str
    value: int | None = None
    colour: Colour | None = None


@dataclass(frozen=True)
class Table:
    origin: str  # the file, or the option
    entries: tuple[Entry, ...]

    @property
    def has_values(self) -> bool:
        return all(entry.value is not None for entry in self.entries)

    @property
    def has_colours(self) -> bool:
        return any(entry.colour is not None for entry in self.entries)


def read_table(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path}: is a spreadsheet. Save it as CSV.")
    if suffix not in (".json", ".yaml", ".yml"):
        return parse_table(read_text(path, MAX_TABLE_BYTES), str(path))
    document = read_json(path, MAX_TABLE_BYTES) if suffix == ".json" else read_yaml(path)
    return _checked(_from_document(document, str(path)), str(path))


def parse_table(text: str, origin: str) -> Table:
    lines = [" ".join(re.split(r"[^\S\t]+", line)).strip(" ") for line in text.split("\n")]
    if any(len(line) > 2000 for line in lines):
        raise UserError(f"{origin}: has a line too long for a class. Write one class a line.")
    rows = {
        number: line
        for number, line in enumerate(lines, 1)
        if line.strip('\t ,;|"') and not re.match(r'"?sep=', line, re.IGNORECASE)
    }
    for number, row in rows.items():
        if row.count('"') % 2 and re.search(r'(^|[,;\t]) ?"', row):
            raise UserError(
                f"{origin}: line {number} leaves a quote open. Keep a name on one line."
            )
    entries = _by_header(rows, origin)
    if entries is None:
        rows = {n: row for n, row in rows.items() if not re.match(r"//|#(?![\da-fA-F]{6}\b)", row)}
        entries = _by_form(rows, origin)
    return _checked(entries, origin)


def parse_colour(given: object) -> Colour | None:
    """From "#804080", "128,64,128", "(128 64 128)" or a list."""
    text = ",".join(map(str, given[:3])) if isinstance(given, list | tuple) else str(given).strip()
    if found := re.fullmatch(_HEX.replace("#", "#?"), text):
        red, green, blue = (int(part, 16) for part in found.groups())
    elif found := re.fullmatch(_TRIPLE, text, re.IGNORECASE):
        red, green, blue = (int(part) for part in found.groups())
    else:
        return None
    return (red, green, blue) if max(red, green, blue) < 256 else None


def parse_value(given: object) -> int | None:
    text = str(given).strip().lstrip("'").replace("−", "-")
    if not re.fullmatch(r"[+-]?\d{1,10}([.,]0+|([.,]\d+)?E[+-]0\d)?", text, re.IGNORECASE):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def tidy_name(name: object) -> str:
    text = "" if name is None else unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("\u200b", "").split())


def _title(cell: object) -> str:
    return re.sub(r"[\W_]+", "", re.sub(r"\(.*\)", "", fold(str(cell))))


def _by_header(rows: dict[int, str], origin: str) -> list[Entry] | None:
    for number in list(rows)[:10]:
        numbers_follow = any(re.search(r"[\d#]", rows[n]) for n in rows if n > number)
        for mark in "\t;,|" + " " * numbers_follow:  # "class b" may be a name
            titles = [_title(cell) for cell in _cells(rows[number], mark)]
            known = [title for title in titles if title in _TITLES]
            if len(known) < 2 or not set(known) & set(_NAME):
                continue
            if mark == " " or ":" in rows[number]:  # names may hold spaces; CVAT has its own form
                for above in [n for n in rows if n <= number and all(t in _TITLES for t in titles)]:
                    del rows[above]
                return None
            body = {n: _cells(row, mark, len(titles)) for n, row in rows.items() if n > number}
            return _columns(titles, body, mark, origin)
    return None


def _cells(row: str, mark: str, most: int = 0) -> list[str]:
    cells = next(csv.reader([row], delimiter=mark, skipinitialspace=True))
    if mark == "\t" and len(cells) > most:  # extra tabs that only line the columns up
        cells = cells[:1] + [cell for cell in cells[1:] if cell.strip()]
    return [cell.strip() for cell in cells]


def _columns(titles: list[str], body: dict[int, list[str]], mark: str, origin: str) -> list[Entry]:
    entries: dict[int, Entry | None] = {}
    colour_at = next((at for at, title in enumerate(titles) if title in _COLOUR), None)
    for number, cells in body.items():
        if [_title(cell) for cell in cells] == titles or not re.search(r"\w", "".join(cells)):
            continue  # the header again, or a rule under it
        if colour_at is not None and len(cells) == len(titles) + 2:  # r,g,b without quotes
            cells[colour_at : colour_at + 3] = [",".join(cells[colour_at : colour_at + 3])]
        elif len(cells) > len(titles) and titles[-1] in _NAME:
            cells[len(titles) - 1 :] = [f"{mark} ".join(filter(None, cells[len(titles) - 1 :]))]
        entries[number] = _from_record(dict(zip(titles, cells, strict=False)))
    return _alike(entries, {n: mark.join(cells) for n, cells in body.items()}, origin, True)


def _from_record(record: dict[str, Any]) -> Entry | None:
    values = {key: parse_value(record[key]) for key in _VALUE if key in record}
    named = [key for key in _NAME if tidy_name(record.get(key))]
    # A column called "class" or "label" holds the names in some tables and the values in others.
    name = next((key for key in named if values.get(key) is None), next(iter(named), None))
    if name is None:
        return None
    value = next((v for key, v in values.items() if v is not None and key != name), None)
    colour = next((parse_colour(record[key]) for key in _COLOUR if key in record), None)
    for keys in (("r", "g", "b"), ("red", "green", "blue")):
        if all(key in record for key in keys):
            colour = parse_colour([parse_value(record[key]) for key in keys])
    # A value or colour that is there but unreadable must not pass for a table without any.
    bad_value = value is None and any(key in record for key in _VALUE if key not in _NAME)
    bad_colour = colour is None and any(record.get(key) for key in (*_COLOUR, "r", "red"))
    if (bad_value or bad_colour) and value is None and colour is None:
        return None
    return Entry(str(record[name]), value, colour)


def _by_form(rows: dict[int, str], origin: str) -> list[Entry]:
    if not rows:
        return []
    cells = [cell for cell in re.split("[,;\t]", next(iter(rows.values()))) if cell.strip()]
    if len(rows) == 1 and len(cells) > 1 and all(re.match(r"\s*[^\W\d]", cell) for cell in cells):
        return [Entry(cell) for cell in cells]
    forms = [_CVAT, *_FORMS]
    fits = [[form.fullmatch(row) for row in rows.values()] for form in forms]
    best = next((found for found in fits if 2 * sum(map(bool, found)) > len(rows)), [])
    # "zone 1" and "zone 2" are names. Only a stronger mark than a space sets a last number apart.
    spaced = best is fits[-1] and not any(re.search(r"[\t,;:|=]", row) for row in rows.values())
    if best and not (spaced and not _counts_from_zero(best)):
        entries = {
            number: found
            and Entry(
                found["name"],
                parse_value(found.groupdict().get("value")),
                parse_colour(found.groupdict().get("colour")),
            )
            for number, found in zip(rows, best, strict=True)
        }
        return _alike(entries, rows, origin)
    if any(re.fullmatch(r"[\d.]+([\s,;]+[\d.]+)+", row) for row in rows.values()):
        raise UserError(f"{origin}: has rows of numbers without a name. Add a column of names.")
    names = [row.strip("\t ,;") for row in rows.values()]
    return [Entry(name) for name in names[_title_rows(names, list(rows)) :]]


def _title_rows(names: list[str], numbers: list[int]) -> int:
    """How many rows head a bare list. One too few would shift every class's name."""
    wordy = " " in names[0] and len(names) > 2
    if wordy and _title(names[1]) in _LIST_TITLES:
        return 2
    about = re.search(r"(?i)\b(class|classes|labels|categories|names|list|legend)\b", names[0])
    set_apart = wordy and numbers[1] - numbers[0] > 1 == numbers[2] - numbers[1]
    above_background = wordy and _title(names[1]) == "background" and not names[0].islower()
    described = wordy and about and not re.search(r"(?i)\bclass \w{1,3}$", names[0])
    plain = _title(names[0]) in _LIST_TITLES or names[0].endswith(":")
    return int(bool(plain or set_apart or above_background or described))


def _counts_from_zero(rows: list[re.Match[str] | None]) -> bool:
    found = [row for row in rows if row]
    distinct = len({row["name"] for row in found}) == len(found)
    return distinct and any(parse_value(row["value"]) == 0 for row in found)


def _alike(
    entries: dict[int, Entry | None], rows: dict[int, str], origin: str, columns: bool = False
) -> list[Entry]:
    """Rows without a number may stand above and below the table. Any other odd row is an error."""

    def form(entry: Entry | None) -> tuple[bool, bool] | None:
        return (entry.value is not None, entry.colour is not None) if entry else None

    forms = Counter(form(entry) for entry in entries.values() if entry)
    if not forms and entries:
        raise UserError(
            f"{origin}: line {min(entries)} lacks a name, or has a value or colour that cannot be "
            "read. Write values as whole numbers, and colours as r,g,b or #rrggbb."
        )
    usual = max(forms, key=lambda one: (forms[one], one), default=None)
    good = [number for number, entry in entries.items() if form(entry) == usual]
    for number in sorted(entries.keys() - set(good)):
        row = rows[number].strip("\t ,;|")
        numbers = re.search(r"(^|[,;:|=\t])\s*[#(\[]?\d+\s*($|[,;:|=\t])|\d+ \d+ \d+", row)
        cells = columns and re.search(r"[,;|\t]", rows[number].rstrip("\t ,;|"))
        prose = not (numbers or cells) or re.match(r"(?i)total\b", row)
        if not row.startswith("# ") and (good[0] < number < good[-1] or not prose):
            raise UserError(
                f"{origin}: line {number} ({row[:60]!r}) is not like line {good[0]} "
                f"({rows[good[0]][:60]!r}). Give it a name and a whole value or a colour."
            )
    return [entry for number in good if (entry := entries[number])]


def _from_document(document: Any, origin: str) -> list[Entry]:
    if isinstance(document, dict):
        parts = {_title(key): part for key, part in document.items()}
        for key in ("names", "classes", "labels", "categories", "classnames", "id2label"):
            if isinstance(parts.get(key), list | dict):
                return _from_document(parts[key], origin)
    items = list(document.items()) if isinstance(document, dict) else []
    items += [(None, item) for item in document] if isinstance(document, list) else []
    entries = []
    for key, item in items:
        entry = None
        if isinstance(item, dict):
            record = {} if key is None else {"name" if parse_value(key) is None else "id": key}
            entry = _from_record(record | {_title(k): part for k, part in item.items()})
        elif isinstance(item, str) and (key is None or parse_value(key) is not None):
            entry = Entry(item, parse_value(key))
        elif key is not None and parse_value(item) is not None:
            entry = Entry(key, value=parse_value(item))
        elif key is not None and parse_colour(item):
            entry = Entry(key, colour=parse_colour(item))
        elif isinstance(item, str) and not str(key).isalpha() and parse_colour(key):
            entry = Entry(item, colour=parse_colour(key))
        if entry is None:
            raise UserError(
                f"{origin}: {str(item if key is None else {key: item})[:60]} is not a class. "
                "List names, or map each name to its value or colour."
            )
        entries.append(entry)
    return entries


def _checked(entries: list[Entry], origin: str) -> Table:
    def tidy(name: str) -> str:
        name = tidy_name(name)
        return name[1:-1].strip() if len(name) > 2 and name[0] == name[-1] in "\"'" else name

    entries = [Entry(tidy(entry.name), entry.value, entry.colour) for entry in entries]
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
