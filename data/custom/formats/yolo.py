"""Reads YOLO's format: a text file for each image, with a class and a polygon on each line."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leanseg.data.custom.classes import numbering
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.table import OTHER, by_value
from leanseg.data.custom.files.pairing import Matches, match, one_to_one
from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.formats.reading import SMALLER_ON_TOP, Detected, Reading, Survey
from leanseg.data.custom.formats.shapes import paint, polygon_runs
from leanseg.data.custom.pairs import Found, NoObject
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.text import fold, read_ends, read_text
from leanseg.data.source import Mask
from leanseg.errors import UserError

_OTHER_LABELS = (".json", ".geojson", ".xml", ".mat")
_BOX_FIRST = "has a box before its polygon. Remove those four numbers, or export polygons alone."


@dataclass(frozen=True)
class YoloShapes:
    """The labels in one YOLO file."""

    file: Path
    ids: dict[int, int]
    outside: int

    def draw(self, height: int, width: int, image: Path) -> Mask:
        shapes = []
        for label, points in _read(self.file):
            if label not in self.ids:
                fix = "Correct it, or add it to the class table."
                raise UserError(f"{self.file}: unknown class {label}. {fix}")
            runs = polygon_runs([points * (width, height)], height, width)
            shapes.append((self.ids[label], runs))
        return paint(shapes, height, width, self.outside)

    def key(self) -> str:
        return f"{stamp(self.file)} {self.ids} {self.outside}"


def _read(path: Path) -> list[tuple[int, NDArray[np.float64]]]:
    """Parses a label file into class numbers and points, in fractions of the image."""
    shapes = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (cells := line.partition("#")[0].split()):
            continue
        cells = [cell.replace(",", ".") for cell in cells]  # some locales write 0,5 for 0.5
        where = f"{path}: line {number}"
        try:
            label, points = parse_value(cells[0]), np.array(cells[1:], np.float64)
        except ValueError:
            label = None
        if label is None:
            raise UserError(f"{where} is not a class number and coordinates, as in 0 0.25 0.5 ...")
        if len(points) < 6 or len(points) % 2:
            fault = "a box, not a polygon" if len(points) == 4 else "cut off"
            raise UserError(f"{where} is {fault}. Export it again, for segmentation.")
        if not (np.abs(points - 0.5) <= 1).all():
            raise UserError(f"{where} has coordinates far outside 0 to 1. Divide them by the size.")
        if _starts_with_box(points := points.reshape(-1, 2), slack=1e-3):
            raise UserError(f"{where} {_BOX_FIRST}")
        shapes.append((label, points))
    return shapes


def _starts_with_box(points: NDArray[np.float64], slack: float) -> bool:
    """Whether the first two points are the centre and size, or the corners, of the others."""
    if len(points) < 5:
        return False
    low, high = points[2:].min(0), points[2:].max(0)
    gaps = np.abs(points[:2] - [((low + high) / 2, high - low), (low, high)]) / (high - low + 1e-9)
    return bool(gaps[0].max() <= slack or gaps[1].max() <= 1e-3)


def _refuse_loose_boxes(files: list[File]) -> None:
    """Stops if most polygons start with about their box, as a few true ones may by chance."""
    votes = []
    for file in files[:: max(1, len(files) // 20)]:
        with suppress(UserError):  # the check will name that file
            votes += [(_starts_with_box(points, 0.15), file.path) for _, points in _read(file.path)]
    if 2 * len(boxed := [path for vote, path in votes if vote]) > len(votes):
        raise UserError(f"{boxed[0]}: {_BOX_FIRST}")


def detect(survey: Survey) -> Detected:
    files = [file for file in survey.files if file.suffix == ".txt"]
    rows = survey.rows_for(files, list)
    texts = Matches([], {}) if survey.rows else match(survey.images, files, exact=True)
    rows = rows or texts.rows()
    is_yolo = survey.rows or _looks_like_yolo([row.mask for row in rows if row.mask])
    count = len({row.image for row in rows}) if is_yolo else 0
    return Detected(count, lambda: _pair(survey, texts, rows), lambda: rows)


def _looks_like_yolo(files: list[File]) -> bool:
    """Whether most of the files start with numbers, as captions and other text do not."""
    votes = []
    # Most files may be empty, or hold only a byte-order mark or a line end.
    files = [file for file in files if os.path.exists(file.path) and file.path.stat().st_size > 4]
    for file in files[:: max(1, len(files) // 20)]:
        try:
            if text := read_text(file.path, 2**24).strip()[:999]:
                votes.append(bool(re.search(r"(?m)^\s*\d+(\.0*)?[\s,;]+[-\d.]+[.,]?\d", text)))
        except UserError:
            votes.append(False)
    return 2 * sum(votes) >= len(votes) > 0


def _pair(survey: Survey, matches: Matches, rows: list[Row]) -> Found:
    """Numbers the classes and pairs the files. An image without a file is all background."""
    tree, listed = survey.tree, {row.image: row.mask for row in rows if row.mask}
    file_of = listed if survey.rows else one_to_one(tree, matches)
    reading = Reading(survey, list(file_of.values()))
    for path in tree.read:
        if re.search(rb"(?m)^kpt_shape\s*:", read_ends(path, 2**14)):
            raise UserError(f"{path}: is for key points, not polygons. Export for segmentation.")
    _refuse_loose_boxes(reading.files)
    unnamed = " Classes are named by number (data.classes gives names)." * (not reading.table)
    tree.notes.append(SMALLER_ON_TOP + unnamed)
    classes, found = _class_names(reading), reading.found
    by_name = reading.number(list(classes.values()))
    ids = {number: by_name[fold(name)] for number, name in classes.items()}
    found.ids = {OTHER: found.outside} | {str(number): label for number, label in ids.items()}
    for image, file in file_of.items():
        reading.pair(image, YoloShapes(file.path, ids, found.outside), [Row(image, file)])

    label_folders = {image.folders: file.path.parent for image, file in file_of.items()}
    others = {(f.path.parent, fold(f.stem)): f for f in tree.files if f.suffix in _OTHER_LABELS}
    for image in (image for image in matches.lone_images() if image.folders in label_folders):
        folder, stem = label_folders[image.folders], fold(image.stem)
        if other := others.get((folder, stem)) or others.get((image.path.parent, stem)):
            fix = "Convert that, or remove the image."
            tree.error(image.path, f"has no YOLO file, but {other.path.name}. {fix}")
        else:
            reading.pair(image, NoObject(folder / f"{image.stem}.txt", found.outside), [])
            fault = "has no label file, which in YOLO's format means that it shows no object."
            tree.warn(image.path, f"{fault} If it does, label it or remove it.")
    homes = {file.folders for file in reading.files}
    strays = (f for f, images in matches.candidates.items() if not images and f.folders in homes)
    return reading.finish("YOLO polygons", (file for file in strays if _looks_like_yolo([file])))


def _class_names(reading: Reading) -> dict[int, str]:
    """The names in order, by the number that the label files give each class."""
    tree, table = reading.tree, reading.table

    def used() -> set[int]:
        keys = {file.path: stamp(file.path) for file in reading.files}
        answers = tree.ask("Reading polygons", keys, lambda p: {"labels": sorted(dict(_read(p)))})
        return {label for answer in answers.values() for label in answer["labels"]}

    if table is None:
        return {label: str(label) for label in sorted(used())}
    if table.exact:
        sources = (entry.source or "" for entry in table.entries)
        return {value: text for text in sources if (value := parse_value(text)) is not None}
    listed, first = by_value(table.entries), reading.survey.options.first_value
    if first is None and numbering.may_have_title(table):
        tree.notes += numbering.check_title(table, used())
    if first is None and table.entries[0].spare and len(listed) == len(table.entries):
        numbering.check_columns(table, list(listed), used())
    shift = 0 if first is None else first - min(listed)
    return {label + shift: listed[label].name for label in sorted(listed) if label + shift >= 0}
