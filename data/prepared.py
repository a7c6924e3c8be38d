"""A split whose images keep only some bands, or are scaled to one longer side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image

from leanseg.data.io.images import read_bands
from leanseg.data.sampling.window import resize_mask
from leanseg.data.source import Image, Mask, Source, fitted_size


@dataclass(frozen=True)
class Prepared:
    source: Source  # whose names are the paths of its images
    bands: Sequence[int] | None  # counted from 1
    longer_side: int | None

    def __len__(self) -> int:
        return len(self.source)

    def name(self, index: int) -> str:
        return self.source.name(index)

    def fingerprint(self, index: int) -> str:
        return f"{self.source.fingerprint(index)} {self.bands} {self.longer_side}"

    def load(self, index: int) -> tuple[Image, Mask]:
        if self.bands:  # read anew, since the source would drop a band that it takes for alpha
            mask = self.source.load_mask(index)
            image = read_bands(self.name(index), self.bands)
        else:
            image, mask = self.source.load(index)
        return _scaled(image, self._size(image.shape)), self._scaled_mask(mask)

    def load_mask(self, index: int) -> Mask:
        return self._scaled_mask(self.source.load_mask(index))

    def _size(self, shape: Sequence[int]) -> tuple[int, int]:
        return fitted_size(shape[0], shape[1], self.longer_side)

    def _scaled_mask(self, mask: Mask) -> Mask:
        return resize_mask(mask, self._size(mask.shape)) if self.longer_side else mask


def prepared(source: Source, bands: Sequence[int] | None, longer_side: int | None) -> Source:
    return Prepared(source, bands, longer_side) if bands or longer_side else source


def _scaled(image: Image, size: tuple[int, int]) -> Image:
    """Pillow's filter is the one that prediction and ONNX use. OpenCV's would alias."""
    if size == image.shape[:2]:
        return image
    is_rgb = image.dtype == np.uint8 and image.shape[2] == 3
    pictures = map(PIL.Image.fromarray, [image] if is_rgb else np.moveaxis(image, 2, 0))
    resized = (each.resize(size[::-1], PIL.Image.Resampling.BILINEAR) for each in pictures)
    return np.dstack([np.asarray(each) for each in resized])
