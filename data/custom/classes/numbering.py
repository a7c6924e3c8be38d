"""Finds an export's class table, and numbers the classes."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, Problem, some
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.entry import Entry
from leanseg.data.custom.classes.table import Table, by_value, class_rows, parse_table, read_table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.options import Options
from leanseg.data.io.text import fold, read_ends
from leanseg.data.palette import default_colours
from leanseg.data.source import IGNORE, MAX_CLASSES, Colour
from leanseg.errors import UserError

_TABLE_NAME = re.compile(r"class|label|colou?r|categor|palette|legend|names|mapping|objectinfo")
_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".labels")
_BACKGROUND = ("background", "bg", "back ground")
_VOID = ("void", "unlabeled", "unlabelled", "unknown", "ignore", "ignored", "nodata", "no data")
_TITLE_TRAITS: tuple[Callable[[str], object], ...] = (
    lambda name: name != name.lower(),
    re.compile(r"\d").search,
    re.compile("[^su]s$").search,  # a plural
)


def is_background(name: str) -> bool:
    return fold(name).strip("_") in _BACKGROUND


def is_void(name: str) -> bool:
    return fold(name).strip("_") in _VOID


def find_table(
    tree: Tree, options: Options, labels: Iterable[File], problems: list[Problem]
) -> Table | None:
    """The table that the user names, or else the one that lies beside the `labels` files."""
    given = options.classes
    if given is None:
        return _table_beside(tree, set(labels), problems)
    if isinstance(given, str):
        if fold(given) == "none":
            return None
        files = tree.select("data.classes", given)
        return _agreed([read_table(file.path) for file in files[:100]], tree.root)
    items = [str(item).strip() for item in given]
    if all(":" in item for item in items):  # name:value, or name:colour
        return parse_table("\n".join(items), "data.classes")
    return Table("data.classes", tuple(Entry(item) for item in items))


def _table_beside(tree: Tree, own: set[File], problems: list[Problem]) -> Table | None:
    above = {file.folders[:depth] for file in own for depth in range(len(file.folders) + 1)}
    files = [file for file in tree.files if file not in own and _may_be_table(file)]
    near = [file for file in files if file.folders in above]
    tables = []
    for file in near or (files if len(files) < 5 else []):
        try:
            table = read_table(file.path)
        except UserError as error:
            if _TABLE_NAME.search(fold(file.path.name)):  # else it may be any program's settings
                problem = Problem.from_error(error, str(file.path))
                message = f"{problem.message} Or pass data.classes=none to do without it."
                raise Ambiguous(problem.file, message, len(own)) from None
            continue
        if any(re.search(r"\.(png|jpe?g|tiff?)\b", fold(entry.name)) for entry in table.entries):
            problems.append(Problem(str(file.path), "lists files, so it is not used.", False))
        else:
            tables.append(table)
    return _agreed(tables, tree.root, len(own)) if tables else None


def _may_be_table(file: File) -> bool:
    name = fold(file.path.name)
    if file.suffix not in _TABLE_SUFFIXES or names.split_of([file.stem]) or "readme" in name:
        return False
    if _TABLE_NAME.search(name):
        return True
    if file.suffix in (".yaml", ".yml"):  # YOLO's data.yaml
        return bool(re.search(rb"(?im)^\W*(names|classes)\W*:", read_ends(file.path, 2**14)))
    # Vistas' config.json, or Supervisely's meta.json
    likely = file.suffix == ".json" and name.startswith(("config", "meta", "dataset"))
    return likely and bool(re.search(rb'"(labels|classes)"\s*:', read_ends(file.path, 2**14)))


def _agreed(tables: list[Table], root: Path, pairs: int = 0) -> Table:
    """The fullest table, if it holds every row of the others."""

    def meanings(table: Table, by_colour: bool) -> dict[object, str]:
        if by_colour:
            return {entry.colour: fold(entry.name) for entry in class_rows(table)}
        return {value: fold(entry.name) for value, entry in by_value(class_rows(table)).items()}

    fullest = max(tables, key=lambda t: (t.has_colours, len(t.entries), not t.plain_text))
    for table in tables:
        by_colour = table.has_colours and fullest.has_colours
        if not meanings(table, by_colour).items() <= meanings(fullest, by_colour).items():
            paths = [Path(one.origin) for one in (fullest, table)]
            first, second = (
                shlex.quote(p.relative_to(root).as_posix() if p.is_relative_to(root) else str(p))
                for p in paths
            )
            raise Ambiguous(
                table.origin,
                f"lists other classes than {fullest.origin}. If one table fits all the masks, "
                f"choose it with data.classes={first} or data.classes={second}. "
                "data.classes=none does without.",
                pairs,
            )
    return fullest


def may_have_title(table: Table) -> bool:
    """Whether it is a file of bare names, of which the first might be no class."""
    first = table.entries[0].name
    if not table.plain_text or table.has_values or table.has_colours or len(table.entries) < 2:
        return False
    return not (is_background(first) or is_void(first) or first == "__ignore__")


def check_title(table: Table, used: Collection[int], pairs: int) -> list[str]:
    """A title taken for class 0 gives every value the wrong name, and leaves the last row over.

    If the first row looks unlike the others, this is an error. Otherwise it gives a note.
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
        raise Ambiguous(table.origin, doubt, pairs)
    special = is_void(others[-1]) or is_background(others[-1])  # 255, or what no shape covers
    return [f"{table.origin}: {doubt}"] if set(used) == set(range(last)) and not special else []


class Numbering:
    """Gives each name a class id, in order of arrival. Equal names share one."""

    def __init__(self, options: Options) -> None:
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

    def finish(self, where: object, pairs: int) -> tuple[tuple[str, ...], tuple[Colour, ...]]:
        """The names and the colours."""
        if len(self.names) > MAX_CLASSES:
            raise Ambiguous(
                where,
                f"has {len(self.names):,} classes, over the limit of {MAX_CLASSES}. "
                "Give several the same name to merge them, or drop some with data.ignore.",
                pairs,
            )
        for item in sorted(self.ignored - self._met):
            if parse_value(item) is None and not re.match(r"[#\[(]|\d+\D\d+\D\d+", item):
                raise UserError(f'data.ignore: "{item}" is no class. Use: {some(self.names, 30)}.')
        if not self.names:
            raise Ambiguous(where, "no class is left. Check the labels and data.ignore.", pairs)
        given = [colour for colour in self._colours if colour]
        own = len(set(given)) == len(self.names)
        return tuple(self.names), tuple(given) if own else default_colours(len(self.names))


def number_shapes(labels: Sequence[str], options: Options) -> tuple[Numbering, int, str]:
    """For polygon formats: the numbering, the id outside all shapes, and a note that says so."""
    numbering = Numbering(options)
    if options.unlabelled == "ignore":
        outside, note = IGNORE, "Pixels outside every shape are ignored."
    else:
        outside = numbering.add(next(filter(is_background, labels), "background"))
        note = (
            "Pixels outside every shape are class 0, the background "
            "(data.unlabelled=ignore leaves them out instead)."
        )
    for label in labels:
        numbering.add(label)
    return numbering, outside, note
