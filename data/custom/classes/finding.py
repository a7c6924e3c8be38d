"""Finds an export's class table."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.entry import TITLES, Entry, as_title
from leanseg.data.custom.classes.table import Table, by_value, class_rows, parse_table, read_table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.options import Options
from leanseg.data.io.text import fold, read_ends
from leanseg.errors import UserError

_TABLE_NAME = re.compile(r"class|label|colou?r|categor|palette|legend|names|mapping|objectinfo")
# A program's settings may have such a key too, with null or a number.
_YAML_KEY = re.compile(rb"(?im)(^|,)\W*(names|classes)\W*:(?! *(null|\d+) *(#|$))")
_JSON_KEY = re.compile(rb'"(labels|classes)"\s*:\s*[\[{]')
_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".labels")


def find_table(
    tree: Tree, options: Options, labels: Iterable[File], problems: list[Problem]
) -> Table | None:
    """The table that the user names, or else the one that lies beside the `labels` files."""
    given = options.classes
    if given is None:
        return _table_beside(tree, set(labels), problems)
    if isinstance(given, Table):
        return given
    if isinstance(given, str):
        if fold(given) == "none":
            return None
        files = tree.select("data.classes", given)
        return _agreed([_read(tree, file) for file in files[:100]], tree.root)
    items = [str(item).strip() for item in given]
    if all(":" in item for item in items):  # name:value, or name:colour
        return parse_table("\n".join(items), "data.classes")
    return Table("data.classes", tuple(Entry(item) for item in items))


def _read(tree: Tree, file: File) -> Table:
    table = read_table(file.path, tree.encoding)
    tree.read[file.path] = None
    for title in table.entries[0].spare:
        tree.leave(file.path, "gives no name, value or colour", f'column "{title}"')
    for line in table.headings:
        cells = re.split(r"[,;:|]", line) + line.split()
        if len(TITLES.intersection(map(as_title, cells))) < 2 and as_title(line) not in TITLES:
            tree.leave(file.path, "is a title or a remark", f'line "{line[:60]}"')
    return table


def _table_beside(tree: Tree, own: set[File], problems: list[Problem]) -> Table | None:
    above = {file.folders[:depth] for file in own for depth in range(len(file.folders) + 1)}
    files = [f for f in tree.files if f not in own and _may_be_table(f) and f.path not in tree.read]
    near = [file for file in files if file.folders in above] or (files if len(files) < 5 else [])
    if files and not near:
        message = "may be a class table, but is far from the labels. data.classes would name it."
        problems.append(Problem(str(files[0].path), message, error=False))
    found = []
    for file in near:
        try:
            table = _read(tree, file)
        except UserError as error:
            problem = Problem.from_error(error, str(file.path))
            message = f"{problem.message} Or pass data.classes=FILE, or data.classes=none."
            raise Ambiguous(problem.file, message, len(own)) from None
        if any(re.search(r"\.(png|jpe?g|tiff?)\b", fold(entry.name)) for entry in table.entries):
            del tree.read[file.path]
            problems.append(Problem(str(file.path), "lists files, so it is not used.", False))
        else:
            found.append(table)
    return _agreed(found, tree.root, len(own)) if found else None


def _may_be_table(file: File) -> bool:
    name = fold(file.path.name)
    if file.suffix not in _TABLE_SUFFIXES or names.split_of([file.stem]) or "readme" in name:
        return False
    if _TABLE_NAME.search(name) or name == "data.yaml":  # which may be cut off before its names
        return True
    # YOLO's settings, Vistas' config.json and Supervisely's meta.json list the classes.
    is_json = file.suffix == ".json" and name.startswith(("config", "meta", "dataset"))
    key = _JSON_KEY if is_json else _YAML_KEY if file.suffix in (".yaml", ".yml") else None
    return bool(key and key.search(read_ends(file.path, 2**14)))


def _agreed(tables: list[Table], root: Path, pairs: int = 0) -> Table:
    """The fullest table, if it holds every row of the others."""

    def meanings(table: Table, by_colour: bool) -> dict[object, str]:
        if table.exact:
            return {entry.source: entry.name for entry in table.entries}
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
