"""Reads an export's formats, each on its own images, and merges their classes by name."""

from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leanseg.choices import FORMATS
from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import Entry, parse_colour, parse_value
from leanseg.data.custom.classes.numbering import Numbering, is_background, outside_class
from leanseg.data.custom.classes.table import OTHER, Table, find_table
from leanseg.data.custom.files.tree import Row
from leanseg.data.custom.formats.reading import Detected, Survey
from leanseg.data.custom.pairs import Found, Labels
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.predicted_shapes import model_classes
from leanseg.data.io.text import fold
from leanseg.data.io.windows import Windowed
from leanseg.data.source import IGNORE, Raster
from leanseg.errors import UserError
from leanseg.wording import some

_NEW_RUN = "or, if it is a run's table, start a new run."
# In a mixed export's classes.csv, in_export starts with these. The rows of masks have none.
_PREFIXES = {name: f"{name}: " for name in FORMATS if name != "masks"}
_NUMBERED = ("masks", "yolo")  # the formats whose files hold numbers, and no names
_YOLO_TABLES = (".yaml", ".yml", ".names")


@dataclass(frozen=True)
class Renumbered:
    """One format's labels, with the class ids of the whole export."""

    labels: Labels
    ids: bytes  # the merged id for each of the format's own

    @property
    def file(self) -> Path:
        return self.labels.file

    def draw(self, height: int, width: int, image: Path) -> Raster:
        drawn, ids = self.labels.draw(height, width, image), np.frombuffer(self.ids, np.uint8)
        return Windowed(drawn.shape, lambda window: ids[drawn[window]])

    def key(self) -> str:
        return f"{self.labels.key()} {self.ids.hex()}"


def read_formats(survey: Survey, detected: dict[str, Detected]) -> Found:
    """Runs the reader of each detected format, and joins what they find."""
    tree, given = survey.tree, survey.options.classes
    table = find_table(tree, given, ()) if isinstance(given, str) else None
    table = table if table and table.exact else None
    if len(detected) == 1 and not (table and any(map(_is_prefixed, table.entries))):
        return _read(survey, *detected.values())
    rows = {name: one.rows() for name, one in detected.items()}
    parts = {name: _part(survey, name, rows, table) for name in rows}
    founds = {name: _read(part, FORMATS[name](part)) for name, part in parts.items()}
    tree.read |= {path: None for part in parts.values() for path in part.tree.read}
    tree.notes[:], tree.problems[:] = dict.fromkeys(tree.notes), dict.fromkeys(tree.problems)
    return _merged(survey, founds, table)


def _read(survey: Survey, chosen: Detected) -> Found:
    """Runs a format's reader. If it stops, its error says how many pairs there are."""
    try:
        return chosen.read()
    except Ambiguous as stop:
        stop.pairs = stop.pairs or chosen.images * (not chosen.estimated)
        raise
    except UserError as error:
        if chosen.estimated:
            raise
        problem = Problem.from_error(error, str(survey.tree.root))
        raise Ambiguous(problem.file, problem.message, chosen.images) from None


def _part(survey: Survey, name: str, rows: dict[str, list[Row]], table: Table | None) -> Survey:
    """Narrows the survey to one format, so that its reader sees no other format's files."""
    others = [row for other in rows.keys() - {name} for row in rows[other]]
    hidden = {file for row in others for file in row[:2]}
    hidden -= {file for row in rows[name] for file in row[:2]}
    options = survey.options
    if name == "yolo":  # beside other formats' images, one without a file may have lost its labels
        homes, own = {row.image.folders for row in others}, {row.image for row in rows[name]}
        hidden |= {image for image in survey.images if image.folders in homes} - own
    if name in _NUMBERED and rows.keys() >= set(_NUMBERED):  # one list cannot number both
        beside = {row.mask.folders for row in rows["yolo"] if row.mask}
        for file in survey.tree.files:
            is_yolos = file.suffix in _YOLO_TABLES or file.folders in beside
            if file.suffix not in IMAGE_SUFFIXES and is_yolos != (name == "yolo"):
                hidden.add(file)
        options = replace(options, classes=None, first_value=None) if name == "yolo" else options
    if name in _NUMBERED:  # names are left to the merging, since they may be another format's
        options = replace(options, ignore=[item for item in options.ignore if _is_value(str(item))])
    if table:
        options = replace(options, classes=_table_for(name, table, survey, rows))
    tree = copy(survey.tree)
    tree.files = [file for file in tree.files if file not in hidden]
    tree.read = {} if table else dict(tree.read)  # a table that is in use is not found again
    images, own_rows = [i for i in survey.images if i not in hidden], survey.rows and rows[name]
    return survey._replace(tree=tree, options=options, images=images, rows=own_rows, mixed=True)


