"""Gives the classes their ids, and stops at a table that might give them the wrong names."""

import re
from collections.abc import Callable, Collection, Sequence

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.table import DECIDES, OTHER, Table, class_rows
from leanseg.data.custom.options import Options
from leanseg.data.io.text import fold
from leanseg.data.palette import default_colours
from leanseg.data.source import IGNORE, MAX_CLASSES, Colour
from leanseg.errors import UserError
from leanseg.wording import some

_BACKGROUND = ("background", "bg", "back ground")
_VOID = ("void", "unlabeled", "unlabelled", "unknown", "ignore", "ignored", "nodata", "no data")
_TITLE_TRAITS: tuple[Callable[[str], object], ...] = (
    lambda name: name != name.lower(),
    re.compile(r"\d").search,
    re.compile("[^su]s$").search,  # a plural
)


def is_background(name: str) -> bool:
    return fold(name).strip("_") in _BACKGROUND


def outside_class(model: Sequence[str]) -> str:
    """The class that a model's polygons leave uncovered: its background, or else its first."""
    return next(filter(is_background, model), model[0])


def is_void(name: str) -> bool:
    """Whether a name, such as "void" or "unlabelled", stands for pixels without a class."""
    return fold(name).strip("_") in _VOID


def may_have_title(table: Table) -> bool:
    """Whether a table is a file of bare names, of which the first might be a title."""
    first = table.entries[0].name
    if not table.plain_text or table.has_values or table.has_colours or len(table.entries) < 2:
        return False
    return not (is_background(first) or is_void(first) or first == "__ignore__")


def check_title(table: Table, used: Collection[int]) -> list[str]:
    """Stops, or returns a note, if a list's first row may be a title that shifts every name.

    The sign of a title is that no label has the last row's id. `used` are the labels' ids.
    """
    last = len(table.entries) - 1
    if not may_have_title(table) or not used or max(used) >= last:
        return []
    first, *others = (entry.name for entry in table.entries)
    doubt = (
        f'no label uses its last row, "{others[-1]}", so "{first}" may be a title. If it is, '
        "remove it or pass data.first_value=-1. If it is class 0, pass data.first_value=0."
    )
    wordy = len(first.split()) > max(len(name.split()) for name in others)
    unlike = any(trait(first) and not any(map(trait, others)) for trait in _TITLE_TRAITS)
    if wordy or unlike or is_background(others[0]):
        raise Ambiguous(table.origin, doubt)
    special = is_void(others[-1]) or is_background(others[-1])  # 255, or what no shape covers
    return [f"{table.origin}: {doubt}"] if set(used) == set(range(last)) and not special else []


def check_columns(table: Table, listed: Sequence[int], used: Collection[int]) -> None:
    """Stops if another column of numbers could be the table's values, with other names."""
    names = [entry.name for entry in table.entries]
    taken = dict(zip(listed, names, strict=True))
    for title in () if table.entries[0].sure else table.entries[0].spare:
        column = [parse_value(entry.spare.get(title)) for entry in table.entries]
        other = dict(zip(column, names, strict=True))
        fits = None not in column and all(column.count(value) == 1 for value in used)
        if fits and any(other[value] != taken.get(value) for value in used):
            ours = "values" if table.has_values else "rows, counted from 0,"
            raise Ambiguous(
                table.origin,
                f'its {ours} and its column "{title}" give the labels different names. Title the '
                'right column "value", remove the other, or list the classes with their values, '
                f"as in data.classes=[{names[0]}:{column[0]},...].",
            )


class Numbering:
    """Gives each name a class id, in order of arrival. Equal names share one."""

    def __init__(self, options: Options, table: Table | None = None) -> None:
        # The check's own table keeps no name for what it ignores, so any name may be right.
        self._any_name = bool(table and table.exact and class_rows(table) != list(table.entries))
        self.names: list[str] = []
        self.ids: dict[str, int] = {}  # by folded name
        self._colours: list[Colour | None] = []
        self.ignored = {fold(str(item)) for item in options.ignore}
        self._met: set[str] = set()

    def add(self, name: str, colour: Colour | None = None, ignore: bool = False) -> int:
        key = fold(name)
        self._met.add(key)
        if ignore or key in self.ignored or key == "__ignore__":
            self.ids.setdefault(key, IGNORE)
            return IGNORE
        if self.ids.get(key, IGNORE) == IGNORE:
            self.ids[key] = len(self.names)
            self.names.append(name)
            self._colours.append(colour)
        return self.ids[key]

    def finish(self, where: object) -> tuple[tuple[str, ...], tuple[Colour, ...]]:
        """Checks the classes and `data.ignore`, and returns the names and the colours."""
        if len(self.names) > MAX_CLASSES:
            fault = f"has {len(self.names):,} classes, over the limit of {MAX_CLASSES}."
            fix = "Give several the same name to merge them, or drop some with data.ignore."
            raise Ambiguous(where, f"{fault} {fix}")
        for item in () if self._any_name else sorted(self.ignored - self._met):
            if parse_value(item) is None and not re.match(r"[#\[(]|\d+\D\d+\D\d+", item):
                raise UserError(f'data.ignore: "{item}" is no class. Use: {some(self.names, 30)}.')
        if not self.names:
            raise Ambiguous(where, "no class is left. Check the labels and data.ignore.")
        given = [colour for colour in self._colours if colour]
        own = len(set(given)) == len(self.names)
        return tuple(self.names), tuple(given) if own else default_colours(len(self.names))


def number_shapes(
    labels: Sequence[str], options: Options, table: Table | None = None, model: Sequence[str] = ()
) -> tuple[Numbering, int, str]:
    """Numbers the labels of shapes. Also returns the id outside all shapes, and a note on it.

    `model` has the classes of the model that predicted the shapes, if one did.
    """
    numbering = Numbering(options, table)
    if table and table.exact:
        ids = {row.source or "": numbering.add(row.name, row.colour) for row in table.entries}
        if OTHER not in ids:
            raise UserError(f"{table.origin}: add a row {OTHER}, for pixels outside every shape.")
        numbering.ids = ids
        return numbering, ids[OTHER], f"{table.origin} gives each label its class. {DECIDES}"
    labels = labels if table else [*model, *labels]
    if options.unlabelled == "ignore":
        outside, note = IGNORE, "Pixels outside every shape are ignored."
    else:
        name = outside_class(model) if model and outside_class(model) in labels else "background"
        outside = numbering.add(name := next(filter(is_background, labels), name))
        note = (
            "Pixels outside every shape are class 0, "
            f"{'the background' if is_background(name) else name} "
            "(data.unlabelled=ignore leaves them out instead)."
        )
    for label in labels:
        numbering.add(label)
    numbering.ids[OTHER] = outside
    return numbering, outside, note
