"""smp's FPN and UPerNet on their own layers, in an order that needs less memory.

Both hold all four levels at stride 4 twice over: in a list, and stacked or joined. These add each
level to the result as soon as it is made. The function is the same.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _fpn(self: Any, images: Tensor) -> Any:
    decoder, levels = self.decoder, self.encoder(images)[-4:]
    x = decoder.p5(levels.pop())
    total = decoder.seg_blocks[0](x)
    laterals = decoder.p4, decoder.p3, decoder.p2
    for lateral, block in zip(laterals, list(decoder.seg_blocks)[1:], strict=True):
        x = F.interpolate(x, scale_factor=2.0, mode=lateral.interpolation_mode)
        x += lateral.skip_conv(levels.pop())
        total = total + block(x)
    return self.segmentation_head(decoder.dropout(total))


def _upernet(self: Any, images: Tensor) -> Any:
    decoder, levels = self.decoder, self.encoder(images)[2:]
    norms, size = list(decoder.feature_norms), levels[0].shape[2:]
    conv, norm, activation = decoder.fusion_block
    # A convolution of joined maps is the sum of one over each. The finest level comes first.
    weights = list(conv.weight.chunk(len(norms), 1))

    def fused(x: Tensor) -> Tensor:
        x = F.interpolate(x, size, mode="bilinear") if levels else x
        return F.conv2d(x, weights.pop(), padding=conv.padding)

    x = decoder.psp(norms.pop()(levels.pop()))
    total = fused(x)
    for lateral, block in zip(decoder.fpn_lateral_blocks, decoder.fpn_conv_blocks, strict=True):
        x = lateral(x, norms.pop()(levels.pop()))
        total += fused(block(x))
    del x
    return self.segmentation_head(activation(norm(total)))


_FORWARDS = {"FPN": _fpn, "UPerNet": _upernet}


@torch.no_grad()
def reorder_decoder(network: nn.Module, arch: str | None, example: Tensor) -> None:
    """Gives an smp network the leaner forward, unless this release of smp computes another."""
    if arch not in _FORWARDS:
        return
    original: Any = type(network)
    expected = network.eval()(example)
    network.__class__ = type(original.__name__, (original,), {"forward": _FORWARDS[arch]})
    try:
        found = network(example)
        is_same = example.is_meta or (found - expected).norm() <= 1e-3 * expected.norm()
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        is_same = False
    if not is_same:
        network.__class__ = original
