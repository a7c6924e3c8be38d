"""Counts the values and colours in every mask, so that their meaning can be worked out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Problem
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.masks.legend import GREY, distances, pack, packed, runs, unpack
from leanseg.data.custom.options import Options
from leanseg.data.io.gdal import image_stamp
from leanseg.data.io.masks import NO_DATA, NOISE, MaskReader
from leanseg.data.io.predicted import mask_classes
from leanseg.data.io.windows import windows_of
from leanseg.data.source import Colour

MOST_CODES = 600  # kept for a file: over twice the class limit


@dataclass(frozen=True)
class Census:
    """The values or colours that one mask file holds."""

    path: Path
    kind: str  # "grey", "palette" or "colour"
    lossy: bool
    top: int  # the highest value
    codes: list[int]  # values or packed colours; in soft masks, only those of flat areas
    counts: list[int]
    colours: list[int]  # the packed colour that each code shows as
    planes: int = 0  # of a file with a plane for each class
    no_data: int | None = None
    predicted: bool = False  # by leanseg, so that it holds a model's ids
    names: Sequence[str] = ()  # that model's classes, where the file still has them
    palette: Sequence[int] = ()  # and their packed colours

    def viewed(self, view: str) -> list[int]:
        """The file's codes in a view: as "stored" values, "grey" levels or packed colours."""
        if view == "grey" and self.kind != "grey":  # the brightest channel
            return [max(unpack(colour)) for colour in self.colours]
        return self.colours if view == "colour" else self.codes


def take_census(tree: Tree, files: Sequence[File], soft: bool) -> list[Census]:
    """Counts the values in each mask that can be read. `soft` says that its edges are blends."""
    keys = {file.path: f"{image_stamp(file.path)} {soft}" for file in files}
    answers = tree.ask("Reading masks", keys, lambda path: _count(path, soft))
    return [Census(path, **answer) for path, answer in answers.items()]


def shared_palette(census: Sequence[Census]) -> dict[int, Colour]:
    """The colour of each index that the files with a palette use."""
    indexed = (zip(one.codes, one.colours, strict=True) for one in census if one.kind == "palette")
    return {index: unpack(colour) for entries in indexed for index, colour in entries}


def _count(path: Path, soft: bool) -> dict[str, Any]:
    """Reads a mask by window, and returns the fields of its `Census`."""
    reader = MaskReader(path)
    every: Counter[int] = Counter()
    flat: Counter[int] = Counter()
    top = 0
    for window in windows_of(reader.pixels):
        raw = reader.read(window)
        top = max(top, int(raw.values.max()))
        values = packed(raw.values) if raw.values.ndim == 3 else raw.values
        shown: Any = ... if raw.hidden is None else ~raw.hidden
        if (soft or raw.lossy) and raw.values.dtype == np.uint8:
            picture = raw.values if raw.palette is None else raw.palette[raw.values]
            contrast = cv2.morphologyEx(picture, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
            _tally(flat, values[shown][np.atleast_3d(contrast).max(axis=2)[shown] <= NOISE // 2])
        if not flat:
            _tally(every, values[shown])
    kind = "colour" if raw.values.ndim == 3 else "grey" if raw.palette is None else "palette"
    kept = sorted((flat or every).most_common(MOST_CODES)) or [(NO_DATA, 0)]
    codes, counts = np.array(kept, np.int64).T
    colours = codes if kind == "colour" else codes * GREY
    model = None if raw.lossy else mask_classes(path)
    if model and kind == "colour" and not model.colours:  # its ids are lost
        model = None
    return {
        "predicted": model is not None,
        "names": list(model.names) if model else [],
        "palette": list(map(pack, model.colours)) if model else [],
        "kind": kind,
        "lossy": raw.lossy,
        "planes": raw.planes,
        "no_data": raw.no_data,
        "top": top,
        "codes": codes.tolist(),
        "counts": counts.tolist(),
        "colours": (colours if raw.palette is None else packed(raw.palette)[codes]).tolist(),
    }


def _tally(counts: Counter[int], values: NDArray[Any]) -> None:
    """Adds how often the commonest values occur."""
    if values.size:
        codes, places, lengths = runs(values)
        pixels = np.bincount(places, lengths).astype(np.int64)
        kept = np.argsort(-pixels, kind="stable")[:MOST_CODES]
        counts.update(dict(zip(codes[kept].tolist(), pixels[kept].tolist(), strict=True)))


class MaskSet:
    """An export's masks and class table, with the notes and doubts that reading them brings up."""

    def __init__(self, census: Sequence[Census], table: Table | None, options: Options) -> None:
        self.census, self.table, self.options = census, table, options
        rows = table.entries if table else ()
        self.table_colours = np.array([pack(row.colour) for row in rows if row.colour])
        self.notes: list[str] = []
        self.doubts: list[Problem] = []

    @property
    def is_guessed(self) -> bool:
        """Whether the user has left open what the masks hold."""
        return self.options.mask_values == "auto"

    def of_kind(self, kind: str) -> list[Census]:
        return [one for one in self.census if one.kind == kind]

    def gap_to_table(self, colour: int) -> int:
        return int(distances(self.table_colours, colour, colours=True).min())

    def count(self, view: str) -> None:
        """Chooses what is read from a pixel (`Legend.view`), and counts each code's pixels."""
        self.view = view
        self.files: dict[Path, Counter[int]] = defaultdict(Counter)
        self.pixels: Counter[int] = Counter()
        for one in self.census:
            if view != "stored" or one.kind != "colour":
                own = self.files[one.path]
                for code, count in zip(one.viewed(view), one.counts, strict=True):
                    own[code] += count
                self.pixels.update(own)

    def holders(self, code: int) -> list[Path]:
        return [path for path, counts in self.files.items() if code in counts]

    def is_usual(self, code: int) -> bool:
        """Whether a code is in enough files to be a class, and not a mistake."""
        holders = len(self.holders(code))
        return 2 * holders > len(self.files) or holders > max(2, len(self.files) / 10)

    def peaks(self, radius: int, least: int = 1) -> list[int]:
        """Clusters codes within `radius`, and gives the commonest of each with `least` pixels."""
        left = np.array(self.pixels.most_common(), np.int64).reshape(-1, 2)  # code, pixels
        peaks: list[int] = []
        while len(left) and len(peaks) < MOST_CODES:
            near = distances(left[:, 0], left[0, 0], self.view == "colour") <= radius
            if left[near, 1].sum() >= least:
                peaks.append(int(left[0, 0]))
            left = left[~near]
        return sorted(peaks)
