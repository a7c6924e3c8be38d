"""The run's training samples: which image comes when, which part of it, and how it is changed."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from leanseg.data.io.scaling import Size, scaled, scaled_labels, scaled_size, source_window
from leanseg.data.sampling.augment import Augmentation, TransformSpec
from leanseg.data.sampling.class_index import images_by_class
from leanseg.data.sampling.large import OpenPair, open_pair
from leanseg.data.sampling.window import Placement, draw_placement, padded
from leanseg.data.source import EVERYTHING, IGNORE, DataSet, Image, Mask, Window

ORDER, SAMPLE = 0, 1  # keep the two kinds of random stream apart
TRIES = 10  # for a crop that no class dominates


class TrainingCrops(Dataset[tuple[Image, Mask, int]]):
    """Item k is the run's k-th sample, over all steps and ranks: image, mask and source index.

    It depends on nothing but the seed and k, so workers, ranks and a resume change no sample.
    Any k ≥ 0 is valid, and each stretch of `len(source)` samples is one shuffled epoch.

    A share `class_uniform` of the samples is drawn the paper's way instead: a class, an image
    that has it, one of its pixels, and a crop that covers that pixel. A crop that would have no
    label, as in a map's margin, is placed again to cover one.
    """

    def __init__(
        self,
        data_set: DataSet,
        crop: tuple[int, int],
        seed: int,
        *,
        scale: tuple[float, float] = (1.0, 1.0),
        augment: Sequence[TransformSpec] = (),
        class_uniform: float = 0.0,
        max_class_share: float = 1.0,
        image_scale: float = 1.0,
        antialias: bool = False,
    ) -> None:
        self.source = data_set.train
        self.fill = data_set.mean  # zero once normalised
        self.crop = crop
        self.image_scale, self.antialias = image_scale, antialias
        self.seed = seed % 2**64  # NumPy takes no negative seed
        self.scale = scale
        self.class_uniform = class_uniform
        self.max_class_share = max_class_share
        self.augmentation = Augmentation(augment, data_set.mean, data_set.std)
        self.augmentation.rehearse(crop)
        self.images_by_class = images_by_class(self.source) if class_uniform else {}

    def __getitem__(self, k: int) -> tuple[Image, Mask, int]:
        cv2.setNumThreads(0)  # the workers are the parallelism, and OpenCV's pool can hang a fork
        rng = np.random.default_rng([SAMPLE, k, self.seed])
        index, label = self._choose(k, rng)
        pair = open_pair(self.source, index)
        size = scaled_size(pair.image.shape[0], pair.image.shape[1], self.image_scale)
        size = scaled_size(*size, rng.uniform(*self.scale))
        source, target = self._place(pair, size, label, rng)
        image = scaled(pair.image, size, self.antialias)[source]
        mask = scaled_labels(pair.mask, size, source)[..., 0]
        image = padded(image, target, self.crop, self.fill)
        mask = padded(mask, target, self.crop, IGNORE)
        image, mask = self.augmentation(image, mask, rng)
        return image, mask, index

    def _choose(self, k: int, rng: np.random.Generator) -> tuple[int, int | None]:
        """The image, and the class that the crop must show, if any."""
        if self.images_by_class and rng.random() < self.class_uniform:
            label = int(rng.choice(list(self.images_by_class)))
            return int(rng.choice(self.images_by_class[label])), label
        epoch, place = divmod(k, len(self.source))
        return int(epoch_order(self.seed, epoch, len(self.source))[place]), None

    def _place(
        self, pair: OpenPair, size: Size, label: int | None, rng: np.random.Generator
    ) -> Placement:
        pixel = None if label is None else draw_pixel(pair, size, label, rng)
        for _ in range(TRIES):
            placement = draw_placement(size, self.crop, rng, pixel)
            labels = pair.mask[source_window(pair.mask.shape, size, placement.source)]
            if labels.min() == IGNORE:
                if not (pixel := draw_pixel(pair, size, None, rng)):
                    break
            elif self.max_class_share >= 1 or _top_share(labels) <= self.max_class_share:
                break
        return placement


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([ORDER, epoch, seed]).permutation(count)


def draw_pixel(
    pair: OpenPair, size: Size, label: int | None, rng: np.random.Generator
) -> tuple[int, int] | None:
    """A pixel of that class, or with None of any class, in the image scaled to `size`.

    Drawing the row first avoids listing millions of them.
    """

    def has_label(window: Window) -> NDArray[np.bool_]:
        values = pair.mask[window][..., 0]
        return np.asarray(values != IGNORE if label is None else values == label)

    if pair.row_counts is None:
        counts = np.count_nonzero(has_label(EVERYTHING), axis=1)
    else:
        counts = pair.row_counts[:, slice(IGNORE) if label is None else [label]].sum(axis=1)
    if not counts.any():
        return None
    row = int(rng.choice(len(counts), p=counts / counts.sum()))
    column = int(rng.choice(np.flatnonzero(has_label((slice(row, row + 1), slice(None))))))
    height, width = pair.mask.shape[:2]
    return int((row + 0.5) * size[0] / height), int((column + 0.5) * size[1] / width)


def _top_share(mask: Mask) -> float:
    """The largest class's share of the labelled pixels, or 1 if there are none."""
    # Labels come in long runs, and finding their ends is far quicker than counting each pixel.
    pixels = mask.ravel()
    ends = np.append(np.flatnonzero(pixels[1:] != pixels[:-1]), pixels.size - 1)
    counts = np.bincount(pixels[ends], np.diff(ends, prepend=-1))[:IGNORE].astype(np.float32)
    return float(counts.max() / counts.sum()) if counts.any() else 1.0
