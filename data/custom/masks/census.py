"""Counts the values and colours in every mask, for meaning.py to decide what they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Ambiguous
from leanseg.data.check.sweep import sweep
from leanseg.data.custom.masks.legend import GREY, distances, pack, packed, runs, unpack
from leanseg.data.io.gdal import image_stamp
from leanseg.data.io.masks import NO_DATA, NOISE, MaskReader
from leanseg.data.io.predicted import mask_classes
from leanseg.data.io.windows import windows_of
from leanseg.errors import UserError

MOST_CODES = 600  # kept for a file: over twice the class limit


@dataclass(frozen=True)
class Census:
    path: Path
    kind: str  # "grey", "palette" or "colour"
    lossy: bool
    top: int  # the highest value
    codes: list[int]  # values or packed colours; in soft masks, only those of flat areas
    counts: list[int]
    colours: list[int]  # the packed colour that each code shows as
    planes: int = 0  # as `RawMask` has them
    no_data: int | None = None
    predicted: bool = False  # by leanseg, so that it holds a model's ids
    names: Sequence[str] = ()  # that model's classes and packed colours, as `MaskClasses` has them
    palette: Sequence[int] = ()

    def viewed(self, view: str) -> list[int]:
        """Its codes as a `Legend` of that view reads them."""
        if view == "grey" and self.kind != "grey":  # the brightest channel
            return [max(unpack(colour)) for colour in self.colours]
        return self.colours if view == "colour" else self.codes


def take_census(paths: Sequence[Path], root: Path, soft: bool) -> list[Census]:
    """Files that cannot be read are left out. The check reports them."""
    keys = [f"{image_stamp(path)} {soft}" for path in paths]
    answers = sweep("Reading masks", str(root), keys, lambda index: _count(paths[index], soft))
    return [
        Census(path, **answer)
        for path, answer in zip(paths, answers, strict=True)
        if not isinstance(answer, UserError)
    ]


def shown_colours(census: Sequence[Census]) -> set[int]:
    return {colour for one in census for colour in one.colours}


def _count(path: Path, soft: bool) -> dict[str, Any]:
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


@dataclass(frozen=True)
class Seen:
    """The census, with every file read in the same way."""

    view: str  # as `Legend.view`
    files: dict[Path, Counter[int]]  # pixels by code

    @classmethod
    def of(cls, census: Sequence[Census], view: str) -> "Seen":
        files: dict[Path, Counter[int]] = {one.path: Counter() for one in census}
        for one in census:
            for code, count in zip(one.viewed(view), one.counts, strict=True):
                files[one.path][code] += count
        return cls(view, files)

    def pixels(self) -> Counter[int]:
        total: Counter[int] = Counter()
        for counts in self.files.values():
            total.update(counts)
        return total

    def ambiguous(self, file: object, message: str) -> Ambiguous:
        return Ambiguous(file, message, len(self.files))

    def holders(self, code: int) -> list[Path]:
        return [path for path, counts in self.files.items() if code in counts]

    def is_usual(self, code: int) -> bool:
        """Whether a code is in enough files to be a class, and not a mistake."""
        holders = len(self.holders(code))
        return 2 * holders > len(self.files) or holders > max(2, len(self.files) / 10)

    def peaks(self, radius: int, least: int = 1) -> list[int]:
        """The commonest codes, each standing for the rarer ones within `radius` of it.

        A group of under `least` pixels gives none.
        """
        left = np.array(self.pixels().most_common(), np.int64).reshape(-1, 2)  # code, pixels
        peaks: list[int] = []
        while len(left) and len(peaks) < MOST_CODES:
            near = distances(left[:, 0], left[0, 0], self.view == "colour") <= radius
            if left[near, 1].sum() >= least:
                peaks.append(int(left[0, 0]))
            left = left[~near]
        return sorted(peaks)
