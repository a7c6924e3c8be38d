"""Parses the cells and rows of a class table, as people and spreadsheets write them."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from leanseg.data.io.text import fold
from leanseg.data.source import Colour

MARKS = "\t;,|"  # that may separate cells
GAP = r"[\s,;:|\"']"
_LEVEL = r"(\d{1,3})(?:\.0+)?"
_RGB = rf"(?:rgba? ?)?[(\[]?\s*{_LEVEL}{GAP}+{_LEVEL}{GAP}+{_LEVEL}"
HEX = r"#([0-9a-fA-F]{2})([0-9a-fA-F]{2})([0-9a-fA-F]{2})(?:[0-9a-fA-F]{2})?"

# Column titles, the likelier first.
NAME_TITLES = (
    *("readable", "name", "classname", "labelname", "names", "classnames", "title", "class"),
    *("label", "category", "classes", "labels", "categories", "description"),
)
VALUE_TITLES = (
    *("pixelvalue", "pixelvalues", "value", "maskvalue", "labelvalue", "classvalue", "greyvalue"),
    *("grayvalue", "greylevel", "graylevel", "intensity", "pixel", "grey", "gray", "maskid", "id"),
    *("idx", "index", "classid", "labelid", "categoryid", "classindex", "labelindex", "code"),
    *("number", "no", "label", "class"),
)
COLOUR_TITLES = (
    *("color", "colour", "rgb", "colorrgb", "colourrgb", "rgbcolor", "rgbcolour", "rgbvalue"),
    *("rgbvalues", "rgbcode", "colorcode", "colourcode", "hex", "hexcode", "hexcolor", "hexcolour"),
    "rgba",
)
TITLES = {*NAME_TITLES, *VALUE_TITLES, *COLOUR_TITLES, "r", "g", "b", "red", "green", "blue"}


@dataclass(frozen=True)
class Entry:
    """One row of a class table."""

    name: str
    value: int | None = None
    colour: Colour | None = None
    source: str | None = None  # in a table that the check wrote: what the export's files hold
    spare: dict[str, Any] = field(default_factory=dict, compare=False)  # the other columns' cells
    sure: bool = field(default=False, compare=False)  # `value` is titled as the pixels' value


def as_title(cell: object) -> str:
    """A column's title without case, signs and brackets: "Class ID (0-9)" gives "classid"."""
    return re.sub(r"[\W_]+", "", re.sub(r"\(.*\)", "", fold(str(cell))))


def split_cells(line: str, mark: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def parse_colour(given: object) -> Colour | None:
    """Reads "#804080", "128,64,128", "(128 64 128)" or a list, and drops an alpha after it."""
    text = ",".join(map(str, given[:3])) if isinstance(given, list | tuple) else str(given).strip()
    if found := re.fullmatch(HEX.replace("#", "#?"), text):
        red, green, blue = (int(part, 16) for part in found.groups())
    elif found := re.fullmatch(rf"{_RGB}(?:{GAP}+[\d.]+)?\s*[)\]]?", text, re.IGNORECASE):
        red, green, blue = (int(part) for part in found.groups())
    else:
        return None
    return (red, green, blue) if max(red, green, blue) < 256 else None


def parse_value(given: object) -> int | None:
    """Reads a whole number, also as a spreadsheet saves it: 7, 7,0 or 7.00E+00."""
    text = str(given).strip().lstrip("'").replace("−", "-")
    if not re.fullmatch(r"[+-]?\d{1,10}([.,]0+|([.,]\d+)?E[+-]0\d)?", text, re.IGNORECASE):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def tidy_name(name: object) -> str:
    """Normalises a name's Unicode form and white space."""
    text = "" if name is None else unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("\u200b", "").split())


def counts_up(numbers: Sequence[float | None]) -> bool:
    """Whether the numbers are 0, 1, 2, ... or 1, 2, 3, ... in any order, as ids are."""
    return any(set(numbers) == set(range(first, first + len(numbers))) for first in (0, 1))


def from_record(record: dict[str, Any]) -> Entry | None:
    """Reads a row whose cells have titles. None if it has no name, or a cell is unreadable."""
    values = {key: parse_value(record[key]) for key in VALUE_TITLES if key in record}
    named = [key for key in NAME_TITLES if tidy_name(record.get(key))]
    # A column called "class" or "label" holds the names in some tables and the values in others.
    name = next((key for key in named if values.get(key) is None), next(iter(named), None))
    if name is None:
        return None
    title, value = next(
        ((k, v) for k, v in values.items() if v is not None and k != name), ("", None)
    )
    colour = next((parse_colour(record[key]) for key in COLOUR_TITLES if key in record), None)
    for keys in (("r", "g", "b"), ("red", "green", "blue")):
        if record.keys() >= set(keys):
            colour = parse_colour([parse_value(record[key]) for key in keys])
    # A value or colour that is there but unreadable must not pass for a table without any.
    has_value = record.keys() & set(VALUE_TITLES).difference(NAME_TITLES)
    has_colour = any(map(record.get, (*COLOUR_TITLES, "r", "red")))
    if value is None and colour is None and (has_value or has_colour):
        return None
    used = {name, title, *COLOUR_TITLES, "r", "g", "b", "red", "green", "blue"}
    spare = {key: cell for key, cell in record.items() if key not in used}
    sure = title in VALUE_TITLES[: VALUE_TITLES.index("id")]
    return Entry(str(record[name]), value, colour, spare=spare, sure=sure)
