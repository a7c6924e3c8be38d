"""Reads LabelMe's format: one JSON file of shapes for each image."""

import base64
import io
import math
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw

from leanseg.cache import cache_folder
from leanseg.data.check.sweep import Answer
from leanseg.data.custom.classes.cells import counts_up, parse_value, tidy_name
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import match
from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.formats.reading import (
    UNKNOWN_LABEL,
    Detected,
    Reading,
    Survey,
    with_predicted,
)
from leanseg.data.custom.pairs import Found
from leanseg.data.io.cache_files import digest, stamp, write_whole
from leanseg.data.io.images import refuse_if_huge
from leanseg.data.io.text import fold, read_json
from leanseg.data.source import Mask
from leanseg.errors import UserError
from leanseg.wording import counted, some

LINE_WIDTH, POINT_RADIUS = 10, 5  # as in LabelMe's own masks
# Older versions name two objects of one class car-1 and car-2.
_NUMBERED = re.compile(r"(?P<name>.*[^\d\s_-])(?P<mark>[ _-]?)(?P<number>\d{1,9})")
_KINDS = {"class", "label", "category", "type", "grade", "level", "stage", "zone"}  # of class-1


@dataclass(frozen=True)
class LabelMeShapes:
    """The labels in one LabelMe file."""

    file: Path
    ids: dict[str, int]  # by folded name
    outside: int
    encoding: str | None = None

    def draw(self, height: int, width: int, image: Path) -> Mask:
        """Draws later shapes over earlier ones, with Pillow, as LabelMe does."""
        document = _read(self.file, self.encoding)
        height = max(0, parse_value(document.get("imageHeight")) or 0) or height
        width = max(0, parse_value(document.get("imageWidth")) or 0) or width
        refuse_if_huge(self.file, height, width)
        canvas = PIL.Image.new("L", (width, height), self.outside)
        for number, shape in enumerate(document["shapes"], 1):
            label = tidy_name(shape["label"])
            if fold(label) not in self.ids:
                raise UserError(f'{self.file}: unknown label "{label}". {UNKNOWN_LABEL}')
            try:
                _draw(canvas, shape, self.ids[fold(label)])
            except (ValueError, TypeError, KeyError, OSError) as error:
                fault = f'shape {number} ("{label}") cannot be drawn: {error}'
                raise UserError(f"{self.file}: {fault}. Redraw it.") from None
        return np.array(canvas)

    def key(self) -> str:
        return f"{stamp(self.file)} {self.ids} {self.outside} {self.encoding}"


def _draw(canvas: PIL.Image.Image, shape: dict[str, Any], label: int) -> None:
    """Paints one shape with its class id. Raises ValueError if it covers no area."""
    draw = ImageDraw.Draw(canvas)
    kind = fold(str(shape.get("shape_type") or "polygon"))
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not all(abs(value) <= 10 * max(canvas.size) for point in points for value in point):
        raise ValueError("a point lies far outside the image")
    xs, ys = [x for x, _ in points], [y for _, y in points]
    if kind in ("polygon", "oriented_rectangle", "rotation") and len(points) >= 3:
        draw.polygon(points, label, label)
    elif kind == "rectangle" and len(points) in (2, 4):
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), label, label)
    elif (kind, len(points)) in (("circle", 2), ("point", 1)):
        radius = math.dist(*points) if kind == "circle" else POINT_RADIUS
        x, y = points[0]
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), label, label)
    elif kind in ("line", "linestrip") and len(points) >= 2:
        draw.line(points, label, LINE_WIDTH)
    elif kind == "mask" and len(points) == 2:
        with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
            refuse_if_huge("a mask shape", patch.height, patch.width)
            covered = PIL.Image.fromarray(np.array(patch.convert("L")) > 0)
        canvas.paste(label, (int(min(xs)), int(min(ys))), covered)
    else:
        raise ValueError(f"a {kind} with {counted(len(points), 'point')} covers no area")


def _read(path: Path, encoding: str | None = None) -> dict[str, Any]:
    document = read_json(path, encoding=encoding)
    shapes = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(shapes, list) or not all(
        isinstance(shape, dict) and str(shape.get("label") or "").strip() for shape in shapes
    ):
        raise UserError(f"{path}: lacks its shapes, or a shape's label. Save it again in LabelMe.")
    return dict(document)


