"""Pairs of an image and its labels, and what a format is given to find them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from leanseg.data.check.problems import Problem
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.options import Options
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.images import IMAGE_SUFFIXES, image_header, refuse_if_huge, upright
from leanseg.data.io.rasters import TIFF_SUFFIXES, Cropped, ignore_absent, open_raster
from leanseg.data.io.scaling import fitted_size, scaled, scaled_labels
from leanseg.data.source import EVERYTHING, Area, Colour, Image, Mask, Opened, Raster, Source
from leanseg.errors import UserError

LOADING_VERSION = 4  # raise it when the same files give other pixels, so that caches are remade


class Labels(Protocol):
    @property
    def file(self) -> Path:
        """The mask or annotation file."""

    def draw(self, height: int, width: int, image: Path) -> Raster:
        """Class ids, as height × width. An array will do, but a map's are made by window.

        The size is the image's, for formats that record none of their own.
        """

    def key(self) -> str:
        """Changes whenever `draw` might."""


@dataclass(frozen=True)
class NoObject:
    file: Path
    outside: int

    def draw(self, height: int, width: int, image: Path) -> Mask:
        return np.full((height, width), self.outside, np.uint8)

    def key(self) -> str:
        return f"all {self.outside}"


@dataclass(frozen=True)
class Pair:
    image: File
    labels: Labels
    split: str | None  # from the name of its folder or its annotation file
    group: str = ""  # pairs of one group stay in one split
    rows: tuple[Row, ...] = ()  # as in the table of pairs; none for an image without objects
    area: Area | None = None  # if only a part of the image is in this split


@dataclass
class Found:
    """What a format's reader finds in an export."""

    pairs: list[Pair]
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]
    notes: list[str]
    problems: list[Problem] = field(default_factory=list)
    lone_images: list[File] = field(default_factory=list)  # without labels
    lone_labels: list[File] = field(default_factory=list)  # without an image
    ids: dict[str, int] = field(default_factory=dict)  # by each value, colour or label in the files
    outside: int = 0  # the id of an image that shows no object
    splits_listed: bool = False  # by data.pairs, so that folders and lists do not count
    unused: list[tuple[str, ...]] = field(default_factory=list)  # file, part and reason


class Survey(NamedTuple):
    """The argument of each `detect` function in `choices.FORMATS`."""

    tree: Tree
    options: Options
    files: list[File]  # those that may hold labels
    images: list[File]
    masks: Matches  # the image files that are named like masks
    json_keys: dict[File, set[bytes]]  # near the start and the end of each JSON file
    rows: list[Row] | None = None  # of data.pairs


class Detected(NamedTuple):
    images: int  # how many the format labels; 0 if the export does not use it
    read: Callable[[], Found]
    estimated: bool = False  # then errors do not report `images` as the number of pairs


@dataclass(frozen=True)
class PairSource(Source):
    pairs: tuple[Pair, ...]
    options: Options

    def __len__(self) -> int:
        return len(self.pairs)

    def name(self, index: int) -> str:
        return str(self.pairs[index].image.path)

    def is_scaled(self) -> bool:
        return bool(self.options.longer_side)

    def fingerprint(self, index: int) -> str:
        pair, options = self.pairs[index], self.options
        sizes = options.resize_masks, options.longer_side, options.antialias, pair.area
        settings = f"{options.rotate_masks} {options.bands} {sizes} {LOADING_VERSION}"
        return f"{stamp(pair.image.path)} {pair.labels.key()} {settings} {options.no_data}"

    @contextmanager
    def open(self, index: int) -> Iterator[Opened]:
        pair = self.pairs[index]
        with open_raster(pair.image.path, None, self.options.bands, self.options.no_data) as whole:
            size, area = self._extent(pair, whole.shape)
            image = scaled(whole, size, self.options.antialias)
            yield Cropped(image, area) if area else image, lambda: self._mask(index, whole)

    def load(self, index: int) -> tuple[Image, Mask]:
        with self.open(index) as (image, draw):
            refuse_if_huge(self.name(index), *image.shape)
            return image[EVERYTHING], draw()

    def load_mask(self, index: int) -> Mask:
        if self.pairs[index].image.suffix not in TIFF_SUFFIXES:  # which alone may lack data
            return self._fitted(index, self._drawn(index))
        with self.open(index) as (_, draw):
            return draw()

    def _mask(self, index: int, image: Raster) -> Mask:
        size = image.shape[0], image.shape[1]
        refuse_if_huge(self.name(index), *size)
        # Unless it is turned, only an odd size needs the header, which is slow to read.
        pair = self.pairs[index]
        drawn = None if self.options.rotate_masks else pair.labels.draw(*size, pair.image.path)
        mask = None if drawn is None else drawn[EVERYTHING]
        mask = self._drawn(index) if mask is None or mask.shape != size else mask
        return self._fitted(index, ignore_absent(mask, image))

    def _fitted(self, index: int, mask: Mask) -> Mask:
        size, area = self._extent(self.pairs[index], mask.shape)
        return np.ascontiguousarray(scaled_labels(mask, size, area.window if area else EVERYTHING))

    def _extent(self, pair: Pair, shape: Sequence[int]) -> tuple[tuple[int, int], Area | None]:
        """The whole image's size after `longer_side`, and the pair's area at that size."""
        size = fitted_size(shape[0], shape[1], self.options.longer_side)
        if pair.area is None:
            return size, None
        area = Area(*(edge * size[at % 2] // shape[at % 2] for at, edge in enumerate(pair.area)))
        if not (area.top < area.bottom <= size[0] and area.left < area.right <= size[1]):
            raise UserError(
                f"{pair.image.path}: is {shape[1]}×{shape[0]}, so it has no area {pair.area}. "
                "Restore the image, or correct its row in the table of pairs."
            )
        return size, area

    def _drawn(self, index: int) -> Mask:
        image, labels = self.pairs[index].image.path, self.pairs[index].labels
        height, width, tag = image_header(image)
        turn = self.options.rotate_masks and tag != 1
        if turn and labels.file.suffix.lower() in IMAGE_SUFFIXES:
            turn = image_header(labels.file)[2] == 1  # a mask's own rotation is applied on reading
        size = (width, height) if turn and tag >= 5 else (height, width)
        mask = labels.draw(*size, image)[EVERYTHING]
        if turn:
            mask = upright(mask, tag)
        if mask.shape == (height, width):
            return np.ascontiguousarray(mask)
        # Each side of the smaller one may have been rounded.
        skew = abs(mask.shape[0] * width - mask.shape[1] * height)
        in_proportion = skew < max(height, width, *mask.shape)
        if in_proportion and self.options.resize_masks:
            return scaled_labels(mask, (height, width))
        sizes = f"{mask.shape[1]}×{mask.shape[0]}, but its image {image.name} is {width}×{height}"
        advice = f". Export both at one size{', or pass data.resize_masks=true' * in_proportion}."
        if tag >= 5 and mask.shape == (width, height):
            drawn, value = ("upright", "false") if turn else ("unturned", "true")
            advice = (
                f" once turned by its EXIF rotation tag. If masks were drawn on {drawn} images, "
                f"pass data.rotate_masks={value}."
            )
        raise UserError(f"{labels.file}: the mask's size is {sizes}{advice}")
