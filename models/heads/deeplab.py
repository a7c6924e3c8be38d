"""The heads of DeepLabV3 and DeepLabV3+."""

import torch
from torch import Tensor, nn

from leanseg.models.backbones.base import Backbone, Features
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.base import Head
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.recompute.runner import PLAIN, Runner
from leanseg.models.spec import ModelSpec
from leanseg.ops.upsample import upsample

LOW_LEVEL_CHANNELS = 48


class DeepLabV3(Head):
    """As torchvision's: ASPP, dropout, a 3×3 convolution, and the classifier."""

    def __init__(
        self, aspp: ASPP, *, channels: int, classes: int, dropout: float, norms: Norms
    ) -> None:
        super().__init__()
        self.aspp, self.dropout, self.peak = aspp, dropout, aspp.peak
        self.refine = ConvNorm(Conv(channels, channels, 3), norms)
        self.add_classifier(channels, classes)

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = run.dropout(self.aspp(features.high, run), self.dropout, self.training)
        return run.conv(self.classifier, run.conv_norm(self.refine.conv, self.refine.bn, x))


class Separable(nn.Module):
    """No norm follows the depthwise convolution: see the float16 caveat of the in-place ReLU."""

    def __init__(self, inputs: int, outputs: int, norms: Norms) -> None:
        super().__init__()
        self.depthwise = Conv(inputs, inputs, 3, groups=inputs)
        self.pointwise = Conv(inputs, outputs, 1)
        self.bn = norms(outputs)

    def forward(self, x: Tensor, run: Runner = PLAIN) -> Tensor:
        return run.conv_norm(self.pointwise, self.bn, run.conv(self.depthwise, x, "cheap"))


class DeepLabV3Plus(Head):
    """ASPP, then a decoder at stride 4 with two separable convolutions."""

    reads_low = True

    def __init__(
        self,
        aspp: ASPP,
        *,
        low: int,
        channels: int,
        classes: int,
        dropout: float,
        norms: Norms,
        low_stride: int = 4,
    ) -> None:
        super().__init__()
        self.aspp, self.dropout = aspp, dropout
        self.reduce = ConvNorm(Conv(low, LOW_LEVEL_CHANNELS, 1), norms)
        joined = channels + LOW_LEVEL_CHANNELS
        self.decoder = nn.ModuleList(
            Separable(inputs, channels, norms) for inputs in (joined, channels)
        )
        self.add_classifier(channels, classes)
        self.peak = max(aspp.peak, 4 * joined / low_stride**2)

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = run.dropout(self.aspp(features.high, run), self.dropout, self.training)
        low = run.conv_norm(self.reduce.conv, self.reduce.bn, features.low)
        x = run.call(self._upsample_and_join, x, low)
        for layer in self.decoder:
            x = layer(x, run)
        return run.conv(self.classifier, x)

    def _upsample_and_join(self, x: Tensor, low: Tensor) -> Tensor:
        x = upsample(x.float() if self.upsamples_in_float32 else x, low.shape[2:])
        return torch.cat([x.to(low.dtype), low], dim=1)


def deeplab(spec: ModelSpec, backbone: Backbone, norms: Norms) -> Head:
    channels, classes = spec.head_channels, spec.classes
    aspp = ASPP(backbone.high.channels, channels, backbone.stride or spec.output_stride, norms)
    return DeepLabV3(aspp, channels=channels, classes=classes, dropout=spec.dropout, norms=norms)


def deeplab_plus(spec: ModelSpec, backbone: Backbone, norms: Norms) -> Head:
    channels, classes, low = spec.head_channels, spec.classes, backbone.low.channels
    aspp = ASPP(backbone.high.channels, channels, backbone.stride or spec.output_stride, norms)
    return DeepLabV3Plus(
        aspp,
        low=low,
        channels=channels,
        classes=classes,
        dropout=spec.dropout,
        norms=norms,
        low_stride=backbone.low_stride,
    )
