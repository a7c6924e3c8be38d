"""LabelMe: one JSON file of shapes for each image."""

import base64
import io
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw

from leanseg.cache import cache_folder
from leanseg.data.check.problems import Problem, counted, some
from leanseg.data.check.sweep import Answer, sweep
from leanseg.data.custom.classes.cells import parse_value, tidy_name
from leanseg.data.custom.classes.finding import find_table
from leanseg.data.custom.classes.numbering import Numbering, number_shapes
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.pairing import match
from leanseg.data.custom.files.tree import File, Finder, Tree
from leanseg.data.custom.formats import coco, instance_labels
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Detected, Found, Pair, Survey
from leanseg.data.io.cache_files import digest, stamp, write_whole
from leanseg.data.io.images import refuse_if_huge
from leanseg.data.io.text import fold, read_json
from leanseg.data.source import Mask
from leanseg.errors import UserError

LINE_WIDTH, POINT_RADIUS = 10, 5  # as in LabelMe's own masks
_KEYS = {b"shapes", b"imagePath", b"imageData"}


@dataclass(frozen=True)
class LabelMeShapes:
    file: Path
    ids: dict[str, int]  # by folded name
    outside: int
    encoding: str | None = None

    def draw(self, height: int, width: int, image: Path) -> Mask:
        """Later shapes cover earlier ones. Pillow draws them, as it does for LabelMe."""
        document = _read(self.file, self.encoding)
        height = max(0, parse_value(document.get("imageHeight")) or 0) or height
        width = max(0, parse_value(document.get("imageWidth")) or 0) or width
        refuse_if_huge(self.file, height, width)
        canvas = PIL.Image.new("L", (width, height), self.outside)
        for number, shape in enumerate(document["shapes"], 1):
            label = tidy_name(shape["label"])
            if fold(label) not in self.ids:
                raise UserError(
                    f'{self.file}: unknown label "{label}". Correct it, add it to the classes, '
                    "or list it in data.ignore."
                )
            try:
                _draw(canvas, shape, self.ids[fold(label)])
            except (ValueError, TypeError, KeyError, OSError) as error:
                raise UserError(
                    f'{self.file}: shape {number} ("{label}") cannot be drawn: {error}. Redraw it.'
                ) from None
        return np.array(canvas)

    def key(self) -> str:
        return f"{stamp(self.file)} {self.ids} {self.outside} {self.encoding}"


def _draw(canvas: PIL.Image.Image, shape: dict[str, Any], label: int) -> None:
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


def _summary(path: Path, encoding: str | None) -> Answer:
    document = _read(path, encoding)
    return {
        "labels": sorted({tidy_name(shape["label"]) for shape in document["shapes"]}),
        "image": str(document.get("imagePath") or ""),
        "embedded": bool(document.get("imageData")),
    }


def detect(survey: Survey) -> Detected:
    files = [file for file, keys in survey.json_keys.items() if keys & _KEYS]
    if files:  # then any other JSON file that is named after an image is a damaged one
        stems = {(image.folders, image.stem) for image in survey.images}
        for file, keys in survey.json_keys.items():
            if not (keys & _KEYS or coco.is_coco(keys)) and (file.folders, file.stem) in stems:
                files.append(file)
    read = partial(read_labelme, survey.tree, files, survey.images, survey.options, survey.rows)
    return Detected(len(files), read)


