"""Label Studio's JSON and JSON-MIN, with polygons and brush strokes, as COCO documents."""

import re
from typing import Any
from urllib.parse import unquote

from leanseg.data.check.problems import some
from leanseg.data.custom.classes.cells import tidy_name
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, Tree
from leanseg.data.custom.formats.coco import read_documents
from leanseg.data.custom.formats.coco_document import Document
from leanseg.data.custom.pairs import Detected, Found, Survey
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import read_json
from leanseg.errors import UserError

_KEYS = {b"polygonlabels", b"brushlabels", b"original_width", b"lead_time", b"file_upload"}
_PLACED = {"original_width", "points", "rle"}
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
Region = dict[str, Any]  # a result's `value`, with the image's size beside it


def detect(survey: Survey) -> Detected:
    # Its COCO export shares none of these keys.
    files = [
        f for f, keys in survey.json_keys.items() if keys & _KEYS and b"categories" not in keys
    ]

    def read() -> Found:
        tree, finder = survey.tree, Finder(survey.images)
        documents = [_read_document(tree, file, finder) for file in files]
        title = "Label Studio's JSON"
        return read_documents(tree, documents, survey.images, survey.options, survey.rows, title)

    return Detected(max(1, len(survey.images)) if files else 0, read, estimated=True)


def _read_document(tree: Tree, file: File, finder: Finder) -> Document:
    tasks = read_json(file.path, encoding=tree.encoding)
    images: dict[str, dict[str, Any]] = {}
    shapes: dict[str, list[tuple[str, Any]]] = {}
    try:
        for task in tasks if isinstance(tasks, list) else [tasks]:
            name = _image_name(file, task, finder)
            opinions = _annotations(tree, file, task, name)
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
        raise UserError(
            f"{file.path}: is not Label Studio's JSON for images. Export it as JSON again."
        ) from None
    labels = sorted({label for own in shapes.values() for label, _ in own} - {""}, key=str.casefold)
    split = names.split_of((*file.folders, file.stem))
    return Document(file, split, {label: label for label in labels}, images, shapes)


def _image_name(file: File, task: dict[str, Any], finder: Finder) -> str:
    data = task.get("data", task)
    urls = {key: re.sub(r"\?.*", "", str(data[key]).rpartition("?d=")[2]) for key in data}
    paths = {key: url for key, url in urls.items() if url.lower().endswith(tuple(IMAGE_SUFFIXES))}
    if len(set(paths.values())) > 1:
        results = (result for one in task.get("annotations", ()) for result in one["result"])
        drawn_on = {result.get("to_name") for result in results} or {"image"}
        if len(drawn_on) > 1 or not drawn_on <= paths.keys():
            raise UserError(
                f"{file.path}: a task has several images ({some(paths)}). Keep only the field of "
                "the one that was drawn on, or export as COCO."
            )
        paths = {key: paths[key] for key in drawn_on}
    name = unquote(next(iter(paths.values())))
    return name if finder.find(name) else _UPLOAD_PREFIX.sub("", name)


def _annotations(tree: Tree, file: File, task: dict[str, Any], name: str) -> list[list[Region]]:
    if "data" not in task:  # JSON-MIN has a record for each annotation
        items = [item for own in task.values() if isinstance(own, list) for item in own]
        regions = [item for item in items if isinstance(item, dict) and _PLACED & set(item)]
        return [regions] if regions or task.get("annotation_id") else []
    if task.get("predictions"):
        tree.leave(file.path, "are a model's, and no labels", "predictions")
    if task.get("drafts"):
        tree.leave(file.path, "were not submitted", f"drafts of {name}")
    done = [one for one in task.get("annotations", ()) if not one.get("was_cancelled")]
    opinions = []
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        merged: dict[object, Region] = {}  # a shape and its label may be two results of one id
        for at, result in enumerate(annotation["result"]):
            if _PLACED & (region := result | result.get("value", {})).keys():
                key = (
                    result.get("id", at),
                    str([region.get(k) for k in ("points", "rle", "x", "y")]),
                )
                merged.setdefault(key, {}).update(region)
            else:
                tree.leave(file.path, "mark no pixels", f"results of type {result.get('type')}")
        opinions.append(list(merged.values()))
    if len(opinions) < len(done):
        tree.leave(file.path, "are not the ground truth", f"other annotations of {name}")
    return opinions


def _shape(region: Region) -> tuple[str, Any]:
    """The label and the shape, as `CocoShapes` draws it. Coordinates are percentages."""
    labels = {tidy_name(name) for key in region if key.endswith("labels") for name in region[key]}
    across, down = (region.get(f"original_{side}", 0) / 100 for side in ("width", "height"))
    shape: Any = {"fault": "a region is neither a polygon nor a brush stroke"}
    if len(labels) != 1:
        shape = {"fault": f"a region has {len(labels)} labels, not one"}
    elif not across * down:
        shape = {"fault": "a region lacks its original_width or original_height"}
    elif region.get("image_rotation", 0) % 360:
        shape = {"fault": "a region was drawn on the turned image"}
    elif "rle" in region:
        shape = {"brush": region["rle"]}
    elif "points" in region:
        shape = [[value for x, y in region["points"] for value in (x * across, y * down)]]
    elif "height" in region and not region.get("rotation"):
        x, y, width, height = (region[key] for key in ("x", "y", "width", "height"))
        shape = {"bbox": [x * across, y * down, width * across, height * down]}
    return min(labels, default=""), shape
