"""COCO JSON, with polygons and both kinds of run-length mask."""

import hashlib
import json
import math
import re
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from leanseg.data.check.problems import Ambiguous, Problem, counted, some
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.finding import find_table
from leanseg.data.custom.classes.numbering import number_shapes
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.tree import File, Finder, Tree
from leanseg.data.custom.formats.coco_document import Document, is_box, read_document
from leanseg.data.custom.formats.coco_images import Located, locate
from leanseg.data.custom.formats.shapes import Runs, brush_runs, encoded_runs, paint, polygon_runs
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Detected, Found, Pair, Survey
from leanseg.data.io.images import refuse_if_huge
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE, MAX_CLASSES, Mask
from leanseg.errors import UserError

_KEYS = {b"images", b"annotations", b"categories", b"file_name", b"category_id"}
# Of LabelMe, Label Studio, and COCO's panoptic and caption files.
_OTHER_KEYS = {b"shapes", b"imagePath", b"imageData", b"segments_info", b"caption", b"from_name"}
_SPLIT_WORD = re.compile(r"(?i)(train|val|test)[a-z]*\d*")
_Places = list[tuple[Document, Located]]


@dataclass(frozen=True)
class CocoShapes:
    file: Path
    image: str  # for messages
    size: tuple[int, int] | None  # height and width, as the file records them
    shapes: str  # [class id or error text, segmentation] as JSON, which takes less memory
    outside: int

    def draw(self, height: int, width: int, image: Path) -> Mask:
        height, width = self.size or (height, width)
        refuse_if_huge(self.file, height, width)
        try:
            shapes: tuple[list[Any], list[Any]] = [], []
            for label, shape in json.loads(self.shapes):
                shapes[is_box(shape)].append((label, _runs(label, shape, height, width)))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            message = f"in the annotations of {self.image}, {error}. Correct them."
            raise UserError(f"{self.file}: {message}") from None
        return paint(shapes[0], height, width, self.outside, beneath=shapes[1])

    def key(self) -> str:
        return f"{self.size} {self.outside} {hashlib.sha256(self.shapes.encode()).hexdigest()}"


def _runs(label: int | str, shape: Any, height: int, width: int) -> Runs:
    if isinstance(shape, dict) and "fault" in shape:
        raise ValueError(shape["fault"])
    if isinstance(label, str):
        raise ValueError(label)
    if is_box(shape):
        if label != IGNORE:  # an ignored object lies somewhere in its box
            raise ValueError("an object has a box but no outline")
        x, y, across, down = (shape and shape["bbox"]) or (0, 0, 0, 0)
        shape = [x, y, x + across, y, x + across, y + down, x, y + down]
    if isinstance(shape, dict):
        if "brush" in shape:
            return brush_runs(shape["brush"], height, width)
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


def is_coco(keys: set[bytes]) -> bool:
    return len(keys & _KEYS) >= 2 and not keys & _OTHER_KEYS


def detect(survey: Survey) -> Detected:
    files = [file for file, keys in survey.json_keys.items() if is_coco(keys)]
    read = partial(read_coco, survey.tree, files, survey.images, survey.options, survey.rows)
    return Detected(max(1, len(survey.images)) if files else 0, read, estimated=True)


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


def read_coco(
    tree: Tree,
    files: list[File],
    images: list[File],
    options: Options,
    rows: list[Row] | None = None,
) -> Found:
    return read_documents(tree, _choose_documents(tree, files), images, options, rows, "COCO JSON")


