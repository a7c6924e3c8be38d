"""COCO JSON, with polygons and both kinds of run-length mask."""

import json
import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from leanseg.data.check.problems import Ambiguous, counted, some
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.tree import File, Finder, Tree, shared_depth
from leanseg.data.custom.formats.coco_document import Document, is_box, read_document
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
from leanseg.data.source import IGNORE, Mask
from leanseg.errors import UserError

_ONLY_BOX = "an object has a key point or a box but no outline, and is not in data.ignore"
_SPLIT_WORD = re.compile(r"(?i)(train|val|test)[a-z]*\d*")
Listing = tuple[Document, str, list[File]]  # an image's id in a file, and the images that fit it


@dataclass(frozen=True)
class CocoShapes:
    file: Path
    size: tuple[int, int] | None  # height and width, as the file records them
    shapes: str  # [class id, segmentation] as JSON, which takes less memory
    outside: int
    prompts: bool  # a box around an outline of its class only told a model where to draw that

    def draw(self, height: int, width: int, image: Path) -> Mask:
        height, width = self.size or (height, width)
        refuse_if_huge(self.file, height, width)
        try:
            shapes: tuple[list[Any], list[Any]] = [], []
            boxes = []
            for label, shape in json.loads(self.shapes):
                if self.prompts and is_box(shape) and label != IGNORE:
                    boxes.append((label, shape["bbox"]))
                else:
                    shapes[is_box(shape)].append((label, _runs(label, shape, height, width)))
            mask = paint(shapes[0], height, width, self.outside, beneath=shapes[1])
            for label, (x, y, across, down) in boxes:
                top, bottom, left, right = (max(0, round(v)) for v in (y, y + down, x, x + across))
                if label not in mask[top:bottom, left:right]:
                    raise ValueError(_ONLY_BOX)
        except (ValueError, TypeError, KeyError, OverflowError, OSError) as error:
            message = f"in the annotations of {image.name}, {error}. Correct them."
            raise UserError(f"{self.file}: {message}") from None
        return mask

    def key(self) -> str:
        return f"{self.size} {self.outside} {self.prompts} {digest([self.shapes])}"


def _runs(label: int, shape: Any, height: int, width: int) -> Runs:
    if is_box(shape):
        if label != IGNORE:  # an ignored object lies somewhere in its box
            raise ValueError(_ONLY_BOX)
        x, y, across, down = shape["bbox"] or (0, 0, 0, 0)
        shape = [x, y, x + across, y, x + across, y + down, x, y + down]
    if isinstance(shape, dict):
        if "fault" in shape:
            raise ValueError(shape["fault"])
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
        return [Row(i, one.file) for one, _, found in _locate(survey, documents()) for i in found]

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


def _listed(document: Document) -> set[tuple[tuple[str, ...], str]]:
    """A file's images. Files in different folders may use one name for different images."""
    return {(document.file.folders, str(one.get("file_name"))) for one in document.images.values()}


def _locate(survey: Survey, documents: list[Document]) -> list[Listing]:
    """Finds the images that the files list: those that data.pairs gives them, or the nearest."""
    finder = Finder(survey.images)
    named = [
        (document, key, finder.find(str(record.get("file_name"))))
        for document in documents
        for key, record in document.images.items()
    ]
    if survey.rows is not None:
        rows = {row[:2] for row in survey.rows}
        listed = ((d, key, [i for i in found if (i, d.file) in rows]) for d, key, found in named)
        return [listing for listing in listed if listing[2]]
    nearest = [(document, key, _nearest(found, document)) for document, key, found in named]
    # Without train/1.jpg, the nearest image of that name is val's. So only the best claim counts.
    claims = defaultdict(set)
    for document, _, found in nearest:
        for image in found:
            claims[image].add(_closeness(image, document))
    return [
        (document, key, [i for i in found if _closeness(i, document) == max(claims[i])])
        for document, key, found in nearest
    ]


