"""The run's training samples: which image comes when, which part of it, and how it is changed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from leanseg.data.io.rasters import EVERYTHING, Raster
from leanseg.data.sampling.augment import Augmentation, TransformSpec
from leanseg.data.sampling.class_index import images_by_class
from leanseg.data.sampling.large import open_large
from leanseg.data.sampling.window import Window, cut, draw_window
from leanseg.data.source import IGNORE, DataSet, Image, Mask

ORDER, SAMPLE = 0, 1  # keep the two kinds of random stream apart
TRIES = 10  # for a crop that no class dominates


class TrainingCrops(Dataset[tuple[Image, Mask, int]]):
    """Item k is the run's k-th sample, over all steps and ranks: image, mask and source index.

    It depends on nothing but the seed and k, so workers, ranks and a resume change no sample.
    Any k ≥ 0 is valid, and each stretch of `len(source)` samples is one shuffled epoch.

    A share `class_uniform` of the samples is drawn the paper's way instead: a class, an image
    that has it, one of its pixels, and a crop that covers that pixel.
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
        bands: Sequence[int] | None = None,
    ) -> None:
        self.source = data_set.train
        self.fill = data_set.mean  # zero once normalised
        self.crop = crop
        self.bands = bands  # those that the source chooses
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
        with open_large(self.source, index, len(self.fill), self.bands) as large:
            if large:
                pixels, labels, counts = large.image, large.mask, large.row_counts
            else:
                pixels, mask = self.source.load(index)
                labels, counts = mask[..., None], None
            window = self._place(labels, counts, label, rng)
            image, mask = pixels[window.source], labels[window.source][..., 0]
        image, mask = cut(image, mask, window._replace(source=EVERYTHING), self.crop, self.fill)
        image, mask = self.augmentation(image, mask, rng)
        return image, mask, index

    def _choose(self, k: int, rng: np.random.Generator) -> tuple[int, int | None]:
        """The image, and the class that the crop must show, if any."""
        if self.images_by_class and rng.random() < self.class_uniform:
            label = int(rng.choice(list(self.images_by_class)))
            return int(rng.choice(self.images_by_class[label])), label
        epoch, place = divmod(k, len(self.source))
        return int(_order(self.seed, epoch, len(self.source))[place]), None

    def _place(
        self, mask: Raster, counts: NDArray[Any] | None, label: int | None, rng: np.random.Generator
    ) -> Window:
        scale = rng.uniform(*self.scale)
        pixel = None if label is None else _draw_pixel(mask, counts, label, rng)
        for _ in range(TRIES):
            window = draw_window(mask.shape, self.crop, scale, rng, pixel)
            if self.max_class_share >= 1 or _top_share(mask[window.source]) <= self.max_class_share:
                break
        return window


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([ORDER, epoch, seed]).permutation(count)


def _draw_pixel(
    mask: Raster, row_counts: NDArray[Any] | None, label: int, rng: np.random.Generator
) -> tuple[int, int] | None:
    """Uniform over the label's pixels. Drawing the row first avoids listing millions of them."""
    if row_counts is None:
        counts = np.count_nonzero(mask[EVERYTHING][..., 0] == label, axis=1)
    else:
        counts = row_counts[:, label]
    if not counts.any():  # the file has changed since it was indexed
        return None
    row = int(rng.choice(len(counts), p=counts / counts.sum()))
    return row, int(rng.choice(np.flatnonzero(mask[slice(row, row + 1), slice(None)] == label)))


def _top_share(mask: Mask) -> float:
    """The largest class's share of the labelled pixels, or 1 if there are none."""
    # Labels come in long runs, and finding their ends is far quicker than counting each pixel.
    pixels = mask.ravel()
    ends = np.append(np.flatnonzero(pixels[1:] != pixels[:-1]), pixels.size - 1)
    counts = np.bincount(pixels[ends], np.diff(ends, prepend=-1))[:IGNORE].astype(np.float32)
    return float(counts.max() / counts.sum()) if counts.any() else 1.0
