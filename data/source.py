"""What every data set gives the trainer: labelled images, and the classes that they use."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from leanseg.data.run_tables import RunTables

BLOCK = 1024  # the side of what is read from a map at a time
IGNORE = 255
MAX_CLASSES = 255  # ids 0 to 254 share a byte with IGNORE
UNUSED = "unused"  # the split of an image that is left out between train and val

# These are for pixel values from 0 to 255.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

Image = NDArray[Any]  # height × width × bands; uint8, or float32 for deeper files
Mask = NDArray[np.uint8]  # height × width; class ids, or IGNORE
Colour = tuple[int, int, int]
Absent = NDArray[np.bool_] | None  # height × width: the pixels without data, if there are any
Window = tuple[slice, slice]  # rows, columns
EVERYTHING = (slice(None), slice(None))


def blocks(shape: Sequence[int], side: int = BLOCK) -> Iterator[Window]:
    """Yields the square windows that cover an image, row by row."""
    for top, left in itertools.product(range(0, shape[0], side), range(0, shape[1], side)):
        yield slice(top, min(top + side, shape[0])), slice(left, min(left + side, shape[1]))


class Area(NamedTuple):
    """A rectangle of an image's pixels."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def window(self) -> Window:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def __str__(self) -> str:
        """Writes it as WIDTHxHEIGHT+LEFT+TOP, as ImageMagick does."""
        return f"{self.right - self.left}x{self.bottom - self.top}+{self.left}+{self.top}"


class Raster(Protocol):
    """An image or a mask that gives a window at a time. An array is one.

    One that may have pixels without data also has `absent(window)`, and may have `no_data`: the
    value that marks them in its file.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, window: Window, /) -> Image: ...


def absent_in(raster: Raster, window: Window = EVERYTHING) -> Absent:
    """Marks the window's pixels that have no data. None if all have data."""
    return raster.absent(window) if hasattr(raster, "absent") else None


class Source(Protocol):
    """The samples of one split. It is pickled for loader workers, so it holds no pixels."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """The sample's name in messages: its image's path, where it has one."""

    def load(self, index: int) -> tuple[Image, Mask]:
        """Reads an image and its mask whole. A bad file raises a UserError that names it."""

    def open(self, index: int) -> tuple[Raster, Raster]:
        """Opens an image and its mask for reading by window. Only this tells what has no data."""
        return self.load(index)

    def load_mask(self, index: int) -> Raster:
        """Opens the mask alone, if possible without decoding the image."""
        return self.load(index)[1]

    def remark(self, index: int) -> str:
        """A warning for the check to give about a sample that can be read, or else ""."""
        return ""

    def is_scaled(self) -> bool:
        """Whether it scales its images as it reads them, which is quicker done once and cached."""
        return False

    def fingerprint(self, index: int) -> str:
        """A key for caches, which changes whenever the sample might. It reads no pixels."""


@dataclass(frozen=True)
class Subset(Source):
    """Some of another source's samples."""

    source: Source
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.source.name(self.indices[index])

    def load(self, index: int) -> tuple[Image, Mask]:
        return self.source.load(self.indices[index])

    def open(self, index: int) -> tuple[Raster, Raster]:
        return self.source.open(self.indices[index])

    def load_mask(self, index: int) -> Raster:
        return self.source.load_mask(self.indices[index])

    def is_scaled(self) -> bool:
        return self.source.is_scaled()

    def fingerprint(self, index: int) -> str:
        return self.source.fingerprint(self.indices[index])


def first_pixel(source: Source) -> Image:
    """Reads one pixel, which shows the images' bands and type."""
    return source.open(0)[0][:1, :1]


@dataclass(frozen=True)
class Profile:
    """The training split's image sizes and class sizes, from which a recipe is chosen."""

    small_size: tuple[int, int]  # the lower quartiles of the heights and of the widths
    shares: tuple[float, ...]  # of the labelled pixels, by class
    widths: tuple[float, ...]  # by class: its mean run of pixels along rows and columns, or 0
    is_upright: bool = True  # the images' upper halves differ from the lower, as photos' do


@dataclass(frozen=True)
class DataSet:
    """The splits and classes of a data set, with the statistics of its images."""

    train: Source
    val: Source
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]  # one a class, for overlays and palette masks
    mean: tuple[float, ...] = IMAGENET_MEAN  # one a band, in the units of the loaded images
    std: tuple[float, ...] = IMAGENET_STD
    notes: tuple[str, ...] = ()  # what was found or decided; the commands print them
    test: Source | None = None
    # The check finds out the rest.
    profile: Profile | None = None
    levels: tuple[float, float] | None = None  # the lowest peak and highest mean of any image
    deep: bool = False  # the images have more than 8 bits
    no_data: float | None = None  # the value that marks it, if all images have the same
    leaks: Mapping[str, int] = field(default_factory=dict)  # by split: images that were trained on
    leaking: frozenset[str] = frozenset()  # the fingerprints of those images
    groups: Mapping[str, int] = field(default_factory=dict)  # by name: related images share one
    tables: "RunTables | None" = None  # for a run to store; a public data set needs none
