"""The head of the InPlace-ABN paper."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import atrous_convs, image_context
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, Norms
from leanseg.models.spec import ModelSpec


class MapillaryHead(Head):
    """The paper's DeepLabV3 head, with its checkpoint's keys."""

    def __init__(self, spec: ModelSpec, backbone: Backbone, norms: Norms) -> None:
        super().__init__()
        inputs, channels = backbone.channels.high, spec.head_channels
        self.pooling_size = spec.pooling_size
        self.map_convs = nn.ModuleList(atrous_convs(spec, backbone))
        self.map_bn = norms(4 * channels)
        self.red_conv = Conv(4 * channels, channels, 1)
        self.global_pooling_conv = Conv(inputs, channels, 1)
        self.global_pooling_bn = norms(channels)
        self.pool_red_conv = Conv(channels, channels, 1)
        self.red_bn = norms(channels)
        self.add_classifier(channels, spec.classes)

    def forward(self, features: Features) -> Tensor:
        x = features.high
        conv, norm = self.global_pooling_conv, self.global_pooling_bn
        if self.training or not self.pooling_size:
            context = image_context(conv, norm, x)
        else:  # a 1×1 convolution commutes with the average, and leaves it far fewer channels
            context = norm(sliding_average(conv(x), self.pooling_size))
        x = self.map_bn(torch.cat([conv(x) for conv in self.map_convs], dim=1))
        context = self.pool_red_conv(context)
        x = self.red_conv(x).add_(context)
        return self.classify(self.red_bn(x))


def sliding_average(x: Tensor, size: int) -> Tensor:
    """The mean of a size × size window at each cell, as for a training crop around that cell.

    Near an edge the window stops moving, and on a smaller map it shrinks. Running sums make the
    cost independent of the size, and leave nothing that ties an exported graph to one shape.
    """
    mean = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, padding in ((2, (0, 0, 1, 0)), (3, (1, 0))):
        cells = torch.arange(x.shape[dim], device=x.device)
        length = cells[-1:] + 1
        start = torch.minimum(cells - (size - 1) // 2, length - size).clamp(min=0)
        stop = torch.minimum(start + size, length)
        sums = F.pad(mean.cumsum(dim), padding)
        windows = sums.index_select(dim, stop) - sums.index_select(dim, start)
        mean = windows / length.clamp(max=size)
    return mean.to(x.dtype).contiguous(memory_format=torch.channels_last)