def detect(survey: Survey) -> Detected:
    files, tree = survey.json_files("labelme"), survey.tree

    def summary(file: File) -> Answer:
        document = _read(file.path, tree.encoding)
        labels = sorted({tidy_name(shape["label"]) for shape in document["shapes"]})
        return {"labels": labels, "embedded": bool(document.get("imageData"))}

    keys = {file: f"{stamp(file.path)} {tree.encoding}" for file in files}
    summaries = cache(lambda: tree.ask("Reading shapes", keys, summary))

    def propose() -> list[Row]:
        # By the files' own names, since renaming them leaves imagePath out of date.
        found = match(survey.images, files, exact=True).candidates
        return [
            Row(images[0] if len(images) == 1 else file, file)
            for file, images in with_predicted(survey.images, found).items()
            if len(images) == 1 or summaries().get(file, {}).get("embedded")
        ]

    rows = partial(survey.rows_for, files, propose)
    return Detected(len(files), lambda: _pair(Reading(survey, files), summaries(), rows()), rows)


def _pair(reading: Reading, summaries: dict[File, Answer], rows: list[Row]) -> Found:
    tree, found = reading.tree, reading.found
    _number(reading, [set(one["labels"]) for one in summaries.values()])
    spelt = {label: file.path for file, one in summaries.items() for label in one["labels"]}
    tree.read |= {path: None for label, path in spelt.items() if not label.isascii()}
    for image, file in ((row.image, row.mask) for row in rows if row.mask):
        shapes = LabelMeShapes(file.path, found.ids, found.outside, tree.encoding)
        # A file that holds its own image is listed as both.
        if shown := _unpack(file) if image is file else image:
            split = names.split_of((*file.folders, *image.folders))
            reading.pair(shown, shapes, [Row(image, file)], split)
    used = {pair.labels.file for pair in found.pairs}
    return reading.finish("LabelMe", (file for file in reading.files if file.path not in used))


def _number(reading: Reading, files: list[set[str]]) -> None:
    """Numbers the classes, from the labels in each file."""
    survey, found, written = reading.survey, reading.found, set().union(*files)
    ignored = {"__ignore__", *(fold(str(item)) for item in survey.options.ignore)}
    if reading.table and reading.table.exact:
        reading.number((), written)
        return
    known = {*map(fold, reading.listed or reading.model), *ignored}
    numbered = {
        label: parts
        for label in written
        if fold(label) not in known and (parts := _NUMBERED.fullmatch(label))
    }
    merged = {label: one["name"] for label, one in numbered.items() if fold(one["name"]) in known}
    if reading.table is None:
        dashed = {label for label, one in numbered.items() if one["mark"] == "-"} - merged.keys()
        merged |= _counted_objects(reading, files, dashed)
    used = sorted({merged.get(label, label) for label in written})
    ids = reading.number(reading.listed or sorted(used, key=fold), used)
    ids |= {fold(label): ids[fold(name)] for label, name in sorted(merged.items())}
    if "_background_" in used:  # LabelMe's name for a hole, whatever the table calls it
        ids.setdefault("_background_", found.outside)
    if merged:
        note = f"The numbers in {some(sorted(merged))} count objects, and are dropped."
        fix = "To make each a class, list them with their numbers in data.classes."
        survey.tree.notes.append(f"{note} {fix}")


def _counted_objects(reading: Reading, files: list[set[str]], dashed: set[str]) -> dict[str, str]:
    """Maps labels such as car-2 to their class, if the numbers start again in each file."""
    name_of = {label: label.rpartition("-")[0] for label in dashed}
    family = Counter(fold(name_of.get(label, label)) for label in set().union(*files))
    if not (related := {label for label in dashed if family[fold(name_of[label])] > 1}):
        return {}
    # If no image shows two of a class, its only label is one such as person-1.
    related |= {label for label in dashed if int(label.rpartition("-")[2]) <= 1}
    numbers = defaultdict(set)
    for index, own in enumerate(files):
        for label in own & related:
            numbers[index, fold(name_of[label])].add(int(label.rpartition("-")[2]))
    if all(name not in _KINDS and counts_up([*seen]) for (_, name), seen in numbers.items()):
        return {label: name_of[label] for label in related}
    fault = f"has labels such as {some(sorted(related), 3)}, which are a class each."
    fix = "If they count the objects of a class, list the classes without numbers in data.classes."
    reading.tree.error(reading.tree.root, f"{fault} {fix}", confirm="classes")
    return {}


def _unpack(file: File) -> File | None:
    """Saves an image that exists only inside its JSON file in the cache. None if that fails."""
    path = cache_folder("labelme") / digest([stamp(file.path)]) / file.stem
    if not os.path.exists(path):
        with suppress(ValueError, TypeError):
            pixels = base64.b64decode(_read(file.path)["imageData"])
            write_whole(path, lambda stream: stream.write(pixels))
    return File(path, file.folders, file.stem, "") if os.path.exists(path) else None
