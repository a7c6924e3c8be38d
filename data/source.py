"""What every data set gives the trainer: labelled images, and the classes that they use."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE = 255
MAX_CLASSES = 255  # ids 0 to 254 share a byte with IGNORE

# Of pixel values from 0 to 255.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

Image = NDArray[Any]  # height × width × bands; uint8, or float32 for deeper files
Mask = NDArray[np.uint8]  # height × width; class ids, or IGNORE
Colour = tuple[int, int, int]


def fitted_size(height: int, width: int, longer_side: int | None) -> tuple[int, int]:
    """In whole numbers, so that training, prediction and an ONNX graph all round alike."""
    if not longer_side:
        return height, width
    longer = max(height, width)
    down, across = ((2 * side * longer_side + longer) // (2 * longer) for side in (height, width))
    return max(1, down), max(1, across)


def scaled_size(height: int, width: int, factor: float | None) -> tuple[int, int]:
    """In whole numbers too. `factor` counts to three decimals."""
    down, across = ((side * round(1000 * (factor or 1)) + 500) // 1000 for side in (height, width))
    return max(1, down), max(1, across)


class Source(Protocol):
    """One split. It is pickled for loader workers, so it holds paths and not pixels."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What a message calls this sample: the image's path, where there is one."""

    def load(self, index: int) -> tuple[Image, Mask]:
        """Raises UserError, naming the file, if it cannot be read or holds an unknown label."""

    def load_mask(self, index: int) -> Mask:
        """The mask alone, for counting classes without decoding the image."""

    def fingerprint(self, index: int) -> str:
        """Changes whenever `load(index)` might: the key for caches. Reads no pixels."""


@dataclass(frozen=True)
class Profile:
    """Of the training split."""

    small_size: tuple[int, int]  # the lower quartiles of the heights and of the widths
    shares: tuple[float, ...]  # of the labelled pixels, by class
    widths: tuple[float, ...]  # by class: its mean run of pixels along rows and columns, or 0


@dataclass(frozen=True)
class DataSet:
    train: Source
    val: Source
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]  # one a class, for overlays and palette masks
    mean: tuple[float, ...] = IMAGENET_MEAN  # one a band, in the units of the loaded images
    std: tuple[float, ...] = IMAGENET_STD
    notes: tuple[str, ...] = ()  # what was found or decided; the commands print them
    profile: Profile | None = None  # the check measures it
