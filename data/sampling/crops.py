"""The run's training samples: which image comes when, which part of it, and how it is changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from leanseg.data.check.sweep import sweep
from leanseg.data.io.scaling import Size, scaled, scaled_mask, scaled_size, source_window
from leanseg.data.io.windows import histogram
from leanseg.data.sampling.augment import Augmentation, TransformSpec
from leanseg.data.sampling.large import OpenPair, open_pair
from leanseg.data.source import EVERYTHING, IGNORE, DataSet, Image, Mask, Source, Window
from leanseg.errors import UserError

ORDER, SAMPLE = 0, 1  # keep the two kinds of random stream apart
TRIES = 10  # for a crop that no class dominates

Placement = tuple[Window, Window]  # a window of the image, and where it goes in the crop


@dataclass(eq=False)
class TrainingCrops(Dataset[tuple[Image, Mask, int]]):
    """Item k is the run's k-th sample, over all steps and ranks: image, mask and source index.

    It depends on nothing but the seed and k, so workers, ranks and a resume change no sample.
    Any k ≥ 0 is valid, and each stretch of `len(source)` samples is one shuffled epoch.

    A share `class_uniform` of the samples is drawn the paper's way instead: a class, an image
    that has it, one of its pixels, and a crop that covers that pixel. A crop that would have no
    label, as in a map's margin, is placed again to cover one.
    """

    data_set: InitVar[DataSet]
    crop: Size
    seed: int
    _: KW_ONLY
    scale: tuple[float, float] = (1.0, 1.0)
    augment: Sequence[TransformSpec] = ()
    class_uniform: float = 0.0
    max_class_share: float = 1.0
    image_scale: float = 1.0
    antialias: bool = False

    def __post_init__(self, data_set: DataSet) -> None:
        self.source, self.fill = data_set.train, data_set.mean  # the fill is zero once normalised
        self.seed %= 2**64  # NumPy takes no negative seed
        self.augmentation = Augmentation(self.augment, data_set.mean, data_set.std)
        self.augmentation.dry_run(self.crop)
        self.images_by_class = images_by_class(self.source) if self.class_uniform else {}

    def __getitem__(self, k: int) -> tuple[Image, Mask, int]:
        cv2.setNumThreads(0)  # the workers are the parallelism, and OpenCV's pool can hang a fork
        rng = np.random.default_rng([SAMPLE, k, self.seed])
        index, label = self._choose(k, rng)
        pair = open_pair(self.source, index)
        size = scaled_size(pair.image.shape[0], pair.image.shape[1], self.image_scale)
        size = scaled_size(*size, rng.uniform(*self.scale))
        source, target = self._place(pair, size, label, rng)
        image = scaled(pair.image, size, self.antialias)[source]
        mask = scaled_mask(pair.mask, size)[source]
        image = padded(image, target, self.crop, self.fill)
        mask = padded(mask, target, self.crop, IGNORE)
        image, mask = self.augmentation(image, mask, rng)
        return image, mask, index

    def _choose(self, k: int, rng: np.random.Generator) -> tuple[int, int | None]:
        """Chooses the image, and the class that the crop must show, if any."""
        if self.images_by_class and rng.random() < self.class_uniform:
            label = int(rng.choice(list(self.images_by_class)))
            return int(rng.choice(self.images_by_class[label])), label
        epoch, place = divmod(k, len(self.source))
        return int(_epoch_order(self.seed, epoch, len(self.source))[place]), None

    def _place(
        self, pair: OpenPair, size: Size, label: int | None, rng: np.random.Generator
    ) -> Placement:
        pixel = None if label is None else _draw_pixel(pair, size, label, rng)
        for _ in range(TRIES):
            placement = draw_placement(size, self.crop, rng, pixel)
            labels = pair.mask[source_window(pair.mask.shape, size, placement[0])]
            if labels.min() == IGNORE:
                if not (pixel := _draw_pixel(pair, size, None, rng)):
                    break
            elif self.max_class_share >= 1 or _top_share(labels) <= self.max_class_share:
                break
        return placement


def images_by_class(source: Source) -> dict[int, list[int]]:
    """Lists the images that show each class. It is cached until a file changes."""

    def labels_in(index: int) -> list[int]:
        return [int(label) for label in np.flatnonzero(histogram(source.load_mask(index)))]

    if not (found := getattr(source, "labels", None)):  # a data set from Python has the check's
        keys = [source.name(index) + source.fingerprint(index) for index in range(len(source))]
        found = sweep("Indexing classes", f"{source.name(0)} {len(keys)}", keys, labels_in)
    images = defaultdict(list)
    for index, labels in enumerate(found):
        if isinstance(labels, UserError):
            raise labels
        for label in labels:
            images[label].append(index)
    return {label: images[label] for label in sorted(images) if label != IGNORE}


def draw_placement(
    size: Sequence[int], crop: Size, rng: np.random.Generator, pixel: Sequence[int] | None = None
) -> Placement:
    """Places a crop uniformly on an image, so that it covers `pixel` if there is one."""

    def along(axis: int) -> tuple[slice, slice]:
        length, side = size[axis], crop[axis]
        if side > length:
            start = int(rng.integers(side - length + 1))
            return slice(0, length), slice(start, start + length)
        first, last = 0, length - side
        if pixel:
            first, last = max(first, pixel[axis] - side + 1), min(last, pixel[axis])
        start = int(rng.integers(first, last + 1))
        return slice(start, start + side), slice(0, side)

    rows, columns = along(0), along(1)
    return (rows[0], columns[0]), (rows[1], columns[1])


def padded(pixels: Image, target: Window, crop: Size, fill: Sequence[float] | float) -> Image:
    """Makes an array of the crop's size, with `pixels` at `target` and `fill` around them."""
    if pixels.shape[:2] == crop:
        return np.array(pixels, order="C")
    whole = np.empty((*crop, *pixels.shape[2:]), pixels.dtype)
    whole[:] = np.round(fill) if pixels.dtype == np.uint8 else fill
    whole[target] = pixels
    return whole


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    """Shuffles the images' indices for one epoch, alike in every worker and rank."""
    return np.random.default_rng([ORDER, epoch, seed]).permutation(count)


