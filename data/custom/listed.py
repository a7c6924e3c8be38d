"""Reads the pairs that a table lists, be it `data.pairs` or a run's own. Names pair nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import MASK_SUFFIXES, File, Row, Tree, rasters
from leanseg.data.custom.formats.reading import Survey, json_formats
from leanseg.data.custom.mixed import NOT_READ, detect_formats, read_formats
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, NoObject, Pair
from leanseg.data.source import IGNORE
from leanseg.errors import UserError


def read_rows(tree: Tree, rows: list[Row], table: Path, options: Options) -> Found:
    """Has the formats' readers open the labels of a table's rows."""
    image_of = {row.mask: row.image for row in rows if row.mask}
    if not (files := list(image_of)):
        first = f"{tree.problems[0].message} " if tree.problems else ""
        raise UserError(f"{table}: {first}No row has both an image and its labels.")
    images = [*(row.image for row in rows), *(f for f in rasters(tree.files) if f not in image_of)]
    images = list(dict.fromkeys(images))
    masks = Matches([], {file: [image_of[file]] for file in files if file.suffix in MASK_SUFFIXES})
    survey = Survey(tree, options, files, images, masks, json_formats(files), rows)
    detected = detect_formats(survey)
    if options.layout in detected:
        detected = {options.layout: detected[options.layout]}
    if not detected:
        message = f"lists {files[0].path.name}, which is no mask or annotation file. {NOT_READ}"
        raise Ambiguous(table, message, len(rows))
    named = (one for name, one in detected.items() if name not in ("masks", "vector"))
    if any(row.label for one in named for row in one.rows()):
        message = "has classes for annotation files, which name their own. Empty that column."
        raise Ambiguous(table, message, len(rows))
    found = read_formats(survey, detected)
    found.splits_listed = any(row.split for row in rows)
    found.pairs = list(_as_listed(tree, table, rows, found))
    paired = {pair.image for pair in found.pairs}
    found.lone_images, found.lone_labels = [image for image in images if image not in paired], []
    return found


def _as_listed(tree: Tree, table: Path, rows: list[Row], found: Found) -> Iterator[Pair]:
    """Gives each pair its rows' split, group and area, and checks that it has their labels."""
    pair_of = {pair.rows[0].image: pair for pair in found.pairs}
    rows_of: dict[File, list[Row]] = defaultdict(list)
    for row in rows:
        rows_of[row.image].append(row)
    split_of = {row.group: row.split for row in rows if row.group and row.split}
    for image, own in rows_of.items():
        groups, labels = {row.group for row in own} - {""}, {(row.mask, row.label) for row in own}
        places = dict.fromkeys((row.split, row.area) for row in own if row.split or row.area)
        if len(groups) > 1 or (len(places) > 1 and len(own) != len(places) * len(labels)):
            fault = f"the rows of {image.path.name} differ in their split or group. Give them one."
            raise Ambiguous(table, fault, len(rows_of))
        files = {row.mask.path for row in own if row.mask}
        blank = NoObject(image.path, found.outside)
        pair = pair_of.get(image) if files else Pair(image, blank, names.split_of(image.folders))
        if pair is None or files != {row.mask.path for row in pair.rows if row.mask}:
            fault = f"its labels cannot be read from {some(sorted(file.name for file in files))}."
            tree.error(image.path, f"{fault} Correct its rows in {table}.")
            continue
        if not files and found.outside == IGNORE:
            tree.warn(image.path, "shows no object, and is ignored, as no class is the background.")
        group = min(groups, default="")
        for split, area in places or [("", None)]:
            own_split = (split or split_of.get(group)) if found.splits_listed else pair.split
            yield replace(pair, split=own_split, group=group, area=area)
