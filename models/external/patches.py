"""Keeps the logits of a network that rounds sizes down in place on the image.

Patch convolutions and poolings drop the rows that fill no whole cell. So the image is padded to a
multiple of the stride, and the logits are sampled again on cells that cover the image exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.external.operators import Run, windows_of
from leanseg.models.segmenter import Logits

SIDE = 128


class Padding(NamedTuple):
    """Runs a model on images that are padded to a multiple. Other sizes pass untouched."""

    multiple: int

    def __call__(self, run: Callable[[Tensor], Logits], images: Tensor) -> Logits:
        height, width = images.shape[2:]
        if not torch.compiler.is_exporting() and not self.changes(height, width):
            return run(images)
        step = self.multiple
        tall, wide = ((side + step - 1) // step * step for side in (height, width))
        main, aux = run(F.pad(images, (0, wide - width, 0, tall - height)))

        def cut(x: Tensor) -> Tensor:
            return _on_image(_on_image(x, 2, height, tall), 3, width, wide)

        return Logits(cut(main), None if aux is None else cut(aux))

    def changes(self, height: int, width: int) -> bool:
        return height % self.multiple != 0 or width % self.multiple != 0


def _on_image(x: Tensor, axis: int, side: int, padded: int) -> Tensor:
    """Resamples logits along one axis onto cells that cover the unpadded image exactly.

    Cutting whole cells would not do: a last cell that juts out would squeeze all the others.
    """
    old = x.shape[axis]
    new = old - (padded - side) * old // padded  # rounds up, in a form that torch.export can print
    if not torch.compiler.is_exporting() and new * padded == side * old:
        return x.narrow(axis, 0, new)
    unit = 2 * new * padded  # one old cell, so that all places are whole numbers
    centres = (2 * torch.arange(new, device=x.device) + 1) * (side * old) - new * padded
    centres = centres.clamp(min=0)
    before = centres // unit
    share = ((centres - before * unit).float() / unit).to(x.dtype).view(-1, *[1] * (3 - axis))
    first, second = (x.index_select(axis, i) for i in (before, (before + 1).clamp(max=old - 1)))
    return first + (second - first) * share


def find_padding(network: nn.Module, run: Run, bands: int) -> Padding | None:
    """Finds the padding to a network's coarsest stride, or None if no layer rounds down."""
    first = windows_of(network, run, bands, SIDE)
    if not (more := next((window.stride for window in first if window.is_patch), 0)):
        return None
    while more < 64:  # whole cells of every map, also with patches of 14
        more *= 2
    pairs = zip(first, windows_of(network, run, bands, SIDE + more), strict=False)
    # Global and pyramid poolings have no stride: their cells grow with the image.
    gains = [(a, b.cells - a.cells) for a, b in pairs if a.stride == b.stride and b.cells > a.cells]
    if not any(window.is_patch for window, _ in gains):
        return None
    return Padding(round(more / min(gain for _, gain in gains)))
