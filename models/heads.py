"""The heads: features in, low-resolution logits out."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbone import Features
from leanseg.models.layers import Conv, ConvNorm, Norms
from leanseg.models.runner import PLAIN, Runner
from leanseg.ops.abn.exchange import group_to_join
from leanseg.ops.modules import ABN
from leanseg.ops.upsample import upsample

LOW_LEVEL_CHANNELS = 48


class Head(nn.Module):
    classifier: Conv
    peak: float  # roughly what its backward needs, in values for each pixel of the image

    def add_classifier(self, channels: int, classes: int) -> None:
        self.classifier = Conv(channels, classes, 1, bias=True)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(cast(Tensor, self.classifier.bias))


def atrous_convs(inputs: int, channels: int, output_stride: int) -> list[Conv]:
    rates = (rate * 16 // output_stride for rate in (6, 12, 18))
    return [Conv(inputs, channels, 1), *(Conv(inputs, channels, 3, dilation=r) for r in rates)]


def normalise_pooled(conv: Conv, norm: ABN, pooled: Tensor, run: Runner) -> Tensor:
    """One pooled image is one value a channel, which has no variance: use the running one."""
    if not (norm.training and pooled.shape[0] == 1) or _spans_ranks(norm):
        return run.conv_norm(conv, norm, pooled)
    norm.training = False
    try:
        return run.conv_norm(conv, norm, pooled)
    finally:
        norm.training = True


def _spans_ranks(norm: ABN) -> bool:
    name = "group" if isinstance(norm, ABN) else "process_group"  # `revert` gives it torch's name
    return hasattr(norm, name) and group_to_join(getattr(norm, name)) is not None


class ASPP(nn.Module):
    def __init__(self, inputs: int, channels: int, output_stride: int, norms: Norms) -> None:
        super().__init__()
        convs = atrous_convs(inputs, channels, output_stride)
        self.branches = nn.ModuleList(ConvNorm(conv, norms) for conv in convs)
        self.pooling = ConvNorm(Conv(inputs, channels, 1), norms)
        self.project = ConvNorm(Conv(5 * channels, channels, 1), norms)
        self.peak = (2 * inputs + 10 * channels) / output_stride**2

    def forward(self, x: Tensor, run: Runner = PLAIN) -> Tensor:
        # Pooling comes first, and so last in backward: x's gradient takes the layout of the first
        # term in its sum, and only the convolutions' terms are channels_last.
        pooled = normalise_pooled(self.pooling.conv, self.pooling.bn, run.global_average(x), run)
        branches = cast(list[ConvNorm], self.branches)
        maps = [run.conv_norm(branch.conv, branch.bn, x) for branch in branches]
        return run.conv_norm(self.project.conv, self.project.bn, run.call(_join, pooled, *maps))


def _join(pooled: Tensor, *maps: Tensor) -> Tensor:
    # cat gives channels_last only if every part has it.
    spread = pooled.expand_as(maps[0]).contiguous(memory_format=torch.channels_last)
    return torch.cat([*maps, spread], dim=1)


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

    upsamples_in_float32 = False  # CUDA's autocast does so anyway; its memory estimate sets this

    def __init__(
        self, aspp: ASPP, *, low: int, channels: int, classes: int, dropout: float, norms: Norms
    ) -> None:
        super().__init__()
        self.aspp, self.dropout = aspp, dropout
        self.reduce = ConvNorm(Conv(low, LOW_LEVEL_CHANNELS, 1), norms)
        joined = channels + LOW_LEVEL_CHANNELS
        self.decoder = nn.ModuleList(
            Separable(inputs, channels, norms) for inputs in (joined, channels)
        )
        self.add_classifier(channels, classes)
        self.peak = max(aspp.peak, 4 * joined / 4**2)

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


class MapillaryHead(Head):
    """The paper's DeepLabV3 head, with its checkpoint's keys."""

    def __init__(
        self,
        inputs: int,
        *,
        channels: int,
        classes: int,
        output_stride: int,
        pooling_size: int,
        norms: Norms,
    ) -> None:
        super().__init__()
        self.pooling_size = pooling_size
        self.map_convs = nn.ModuleList(atrous_convs(inputs, channels, output_stride))
        self.map_bn = norms(4 * channels)
        self.red_conv = Conv(4 * channels, channels, 1)
        self.global_pooling_conv = Conv(inputs, channels, 1)
        self.global_pooling_bn = norms(channels)
        self.pool_red_conv = Conv(channels, channels, 1)
        self.red_bn = norms(channels)
        self.add_classifier(channels, classes)
        self.peak = (2 * inputs + 8 * channels) / output_stride**2

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = features.high
        conv, norm = self.global_pooling_conv, self.global_pooling_bn
        if self.training or not self.pooling_size:
            context = normalise_pooled(conv, norm, run.global_average(x), run)
        else:  # a 1×1 convolution commutes with the average, and leaves it far fewer channels
            context = norm(sliding_average(run.conv(conv, x), self.pooling_size))
        maps = torch.cat([run.conv(conv, x) for conv in cast(list[Conv], self.map_convs)], dim=1)
        maps = run.norm(self.map_bn, maps)
        x = run.conv_add(self.red_conv, maps, run.conv(self.pool_red_conv, context), "held")
        return run.conv(self.classifier, run.norm(self.red_bn, x))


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


class AuxiliaryHead(Head):
    """As torchvision's: a 3×3 convolution, dropout, and a classifier, on the middle features."""

    def __init__(self, inputs: int, *, classes: int, dropout: float, norms: Norms) -> None:
        super().__init__()
        self.dropout = dropout
        self.refine = ConvNorm(Conv(inputs, inputs // 4, 3), norms)
        self.add_classifier(inputs // 4, classes)

    def forward(self, features: Features, run: Runner = PLAIN) -> Tensor:
        x = run.conv_norm(self.refine.conv, self.refine.bn, features.middle)
        return run.conv(self.classifier, run.dropout(x, self.dropout, self.training))