def _draw_pixel(
    pair: OpenPair, size: Size, label: int | None, rng: np.random.Generator
) -> tuple[int, int] | None:
    """Draws a pixel of the class `label`, or of any class, in the image scaled to `size`."""

    def has_label(window: Window) -> NDArray[np.bool_]:
        values = pair.mask[window]
        return np.asarray(values != IGNORE if label is None else values == label)

    if pair.row_counts is None:
        counts = np.count_nonzero(has_label(EVERYTHING), axis=1)
    else:
        counts = pair.row_counts[:, slice(IGNORE) if label is None else [label]].sum(axis=1)
    if not counts.any():
        return None
    # Drawing the row first avoids listing millions of pixels.
    row = int(rng.choice(len(counts), p=counts / counts.sum()))
    column = int(rng.choice(np.flatnonzero(has_label((slice(row, row + 1), slice(None))))))
    height, width = pair.mask.shape
    return int((row + 0.5) * size[0] / height), int((column + 0.5) * size[1] / width)


def _top_share(mask: Mask) -> float:
    """The largest class's share of the labelled pixels, or 1 if there are none."""
    # Labels come in long runs, and finding their ends is far quicker than counting each pixel.
    pixels = mask.ravel()
    ends = np.append(np.flatnonzero(pixels[1:] != pixels[:-1]), pixels.size - 1)
    counts = np.bincount(pixels[ends], np.diff(ends, prepend=-1))[:IGNORE].astype(np.float32)
    return float(counts.max() / counts.sum()) if counts.any() else 1.0
