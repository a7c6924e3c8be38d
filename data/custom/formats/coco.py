"""Reads COCO JSON: the categories, the images that it lists, and their outlines."""

import json
import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.cells import parse_value, tidy_name
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, Row, Tree, shared_depth
from leanseg.data.custom.formats.reading import SMALLER_ON_TOP, Detected, Reading, Survey
from leanseg.data.custom.formats.shapes import CocoShapes, is_box
from leanseg.data.custom.pairs import Found
from leanseg.data.io.text import fold, read_json
from leanseg.errors import UserError
from leanseg.wording import counted, some

_SPLIT_WORD = re.compile(r"(?i)(train|val|test)[a-z]*\d*")


@dataclass(frozen=True)
class Document:
    """The content of a COCO file, or of a Label Studio file in COCO's terms."""

    file: File
    categories: dict[str, str]  # names by id, in order of id
    images: dict[str, dict[str, Any]]  # by id
    shapes: dict[str, list[tuple[str, Any]]]  # by image id: category id, and outline or box
    prompts: bool = False  # a box may be the prompt for an outline

    @cached_property
    def split(self) -> str | None:
        return names.split_of((*self.file.folders, self.file.stem))

    @property
    def outlined(self) -> bool:
        return any(not is_box(shape) for own in self.shapes.values() for _, shape in own)


Listing = tuple[Document, str, list[File]]  # an image's id in a file, and the images that fit it


def detect(survey: Survey) -> Detected:
    files = survey.json_files("coco")
    return detect_documents(survey, files, lambda: _documents(survey.tree, files), "COCO JSON")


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
        lambda: survey.rows_for(files, propose),
        estimated=True,
    )


def _parse(file: File, encoding: str | None) -> Document | None:
    """Parses a COCO file, or returns None if it only lists images."""
    document = read_json(file.path, encoding=encoding)
    if not isinstance(document, dict) or "annotations" not in document:
        return None
    try:
        shapes = defaultdict(list)
        for one in document["annotations"]:
            shape = one.get("segmentation")
            shape = shape if shape and shape != [[]] else {"bbox": one.get("bbox")}
            shapes[_id(one["image_id"])].append((_id(one["category_id"]), shape))
        listed = sorted(document["categories"], key=lambda one: parse_value(one["id"]) or 0)
        categories: dict[str, str] = {}
        for key, name in ((_id(one["id"]), tidy_name(one["name"])) for one in listed):
            if categories.setdefault(key, name or key) != (name or key):
                fault = f'"{categories[key]}" and "{name}" both have the category id {key}'
                raise UserError(f"{file.path}: {fault}. Give each its own.")
        # Roboflow lists the project itself, as an empty category above the others.
        parents = {tidy_name(one.get("supercategory")) for one in listed if _id(one["id"]) != "0"}
        used = {category for own in shapes.values() for category, _ in own}
        if categories.get("0") in parents and "0" not in used:
            del categories["0"]
        images = {_id(one["id"]): one for one in document["images"]}
        if len(images) < len(document["images"]):
            raise UserError(f"{file.path}: two images have one id. Give each its own.")
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a list is malformed"
        fix = "Export it again, or name the other files with data.masks."
        raise UserError(f"{file.path}: is not complete COCO JSON: {fault}. {fix}") from None
    return Document(file, categories, images, shapes)


def _id(given: object) -> str:
    """An id as text, so that 7, 7.0 and "7" are one."""
    return str(int(given) if isinstance(given, float) and given.is_integer() else given).strip()


def _documents(tree: Tree, files: list[File]) -> list[Document]:
    """Parses the files, and keeps those that have outlines and repeat no others."""
    documents = [document for file in files if (document := _parse(file, tree.encoding))]
    if not (covered := {document.split for document in documents if document.outlined}):
        fault = f"{files[0].path}: has no outlines, only boxes, captions or panoptic ids."
        raise UserError(f"{fault} Export the project as COCO instance segmentation, or as masks.")
    # A split's only file stays even without outlines, so that the check reports its objects.
    documents = [d for d in documents if d.outlined or (d.shapes and d.split not in covered)]
    in_splits = {image for document in documents if document.split for image in _listed(document)}
    # A file of the whole set may lie beside its parts.
    kept = [d for d in documents if d.split or in_splits.isdisjoint(_listed(d))]
    for file in set(files) - {document.file for document in kept}:
        whole = any(document.file is file for document in documents)
        tree.leave(file.path, "repeats the splits' own files" if whole else "has no outlines")
    return kept


def _listed(document: Document) -> set[tuple[tuple[str, ...], str]]:
    """The images that a file lists, with its folder, since names may repeat in other folders."""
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
    """Ranks an image of the right name by its split, then by how near to the COCO file it is."""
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
    """Numbers the categories, and pairs each listed image with its shapes."""
    files, listings = [document.file for document in documents], _locate(survey, documents)
    tree = survey.tree
    tree.read |= dict.fromkeys(file.path for file in files)
    if survey.rows is None and survey.options.masks is None:
        _refuse_rivals(listings)
    reading = Reading(survey, files, table_beside=False)
    # Names, since each file may number its categories in its own way.
    labels = [name for document in documents for name in document.categories.values()]
    reading.number(reading.listed or labels, labels)
    tree.notes.append(SMALLER_ON_TOP)
    for document in documents:
        if lost := document.shapes.keys() - document.images.keys():
            message = f"annotates image ids that it does not list: {some(sorted(lost))}. Add them."
            tree.error(document.file.path, message)
    gathered = defaultdict(list)
    for document, key, found in listings:
        if len(found) == 1:
            split = document.split if survey.rows is None else None
            gathered[found[0], split].append((document, key))
        else:
            fault = "fits several files" if found else "is missing, or is another file's"
            fix = "Correct the folders, or choose with data.masks or data.pairs."
            name = document.images[key].get("file_name")
            tree.error(name, f"is listed in {document.file.path}, but {fault}. {fix}")
    for (image, split), own in gathered.items():
        rows = list(dict.fromkeys(Row(image, document.file) for document, _ in own))
        reading.pair(image, _shapes(reading, image, own), rows, split)
    if blank := sum(not any(d.shapes.get(key) for d, key in own) for own in gathered.values()):
        tree.notes.append(f"Without any annotation: {counted(blank, 'image')}.")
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
        reading.tree.warn(image.path, message)
    outside = reading.found.outside
    return CocoShapes(first.file.path, size, json.dumps(shapes), outside, first.prompts)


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
