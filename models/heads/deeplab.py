"""The heads of DeepLabV3 and DeepLabV3+."""

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.spec import ModelSpec
from leanseg.ops.upsample import upsample

LOW_LEVEL_CHANNELS = 48


class DeepLabV3(Head):
    """torchvision's DeepLabV3 head: ASPP, dropout, a 3×3 convolution, and the classifier."""

    def __init__(self, spec: ModelSpec, backbone: Backbone, norms: Norms) -> None:
        super().__init__()
        channels = spec.head_channels
        self.aspp, self.dropout = ASPP(spec, backbone, norms), spec.dropout
        self.refine = ConvNorm(Conv(channels, channels, 3), norms)
        self.add_classifier(channels, spec.classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(self.refine(self.drop(self.aspp(features.high))))


class Separable(nn.Sequential):
    """A depthwise and a pointwise convolution, with no norm between them."""

    def __init__(self, inputs: int, outputs: int, norms: Norms) -> None:
        super().__init__()
        self.depthwise = Conv(inputs, inputs, 3, groups=inputs)
        self.pointwise = Conv(inputs, outputs, 1)
        self.bn = norms(outputs)


class DeepLabV3Plus(Head):
    """ASPP, then a decoder at stride 4 with two separable convolutions."""

    reads_low = True

    def __init__(self, spec: ModelSpec, backbone: Backbone, norms: Norms) -> None:
        super().__init__()
        channels = spec.head_channels
        self.aspp, self.dropout = ASPP(spec, backbone, norms), spec.dropout
        self.reduce = ConvNorm(Conv(backbone.channels.low, LOW_LEVEL_CHANNELS, 1), norms)
        joined = channels + LOW_LEVEL_CHANNELS
        self.decoder = nn.ModuleList(
            Separable(inputs, channels, norms) for inputs in (joined, channels)
        )
        self.add_classifier(channels, spec.classes)

    def forward(self, features: Features) -> Tensor:
        x, low = self.drop(self.aspp(features.high)), self.reduce(features.low)
        # CUDA's autocast upsamples in float32.
        return self.decode(upsample(x, low.shape[2:]).to(low.dtype), low)

    def decode(self, x: Tensor, low: Tensor) -> Tensor:
        """Joins two maps of one size, and classifies them. A cell sees two cells to each side."""
        x = torch.cat([x, low], dim=1)
        for separable in self.decoder:
            x = separable(x)
        return self.classify(x)
