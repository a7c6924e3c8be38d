"""Estimates from a model's own probabilities how wrong its mask is.

If the probabilities were true, they would give each class an expected IoU. An image's uncertainty
is 1 minus the mean of those. The mean entropy would follow the length of the outlines instead, and
rank a large, clear object above a small, doubtful one.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

STEP = 4  # every fourth row and column is enough
RARE = 0.002  # a class with this share of the pixels counts half, so that an absent one counts none
FAR, MARGIN = 2, 0.05  # a folder is far less certain than val above this factor and this difference
NAMED = 5


def expected_pixels(views: Sequence[Tensor], absent: NDArray[np.bool_]) -> Tensor:
    """Counts each class's pixels: those predicted, those expected, and those that are both.

    `views` are logits of one area, each 1 × classes × h × w. `absent` has that area's full size.
    """
    size = [math.ceil(side / STEP) for side in absent.shape]
    shares = sum(F.interpolate(view.float(), size, mode="bilinear").softmax(1) for view in views)
    known = torch.from_numpy(~absent[::STEP, ::STEP]).to(views[0].device)
    weighted = (known * shares)[0].flatten(1) / len(views)
    top, guess = (each.cpu() for each in weighted.max(0))
    predicted, hits = (torch.bincount(guess, w, len(weighted)) for w in ((top > 0).float(), top))
    counts = torch.stack([predicted, weighted.sum(1).cpu(), hits])
    return counts.double() * absent.size / known.numel()


def uncertainty_of(counts: Tensor) -> float:
    """Turns an image's `expected_pixels` into a number from 0, for a sure model, to 1."""
    predicted, expected, hits = counts
    if not predicted.any():
        return 0.0
    unions = predicted + expected - hits
    weights = 1 / (unions + RARE * predicted.sum())
    return max(0.0, float(((unions - hits) @ weights) / (unions @ weights)))


def least_certain(images: Mapping[str, float], val: float | None) -> list[str]:
    """Words which images to label next, and a warning if they are far less certain than val."""
    if len(images) < 2:
        return []
    ranked = sorted(images, key=lambda name: -images[name])[:NAMED]
    lines = [f"Least certain: {', '.join(f'{name} ({images[name]:.2f})' for name in ranked)}"]
    mean = fmean(images.values())
    if val is not None and mean > max(FAR * val, val + MARGIN):
        lines.append(
            f"warning: The mean uncertainty is {mean:.2f}, where val's was {val:.2f}. These images "
            "may be unlike the training images. Look at the overlays, and label some of them."
        )
    return lines
