"""What the formats' readers share: the files that they are given, and how they number and pair."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from leanseg.data.custom.classes.numbering import number_shapes
from leanseg.data.custom.classes.table import find_table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches, match
from leanseg.data.custom.files.tree import File, Row, Tree
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Labels, Pair
from leanseg.data.io.predicted_shapes import model_classes
from leanseg.data.io.text import fold, read_ends
from leanseg.wording import counted

SMALLER_ON_TOP = "Where shapes overlap, the smaller one is on top."
UNKNOWN_LABEL = "Correct it, add it to the classes, or list it in data.ignore."
_STUDIO = {b"polygonlabels", b"brushlabels", b"original_width", b"lead_time", b"file_upload"}
_COCO = {b"images", b"annotations", b"categories", b"file_name", b"category_id"}


class Survey(NamedTuple):
    """An export's files, sorted by what they may be. Each format's `detect` is given this."""

    tree: Tree
    options: Options
    files: list[File]  # those that may hold labels
    images: list[File]
    masks: Matches  # the image files that are named like masks
    json: dict[File, str]  # each JSON file's format
    rows: list[Row] | None = None  # of data.pairs
    mixed: bool = False  # other formats label other images, and may have other classes

    def json_files(self, name: str) -> list[File]:
        return [file for file, own in self.json.items() if own == name]

    def rows_for(self, files: Iterable[File], propose: Callable[[], list[Row]]) -> list[Row]:
        """The rows that data.pairs gives these files or, without that table, those proposed."""
        own = set(files)
        return propose() if self.rows is None else [row for row in self.rows if row.mask in own]


class Detected(NamedTuple):
    """What a format's `detect` answers. The costly work waits until it is asked for."""

    images: int  # how many the format labels; 0 if the export does not use it
    read: Callable[[], Found]
    rows: Callable[[], list[Row]]  # the images that it would pair, with their files
    estimated: bool = False  # `images` is a guess, as the pairs are not yet known


def with_predicted(images: list[File], found: dict[File, list[File]]) -> dict[File, list[File]]:
    """Gives the files of `leanseg predict` that found no image one of their name, in any folder."""
    lone = [file for file, own in found.items() if not own and model_classes([file.path])]
    taken = {image for own in found.values() for image in own}
    return found | match([i for i in images if i not in taken], lone, exact=True).candidates


def json_formats(files: list[File]) -> dict[File, str]:
    """Each JSON file's format, by the keys near its two ends, so that none is parsed twice."""

    def format_of(file: File) -> str:
        keys = set(re.findall(rb'"(\w+)"\s*:', read_ends(file.path, 2**16, 2**16)))
        if keys & {b"shapes", b"imagePath", b"imageData"}:
            return "labelme"
        if keys & _STUDIO and b"categories" not in keys:  # which its COCO export has
            return "label_studio"
        if len(keys & _COCO) >= 2:
            return "other" if keys & {b"segments_info", b"caption", b"from_name"} else "coco"
        # An item of a STAC catalogue is a feature too, but only an image's footprint.
        if b"type" in keys and keys & {b"features", b"coordinates"} and b"stac_version" not in keys:
            return "vector"
        return "other" if keys else "empty"

    return {file: format_of(file) for file in files if file.suffix == ".json"}


class Reading:
    """Gathers classes and pairs for a format that stores outlines, such as COCO or YOLO."""

    def __init__(self, survey: Survey, files: list[File], table_beside: bool = True) -> None:
        self.survey, self.tree, self.files, self.found = survey, survey.tree, files, Found()
        self._top = len(self.tree.notes)  # where the notes on the layout go
        given = survey.options.classes
        self.table = find_table(self.tree, given, files) if table_beside or given else None
        self.listed = [entry.name for entry in self.table.entries] if self.table else []
        self.model = model_classes(file.path for file in files)

    def number(self, classes: Sequence[str], used: Iterable[str] = ()) -> dict[str, int]:
        """Returns the ids by folded label. A `used` label that is no class may be ignored."""
        found, table, options = self.found, self.table, self.survey.options
        numbering, found.outside, note = number_shapes(classes, options, table, self.model)
        for label in used:
            if fold(label) in (*numbering.ignored, "__ignore__"):
                numbering.add(label)
        if self.survey.mixed:  # the rest may be another format's classes
            numbering.ignored &= numbering.ids.keys()
        found.classes, found.colours = numbering.finish(table.origin if table else self.tree.root)
        self.tree.notes.insert(self._top, note)
        found.ids = numbering.ids
        return found.ids

    def pair(self, image: File, labels: Labels, rows: list[Row], split: str | None = None) -> None:
        split = split or names.split_of(image.folders)
        self.found.pairs.append(Pair(image, labels, split, rows=tuple(rows)))

    def finish(self, title: str, lone_labels: Iterable[File] = ()) -> Found:
        found, count = self.found, counted(len(self.found.pairs), "image")
        source = f", with classes named by {self.table.origin}" if self.table else ""
        self.tree.notes.insert(self._top, f"Layout: {title}, {count}{source}.")
        told = {problem.file for problem in self.tree.problems if problem.error}
        told |= {str(pair.image.path) for pair in found.pairs}
        found.lone_images = [image for image in self.survey.images if str(image.path) not in told]
        found.lone_labels = list(lone_labels)
        return found
