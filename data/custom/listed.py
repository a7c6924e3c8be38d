"""The pairs that `data.pairs` lists. Names and folders then pair nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, Problem, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import Row, read_pairs
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, Tree, rasters
from leanseg.data.custom.formats.mask_files import SUFFIXES
from leanseg.data.custom.layout import NOT_READ, detect_formats, json_keys
from leanseg.data.custom.mixed import proposed_rows, read_formats
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, NoObject, Pair, Survey
from leanseg.data.source import IGNORE
from leanseg.errors import UserError


def listed_pairs(tree: Tree, given: str, options: Options) -> Found:
    problems: list[Problem] = []
    rows = read_pairs(tree, given, problems)
    found = read_rows(tree, rows, next(iter(tree.read)), options, problems)
    found.notes.insert(0, f"The pairs are those of {next(iter(tree.read))}.")
    return found


def read_rows(
    tree: Tree, rows: list[Row], table: Path, options: Options, problems: list[Problem]
) -> Found:
    """Has the formats' readers open the labels of a table's rows."""
    files = list(dict.fromkeys(row.mask for row in rows if row.mask))
    if not files:
        first = f"{problems[0].message} " if problems else ""
        raise UserError(f"{table}: {first}No row has both an image and its labels.")
    taken = set(files)
    images = [*(row.image for row in rows), *(f for f in rasters(tree.files) if f not in taken)]
    masks = Matches.listed([r for r in rows if r.mask and r.mask.suffix in SUFFIXES])
    survey = Survey(
        tree, options, files, list(dict.fromkeys(images)), masks, json_keys(files), rows
    )
    detected = detect_formats(survey)
    if options.layout in detected:
        detected = {options.layout: detected[options.layout]}
    if not detected:
        message = f"lists {files[0].path.name}, which is no mask or annotation file. {NOT_READ}"
        raise Ambiguous(table, message, len(rows))
    named = (one for name, one in detected.items() if name not in ("masks", "vector"))
    if any(row.label for one in named for row in proposed_rows(survey, one)):
        message = "has classes for annotation files, which name their own. Empty that column."
        raise Ambiguous(table, message, len(rows))
    found = read_formats(survey, detected)
    found.problems[:0] = problems
    found.pairs = list(_as_listed(str(table), rows, found))
    paired = {pair.image for pair in found.pairs}
    found.lone_images, found.lone_labels = [i for i in survey.images if i not in paired], []
    return found


def _as_listed(table: str, rows: list[Row], found: Found) -> Iterator[Pair]:
    """Holds the reader to the table: each image has all the labels of its rows, and no others."""
    pair_of = {pair.rows[0].image: pair for pair in found.pairs}
    rows_of: dict[File, list[Row]] = defaultdict(list)
    for row in rows:
        rows_of[row.image].append(row)
    split_of = {row.group: row.split for row in rows if row.group and row.split}
    found.splits_listed = any(row.split for row in rows)
    for image, own in rows_of.items():
        groups = {row.group for row in own} - {""}
        places = dict.fromkeys((row.split, row.area) for row in own if row.split or row.area)
        labels = {(row.mask, row.label) for row in own}
        if len(groups) > 1 or (len(places) > 1 and len(own) != len(places) * len(labels)):
            message = (
                f"the rows of {image.path.name} differ in their split or group. Give them one."
            )
            raise Ambiguous(table, message, len(rows_of))
        files = {row.mask.path for row in own if row.mask}
        blank = NoObject(image.path, found.outside)
        pair = pair_of.get(image) if files else Pair(image, blank, names.split_of(image.folders))
        if pair is None or files != {row.mask.path for row in pair.rows if row.mask}:
            listed = some(sorted(file.name for file in files))
            message = f"its labels cannot be read from {listed}. Correct its rows in {table}."
            found.problems.append(Problem(str(image.path), message))
            continue
        if not files and found.outside == IGNORE:
            message = "shows no object, and no class is the background, so it is all ignored."
            found.problems.append(Problem(str(image.path), message, error=False))
        group = min(groups, default="")
        for split, area in places or [("", None)]:
            listed_split = split or split_of.get(group)
            own_split = listed_split if found.splits_listed else pair.split
            yield replace(pair, split=own_split, group=group, area=area)