def _table_for(name: str, table: Table, survey: Survey, of: dict[str, list[Row]]) -> Table | None:
    """The rows of an exact table that are about one format.

    If the table is older than that format's files, labels take the classes of their names.
    Numbers then get None, and need a table of their own.
    """
    prefix = _PREFIXES.get(name, "\0")
    sources = {entry.source or "": entry for entry in table.entries}
    own = {s.removeprefix(prefix): entry for s, entry in sources.items() if s.startswith(prefix)}
    bare = {source: entry for source, entry in sources.items() if not _is_prefixed(entry)}
    owner = _owner(table, set(of))
    if name in _NUMBERED:
        rows = own or (bare if name == owner else {})
    else:
        rows = {fold(entry.name): entry for entry in table.entries}
        if survey.options.unlabelled == "ignore":
            rows[OTHER] = Entry("__ignore__")
        elif background := [entry for entry in table.entries if is_background(entry.name)]:
            rows[OTHER] = background[0]
        elif model := model_classes({row.mask.path: None for row in of[name] if row.mask}):
            rows |= {OTHER: row} if (row := rows.get(fold(outside_class(model)))) else {}
        rows |= ({} if owner else bare) | own
    if rows and name != "masks" and OTHER not in rows:
        fault = f"{table.origin}: has no class for the pixels outside the shapes of {name}."
        raise UserError(f'{fault} Add a row "{prefix}{OTHER},CLASS" {_NEW_RUN}')
    entries = tuple(replace(entry, source=source) for source, entry in rows.items())
    return replace(table, entries=entries) if entries else None


def _owner(table: Table, formats: set[str]) -> str | None:
    """Names the format that a table's rows without a prefix are about. None if they hold labels."""
    sources = {entry.source or "" for entry in table.entries}
    if any(map(_is_prefixed, table.entries)) or OTHER not in sources:
        return "masks"
    if not all(_is_value(source) for source in sources - {OTHER} if "predicted" not in source):
        return None
    if formats >= set(_NUMBERED):
        fault = f"{table.origin}: its numbers may be the masks' or YOLO's."
        raise UserError(f"""{fault} Start YOLO's rows with "yolo: " {_NEW_RUN}""")
    return "yolo" if "yolo" in formats else "masks"


def _is_prefixed(entry: Entry) -> bool:
    return (entry.source or "").startswith(tuple(_PREFIXES.values()))


def _is_value(text: str) -> bool:
    return parse_value(text.removeprefix("grey ")) is not None or parse_colour(text) is not None


def _merged(survey: Survey, founds: dict[str, Found], table: Table | None) -> Found:
    """Joins what the formats have found, and gives classes of one name one id."""
    numbering, merged, tree = Numbering(survey.options, table), Found(), survey.tree
    has_masks = table is not None and _owner(table, set(founds)) == "masks"
    for entry in table.entries if table else ():
        label = numbering.add(entry.name, entry.colour)
        if _is_prefixed(entry) or has_masks:
            merged.ids[entry.source or ""] = label  # its format may have no image just now
    for name, found in founds.items():
        ids = bytearray(range(256))
        for at, own in enumerate(found.classes):
            if is_background(own) and fold(own) not in numbering.ids:
                own = next(filter(is_background, numbering.names), own)
            if table and fold(own) not in {*numbering.ids, *numbering.ignored}:
                fault = f'{table.origin}: has no rows for {name}, and lacks its class "{own}".'
                raise UserError(f"{fault} Use the classes.csv of a new check {_NEW_RUN}")
            ids[at] = min(numbering.add(own, found.colours[at]), IGNORE)
        for source, label in found.ids.items():
            merged.ids[_PREFIXES.get(name, "") + source] = ids[label]
            if source in numbering.ignored:
                numbering.add(source)
        same = ids == bytearray(range(256))
        for pair in found.pairs:
            labels = pair.labels if same else Renumbered(pair.labels, bytes(ids))
            merged.pairs.append(replace(pair, labels=labels))
        merged.lone_labels += found.lone_labels
        merged.outside = ids[found.outside]
    merged.classes, merged.colours = numbering.finish(tree.root)
    paired = {pair.image for pair in merged.pairs}
    merged.lone_images = [image for image in survey.images if image not in paired]
    if table is None and not _names_settle(list(founds.values())):
        listed = "; ".join(f"{name} has {some(found.classes)}" for name, found in founds.items())
        fault = f"names do not show which classes of its formats are the same: {listed}."
        fix = (
            "Give those that are the same one name in classes.csv, "
            "or read one format with data.layout."
        )
        tree.error(tree.root, f"{fault} {fix}", confirm="classes")
    return merged


def _names_settle(founds: list[Found]) -> bool:
    """Whether all classes have real names, and every format or none has a background."""
    kinds = {frozenset("" if is_background(n) else fold(n) for n in one.classes) for one in founds}
    unnamed = any(name == "foreground" or _is_value(name) for own in kinds for name in own)
    # With data.unlabelled=ignore, shapes have no background that could be another's class.
    ignoring = any(one.outside == IGNORE for one in founds[1:])
    lacks_background = len({"" in own for own in kinds}) > 1 and not ignoring
    return len(kinds) == 1 or not (unnamed or lacks_background)
