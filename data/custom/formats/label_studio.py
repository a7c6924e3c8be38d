"""Reads Label Studio's JSON and JSON-MIN: polygons, brush strokes and bitmasks."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from leanseg.data.custom.classes.cells import tidy_name
from leanseg.data.custom.files.tree import File, Finder, Tree
from leanseg.data.custom.formats.coco import Document, detect_documents
from leanseg.data.custom.formats.reading import Detected, Survey
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold, read_json
from leanseg.errors import UserError
from leanseg.wording import some

_OUTLINES = {"points", "rle", "imageDataURL"}
_PLACED = {"original_width", *_OUTLINES}
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
# Older servers add seven random letters and digits, which hardly ever look like a word.
_COPY_SUFFIX = re.compile(r"(?<=upload/)(.*)_(?![A-Z]?[a-z]*\d*\.)[a-zA-Z0-9]{7}(?=\.\w+$)")
Region = dict[str, Any]  # a result's `value`, with the image's size beside it


def detect(survey: Survey) -> Detected:
    files = survey.json_files("label_studio")

    def parse() -> list[Document]:
        image_named = _upload_finder(survey.images)
        return [_read_document(survey.tree, file, image_named) for file in files]

    return detect_documents(survey, files, parse, "Label Studio's JSON")


def _upload_finder(images: list[File]) -> Callable[[str], str]:
    """Makes a function that undoes what the server did to an uploaded file's name."""
    finder, originals = Finder(images), defaultdict(set)
    for image in images:  # Django turns spaces into _, and drops other signs
        for name in (image.path.name, tidy_name(image.path.name)):
            originals[fold(re.sub(r"[^-\w.]", "", name.replace(" ", "_")))].add(image.path.name)

    def original(name: str) -> str:
        bare = _UPLOAD_PREFIX.sub("", name)
        for text in (name, bare, _COPY_SUFFIX.sub(r"\1", bare)):
            if finder.find(text):
                return text
            if len(own := originals[fold(text.rpartition("/")[2])]) == 1:
                return min(own)
        return bare

    return original


def _read_document(tree: Tree, file: File, image_named: Callable[[str], str]) -> Document:
    """Converts a file's tasks to COCO's terms. `image_named` gives an upload's own name."""
    tasks = read_json(file.path, encoding=tree.encoding)
    images: dict[str, dict[str, Any]] = {}
    shapes: dict[str, list[tuple[str, Any]]] = {}
    try:
        for task in tasks if isinstance(tasks, list) else [tasks]:
            name = image_named(_image_path(file, task))
            opinions = _annotations(task)
            if not opinions:
                tree.leave(file.path, "has no submitted annotation", f"task of {name}")
                continue
            regions = opinions[0]
            first = next(iter(regions), {})
            size = {"height": first.get("original_height"), "width": first.get("original_width")}
            shapes[name] = list(map(_shape, regions))
            if len(opinions) > 1 or name in images:
                fault = "there are several annotations, and not one is marked as the ground truth"
                shapes[name] = [("", {"fault": fault})]
            images[name] = {"file_name": name, **size}
    except (KeyError, TypeError, AttributeError, ValueError, StopIteration):
        fault = "is not Label Studio's JSON for images. Export it as JSON again."
        raise UserError(f"{file.path}: {fault}") from None
    labels = sorted({label for own in shapes.values() for label, _ in own} - {""}, key=str.casefold)
    return Document(file, {label: label for label in labels}, images, shapes, prompts=True)


def _image_path(file: File, task: dict[str, Any]) -> str:
    data = task.get("data", task)
    urls = {key: re.sub(r"^.*[?&](d|filepath)=|(\?|&\w+=).*", "", str(data[key])) for key in data}
    paths = {key: url for key, url in urls.items() if url.lower().endswith(tuple(IMAGE_SUFFIXES))}
    if len(set(paths.values())) > 1:
        fix = "Keep only the field of the one that was drawn on, or export as COCO."
        raise UserError(f"{file.path}: a task has several images ({some(paths)}). {fix}")
    return unquote(next(iter(paths.values())))


def _annotations(task: dict[str, Any]) -> list[list[Region]]:
    """The regions of each submitted annotation, or of those marked as the ground truth."""
    if "data" not in task:  # JSON-MIN has a record for each annotation
        items = [item for own in task.values() if isinstance(own, list) for item in own]
        regions = [item for item in items if isinstance(item, dict) and _PLACED & set(item)]
        return [_regions(regions)] if regions or task.get("annotation_id") else []
    done = [one for one in task.get("annotations", ()) if not one.get("was_cancelled")]
    opinions = []
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        regions = [result | result.get("value", {}) for result in annotation["result"]]
        opinions.append(_regions([region for region in regions if _PLACED & region.keys()]))
    return opinions


def _regions(results: list[Region]) -> list[Region]:
    """Joins the results of each region: its tool gives one, and its label may give another."""
    merged: dict[str, Region] = {}
    for result in results:
        key = str([result.get(k) for k in (*_OUTLINES, "x", "y", "width", "height", "id")])
        region = merged.setdefault(key, {"labels": set()})
        labels = {tidy_name(name) for k in result if k.endswith("labels") for name in result[k]}
        region |= result | {"labels": region["labels"] | labels}
    # A key point beside an outline of its label only told a model what to draw.
    every = list(merged.values())
    outlined = [region["labels"] for region in every if _OUTLINES & region.keys()]
    return [r for r in every if not (_is_point(r) and any(r["labels"] <= own for own in outlined))]


def _is_point(region: Region) -> bool:
    return "x" in region and not {"height", "radiusX"} & region.keys()


def _shape(region: Region) -> tuple[str, Any]:
    """A region's label, and its shape in COCO's form or else what is wrong with it."""
    labels = region["labels"]
    # Coordinates are percentages of the stored image: `image_rotation` is only the view's.
    across, down = (region.get(f"original_{side}", 0) / 100 for side in ("width", "height"))
    shape: Any = {"fault": "a region is neither a polygon, a brush stroke nor a bitmask"}
    if len(labels) != 1:
        shape = {"fault": f"a region has {len(labels)} labels, not one"}
    elif not across * down:
        shape = {"fault": "a region lacks its original_width or original_height"}
    elif "rle" in region:
        shape = {"brush": region["rle"]}
    elif "imageDataURL" in region:
        shape = {"bitmask": str(region["imageDataURL"])}
    elif "points" in region:
        shape = [[value for x, y in region["points"] for value in (x * across, y * down)]]
    elif "x" in region and "radiusX" not in region and not region.get("rotation"):
        x, y = region["x"], region["y"]
        width, height = (0, 0) if _is_point(region) else (region["width"], region["height"])
        shape = {"bbox": [x * across, y * down, width * across, height * down]}
    return min(labels, default=""), shape