def _nearest(images: list[File], document: Document) -> list[File]:
    if home := names.split_of(document.file.folders):  # valid/a.json never means test/1.jpg
        images = [i for i in images if names.split_of(i.folders) in (None, home, document.split)]
    best = max((_closeness(image, document) for image in images), default=None)
    return [image for image in images if _closeness(image, document) == best]


def _closeness(image: File, document: Document) -> tuple[bool, int, int]:
    same_split = names.split_of(image.folders) == document.split
    return same_split, shared_depth(image.folders, document.file.folders), -len(image.folders)


def _refuse_rivals(listings: list[Listing]) -> None:
    """Stops if two files list an image for one split, as COCO's instances and its stuff do."""
    claims = {(one.file, (image, one.split)) for one, _, found in listings for image in found}
    times = Counter(claim for _, claim in claims)
    if rivals := sorted({f for f, claim in claims if times[claim] > 1}, key=lambda f: f.parts):
        patterns = dict.fromkeys(_SPLIT_WORD.sub("*", "/".join(file.parts)) for file in rivals)
        raise Ambiguous(
            rivals[0].path,
            f"labels the same images as {some(file.path.name for file in rivals[1:])}. Choose with "
            f"{' or '.join(f'data.masks={shlex.quote(pattern)}' for pattern in patterns)}, "
            "or paint them all with data.masks='*.json'.",
            len(times),
        )


def _read(survey: Survey, documents: list[Document], title: str) -> Found:
    files, listings = [document.file for document in documents], _locate(survey, documents)
    survey.tree.read |= dict.fromkeys(file.path for file in files)
    if survey.rows is None and survey.options.masks is None:
        _refuse_rivals(listings)
    reading = Reading(survey, files, beside=False)
    # Names, since each file may number its categories in its own way.
    labels = [name for document in documents for name in document.categories.values()]
    reading.number(reading.listed or labels, labels)
    reading.found.notes.append(SMALLER_ON_TOP)
    for document in documents:
        if lost := document.shapes.keys() - document.images.keys():
            message = f"annotates image ids that it does not list: {some(sorted(lost))}. Add them."
            reading.problem(document.file.path, message)
    gathered = defaultdict(list)
    for document, key, found in listings:
        if len(found) == 1:
            gathered[found[0], document.split if survey.rows is None else None].append(
                (document, key)
            )
        else:
            fault = "fits several files" if found else "is missing, or is another file's"
            message = (
                f"is listed in {document.file.path}, but {fault}. Correct the folders, or choose "
                "with data.masks or data.pairs."
            )
            reading.problem(document.images[key].get("file_name"), message)
    for (image, split), own in gathered.items():
        rows = dict.fromkeys(Row(image, document.file) for document, _ in own)
        reading.pair(image, _shapes(reading, image, own), rows, split)
    if blank := sum(not any(d.shapes.get(key) for d, key in own) for own in gathered.values()):
        reading.found.notes.append(f"Without any annotation: {counted(blank, 'image')}.")
    return reading.finish(f"{title} in {some('/'.join(file.parts) for file in files)}")


def _shapes(reading: Reading, image: File, places: list[tuple[Document, str]]) -> CocoShapes:
    """An image's shapes from all the files that list it."""
    ids, shapes = reading.found.ids, []
    for document, key in places:
        for category, shape in document.shapes.get(key, ()):
            name = document.categories.get(category)
            if name and fold(name) in ids:
                shapes.append((ids[fold(name)], shape))
            else:  # a region without a label brings its own fault
                unknown = {"fault": f"the category {name or category} is unknown"}
                shapes.append((0, unknown if category else shape))
    first, key = places[0]
    height, width = (parse_value(first.images[key].get(side)) for side in ("height", "width"))
    size = (height, width) if height and width and min(height, width) > 0 else None
    if count := sum(isinstance(shape, list) and _is_lost(shape, size) for _, shape in shapes):
        message = f"{counted(count, 'object')} left out: a mere line, or outside the image."
        reading.problem(image.path, message, error=False)
    outside = reading.found.outside
    return CocoShapes(first.file.path, size, json.dumps(shapes), outside, first.prompts)
