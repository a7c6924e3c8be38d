"""Atrous spatial pyramid pooling."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.spec import ModelSpec
from leanseg.ops.abn.exchange import group_to_join
from leanseg.ops.modules import ABN


def atrous_convs(spec: ModelSpec, backbone: Backbone) -> list[Conv]:
    inputs, channels = backbone.channels.high, spec.head_channels
    rates = (max(1, rate * 16 // (backbone.stride or spec.output_stride)) for rate in (6, 12, 18))
    return [Conv(inputs, channels, 1), *(Conv(inputs, channels, 3, dilation=r) for r in rates)]


def image_context(conv: Conv, norm: ABN, x: Tensor) -> Tensor:
    """Runs the convolution and the norm on each image's average.

    A single image gives one value a channel, which has no variance, so it uses the running one.
    """
    pooled = conv(F.adaptive_avg_pool2d(x, 1))
    if not (norm.training and x.shape[0] == 1) or _spans_ranks(norm):
        return cast(Tensor, norm(pooled))
    norm.training = False
    try:
        return cast(Tensor, norm(pooled))
    finally:
        norm.training = True


def _spans_ranks(norm: ABN) -> bool:
    name = "group" if isinstance(norm, ABN) else "process_group"  # `revert` gives it torch's name
    return hasattr(norm, name) and group_to_join(getattr(norm, name)) is not None


class ASPP(nn.Module):
    def __init__(
        self, spec: ModelSpec, backbone: Backbone, norms: Norms, project_size: int = 1
    ) -> None:
        super().__init__()
        inputs, channels = backbone.channels.high, spec.head_channels
        convs = atrous_convs(spec, backbone)
        self.branches = nn.ModuleList(ConvNorm(conv, norms) for conv in convs)
        self.pooling = ConvNorm(Conv(inputs, channels, 1), norms)
        self.project = ConvNorm(Conv(5 * channels, channels, project_size), norms)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling comes first, and so last in backward: x's gradient takes the layout of the first
        # term in its sum, and only the convolutions' terms are channels_last.
        pooled = image_context(self.pooling.conv, self.pooling.bn, x)
        y: Tensor = self.project(_join(pooled, *[branch(x) for branch in self.branches]))
        return y


def _join(pooled: Tensor, *maps: Tensor) -> Tensor:
    # cat gives channels_last only if every part has it.
    spread = pooled.expand_as(maps[0]).contiguous(memory_format=torch.channels_last)
    return torch.cat([*maps, spread], dim=1)
