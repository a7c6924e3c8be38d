"""The tables that a run stores: its pairs with their splits and checksums, and its classes."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from leanseg.data.check.likeness import same_pictures
from leanseg.data.check.sample import Split
from leanseg.data.check.sweep import sweep
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.tables import read_csv, write_csv
from leanseg.data.io.text import read_ends
from leanseg.errors import UserError
from leanseg.files import PARTIAL
from leanseg.outputs import file_digest

TABLES = "tables"
PAIRS, CLASSES = f"{TABLES}/pairs.csv", f"{TABLES}/classes.csv"


class Entry(NamedTuple):
    """A row of a run's pairs.csv, as text."""

    image: str
    mask: str
    split: str
    label: str = ""
    group: str = ""
    area: str = ""
    image_checksum: str = ""
    mask_checksum: str = ""
    sketch: str = ""


TITLES = tuple("class" if name == "label" else name for name in Entry._fields)


@dataclass(frozen=True)
class RunTables:
    """The contents of a run's pairs.csv and classes.csv."""

    pairs: Sequence[Entry]
    classes: Sequence[Sequence[str]] = ()  # with its header; a data set from Python has none

    def write(self, run: Path) -> None:
        if not may_hold_tables(run):
            raise UserError(f"{run / TABLES} is not leanseg's, and the run needs it. Move it away.")
        write_csv(run / PAIRS, [TITLES, *self.pairs])  # first, since it marks the folder as ours
        if self.classes:
            write_csv(run / CLASSES, self.classes)

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """Reads a run's pairs. None if it has no tables, or a kill has left only a part of them."""
        if not ((run / PAIRS).is_file() and may_hold_tables(run)):
            return None
        if not (records := read_csv(run / PAIRS, TITLES)):
            raise UserError(
                f"{run / PAIRS}: has no rows, or lacks one of the columns {', '.join(TITLES)}. "
                f"Restore it, or start a new run from this one's weights with init={run}."
            )
        pairs = [Entry(*(cells[title] for title in TITLES)) for cells in records.values()]
        return cls(pairs) if (run / CLASSES).is_file() or not pairs[0].mask else None


def may_hold_tables(run: Path) -> bool:
    """Whether the folder for a run's tables is free, or is one that leanseg has begun."""
    folder = run / TABLES
    is_empty = not folder.is_file() and all(p.suffix == PARTIAL for p in folder.glob("*"))
    return is_empty or b"image_checksum" in read_ends(run / PAIRS, 1024)


@dataclass(frozen=True)
class Earlier:
    """The pairs and splits that earlier runs have stored.

    The tables of the run that is resumed or scored are `binding`: they decide how the data is
    read. Of any other run, only the splits are kept, and only where leanseg chooses them.
    """

    entries: Sequence[Entry] = ()
    behind_weights: Sequence[Entry] = ()  # those of the runs that trained the weights in use
    run: Path | None = None
    binding: bool = False
    elsewhere: bool = False  # the data is in another folder, so it may be other data

    def match(self, names: Sequence[str], checksums: Sequence[str]) -> list[list[Entry]]:
        """Finds each image's stored rows: by its content, or else by its name if it was edited."""
        rows_of: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            rows_of[f"{entry.image_checksum}\0{entry.image}"].append(entry)
        matched = [rows_of.pop(f"{c}\0{n}", []) for n, c in zip(names, checksums, strict=True)]
        keys: list[Callable[[str, str], object]] = [
            lambda name, checksum: (os.path.basename(name), checksum),  # tells copies apart
            lambda _, checksum: checksum,
        ]
        if self.binding:
            keys.append(lambda name, _: os.path.splitext(name)[0])
        for key in keys:
            waiting: dict[object, list[str]] = defaultdict(list)
            for place, rows in reversed(rows_of.items()):
                waiting[key(rows[0].image, rows[0].image_checksum)].append(place)
            for at, rows in enumerate(matched):
                if not rows and (places := waiting.get(key(names[at], checksums[at]))):
                    matched[at] = rows_of.pop(places.pop())
        return matched

    def gone(self, matched: Sequence[Sequence[Entry]]) -> list[Entry]:
        """Lists the rows whose images are gone. A run keeps them, in case those come back."""
        found = {entry for rows in matched for entry in rows}
        return [entry for entry in self.entries if entry not in found] if self.binding else []

    def seen(self, checksums: Sequence[str], areas: Sequence[str], whole: Split) -> list[bool]:
        """Says of each image, or area of one, whether the weights were trained on it."""
        splits: dict[str, dict[str, str]] = defaultdict(dict)  # by checksum and area
        for entry in sorted(self.behind_weights, key=lambda entry: entry.split == "train"):
            splits[entry.image_checksum][entry.area] = entry.split  # of two splits, train counts
        former, marks = saved_again(self.behind_weights, checksums, whole), []
        for checksum, area, split in zip(checksums, areas, former, strict=True):
            own = splits.get(checksum, {"": split})
            marks.append("train" in own.values() and not (area and own.get(area) == "val"))
        return marks


NO_RUN = Earlier()


def saved_again(entries: Sequence[Entry], checksums: Sequence[str], whole: Split) -> list[str]:
    """Finds the former split of each image that was saved again in a new form, or else ""."""
    present, stored = set(checksums), {entry.image_checksum for entry in entries}
    lost = [entry for entry in entries if entry.image_checksum not in present and not entry.area]
    new = [index for index in whole.good if lost and checksums[index] not in stored]
    lost.sort(key=lambda entry: entry.split != "train")
    found = same_pictures([e.sketch for e in lost], list(map(whole.sketch, new)))
    splits = {index: lost[at].split for index, at in zip(new, found, strict=True) if at is not None}
    return [splits.get(index, "") for index in range(len(checksums))]


def split_in(rows: Sequence[Entry]) -> str:
    """The split that an image had in an earlier run, as far as another run can keep it."""
    splits = {entry.split for entry in rows} - {"test"}
    return "train" if "train" in splits else min(splits, default="")


def share_of_new(share: float, gone: Sequence[Entry]) -> float:
    """The share of new images for val: 0 while a trained one is gone, as it may be among them."""
    return 0.0 if any(entry.split == "train" for entry in gone) else share


def checksums(paths: Sequence[Path], scope: str) -> list[str]:
    """Each file's checksum, or "" if it cannot be read. They are cached until a file changes."""

    def of_file(index: int) -> str:
        try:
            return f"sha256:{file_digest(paths[index])}"
        except OSError as error:
            raise UserError(str(error)) from None

    answers = sweep("Reading", scope, list(map(stamp, paths)), of_file)
    return [answer if isinstance(answer, str) else "" for answer in answers]
