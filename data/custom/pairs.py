"""An image with its labels, in whatever format, and a split made of such pairs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from leanseg.data.check.problems import Problem
from leanseg.data.custom.files.tree import File
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.images import IMAGE_SUFFIXES, image_header, read_image, upright
from leanseg.data.source import Colour, Image, Mask
from leanseg.errors import UserError


class Labels(Protocol):
    @property
    def file(self) -> Path:
        """The mask or annotation file."""

    def draw(self, height: int, width: int) -> Mask:
        """Class ids. The size is the image's, for formats that record none of their own."""

    def key(self) -> str:
        """Changes whenever `draw` might."""


@dataclass(frozen=True)
class Pair:
    image: File
    labels: Labels
    split: str | None  # as the names of its folders or its annotation file have it


@dataclass
class Found:
    """What a layout's reader makes of an export."""

    pairs: list[Pair]
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]
    notes: list[str]
    problems: list[Problem] = field(default_factory=list)
    lone_images: list[File] = field(default_factory=list)  # without labels
    lone_labels: list[File] = field(default_factory=list)  # without an image


@dataclass(frozen=True)
class PairSource:
    pairs: tuple[Pair, ...]
    rotate_masks: bool = False  # the labels were drawn on the pixels as stored, not upright

    def __len__(self) -> int:
        return len(self.pairs)

    def name(self, index: int) -> str:
        return str(self.pairs[index].image.path)

    def fingerprint(self, index: int) -> str:
        pair = self.pairs[index]
        return f"{stamp(pair.image.path)} {pair.labels.key()} {self.rotate_masks}"

    def load(self, index: int) -> tuple[Image, Mask]:
        mask = self.load_mask(index)
        return read_image(self.pairs[index].image.path), mask

    def load_mask(self, index: int) -> Mask:
        image, labels = self.pairs[index].image.path, self.pairs[index].labels
        height, width, tag = image_header(image)
        turn = self.rotate_masks and tag != 1 and not _has_tag(labels.file)
        mask = labels.draw(width, height) if turn and tag >= 5 else labels.draw(height, width)
        if turn:
            mask = upright(mask, tag)
        if mask.shape == (height, width):
            return np.ascontiguousarray(mask)
        sizes = f"size is {mask.shape[1]}×{mask.shape[0]}, but its image {image.name} is"
        if tag >= 5 and mask.shape == (width, height):
            raise UserError(
                f"{labels.file}: the mask's {sizes} {width}×{height} once turned by its EXIF "
                f"rotation tag. If masks were drawn on {'upright' if turn else 'unturned'} "
                f"images, pass data.rotate_masks={'false' if turn else 'true'}."
            )
        raise UserError(
            f"{labels.file}: the mask's {sizes} {width}×{height}. Export both at one size."
        )


def _has_tag(file: Path) -> bool:
    """A mask with a rotation tag of its own is upright once read."""
    return file.suffix.lower() in IMAGE_SUFFIXES and image_header(file)[2] != 1
