"""The table of pairs: what detection proposes, and what `data.pairs` decides."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from leanseg.data.check.problems import Problem, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Tree, file_at
from leanseg.data.io.tables import read_csv
from leanseg.data.io.text import fold, printable, read_ends
from leanseg.errors import UserError

COLUMNS = ("image", "mask", "split", "class", "group")
NO_OBJECT = "none"  # in place of a mask


class Row(NamedTuple):
    image: File
    mask: File | None  # or annotation file; None if the image shows no object
    split: str = ""
    label: str = ""  # the class of all that the mask marks
    group: str = ""


def as_table(tree: Tree, rows: Iterable[Row], no_mask: str = NO_OBJECT) -> list[tuple[str, ...]]:
    cells = (
        (tree.relative(image.path), tree.relative(mask.path) if mask else no_mask, *rest)
        for image, mask, *rest in rows
    )
    return [COLUMNS, *map(tuple, cells)]


def pair_tables(tree: Tree) -> list[File]:
    """The files whose first line has the titles of such a table."""
    heads = {f: read_ends(f.path, 500) for f in tree.files if f.suffix in (".csv", ".tsv")}
    titles = {
        file: re.findall(rb"\w+", head.lower().split(b"\n")[0]) for file, head in heads.items()
    }
    return [file for file, own in titles.items() if {b"image", b"mask"} <= set(own)]


def read_pairs(tree: Tree, given: str, problems: list[Problem]) -> list[Row]:
    """An image with a bad row is a problem, and loses its other rows too."""
    path = tree.select("data.pairs", given)[0].path
    tree.read[path] = None
    if not (records := read_csv(path, COLUMNS[:2], tree.encoding)):
        raise UserError(
            f"{path}: needs a header with the columns image and mask, and a pair a row."
        )
    for title in next(iter(records.values())).keys() - {*COLUMNS, ""}:
        tree.leave(path, f"is none of {', '.join(COLUMNS)}", f'column "{title}"')
        if names.role(title) == "mask" or title.startswith((*COLUMNS[2:], "categor")):
            raise UserError(f'{path}: the column "{title}" is none of {some(COLUMNS)}. Rename it.')
    known = {printable(tree.relative(file.path)): file for file in tree.files}
    rows: dict[Row, None] = {}
    bad = set()
    spellings: dict[str, str] = {}  # P1 and p1 are one patient
    for line, cells in records.items():
        image, mask = (_file(tree, known, cells[key]) for key in COLUMNS[:2])
        split = names.split_of([written]) if (written := cells.get("split")) else ""
        if split is None:
            raise UserError(
                f'{path}: line {line} has the split "{written}". Use train, val or test.'
            )
        distinct = image and (image is not mask or image.suffix == ".json")  # LabelMe's holds both
        if image and distinct and (mask or fold(cells["mask"]) == NO_OBJECT):
            group = spellings.setdefault(fold(cells.get("group", "")), cells.get("group", ""))
            rows[Row(image, mask, split, cells.get("class", ""), group)] = None
            continue
        bad.add(image)
        key = "mask" if image else "image"
        fix = f"Give its path from {tree.root}, or remove the row."
        problems.append(Problem(str(path), f'line {line}: "{cells[key]}" is no {key}. {fix}'))
    return [row for row in rows if row.image not in bad]


def _file(tree: Tree, known: dict[str, File], written: str) -> File | None:
    """Whole paths only: a near miss might be another image's file."""
    path = Path(os.path.normpath(tree.root / os.path.expanduser(written.replace("\\", "/"))))
    name = written if written in known else tree.relative(path)
    if name not in known and os.path.isfile(path):  # outside the root, or hidden
        known[name] = file_at(path, Path(name).parts[:-1] if name != str(path) else ())
    return known.get(name)
