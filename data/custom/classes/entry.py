"""One class of a table, from a record whose columns may have any of the usual titles."""

import re
from dataclasses import dataclass, field
from typing import Any

from leanseg.data.custom.classes.cells import parse_colour, parse_value, tidy_name
from leanseg.data.io.text import fold
from leanseg.data.source import Colour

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
    name: str
    value: int | None = None
    colour: Colour | None = None
    source: str | None = None  # in a table that the check wrote: what the export's files hold
    spare: dict[str, Any] = field(default_factory=dict, compare=False)  # the other columns' cells
    sure: bool = field(default=False, compare=False)  # `value` is titled as the pixels' value


def as_title(cell: object) -> str:
    return re.sub(r"[\W_]+", "", re.sub(r"\(.*\)", "", fold(str(cell))))


def from_record(record: dict[str, Any]) -> Entry | None:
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
