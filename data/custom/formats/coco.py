"""COCO JSON, with polygons and both kinds of run-length mask."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from leanseg.data.check.problems import Ambiguous, counted, some
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.tree import File, Finder, Tree
from leanseg.data.custom.formats.coco_document import Document, is_box, read_document
from leanseg.data.custom.formats.coco_images import Located, locate
from leanseg.data.custom.formats.reading import SMALLER_ON_TOP, Reading, json_files, rows_for
from leanseg.data.custom.formats.shapes import (
    Runs,
    bitmask_runs,
    brush_runs,
    encoded_runs,
    paint,
    polygon_runs,
)
from leanseg.data.custom.pairs import Detected, Found, Survey
from leanseg.data.io.cache_files import digest
from leanseg.data.io.images import refuse_if_huge
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE, MAX_CLASSES, Mask
from leanseg.errors import UserError

_ONLY_BOX = "an object has a box but no outline"
_SPLIT_WORD = re.compile(r"(?i)(train|val|test)[a-z]*\d*")


@dataclass(frozen=True)
class CocoShapes:
    file: Path
    image: str  # for messages
    size: tuple[int, int] | None  # height and width, as the file records them
    shapes: str  # [class id or error text, segmentation] as JSON, which takes less memory
    outside: int
    prompts: bool  # a box around an outline of its class only told a model where to draw that

    def draw(self, height: int, width: int, image: Path) -> Mask:
        height, width = self.size or (height, width)
        refuse_if_huge(self.file, height, width)
        try:
            shapes: tuple[list[Any], list[Any]] = [], []
            boxes = []
            for label, shape in json.loads(self.shapes):
                if self.prompts and is_box(shape) and isinstance(label, int) and label != IGNORE:
                    boxes.append((label, shape["bbox"]))
                else:
                    shapes[is_box(shape)].append((label, _runs(label, shape, height, width)))
            mask = paint(shapes[0], height, width, self.outside, beneath=shapes[1])
            for label, (x, y, across, down) in boxes:
                top, bottom, left, right = (max(0, round(v)) for v in (y, y + down, x, x + across))
                if label not in mask[top:bottom, left:right]:
                    raise ValueError(_ONLY_BOX)
        except (ValueError, TypeError, KeyError, OverflowError, OSError) as error:
            message = f"in the annotations of {self.image}, {error}. Correct them."
            raise UserError(f"{self.file}: {message}") from None
        return mask

    def key(self) -> str:
        return f"{self.size} {self.outside} {self.prompts} {digest([self.shapes])}"


def _runs(label: int | str, shape: Any, height: int, width: int) -> Runs:
    if isinstance(shape, dict) and "fault" in shape:
        if label == IGNORE and shape.get("point"):
            return np.array([height * width])
        raise ValueError(shape["fault"])
    if isinstance(label, str):
        raise ValueError(label)
    if is_box(shape):
        if label != IGNORE:  # an ignored object lies somewhere in its box
            raise ValueError(_ONLY_BOX)
        x, y, across, down = (shape and shape["bbox"]) or (0, 0, 0, 0)
        shape = [x, y, x + across, y, x + across, y + down, x, y + down]
    if isinstance(shape, dict):
        if "brush" in shape:
            return brush_runs(shape["brush"], height, width)
        if "bitmask" in shape:
            return bitmask_runs(shape["bitmask"], height, width)
        if [parse_value(side) for side in shape["size"]] != [height, width]:
            raise ValueError(f"a run-length mask has the size {shape['size']}, not the image's")
        return encoded_runs(shape["counts"], height, width)
    several = isinstance(shape[0], list) and any(len(part) != 2 for part in shape)  # or x, y pairs
    polygons = shape if several else [shape]
    runs = polygon_runs(polygons, height, width)
    if runs[1::2].sum() <= 1 and all(np.ptp(p) > 0 and np.max(p) <= 1 for p in polygons if p):
        raise ValueError("a polygon is in fractions of the image, not in pixels")
    return runs


def _is_lost(shape: Any, size: tuple[int, int] | None) -> bool:
    """Whether plain polygons cover nothing: they are lines, or lie beside the image."""
    height, width = size or (math.inf, math.inf)
    try:
        return all(
            len(p) < 6
            or min(p[::2]) >= width
            or min(p[1::2]) >= height
            or min(max(p[::2]), max(p[1::2])) <= 0
            for p in shape
        ) and any(isinstance(p, list) and len(p) != 2 for p in shape)
    except TypeError:  # another kind of shape
        return False


def detect(survey: Survey) -> Detected:
    files = json_files(survey, "coco")
    return detect_documents(
        survey, files, lambda: _choose_documents(survey.tree, files), "COCO JSON"
    )


def detect_documents(
    survey: Survey, files: list[File], parse: Callable[[], list[Document]], title: str
) -> Detected:
    """Detects a format whose files list their images, so that only parsing shows how many."""
    documents = cache(parse)

    def propose() -> list[Row]:
        located = zip(documents(), locate(documents(), survey.images, chosen=True), strict=True)
        return [Row(i, one.file) for one, own in located for found in own.values() for i in found]

    return Detected(
        max(1, len(survey.images)) if files else 0,
        lambda: _read(survey, documents(), title),
        estimated=True,
        rows=lambda: rows_for(survey, files, propose),
    )


def _choose_documents(tree: Tree, files: list[File]) -> list[Document]:
    documents = [document for file in files if (document := read_document(file, tree.encoding))]
    outlined = [document for document in documents if document.outlined]
    if not outlined:
        raise UserError(
            f"{files[0].path}: has no outlines, only boxes, captions or panoptic ids. "
            "Export the project as COCO instance segmentation, or as masks."
        )
    # A split's only file stays even without outlines, so that the check reports its objects.
    covered = {document.split for document in outlined}
    documents = [d for d in documents if d.outlined or (d.shapes and d.split not in covered)]
    in_splits = {image for document in documents if document.split for image in _listed(document)}
    # A file of the whole set may lie beside its parts.
    kept = [d for d in documents if d.split or in_splits.isdisjoint(_listed(d))]
    for file in set(files) - {document.file for document in kept}:
        whole = any(document.file is file for document in documents)
        tree.leave(file.path, "repeats the splits' own files" if whole else "has no outlines")
    return kept


def _refuse_repeated_images(documents: list[Document]) -> None:
    times = Counter((d.split, image) for d in documents for image in _listed(d))
    if rivals := [d for d in documents if any(times[d.split, image] > 1 for image in _listed(d))]:
        patterns = dict.fromkeys(_SPLIT_WORD.sub("*", d.file.path.name) for d in rivals)
        raise Ambiguous(
            rivals[0].file.path,
            f"labels the same images as {some(d.file.path.name for d in rivals[1:])}. Choose with "
            f"{' or '.join(f'data.masks={shlex.quote(pattern)}' for pattern in patterns)}, "
            "or paint them all with data.masks='*.json'.",
            len(rivals[0].images),
        )


def _read(survey: Survey, documents: list[Document], title: str) -> Found:
    files, chosen = [document.file for document in documents], survey.options.masks is not None
    survey.tree.read |= dict.fromkeys(file.path for file in files)
    if survey.rows is None:
        if not chosen:
            _refuse_repeated_images(documents)
        places = locate(documents, survey.images, chosen)
    else:
        documents = [replace(document, split=None) for document in documents]
        places = _locate_listed(documents, survey.images, survey.rows)
    reading = Reading(survey, files, beside=False)
    used = [name for document in documents for name in document.categories.values()]
    reading.number(reading.listed or _labels(documents), used)
    reading.found.notes.append(SMALLER_ON_TOP)
    _pair_images(reading, documents, places)
    return reading.finish(f"{title} in {some('/'.join(file.parts) for file in files)}")


def _locate_listed(documents: list[Document], images: list[File], rows: list[Row]) -> list[Located]:
    """Finds the images that the table gives each file. The others still keep their names."""
    finder, listed = Finder(images), {row[:2] for row in rows}

    def fits(record: dict[str, Any], file: File) -> list[File]:
        return [i for i in finder.find(str(record.get("file_name"))) if (i, file) in listed]

    return [
        {key: own for key, record in one.images.items() if (own := fits(record, one.file))}
        for one in documents
    ]


def _pair_images(reading: Reading, documents: list[Document], places: list[Located]) -> None:
    """Pairs each image with its shapes from all the files."""
    ids, outside = reading.found.ids, reading.found.outside
    gathered: dict[tuple[File, str | None], tuple[dict[File, None], Any, list[Any]]] = {}
    for document, own in zip(documents, places, strict=True):
        labels = {key: ids.get(fold(name)) for key, name in document.categories.items()}
        for key, found in own.items():
            name = str(document.images[key].get("file_name"))
            if len(found) != 1:
                fault = "is missing. Restore it" if not found else "fits several files. Keep one"
                reading.problem(name, f"is listed in {document.file.path}, but {fault}.")
                continue
            empty: Any = ({}, document.images[key], [])
            files, _, shapes = gathered.setdefault((found[0], document.split), empty)
            files[document.file] = None
            for category, shape in document.shapes.get(key, ()):
                label = labels.get(category)
                unknown = f"the category {document.categories.get(category, category)} is unknown"
                shapes.append([unknown if label is None else label, shape])
        if lost := document.shapes.keys() - document.images.keys():
            message = f"annotates image ids that it does not list: {some(sorted(lost))}. Add them."
            reading.problem(document.file.path, message)
    for (image, split), (files, record, shapes) in gathered.items():
        height, width = parse_value(record.get("height")), parse_value(record.get("width"))
        size = (height, width) if height and width and min(height, width) > 0 else None
        if count := sum(isinstance(s, list) and _is_lost(s, size) for _, s in shapes):
            message = f"{counted(count, 'object')} left out: a mere line, or outside the image."
            reading.problem(image.path, message, error=False)
        drawn = CocoShapes(
            next(iter(files)).path,
            image.path.name,
            size,
            json.dumps(shapes),
            outside,
            documents[0].prompts,
        )
        reading.pair(image, drawn, (Row(image, file) for file in files), split)
    if blank := sum(not shapes for _, _, shapes in gathered.values()):
        reading.found.notes.append(f"Without any annotation: {counted(blank, 'image')}.")


def _listed(document: Document) -> set[tuple[tuple[str, ...], str]]:
    """A file's images. Files in different folders may use one name for different images."""
    return {(document.file.folders, str(one.get("file_name"))) for one in document.images.values()}


def _labels(documents: list[Document]) -> list[str]:
    """The categories' names, since each file may number its categories in its own way."""
    listed = [name for document in documents for name in document.categories.values()]
    if len(set(listed)) < MAX_CLASSES:
        return listed
    used = {d.categories.get(c) for d in documents for own in d.shapes.values() for c, _ in own}
    return [name for name in listed if name in used]
