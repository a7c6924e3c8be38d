"""Finds the images that COCO files list, where folders may use one name for different images."""

import re
import shlex
from collections import defaultdict
from typing import Any

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, shared_depth
from leanseg.data.custom.formats.coco_document import Document
from leanseg.data.io.text import fold

Located = dict[str, list[File]]  # by image id, the images that fit best


def locate(documents: list[Document], images: list[File], chosen: bool) -> list[Located]:
    """Finds each file's images. If the user has `chosen` the files, they may share images."""
    finder = Finder(images)
    homes = {names.split_of(image.folders) for image in images}
    located = [
        {key: _nearest(finder, record, one, homes) for key, record in one.images.items()}
        for one in documents
    ]
    claims: dict[File, list[Document]] = defaultdict(list)
    for document, own in zip(documents, located, strict=True):
        for found in own.values():
            if len(found) == 1:
                claims[found[0]].append(document)
    for document, own in zip(documents, located, strict=True):
        owners = _owners(document, own, claims)
        splits = {owner.split for owner in owners.values()}
        other_split = document.split is not None and splits.isdisjoint((None, document.split))
        if len(owners) < len(own) or other_split:
            own.update({key: [] for key in owners})
        elif owners and not chosen:
            other = "/".join(next(iter(owners.values())).file.parts)
            raise Ambiguous(
                document.file.path,
                f"fits only images that {other} labels. If its own are missing, restore them. "
                f"If both label the same images, choose one, as in data.masks={shlex.quote(other)}"
                ", or paint them all with data.masks='*.json'.",
                len(own),
            )
    return located


def _owners(
    document: Document, own: Located, claims: dict[File, list[Document]]
) -> dict[str, Document]:
    """The files with a better claim, by image id: without train/1.jpg, the nearest is val's."""
    owners = {}
    for key, found in own.items():
        if len(found) == 1 and not _names_folder(document.images[key], found[0]):
            owner = max(claims[found[0]], key=lambda other: _closeness(found[0], other))
            if _closeness(found[0], owner) > _closeness(found[0], document):
                owners[key] = owner
    return owners


def _nearest(
    finder: Finder, record: dict[str, Any], document: Document, homes: set[str | None]
) -> list[File]:
    found = finder.find(str(record.get("file_name")))
    if home := names.split_of(document.file.folders):  # valid/a.json never means test/1.jpg
        allowed = {None, home, document.split}
        if home not in homes:  # all may lie in trainval/ or train_images/
            allowed.add("train")
        found = [
            i for i in found if names.split_of(i.folders) in allowed or _names_folder(record, i)
        ]
    best = max((_closeness(image, document) for image in found), default=None)
    return [image for image in found if _closeness(image, document) == best]


def _names_folder(record: dict[str, Any], image: File) -> bool:
    written = re.split(r"[\\/]+", fold(str(record.get("file_name"))))[:-1]
    return bool(written) and written[-len(image.folders) :] == [fold(f) for f in image.folders]


def _closeness(image: File, document: Document) -> tuple[bool, int, int]:
    same_split = names.split_of(image.folders) == document.split
    return same_split, shared_depth(image.folders, document.file.folders), -len(image.folders)
