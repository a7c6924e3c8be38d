"""Parses a COCO file into its categories, images and shapes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from leanseg.data.custom.classes.cells import parse_value, tidy_name
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File
from leanseg.data.io.text import read_json
from leanseg.errors import UserError


@dataclass(frozen=True)
class Document:
    file: File
    split: str | None
    categories: dict[str, str]  # names by id, in order of id
    images: dict[str, dict[str, Any]]  # by id
    shapes: dict[str, list[tuple[str, Any]]]  # by image id: category id, and outline or box
    prompts: bool = False  # a box may be the prompt for an outline

    @property
    def outlined(self) -> bool:
        return any(not is_box(shape) for own in self.shapes.values() for _, shape in own)


def is_box(shape: Any) -> bool:
    return isinstance(shape, dict) and shape.keys() == {"bbox"}


def read_document(file: File, encoding: str | None = None) -> Document | None:
    """Parses a COCO file, or gives None if it only lists images."""
    document = read_json(file.path, encoding=encoding)
    if not isinstance(document, dict) or "annotations" not in document:
        return None
    try:
        shapes = defaultdict(list)
        for one in document["annotations"]:
            shape = one.get("segmentation")
            shape = shape if shape and shape != [[]] else {"bbox": one.get("bbox")}
            shapes[_id(one["image_id"])].append((_id(one["category_id"]), shape))
        owners: dict[str, str] = {}
        for key, name in ((_id(one["id"]), one["name"]) for one in document["categories"]):
            if owners.setdefault(key, name) != name:
                raise UserError(
                    f'{file.path}: "{owners[key]}" and "{name}" both have the category id {key}. '
                    "Give each its own."
                )
        used = {category for own in shapes.values() for category, _ in own}
        # Roboflow lists the project itself, as an empty category above the others.
        parents = {
            one.get("supercategory") for one in document["categories"] if _id(one["id"]) != "0"
        }
        categories = {
            _id(one["id"]): tidy_name(one["name"]) or _id(one["id"])
            for one in sorted(document["categories"], key=lambda one: parse_value(one["id"]) or 0)
            if _id(one["id"]) in used or _id(one["id"]) != "0" or one["name"] not in parents
        }
        images = {_id(one["id"]): one for one in document["images"]}
        if len(images) < len(document["images"]):
            raise UserError(f"{file.path}: two images have one id. Give each its own.")
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a list is malformed"
        raise UserError(
            f"{file.path}: is not complete COCO JSON: {fault}. Export it again, or name the "
            "other files with data.masks."
        ) from None
    return Document(file, names.split_of((*file.folders, file.stem)), categories, images, shapes)


def _id(given: object) -> str:
    """An id as text, so that 7, 7.0 and "7" are one."""
    return str(int(given) if isinstance(given, float) and given.is_integer() else given).strip()
