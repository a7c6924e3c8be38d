"""A data set whose splits are lists of files, with a table from mask values to class ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import scipy

from leanseg.data.io.cache_files import stamp
from leanseg.data.io.images import is_litter, reading
from leanseg.data.io.pictures import open_picture
from leanseg.data.io.rasters import read_image
from leanseg.data.io.scaling import fitted_size, scaled, scaled_mask
from leanseg.data.official.download import MissingData, MissingTrain
from leanseg.data.palette import default_colours
from leanseg.data.source import EVERYTHING, IGNORE, Colour, DataSet, Image, Mask, Source
from leanseg.errors import UserError

Pair = tuple[Path, Path]  # image, mask
Listed = list[Pair] | MissingData  # a split's pairs, or where to get them
UNKNOWN = 254  # in a label table; no public data set has that many classes


def data_set_of(
    train: Listed,
    val: Listed,
    table: bytes,
    classes: Sequence[str],
    colours: Sequence[Colour] = (),
    longer_side: int | None = None,
    **fields: Any,
) -> DataSet:
    """Makes a `DataSet` with these further `fields`, or raises the error of a missing split."""
    if isinstance(val, MissingData):
        raise val
    colours = colours or default_colours(len(classes) + 1)[1:]  # black is for a background
    lists = [] if isinstance(train, MissingData) else train, val
    trained, scored = (FilePairs(pairs, table, longer_side) for pairs in lists)
    data_set = DataSet(trained, scored, tuple(classes), tuple(colours), **fields)
    if isinstance(train, MissingData):
        raise MissingTrain(train, data_set)
    return data_set


def label_table(values: Sequence[int], ignored: Sequence[int], last: Sequence[int] = ()) -> bytes:
    """Maps each mask value to a class id: `values[i]` to i, and all of `last` to one more."""
    ids = {value: i for i, value in enumerate(values)} | dict.fromkeys(last, len(values))
    return bytes(ids.get(value, IGNORE if value in ignored else UNKNOWN) for value in range(256))


def find_pairs(
    images: Path, image_endings: Sequence[str], masks: Path, mask_ending: str
) -> list[Pair]:
    """Pairs the files whose paths below the two folders differ only in their endings.

    A file without a partner stays in the list, so that the check reports it. If either folder
    has no file at all, the data set is not there, and the list is empty.
    """
    image_files = _by_stem(images, image_endings)
    mask_files = _by_stem(masks, [mask_ending])
    if not image_files or not mask_files:
        return []
    return [
        (
            image_files.get(stem) or images / (stem + image_endings[0]),
            mask_files.get(stem) or masks / (stem + mask_ending),
        )
        for stem in sorted(image_files.keys() | mask_files.keys())
    ]


def _by_stem(folder: Path, endings: Sequence[str]) -> dict[str, Path]:
    """Finds the files in a folder and in its subfolders, such as Cityscapes' cities."""
    found: dict[str, Path] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):  # so a .png replaces a .jpg
        name = path.relative_to(folder).as_posix()
        for ending in endings:
            if name.lower().endswith(ending.lower()) and not any(map(is_litter, name.split("/"))):
                found[name[: -len(ending)]] = path
    return found


@dataclass(frozen=True)
class FilePairs(Source):
    """A split of image and mask files, whose values a `label_table` turns into class ids."""

    pairs: Sequence[Pair]
    table: bytes
    longer_side: int | None = None  # both files are scaled to it, as the Vistas recipe has it

    def __len__(self) -> int:
        return len(self.pairs)

    def name(self, index: int) -> str:
        return str(self.pairs[index][0])

    def fingerprint(self, index: int) -> str:
        files = " ".join(stamp(path.absolute()) for path in self.pairs[index])
        return f"{files} {self.table.hex()} {self.longer_side}"

    def load(self, index: int) -> tuple[Image, Mask]:
        image_file, mask_file = self.pairs[index]
        image, mask = read_image(image_file, bands=3), self._read_mask(mask_file)
        if image.shape[:2] != mask.shape:
            raise UserError(
                f"{image_file}: is {image.shape[1]}×{image.shape[0]}, but its mask {mask_file} is "
                f"{mask.shape[1]}×{mask.shape[0]}. Get both files again."
            )
        size = fitted_size(mask.shape[0], mask.shape[1], self.longer_side)
        return scaled(image, size)[EVERYTHING], scaled_mask(mask, size)[EVERYTHING]

    def load_mask(self, index: int) -> Mask:
        mask = self._read_mask(self.pairs[index][1])
        size = fitted_size(mask.shape[0], mask.shape[1], self.longer_side)
        return scaled_mask(mask, size)[EVERYTHING]

    def _read_mask(self, path: Path) -> Mask:
        values = _read_values(path)
        mask = np.asarray(cv2.LUT(values, np.frombuffer(self.table, np.uint8)), np.uint8)
        if (unknown := mask == UNKNOWN).any():
            raise UserError(
                f"{path}: holds the value {values[unknown][0]}, which this data set never uses. "
                "Use the original masks, or data=custom for labels of your own."
            )
        return mask


def _read_values(path: Path) -> Mask:
    """Reads a mask's bytes as stored: palette indices stay indices."""
    with reading(path):
        if path.suffix == ".mat":  # SBD
            with path.open("rb") as stream:
                values = scipy.io.loadmat(stream, simplify_cells=True)["GTcls"]["Segmentation"]
        else:
            with open_picture(path) as file:
                values = np.asarray(file)
    if values.ndim != 2 or values.dtype != np.uint8:
        raise UserError(
            f"{path}: is not a mask of one 8-bit band, as this data set's are. "
            "Use the original masks, or data=custom for colour masks."
        )
    return np.ascontiguousarray(values)


def first_folder(root: Path, *choices: str) -> Path:
    """Picks the first of these folders that exists, or else the last. "." is the root."""
    return root / next((name for name in choices if (root / name).is_dir()), choices[-1])
