"""Reads and writes pairs.csv, the table of images and their labels."""

import re
from collections.abc import Iterable
from pathlib import Path

from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Row, Tree
from leanseg.data.io.tables import read_csv
from leanseg.data.io.text import fold, read_ends
from leanseg.data.source import UNUSED, Area
from leanseg.errors import UserError
from leanseg.wording import some

COLUMNS = ("image", "mask", "split", "class", "group", "area")
RUN_COLUMNS = ("image_checksum", "mask_checksum", "sketch")  # which a run's own table adds
NO_OBJECT = "none"  # in place of a mask
Cells = tuple[str, str, str, str, str, str]  # one for each of COLUMNS


def as_table(tree: Tree, rows: Iterable[Row], no_mask: str = NO_OBJECT) -> list[tuple[str, ...]]:
    """The rows as text, under a header. The column of areas is left out if it would be empty."""
    table = [row_cells(tree, row, no_mask) for row in rows]
    width = len(COLUMNS) - (not any(cells[-1] for cells in table))
    return [cells[:width] for cells in (COLUMNS, *table)]


def row_cells(tree: Tree, row: Row, no_mask: str = NO_OBJECT) -> Cells:
    mask = tree.relative(row.mask.path) if row.mask else no_mask
    return tree.relative(row.image.path), mask, row.split, row.label, row.group, str(row.area or "")


def parse_area(text: str, where: str) -> Area | None:
    """Parses a cell of the column `area`. `where` names its row, for errors."""
    if not text:
        return None
    if not (numbers := re.fullmatch(r"(\d+)[x×](\d+)\+(\d+)\+(\d+)", text.replace(" ", ""))):
        fix = "Write WIDTHxHEIGHT+LEFT+TOP, as in 800x600+0+100, or nothing for the whole image."
        raise UserError(f'{where} has the area "{text}". {fix}')
    width, height, left, top = map(int, numbers.groups())
    return Area(top, left, top + height, left + width)


def pair_tables(tree: Tree) -> list[File]:
    """The export's CSV files whose first line has the titles "image" and "mask"."""
    tables = (file for file in tree.files if file.suffix in (".csv", ".tsv"))
    heads = {file: read_ends(file.path, 500).lower().split(b"\n")[0] for file in tables}
    return [file for file in heads if {b"image", b"mask"} <= set(re.findall(rb"\w+", heads[file]))]


def read_pairs(tree: Tree, path: Path) -> list[Row]:
    """Reads a table of pairs. An image with a bad row is an error, and loses its other rows too."""
    tree.read[path] = None
    if not (records := read_csv(path, COLUMNS[:2], tree.encoding)):
        raise UserError(f"{path}: needs a header with the columns image and mask, and some rows.")
    for title in next(iter(records.values())).keys() - {*COLUMNS, *RUN_COLUMNS, ""}:
        tree.leave(path, f"is none of {some(COLUMNS)}", f'column "{title}"')
        if names.role(title) == "mask" or title.startswith((*COLUMNS[2:5], "categor")):
            raise UserError(f'{path}: the column "{title}" is none of {some(COLUMNS)}. Rename it.')
    rows, bad = [], set()
    spellings: dict[str, str] = {}  # P1 and p1 are one patient
    for line, cells in records.items():
        where = f"{path}: line {line}"
        image, mask = tree.named(cells["image"]), tree.named(cells["mask"])
        written, label, group, area = (cells.get(key, "") for key in COLUMNS[2:])
        split = fold(written) if fold(written) in ("", UNUSED) else names.split_of([written])
        if split is None:
            raise UserError(f'{where} has the split "{written}". Use train, val or test.')
        distinct = image and (image is not mask or image.suffix == ".json")  # LabelMe's holds both
        if image and distinct and (mask or fold(cells["mask"]) == NO_OBJECT):
            group = spellings.setdefault(fold(group), group)
            rows.append(Row(image, mask, split, label, group, parse_area(area, where)))
        else:
            bad.add(image)
            key = "mask" if image else "image"
            fix = f"Give its path from {tree.root}, or remove the row."
            tree.error(path, f'line {line}: "{cells[key]}" is no {key}. {fix}')
    return [row for row in dict.fromkeys(rows) if row.image not in bad]
