"""Reads the masks of `leanseg predict`, which hold a model's ids and not the export's values."""

from collections.abc import Sequence
from dataclasses import replace

from leanseg.data.custom.classes.cells import Entry
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.masks.census import Census
from leanseg.data.custom.masks.legend import WHITE, Legend, unpack
from leanseg.data.custom.masks.meaning import Meaning, interpret
from leanseg.data.custom.options import Options
from leanseg.data.io.predicted import is_predicted
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from leanseg.wording import some

# Under in_export in an exact table, before a model's class name or id.
_BY_NAME, _BY_ID = "predicted: ", "predicted id: "
_UNNAMED = ("background", "foreground")  # the classes of black and white masks without a table


def without_predicted(table: Table | None) -> Table | None:
    """The table without its rows for predicted masks."""
    own = [entry for entry in table.entries if not _is_for_predictions(entry)] if table else []
    return replace(table, entries=tuple(own)) if table and own else table


def with_overlaid(tree: Tree, masks: Sequence[File], census: Sequence[Census]) -> list[Census]:
    """Keeps the census of `masks`, and marks as predicted those with an overlay of leanseg's."""
    overlays = {(predicted_folder(f), f.stem): f for f in tree.files if "overlays" in f.folders}
    twins = {mask.path: overlays.get((mask.folders, mask.stem)) for mask in masks}
    paths = {path for path, twin in twins.items() if twin and is_predicted(twin.path)}
    return [
        replace(one, predicted=True) if one.path in paths and one.kind == "grey" else one
        for one in census
        if one.path in twins
    ]


def predicted_folder(file: File) -> tuple[str, ...]:
    """The folders of the mask that a file of `leanseg predict` goes with."""
    return tuple(name for name in file.folders if name != "overlays")


def own_masks(census: Sequence[Census]) -> list[Census]:
    """The masks that hold the export's values. A palette like ours may be the export's own."""
    models = {tuple(one.palette) for one in census if one.names}
    plain = [one for one in census if not one.predicted]
    return plain or [one for one in census if not (one.names or tuple(one.palette) in models)]


def meaning_of_models(predicted: list[Census], table: Table | None, options: Options) -> Meaning:
    """The classes of an export whose masks are all predicted: the table's, or else the models'."""
    first = max(predicted, key=lambda one: len(one.names))
    colours = dict(zip(first.names, map(unpack, first.palette), strict=False))
    names = dict.fromkeys(name for one in (first, *predicted) for name in one.names)
    entries = tuple(Entry(name, at, colours.get(name)) for at, name in enumerate(names))
    blank = Census(first.path, "grey", False, 0, [], [], [])
    return interpret([blank], table or Table(str(first.path), entries), options)


