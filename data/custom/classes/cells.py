"""One cell of a table or field of a record, as people and spreadsheets write it."""

import csv
import re
import unicodedata
from collections.abc import Sequence

from leanseg.data.source import Colour

MARKS = "\t;,|"  # that may separate cells
GAP = r"[\s,;:|\"']"
_LEVEL = r"(\d{1,3})(?:\.0+)?"
_RGB = rf"(?:rgba? ?)?[(\[]?\s*{_LEVEL}{GAP}+{_LEVEL}{GAP}+{_LEVEL}"
HEX = r"#([0-9a-fA-F]{2})([0-9a-fA-F]{2})([0-9a-fA-F]{2})(?:[0-9a-fA-F]{2})?"


def split_cells(line: str, mark: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    ]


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
    text = str(given).strip().lstrip("'").replace("−", "-")
    if not re.fullmatch(r"[+-]?\d{1,10}([.,]0+|([.,]\d+)?E[+-]0\d)?", text, re.IGNORECASE):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def tidy_name(name: object) -> str:
    text = "" if name is None else unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("\u200b", "").split())


def counts_up(numbers: Sequence[float | None]) -> bool:
    """Whether they are 0, 1, 2, ... or 1, 2, 3, ... in any order, as ids and row numbers are."""
    return any(set(numbers) == set(range(first, first + len(numbers))) for first in (0, 1))
