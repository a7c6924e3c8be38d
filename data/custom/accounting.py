"""Accounts for every file of an export: it is in a table, or is unused for a stated reason."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from copy import copy
from os.path import splitext

from leanseg.data.check.problems import Problem
from leanseg.data.check.tables import CLASS_COLUMNS
from leanseg.data.custom.files import names
from leanseg.data.custom.files.left_over import doubt_left_over
from leanseg.data.custom.files.pair_table import pair_tables, read_pairs
from leanseg.data.custom.files.tree import File, Row, Tree
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.text import MAX_ANNOTATION_BYTES, MAX_TABLE_BYTES, decode
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from leanseg.wording import counted, some

# GDAL's sidecars and a shapefile's parts. They follow their file's name, or replace its suffix.
_SIDECAR = re.compile(
    r"(?i)(\.(aux|(aux|shp)\.xml|msk|ovr|prj|wld|tfwx?|[pj]gw|bpw|gfw|j2w"
    r"|(tiff?|png|jpe?g)w|dbf|shx|cpg|qix|qpj|sb[nx]))+$"
)


def rows_of(pairs: Iterable[Pair]) -> list[Row]:
    """The rows of pairs.csv."""
    return [
        row._replace(split=pair.split or "", group=pair.group, area=pair.area)
        for pair in pairs
        for row in pair.rows or [Row(pair.image, None)]
    ]


def class_table(found: Found) -> list[tuple[str, ...]]:
    """The rows of classes.csv, under their header."""
    colours = ("#{:02x}{:02x}{:02x}".format(*colour) for colour in found.colours)
    cells = dict(enumerate(zip(found.classes, colours, strict=True))) | {IGNORE: ("__ignore__", "")}
    by_id = sorted(found.ids.items(), key=lambda item: item[1])
    return [CLASS_COLUMNS, *((source, *cells[label]) for source, label in by_id)]


def account(tree: Tree, found: Found, used: list[Pair], spare: set[File], options: Options) -> None:
    """Reports all that is not in the `used` pairs. The `spare` images need no labels."""
    if options.pairs is None:
        if not (options.masks or options.mask_suffix) and options.layout in ("auto", "masks"):
            doubt_left_over(tree, rows_of(found.pairs), found.lone_labels, not options.images)
        _report_unpaired(tree, found, spare)
        _compare_pair_tables(tree, rows_of(used))
    _note_encodings(tree, found)
    paths = {file.path for row in rows_of(used) for file in row[:2] if file}
    owners = {name for path in (*paths, *tree.read) for name in (str(path), splitext(path)[0])}
    reasons: dict[object, str] = {
        **dict.fromkeys(found.lone_images, "has no labels"),
        **dict.fromkeys(found.lone_labels, "has no image"),
        **{file: "is in no split" for pair in found.pairs for row in pair.rows for file in row[:2]},
    }
    for file in tree.files:
        if _SIDECAR.sub("", str(file.path)) not in owners:
            reason = reasons.get(file, "is not one of the pairs, nor a class table or a list")
            tree.leave(file.path, "is not in data.pairs" if options.pairs else reason)
    left = ((path, part) for path, part in tree.unused if part or path not in paths)
    found.unused = sorted((tree.relative(p), part, tree.unused[p, part]) for p, part in left)
    if found.unused:
        examples = {why: f"{name} {part}".strip() for name, part, why in reversed(found.unused)}
        counts = Counter(why for _, _, why in found.unused).most_common()
        said = [f"{examples[why]}{f' (and {n - 1:,} more)' * (n > 1)} {why}" for why, n in counts]
        tree.notes.append(f"Not used: {'; '.join(said[:8])}{'; and more' * (len(said) > 8)}.")


def _note_encodings(tree: Tree, found: Found) -> None:
    plain = all(name.isascii() for name in found.classes)
    for path in (p for p in tree.read if not plain or p.stat().st_size <= MAX_TABLE_BYTES):
        encoding = decode(path, MAX_ANNOTATION_BYTES, tree.encoding)[1]
        if not encoding.startswith(("utf-8", "ascii")):
            note = f"{tree.relative(path)} is not UTF-8, and was read as {encoding}."
            fix = " If they are garbled, name the encoding in data.encoding."
            fix *= not encoding.startswith("utf")
            tree.notes.append(f"{note} The classes are {some(found.classes, 40)}.{fix}")


def _compare_pair_tables(tree: Tree, rows: list[Row]) -> None:
    """Doubts the pairing by name if a table of pairs in the export disagrees with it."""
    images, pairs = {row.image for row in rows}, {row[:2] for row in rows}
    scratch = copy(tree)
    scratch.forget()
    for file in pair_tables(tree):
        try:
            listed = [row for row in read_pairs(scratch, file.path) if row.image in images]
        except UserError:  # its columns mean something else; it is among the unused files
            continue
        key = f"data.pairs={shlex.quote(tree.relative(file.path))}"
        if other := next((row for row in listed if row[:2] not in pairs), None):
            fault = f"gives {other.image.path.name} another mask than its name does."
            fix = f"To follow it, pass {key}. To follow the names, move it away."
            tree.error(file.path, f"{fault} {fix}", confirm="pairs")
        elif any(any(row[2:]) for row in listed):
            fault = "its splits, classes and groups are not used."
            tree.warn(file.path, f"{fault} {key} would use them.")


def _report_unpaired(tree: Tree, found: Found, spare: set[File]) -> None:
    """Gives an error for an unpaired file among pairs, and a warning for a whole folder of them."""
    homes = {pair.image.path.parent for pair in found.pairs}
    one_each = 2 * len(homes) > len(found.pairs) >= 3  # a folder for each case
    homes |= {pair.labels.file.parent for pair in found.pairs}
    by_folder = defaultdict(list)
    for files, partner in ((found.lone_images, "mask or annotation"), (found.lone_labels, "image")):
        for file in (file for file in files if file not in spare):
            by_folder[file.path.parent, partner].append(file)
    for (folder, partner), own in by_folder.items():
        if folder in homes or (one_each and len(own) == 1 and own[0].folders):
            fault = f"has no {partner} to go with it. Add one, or remove this file."
            tree.problems += [Problem(str(file.path), fault) for file in own]
        elif names.split_of(own[0].folders) == "test" and partner != "image":
            tree.notes.append(f"Not labelled: {counted(len(own), 'image')} in {folder}.")
        else:
            fault = f"no file here has its {partner} ({some((f.path.name for f in own), 3)})"
            fix = "If it belongs to the data, add what is missing."
            tree.warn(folder, f"{fault}, so the folder is left out. {fix}")
