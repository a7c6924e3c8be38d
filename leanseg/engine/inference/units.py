"""Refuses an image whose values are not in the units that a model was trained on."""

import numpy as np

from leanseg.data.check.sample import SAMPLED_SIDE, levels_of
from leanseg.data.io.windows import thinned
from leanseg.data.source import Image, Raster
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError

# An image may be this many times darker or brighter than any training image. A cloud over dark
# land stays within that, and 12 bits taken for 8 or for 16 do not.
FAR = 8


def require_units(image: Raster, info: ModelInfo, prefix: str) -> None:
    """Refuses an image in other units. `prefix` stands before the option that skips this."""
    sample = thinned(image, max(1, max(image.shape[:2]) // (2 * SAMPLED_SIDE)))
    if info.levels is None:
        trained, is_like = "8-bit images, from 0 to 255", _is_like_8_bits(sample)
    else:
        widest = int(np.argmax(np.abs(info.mean) + info.std))
        trained = f"values around {info.mean[widest]:.4g} ± {info.std[widest]:.4g}"
        is_like = _is_like(sample, info.levels, max(info.mean))
    if not is_like:
        kind = "8-bit values" if sample.dtype == np.uint8 else "values"
        raise UserError(
            f"has {kind} from {sample.min():.5g} to {sample.max():.5g}, but the model was trained "
            f"on {trained}, so its mask would be wrong. Give it in the units of the training "
            f"images. If it is in those already, pass {prefix}check_units=false."
        )


def _is_like_8_bits(image: Image) -> bool:
    """Whether values lie in about 0 to 255, which resizing may overshoot. Black always does."""
    if image.dtype == np.uint8:
        return True
    low, top = float(image.min()), float(image.max())
    is_normalised = low < 0 and top < 16
    return low == top == 0 or (low > -64 and 2 < top < 320 and not is_normalised)


def _is_like(image: Image, trained: tuple[float, float], mean: float) -> bool:
    if image.dtype == np.uint8 and mean > 255:
        return False
    own = levels_of(image)
    return own is None or (own[0] * FAR >= trained[0] and own[1] <= FAR * trained[1])
