"""Refuses a network that still stretches a map over more or less of the image than it covers.

A map that covers the image has twice the cells at twice the size. What it has beyond that is the
border that it has lost. A resize must keep that border, and the logits must have none. These are
shapes alone, so neither the weights nor the reach of attention and global pooling have a say.
"""

import torch

from leanseg.errors import UserError
from leanseg.models.external.operators import Shape, watching
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.segmenter import Model

HARMLESS = 2  # pixels of border, at both ends together
ROUNDING = 1.75  # cells: padded networks round by one, and by a finer one of the other map
COARSEST = 64  # pixels in a cell. Coarser maps give context, and no outlines


def require_in_place(model: Model) -> None:
    """Raises UserError if the model's masks would shift. It must be on the CPU."""
    if not model.is_external:
        return
    was_training = model.training
    model.eval()
    for side in (128, 256):  # a wide border leaves nothing of the first
        small = _resizes(model, side)
        large = small and _resizes(model, 2 * side)
        if large:
            break
    model.train(was_training)
    if len(small) != len(large):  # it runs other code at the two sizes
        small, large = small[-1:], large[-1:]
    for (source, target), (source_2, target_2) in zip(small, large, strict=False):
        axes = zip(source, source_2, target, target_2, strict=True)
        if shift := max(_shift(side, *cells) for cells in axes):
            raise UserError(
                f"{model.spec.timm_name or 'Your network'} loses a border that leanseg cannot "
                f"restore: on an image of {side}×{side}, a map of {source[0]}×{source[1]} is "
                f"stretched to {target[0]}×{target[1]}, so masks would shift by up to {shift} "
                "pixels. Pad its convolutions and poolings, as with padding='same', and crop no "
                "map before a resize. Or choose another network."
            )


def _resizes(model: Model, side: int) -> list[tuple[Shape, Shape]]:
    """Lists the resizes that no margin makes up for, the loss's last. Empty at a refused size."""
    images = torch.zeros(1, model.spec.bands, side, side)
    with watching() as watch:
        if isinstance(model, WholeNetwork) and model.margin:
            _, last = watch.origin(model.own_logits(model.margin.around(images))[0])
            return [resize for place, resize in enumerate(watch.resizes) if place not in last]
        logits = model(images).main
        return [*watch.resizes, (logits.shape[2:], images.shape[2:])]
    return []


def _shift(side: int, source: int, source_2: int, target: int, target_2: int) -> int:
    """How far a resize moves a map's edges, from the cells at a size and at twice that size."""
    if (gain := min(source_2 - source, target_2 - target)) * COARSEST < side:
        return 0
    lost = side * abs(source / (source_2 - source) - target / (target_2 - target))
    return round(lost / 2) if lost > max(ROUNDING * side / gain, HARMLESS) else 0
