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
from leanseg.data.source import UNUSED, Area
from leanseg.errors import UserError

COLUMNS = ("image", "mask", "split", "class", "group", "area")
CHECKSUMS = ("image_checksum", "mask_checksum", "sketch")  # further columns, in a run's own table
NO_OBJECT = "none"  # in place of a mask


class Row(NamedTuple):
    image: File
    mask: File | None  # or annotation file; None if the image shows no object
    split: str = ""
    label: str = ""  # the class of all that the mask marks
    group: str = ""
    area: Area | None = None  # of the image, if the row is not about all of it


def as_table(tree: Tree, rows: Iterable[Row], no_mask: str = NO_OBJECT) -> list[tuple[str, ...]]:
    """The rows as text, under a header. The column of areas is left out if it would be empty."""
    table = [row_cells(tree, row, no_mask) for row in rows]
    width = len(COLUMNS) - (not any(cells[-1] for cells in table))
    return [cells[:width] for cells in (COLUMNS, *table)]


def row_cells(
    tree: Tree, row: Row, no_mask: str = NO_OBJECT
) -> tuple[str, str, str, str, str, str]:
    mask = tree.relative(row.mask.path) if row.mask else no_mask
    return tree.relative(row.image.path), mask, row.split, row.label, row.group, str(row.area or "")


def parse_area(text: str, where: str) -> Area | None:
    if not text:
        return None
    if not (numbers := re.fullmatch(r"(\d+)[x×](\d+)\+(\d+)\+(\d+)", text.replace(" ", ""))):
        raise UserError(
            f'{where} has the area "{text}". Write its width, height, left and top in pixels, as '
            "in 800x600+0+100, or leave it empty for the whole image."
        )
    width, height, left, top = map(int, numbers.groups())
    return Area(top, left, top + height, left + width)


def pair_tables(tree: Tree) -> list[File]:
    """The files whose first line has the titles of such a table."""
    heads = {f: read_ends(f.path, 500) for f in tree.files if f.suffix in (".csv", ".tsv")}
    titles = {
        file: re.findall(rb"\w+", head.lower().split(b"\n")[0]) for file, head in heads.items()
    }
    return [file for file, own in titles.items() if {b"image", b"mask"} <= set(own)]


def read_pairs(tree: Tree, given: str, problems: list[Problem]) -> list[Row]:
    """Reads the table. An image with a bad row is a problem, and loses its other rows too."""
    path = tree.select("data.pairs", given)[0].path
    tree.read[path] = None
    if not (records := read_csv(path, COLUMNS[:2], tree.encoding)):
        raise UserError(
            f"{path}: needs a header with the columns image and mask, and a pair a row."
        )
    for title in next(iter(records.values())).keys() - {*COLUMNS, *CHECKSUMS, ""}:
        tree.leave(path, f"is none of {', '.join(COLUMNS)}", f'column "{title}"')
        if names.role(title) == "mask" or title.startswith((*COLUMNS[2:5], "categor")):
            raise UserError(f'{path}: the column "{title}" is none of {some(COLUMNS)}. Rename it.')
    known = files_by_name(tree)
    rows: dict[Row, None] = {}
    bad = set()
    spellings: dict[str, str] = {}  # P1 and p1 are one patient
    for line, cells in records.items():
        image, mask = (file_named(tree, known, cells[key]) for key in COLUMNS[:2])
        written = cells.get("split", "")
        split = fold(written) if fold(written) in ("", UNUSED) else names.split_of([written])
        if split is None:
            raise UserError(
                f'{path}: line {line} has the split "{written}". Use train, val or test.'
            )
        distinct = image and (image is not mask or image.suffix == ".json")  # LabelMe's holds both
        if image and distinct and (mask or fold(cells["mask"]) == NO_OBJECT):
            group = spellings.setdefault(fold(cells.get("group", "")), cells.get("group", ""))
            area = parse_area(cells.get("area", ""), f"{path}: line {line}")
            rows[Row(image, mask, split, cells.get("class", ""), group, area)] = None
            continue
        bad.add(image)
        key = "mask" if image else "image"
        fix = f"Give its path from {tree.root}, or remove the row."
        problems.append(Problem(str(path), f'line {line}: "{cells[key]}" is no {key}. {fix}'))
    return [row for row in rows if row.image not in bad]


def files_by_name(tree: Tree) -> dict[str, File]:
    return {printable(tree.relative(file.path)): file for file in tree.files}


def file_named(tree: Tree, known: dict[str, File], written: str) -> File | None:
    """The file at a whole path. A near miss might be another image's file."""
    path = Path(os.path.normpath(tree.root / os.path.expanduser(written.replace("\\", "/"))))
    name = written if written in known else tree.relative(path)
    if name not in known and os.path.isfile(path):  # outside the root, or hidden
        known[name] = file_at(path, Path(name).parts[:-1] if name != str(path) else ())
    return known.get(name)
