"""Pairs of an image and its labels, and the source that loads them for training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np

from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.options import Options
from leanseg.data.io.gdal import image_stamp, is_map
from leanseg.data.io.grids import uncovered
from leanseg.data.io.images import IMAGE_SUFFIXES, refuse_if_huge, upright
from leanseg.data.io.rasters import ignoring, open_raster
from leanseg.data.io.scaling import fitted_size, scaled, scaled_mask
from leanseg.data.io.stored import image_header
from leanseg.data.io.windows import Windowed, cropped, is_held
from leanseg.data.source import EVERYTHING, Area, Colour, Image, Mask, Raster, Source, absent_in
from leanseg.errors import UserError

LOADING_VERSION = 5  # raise it when the same files give other pixels, so that caches are remade


class Labels(Protocol):
    """The labels of one image, in any format."""

    @property
    def file(self) -> Path:
        """The mask or annotation file."""

    def draw(self, height: int, width: int, image: Path) -> Raster:
        """Makes the mask of class ids: at the labels' own size, or else at this one.

        An array will do, but a large map's mask should be made by window.
        """

    def key(self) -> str:
        """A cache key that changes whenever the mask might."""


@dataclass(frozen=True)
class NoObject:
    """The labels of an image that is all background."""

    file: Path
    outside: int

    def draw(self, height: int, width: int, image: Path) -> Raster:
        whole = np.broadcast_to(np.uint8(self.outside), (height, width))
        return Windowed(whole.shape, lambda window: whole[window].copy())

    def key(self) -> str:
        return f"all {self.outside}"


@dataclass(frozen=True)
class Pair:
    """An image with its labels."""

    image: File
    labels: Labels
    split: str | None  # from the name of its folder or its annotation file
    group: str = ""  # pairs of one group stay in one split
    rows: tuple[Row, ...] = ()  # as in the table of pairs; none for an image without objects
    area: Area | None = None  # if only a part of the image is in this split


@dataclass
class Found:
    """The pairs and classes of an export, and the files that are left over."""

    pairs: list[Pair] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    colours: tuple[Colour, ...] = ()
    ids: dict[str, int] = field(default_factory=dict)  # by each value, colour or label in the files
    outside: int = 0  # the id of an image that shows no object
    lone_images: list[File] = field(default_factory=list)  # without labels
    lone_labels: list[File] = field(default_factory=list)  # without an image
    splits_listed: bool = False  # by data.pairs, so that folders and lists do not count
    unused: list[tuple[str, ...]] = field(default_factory=list)  # file, part and reason


@dataclass(frozen=True)
class PairSource(Source):
    """Loads pairs as images and masks of one size."""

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
        settings = f"{options.rotate_masks} {options.bands} {options.no_data} {sizes}"
        return f"{image_stamp(pair.image.path)} {pair.labels.key()} {settings} {LOADING_VERSION}"

    def remark(self, index: int) -> str:
        masks = (row.mask.path for row in self.pairs[index].rows if row.mask)
        return next(filter(None, (uncovered(m, self.pairs[index].image.path) for m in masks)), "")

    def open(self, index: int) -> tuple[Raster, Raster]:
        pair, options = self.pairs[index], self.options
        whole = open_raster(pair.image.path, None, options.bands, options.no_data)
        size, area = self._extent(pair, whole.shape)
        image = scaled(whole, size, options.antialias)
        return cropped(image, area) if area else image, self._mask(pair, whole)

    def load(self, index: int) -> tuple[Image, Mask]:
        image, mask = self.open(index)
        refuse_if_huge(self.name(index), *image.shape)
        return image[EVERYTHING], mask[EVERYTHING]

    def load_mask(self, index: int) -> Raster:
        pair = self.pairs[index]
        if is_map(pair.image.path) or self.options.no_data is not None:
            mask = self.open(index)[1]
        else:  # every pixel has data, so the header is enough
            mask = self._mask(pair, np.broadcast_to(0, image_header(pair.image.path)[:2]))
        return mask[EVERYTHING] if is_held(mask) else mask

    def _mask(self, pair: Pair, image: Raster) -> Raster:
        """A pair's mask, scaled and cropped. It is drawn only once a window is asked for."""
        drawn = cache(lambda: self._drawn(pair, image.shape[0], image.shape[1]))
        labels = Windowed(image.shape[:2], lambda at: ignoring(drawn()[at], absent_in(image, at)))
        size, area = self._extent(pair, image.shape)
        return cropped(scaled_mask(labels, size), area or Area(0, 0, *size))

    def _extent(self, pair: Pair, shape: Sequence[int]) -> tuple[tuple[int, int], Area | None]:
        """The whole image's size after `longer_side`, and the pair's area at that size."""
        size = fitted_size(shape[0], shape[1], self.options.longer_side)
        if pair.area is None:
            return size, None
        area = Area(*(edge * size[at % 2] // shape[at % 2] for at, edge in enumerate(pair.area)))
        if not (area.top < area.bottom <= size[0] and area.left < area.right <= size[1]):
            fault = f"{pair.image.path}: is {shape[1]}×{shape[0]}, so it has no area {pair.area}."
            raise UserError(f"{fault} Restore the image, or correct its row in the table of pairs.")
        return size, area

    def _drawn(self, pair: Pair, height: int, width: int) -> Raster:
        """Draws the labels upright and at the image's size, or says why their size differs."""
        image, labels = pair.image.path, pair.labels
        tag = image_header(image)[2] if self.options.rotate_masks else 1
        # A mask's own rotation is applied on reading.
        if turn := tag != 1 and (
            labels.file.suffix.lower() not in IMAGE_SUFFIXES or image_header(labels.file)[2] == 1
        ):
            size = (width, height) if tag >= 5 else (height, width)
            mask: Raster = upright(labels.draw(*size, image)[EVERYTHING], tag)
        else:
            mask = labels.draw(height, width, image)
        if mask.shape == (height, width):
            return mask
        # Each side of the smaller one may have been rounded.
        skew = abs(mask.shape[0] * width - mask.shape[1] * height)
        in_proportion = skew < max(height, width, *mask.shape)
        if in_proportion and self.options.resize_masks:
            return scaled_mask(mask, (height, width))
        sizes = f"{mask.shape[1]}×{mask.shape[0]}, but its image {image.name} is {width}×{height}"
        advice = f". Export both at one size{', or pass data.resize_masks=true' * in_proportion}."
        if image_header(image)[2] >= 5 and mask.shape == (width, height):
            drawn, value = ("upright", "false") if turn else ("unturned", "true")
            advice = (
                f" once turned by its EXIF rotation tag. If masks were drawn on {drawn} images, "
                f"pass data.rotate_masks={value}."
            )
        raise UserError(f"{labels.file}: the mask's size is {sizes}{advice}")