def read_documents(
    tree: Tree,
    documents: list[Document],
    images: list[File],
    options: Options,
    rows: list[Row] | None,
    title: str,
) -> Found:
    if options.masks is None and rows is None:
        _refuse_repeated_images(documents)
    files = [document.file for document in documents]
    tree.read |= dict.fromkeys(file.path for file in files)
    problems: list[Problem] = []
    table = None if options.classes is None else find_table(tree, options, files, problems)
    labels = [entry.name for entry in table.entries] if table else _labels(documents)
    numbering, outside, note = number_shapes(labels, options, table)
    for document in documents:
        for name in document.categories.values():
            if fold(name) in numbering.ignored:
                numbering.add(name)
    classes, colours = numbering.finish(files[0].path, sum(len(d.images) for d in documents))

    if rows is None:
        places = locate(documents, images, chosen=options.masks is not None)
    else:
        documents = [replace(document, split=None) for document in documents]
        places = _locate_listed(documents, images, rows)
    located = list(zip(documents, places, strict=True))
    pairs, empty = _pair_images(located, numbering.ids, outside, problems)
    notes = [
        f"Layout: {title}, {counted(len(pairs), 'image')} in "
        f"{some('/'.join(document.file.parts) for document in documents)}.",
        f"{note} Where shapes overlap, the smaller one is on top.",
    ]
    for document, own in located:
        homes = {names.split_of(found[0].folders) for found in filter(None, own.values())}
        if document.split and homes and homes.isdisjoint((None, document.split)):
            notes.append(f"The images of {document.file.path.name} lie in another split's folder.")
    if empty:
        notes.append(f"Without any annotation: {counted(empty, 'image')}.")
    paired = {pair.image for pair in pairs}
    lone = [image for image in images if image not in paired]
    return Found(pairs, classes, colours, notes, problems, lone, [], numbering.ids, outside)


def _locate_listed(documents: list[Document], images: list[File], rows: list[Row]) -> list[Located]:
    """Only the images that the table gives each file. The others still keep their names."""
    finder, listed = Finder(images), {row[:2] for row in rows}

    def fits(record: dict[str, Any], file: File) -> list[File]:
        return [i for i in finder.find(str(record.get("file_name"))) if (i, file) in listed]

    return [
        {key: own for key, record in one.images.items() if (own := fits(record, one.file))}
        for one in documents
    ]


def _pair_images(
    located: _Places, ids: dict[str, int], outside: int, problems: list[Problem]
) -> tuple[list[Pair], int]:
    """Each image with its shapes from all the files, and how many images have no shape."""
    gathered: dict[tuple[File, str | None], tuple[dict[File, None], Any, list[Any]]] = {}
    for document, own in located:
        labels = {key: ids.get(fold(name)) for key, name in document.categories.items()}
        for key, found in own.items():
            name = str(document.images[key].get("file_name"))
            if len(found) != 1:
                fault = "is missing. Restore it" if not found else "fits several files. Keep one"
                problems.append(Problem(name, f"is listed in {document.file.path}, but {fault}."))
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
            problems.append(Problem(str(document.file.path), message))
    pairs = []
    for (image, split), (files, record, shapes) in gathered.items():
        height, width = parse_value(record.get("height")), parse_value(record.get("width"))
        size = (height, width) if height and width and min(height, width) > 0 else None
        if count := sum(isinstance(s, list) and _is_lost(s, size) for _, s in shapes):
            message = f"{counted(count, 'object')} left out: a mere line, or outside the image."
            problems.append(Problem(str(image.path), message, error=False))
        drawn = CocoShapes(
            next(iter(files)).path, image.path.name, size, json.dumps(shapes), outside
        )
        rows = tuple(Row(image, file) for file in files)
        pairs.append(Pair(image, drawn, split or names.split_of(image.folders), rows=rows))
    return pairs, sum(not shapes for _, _, shapes in gathered.values())


def _listed(document: Document) -> set[tuple[tuple[str, ...], str]]:
    """Its images. Files in different folders may use one name for different images."""
    return {(document.file.folders, str(one.get("file_name"))) for one in document.images.values()}


def _labels(documents: list[Document]) -> list[str]:
    """Matched by name, since each file may number its categories in its own way."""
    listed = [name for document in documents for name in document.categories.values()]
    if len(set(listed)) < MAX_CLASSES:
        return listed
    used = {d.categories.get(c) for d in documents for own in d.shapes.values() for c, _ in own}
    return [name for name in listed if name in used]
