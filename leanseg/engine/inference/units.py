"""Whether an image has the range of values that a model was trained on."""

import math

import numpy as np

from leanseg.data.io.rasters import Raster
from leanseg.data.source import IMAGENET_MEAN, Image
from leanseg.engine.inference.predictions import thinned
from leanseg.engine.records.weights import ModelInfo
from leanseg.models.external.timm_models import normalisation

# Times the training images' usual values. A cloud over dark land stays below it, and 12 bits
# taken for 8 do not.
FAR = 8
SAMPLED_SIDE = 512


def units_sample(image: Raster) -> Image:
    """All of an image that is in memory, and a few of the pixels of one that is not."""
    step = 1 if isinstance(image, np.ndarray) else max(image.shape[:2]) // (2 * SAMPLED_SIDE)
    return thinned(image, max(1, step))


def other_units(image: Image, info: ModelInfo) -> str | None:
    """The model's file has no bit depth, but its normalisation shows the training images' range."""
    name = info.spec.timm_name
    if tuple(info.mean) == (normalisation(name)[0] if name else IMAGENET_MEAN):
        trained, is_like = "8-bit images, from 0 to 255", _is_like_8_bits(image)
    else:
        widest = int(np.argmax(np.abs(info.mean) + info.std))
        trained = f"values around {info.mean[widest]:.4g} ± {info.std[widest]:.4g}"
        is_like = _is_like(image, info)
    if is_like:
        return None
    kind = "8-bit values" if image.dtype == np.uint8 else "values"
    return (
        f"has {kind} from {image.min():.5g} to {image.max():.5g}, but the model was trained on "
        f"{trained}, so its mask would be wrong. Give it in the units of the training images."
    )


def _is_like_8_bits(image: Image) -> bool:
    """With room for what resizing overshoots. A black image is the same in every unit."""
    if image.dtype == np.uint8:
        return True
    low, top = float(image.min()), float(image.max())
    is_normalised = low < 0 and top < 16
    return low == top == 0 or (low > -64 and 2 < top < 320 and not is_normalised)


def _is_like(image: Image, info: ModelInfo) -> bool:
    usual = float((np.abs(info.mean) + info.std).max())
    if image.dtype == np.uint8 and max(info.mean) > 255:
        return False
    step = math.ceil(max(image.shape[:2]) / SAMPLED_SIDE)
    sizes = np.abs(image[::step, ::step].astype(np.float32))
    top = float(sizes.max())
    too_large = top > 2 and sizes.mean() > FAR * usual
    too_small = image.dtype != np.uint8 and top <= 1 and usual > FAR and top > 0
    return not (too_large or too_small)
