"""Says what became of every file of an export, and gives the rows of its tables."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from os.path import splitext

from leanseg.data.check.problems import Problem, counted, some
from leanseg.data.check.tables import CLASS_COLUMNS
from leanseg.data.custom.files import names
from leanseg.data.custom.files.left_over import doubt_pairing
from leanseg.data.custom.files.pair_table import Row, pair_tables, read_pairs
from leanseg.data.custom.files.splits import Division
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.text import MAX_ANNOTATION_BYTES, MAX_TABLE_BYTES, decode
from leanseg.data.source import IGNORE
from leanseg.errors import UserError

# GDAL's sidecars and a shapefile's parts. They follow their file's name, or replace its suffix.
_SIDECAR = re.compile(
    r"(?i)(\.(aux|(aux|shp)\.xml|msk|ovr|prj|wld|tfwx?|[pj]gw|bpw|gfw|j2w"
    r"|(tiff?|png|jpe?g)w|dbf|shx|cpg|qix|qpj|sb[nx]))+$"
)


def rows_of(pairs: Iterable[Pair]) -> list[Row]:
    return [
        row._replace(split=pair.split or "", group=pair.group, area=pair.area)
        for pair in pairs
        for row in pair.rows or [Row(pair.image, None)]
    ]


def class_table(found: Found) -> list[tuple[str, ...]]:
    rows = [
        (source, "__ignore__", "")
        if label == IGNORE
        else (source, found.classes[label], "#{:02x}{:02x}{:02x}".format(*found.colours[label]))
        for source, label in sorted(found.ids.items(), key=lambda item: item[1])
    ]
    return [CLASS_COLUMNS, *rows]


def account(
    tree: Tree, found: Found, division: Division, options: Options
) -> list[tuple[str, ...]]:
    """Lists what is not used, and adds its notes and problems to `found`."""
    rows = rows_of(division.in_order())
    if options.pairs is None:
        found.problems += doubt_pairing(tree, found, options)
        found.problems += _without_partner(found, division.unlisted)
        found.problems += _tables_not_passed(tree, rows)
    found.notes += _encodings(tree, found)
    unused = _unused(tree, found, rows, options)
    if unused:
        examples = {reason: f"{name} {part}".strip() for name, part, reason in reversed(unused)}
        counts = Counter(reason for _, _, reason in unused).most_common()
        said = [f"{examples[why]}{f' (and {n - 1:,} more)' * (n > 1)} {why}" for why, n in counts]
        found.notes.append(f"Not used: {'; '.join(said[:8])}{'; and more' * (len(said) > 8)}.")
    return unused


def _unused(tree: Tree, found: Found, rows: list[Row], options: Options) -> list[tuple[str, ...]]:
    """The file, part and reason of all that is not used."""
    used = {file.path for row in rows for file in row[:2] if file}
    owners = {name for path in (*used, *tree.read) for name in (str(path), splitext(path)[0])}
    reasons: dict[object, str] = {
        **dict.fromkeys(found.lone_images, "has no labels"),
        **dict.fromkeys(found.lone_labels, "has no image"),
        **{f: "is in no split" for p in found.pairs for row in p.rows for f in row[:2]},
    }
    usual = "is not one of the pairs, nor a class table or a list"
    if options.pairs:
        reasons, usual = {}, "is not in data.pairs"
    for file in tree.files:
        if _SIDECAR.sub("", str(file.path)) not in owners:
            tree.leave(file.path, reasons.get(file, usual))
    return sorted(
        (tree.relative(path), part, reason)
        for (path, part), reason in tree.unused.items()
        if part or path not in used
    )


def _encodings(tree: Tree, found: Found) -> Iterator[str]:
    plain = all(name.isascii() for name in found.classes)
    for path in tree.read:
        if plain and path.stat().st_size > MAX_TABLE_BYTES:
            continue
        encoding = decode(path, MAX_ANNOTATION_BYTES, tree.encoding)[1]
        if not encoding.startswith(("utf-8", "ascii")):
            advice = " If they are garbled, name the encoding in data.encoding."
            yield (
                f"{tree.relative(path)} is not UTF-8, and was read as {encoding}. The classes are "
                f"{some(found.classes, 40)}.{advice * (not encoding.startswith('utf'))}"
            )


def _tables_not_passed(tree: Tree, rows: list[Row]) -> Iterator[Problem]:
    """Doubts the names if a table of pairs in the export disagrees with them."""
    masks_of = defaultdict(set)
    for row in rows:
        masks_of[row.image].add(row.mask)
    for file in pair_tables(tree):
        given, before = tree.relative(file.path), (dict(tree.read), dict(tree.unused))
        try:
            listed = [row for row in read_pairs(tree, given, []) if row.image in masks_of]
        except UserError:  # its columns mean something else; it is among the unused files
            listed = []
        tree.read, tree.unused = before
        option = f"data.pairs={shlex.quote(given)}"
        if other := next((row for row in listed if row.mask not in masks_of[row.image]), None):
            message = (
                f"gives {other.image.path.name} another mask than its name does. To follow it, "
                f"pass {option}. To follow the names, move it away."
            )
            yield Problem(str(file.path), message, confirm="pairs")
        elif any(any(row[2:]) for row in listed):
            message = f"its splits, classes and groups are not used. {option} would use them."
            yield Problem(str(file.path), message, error=False)


def _without_partner(found: Found, unlisted: set[File]) -> Iterator[Problem]:
    """Gives an error for an unpaired file among pairs, and a warning for a whole folder of them."""
    homes = {pair.image.path.parent for pair in found.pairs}
    one_each = 2 * len(homes) > len(found.pairs) >= 3  # a folder for each case
    homes |= {pair.labels.file.parent for pair in found.pairs}
    lone_images = [image for image in found.lone_images if image not in unlisted]
    for files, partner in ((lone_images, "mask or annotation"), (found.lone_labels, "image")):
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.path.parent].append(file)
        for folder, own in by_folder.items():
            if folder in homes or (one_each and len(own) == 1 and own[0].folders):
                message = f"has no {partner} to go with it. Add one, or remove this file."
                yield from (Problem(str(file.path), message) for file in own)
            elif names.split_of(own[0].folders) == "test" and partner != "image":
                found.notes.append(f"Not labelled: {counted(len(own), 'image')} in {folder}.")
            else:
                message = (
                    f"no file here has its {partner} ({some((f.path.name for f in own), 3)}), so "
                    "the folder is left out. If it belongs to the data, add what is missing."
                )
                yield Problem(str(folder), message, error=False)