def read_labelme(
    tree: Tree,
    files: list[File],
    images: list[File],
    options: Options,
    rows: list[Row] | None = None,
) -> Found:
    keys = [f"{stamp(file.path)} {tree.encoding}" for file in files]
    answers = sweep(
        "Reading shapes", str(tree.root), keys, lambda n: _summary(files[n].path, tree.encoding)
    )
    problems: list[Problem] = []
    table = find_table(tree, options, files, problems)
    numbering, outside, notes = _number_labels(answers, table, options, tree.root)
    classes, colours = numbering.finish(table.origin if table else tree.root, len(files))

    readable = {f: one for f, one in zip(files, answers, strict=True) if isinstance(one, dict)}
    spelt = {label: file.path for file, one in readable.items() for label in one["labels"]}
    tree.read |= {path: None for label, path in spelt.items() if not label.isascii()}

    given = set(files)
    rows = _find_images(files, readable, images) if rows is None else rows
    pairs = []
    for image, file, *_ in rows:
        if file in given:
            # A file that holds its own image may be listed as both.
            shown = _unpack(file) if image is file else [image]
            shapes = LabelMeShapes(file.path, numbering.ids, outside, tree.encoding)
            split = names.split_of(image.folders) or names.split_of(file.folders)
            pairs += [Pair(each, shapes, split, rows=(Row(image, file),)) for each in shown]
    with_image = {pair.labels.file for pair in pairs}
    lone = [file for file in files if file.path not in with_image]
    source = f"named by {table.origin}" if table else "in alphabetical order"
    notes.insert(0, f"Layout: LabelMe, {counted(len(pairs), 'image')}, with classes {source}.")
    paired = {pair.image for pair in pairs}
    unpaired = [image for image in images if image not in paired]
    return Found(pairs, classes, colours, notes, problems, unpaired, lone, numbering.ids, outside)


def _find_images(files: list[File], summaries: dict[File, Answer], images: list[File]) -> list[Row]:
    # Renaming the files leaves imagePath out of date, so the JSON file's own name comes first.
    by_name, finder = match(images, files, exact=True).candidates, Finder(images)
    # Another folder's image of the same name must not replace a missing one.
    taken = {own[0] for own in by_name.values() if len(own) == 1}
    rows = []
    for file in files:
        found = by_name[file]
        if len(found) != 1 and (answer := summaries.get(file)):
            written = finder.find("/".join((*file.folders, answer["image"])))
            found = [i for i in written if i not in taken and (not found or i in found)]
            found = found or [file] * answer["embedded"]
        if len(found) == 1:
            rows.append(Row(found[0], file))
    return rows


def _number_labels(
    answers: list[Answer | UserError], table: Table | None, options: Options, root: Path
) -> tuple[Numbering, int, list[str]]:
    """From each file's labels: the numbering, the id outside all shapes, and notes."""
    notes: list[str] = []
    if table and table.exact:
        numbering, outside, note = number_shapes((), options, table)
        return numbering, outside, [note]
    files = [set(one["labels"]) for one in answers if isinstance(one, dict)]
    written = {label for own in files for label in own}
    ignored = {"__ignore__", *(fold(str(item)) for item in options.ignore)}
    listed = [entry.name for entry in table.entries] if table else []
    merged = instance_labels.by_list(written, [*listed, *ignored])
    if table is None:
        settled = merged.keys() | {label for label in written if fold(label) in ignored}
        merged |= instance_labels.by_counting([own - settled for own in files], root, notes)
    used = sorted({merged.get(label, label) for label in written})
    labels = listed or sorted(used, key=fold)
    labels += [label for label in used if fold(label) in ignored]
    numbering, outside, note = number_shapes(labels, options)
    numbering.ids |= {fold(label): numbering.ids[fold(name)] for label, name in merged.items()}
    if "_background_" in used:  # LabelMe's name for a hole, whatever the table calls it
        numbering.ids.setdefault("_background_", outside)
    if merged:
        notes.append(
            f"The numbers in {some(sorted(merged))} count objects, and are dropped. To make each "
            "a class, list them with their numbers in data.classes."
        )
    return numbering, outside, [note, *notes]


def _unpack(file: File) -> list[File]:
    """An image that exists only inside its JSON file gets a file in the cache."""
    path = cache_folder("labelme") / digest([stamp(file.path)]) / file.stem
    if not os.path.exists(path):
        try:
            pixels = base64.b64decode(_read(file.path)["imageData"])
        except (ValueError, TypeError):
            return []
        if not write_whole(path, lambda stream: stream.write(pixels)):
            return []
    return [File(path, file.folders, file.stem, "")]
