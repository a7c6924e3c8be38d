"""What the formats of shapes share: telling their files apart, the classes, and the pairs."""

from collections.abc import Callable, Iterable, Sequence

from leanseg.data.check.problems import Problem, counted
from leanseg.data.custom.classes.finding import find_table
from leanseg.data.custom.classes.numbering import number_shapes
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.tree import File
from leanseg.data.custom.pairs import Found, Labels, Pair, Survey
from leanseg.data.io.text import fold

SMALLER_ON_TOP = "Where shapes overlap, the smaller one is on top."
_STUDIO = {b"polygonlabels", b"brushlabels", b"original_width", b"lead_time", b"file_upload"}
_COCO = {b"images", b"annotations", b"categories", b"file_name", b"category_id"}


def json_format(keys: set[bytes]) -> str | None:
    """The format of a JSON file that has these keys."""
    if keys & {b"shapes", b"imagePath", b"imageData"}:
        return "labelme"
    if keys & _STUDIO and b"categories" not in keys:  # which its COCO export has
        return "label_studio"
    if len(keys & _COCO) >= 2:
        return None if keys & {b"segments_info", b"caption", b"from_name"} else "coco"
    # An item of a STAC catalogue is a feature too, but only an image's footprint.
    is_vector = b"type" in keys and keys & {b"features", b"coordinates"}
    return "vector" if is_vector and b"stac_version" not in keys else None


def json_files(survey: Survey, name: str | None) -> list[File]:
    return [file for file, keys in survey.json_keys.items() if json_format(keys) == name]


def rows_for(survey: Survey, files: list[File], propose: Callable[[], list[Row]]) -> list[Row]:
    """The rows that data.pairs gives these files or, without that table, those proposed."""
    own = set(files)
    return propose() if survey.rows is None else [row for row in survey.rows if row.mask in own]


class Reading:
    """Gathers what a format finds. `beside` says that a class table may lie beside its files."""

    def __init__(self, survey: Survey, files: list[File], beside: bool = True) -> None:
        self.survey, self.files = survey, files
        self.found = Found([], (), (), [])
        self.table = None
        if beside or survey.options.classes is not None:
            self.table = find_table(survey.tree, survey.options, files, self.found.problems)
        self.listed = [entry.name for entry in self.table.entries] if self.table else []

    def number(self, classes: Sequence[str], used: Iterable[str] = ()) -> dict[str, int]:
        """The ids by folded label. A `used` label that is no class may be in data.ignore."""
        found, table = self.found, self.table
        numbering, found.outside, note = number_shapes(classes, self.survey.options, table)
        for label in used:
            if fold(label) in (*numbering.ignored, "__ignore__"):
                numbering.add(label)
        if self.survey.mixed:  # the rest may be another format's classes
            numbering.ignored &= numbering.ids.keys()
        where = table.origin if table else self.survey.tree.root
        found.classes, found.colours = numbering.finish(where, len(self.files))
        found.notes.insert(0, note)
        found.ids = numbering.ids
        return found.ids

    def pair(
        self, image: File, labels: Labels, rows: Iterable[Row], split: str | None = None
    ) -> None:
        split = split or names.split_of(image.folders)
        self.found.pairs.append(Pair(image, labels, split, rows=tuple(rows)))

    def problem(self, file: object, message: str, error: bool = True, confirm: str = "") -> None:
        self.found.problems.append(Problem(str(file), message, error, confirm))

    def finish(self, title: str, lone_labels: Iterable[File] = ()) -> Found:
        found = self.found
        source = f", with classes named by {self.table.origin}" if self.table else ""
        found.notes.insert(0, f"Layout: {title}, {counted(len(found.pairs), 'image')}{source}.")
        told = {problem.file for problem in found.problems if problem.error}
        paired = {pair.image for pair in found.pairs}
        unpaired = (image for image in self.survey.images if image not in paired)
        found.lone_images = [image for image in unpaired if str(image.path) not in told]
        found.lone_labels = list(lone_labels)
        return found