class Predictions:
    """Gives a model's classes the export's ids. `ids` has those by what the export's files hold."""

    def __init__(self, meaning: Meaning, ids: dict[str, int], table: Table | None) -> None:
        self._meaning, self._ids = meaning, ids
        new_table = "the classes.csv of leanseg check, and pass that as data.classes"
        self._where = table.origin if table and table.exact else new_table
        self._known = dict.fromkeys(("__ignore__", *meaning.ignored), IGNORE)
        self._known |= {fold(name): label for label, name in enumerate(meaning.classes)}
        self.rows: dict[str, int] = {}  # what the table of classes needs, to read them alike
        for entry in filter(_is_for_predictions, table.entries if table else ()):
            if fold(entry.name) not in self._known:
                fault = f'"{entry.source}" has the class "{entry.name}", which no value has.'
                raise UserError(f"{table and table.origin}: {fault} Use another, or __ignore__.")
            self.rows[entry.source or ""] = self._known[fold(entry.name)]

    def legend(self, one: Census, is_own: bool) -> Legend:
        """The legend for a predicted mask. `is_own` says that it may hold the export's values."""
        export, count = self._meaning.legend, len(self._meaning.classes)
        if is_own and (export.view == "colour" or len(one.palette) not in (0, count)):
            return export  # nothing shows that its palette is that of a model of these classes
        if one.kind == "grey" and not one.names:  # it may have been given the export's values
            read = {code: export.ids.get(code, IGNORE) for code in one.codes}
            has_no_ids = any(code >= count > label for code, label in read.items())
            if has_no_ids or all(code == label != IGNORE for code, label in read.items()):
                return export
        ids = self._labels(one)
        if not _is_by_colour(one):
            return Legend("stored", ids, advice=self._advice(one, set(one.codes) - ids.keys()))
        places = {colour: at for at, colour in enumerate(one.palette)}
        places = {WHITE: IGNORE} | {c: at for c, at in places.items() if one.palette.count(c) == 1}
        unknown = {places[colour] for colour in one.colours if colour in places} - ids.keys()
        colours = {colour: ids[at] for colour, at in places.items() if at in ids}
        return Legend("colour", colours, advice=self._advice(one, unknown))

    def _labels(self, one: Census) -> dict[int, int]:
        """Maps the model's class ids to the export's, where names or counts show how."""
        classes, export = self._meaning.classes, self._meaning.legend
        named = ((at, self._label(name)) for at, name in enumerate(one.names))
        ids = {at: label for at, label in named if label is not None}
        # Where one side has no names, ids settle it, if the export's values are its ids.
        is_unnamed = not one.names or classes in (_UNNAMED, tuple(map(str, range(len(classes)))))
        is_alike = is_unnamed and len(one.names or one.palette) in (0, len(classes))
        agrees = all(at == label for at, label in ids.items())
        codes = {"stored": range(len(classes)), "colour": one.palette}.get(export.view, ())
        are_ids = [export.ids.get(code) for code in codes] == list(range(len(classes)))
        if are_ids and agrees and (is_alike or 0 < len(ids) == len(one.names)):
            ids = {label: label for label in range(len(classes))}
        # Without a palette, it may have been made black and white, as the other masks are.
        if one.kind != "grey" or export.ids.get(IGNORE, IGNORE) == IGNORE:
            ids[IGNORE] = IGNORE
        rows = ((at, self.rows.get(f"{_BY_ID}{at}")) for at in one.codes if at >= len(one.names))
        return ids | {at: label for at, label in rows if label is not None}

    def _label(self, name: str) -> int | None:
        """The export's id for a model's class name."""
        key, ids = fold(name), self._ids
        if (label := self.rows.get(_BY_NAME + key, self._known.get(key))) is not None:
            if label == IGNORE:  # the table of classes keeps no name for what it ignores
                self.rows[_BY_NAME + key] = label
            return label
        # A model that was trained without a class table has the export's values for names.
        zero = ids.get("0", ids.get("grey 0", ids.get("#000000")))
        if key in _UNNAMED and len(self._meaning.classes) == 2 and zero in (0, 1):
            return _UNNAMED.index(key) ^ zero
        return ids.get(key, ids.get(f"grey {key}"))

    def _advice(self, one: Census, unknown: set[int]) -> str:
        """What to tell the user about the model's ids that have no class."""
        if not unknown:
            return "It is from leanseg predict: paint it only in the colours that its classes had."
        if names := [one.names[at] for at in sorted(unknown) if 0 <= at < len(one.names)]:
            cause, source = f"its classes include {some(names)}", _BY_NAME + names[0]
        else:
            cause, source = "these are a model's ids, without names", f"{_BY_ID}{min(unknown)}"
        return (
            f"It is from leanseg predict, and {cause}. The export's classes are "
            f'{some(self._meaning.classes, 12)}. For each, add a row such as "{source},CLASS" to '
            f"{self._where}. CLASS may be __ignore__."
        )


def _is_for_predictions(entry: Entry) -> bool:
    return (entry.source or "").startswith((_BY_NAME, _BY_ID))


def _is_by_colour(one: Census) -> bool:
    """Whether an editor has kept the classes' colours, but not their ids."""
    if one.kind == "grey":
        return bool(one.names) and set(one.colours) <= set(one.palette)
    written = dict(enumerate(one.palette))
    moved = [written.get(code, WHITE) for code in one.codes] != one.colours
    return one.kind == "colour" or bool(one.names and moved)
