"""The paper's backbones, WideResNet-38 A2 and pre-activation ResNeXt, with the authors' keys."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from leanseg.choices import RESNEXT_DEPTHS
from leanseg.models.backbones.base import Backbone, Channels, Features, max_pool, stage_geometry
from leanseg.models.layers import Conv, Norms


class PreactivationBlock(nn.Module):
    """A residual block with its norms first: basic with two widths, a bottleneck with three."""

    def __init__(
        self,
        inputs: int,
        widths: tuple[int, ...],
        norms: Norms,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.bn1 = norms(inputs)
        if len(widths) == 2:
            convs = [
                Conv(inputs, widths[0], 3, stride=stride, dilation=dilation),
                Conv(widths[0], widths[1], 3, dilation=dilation),
            ]
        else:
            convs = [
                Conv(inputs, widths[0], 1, stride=stride),
                Conv(widths[0], widths[1], 3, dilation=dilation, groups=groups),
                Conv(widths[1], widths[2], 1),
            ]
        self.convs = nn.ModuleDict({"conv1": convs[0]})
        for number, conv in enumerate(convs[1:], 2):
            self.convs[f"bn{number}"] = norms(conv.in_channels)
            if dropout and conv is convs[-1]:
                self.convs["dropout"] = nn.Dropout2d(dropout)
            self.convs[f"conv{number}"] = conv
        self.proj_conv = None
        if stride != 1 or inputs != widths[-1]:
            self.proj_conv = Conv(inputs, widths[-1], 1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn1(x)
        if self.proj_conv is not None:
            x = self.proj_conv(y)
        for layer in self.convs.values():  # a Sequential would hold its input to the end
            y = layer(y)
        return y.add_(x)


def _stage(
    depth: int, inputs: int, widths: tuple[int, ...], norms: Norms, stride: int, **options: Any
) -> nn.Sequential:
    """A run of blocks, of which only the first has the stride."""
    blocks = nn.Sequential()
    for number in range(1, depth + 1):
        block = PreactivationBlock(inputs, widths, norms, stride=stride, **options)
        blocks.add_module(f"block{number}", block)
        inputs, stride = widths[-1], 1
    return blocks


class WideResNet38(Backbone):
    first_conv = "mod1.conv1.weight"

    def __init__(self, *, output_stride: int, bands: int, norms: Norms) -> None:
        super().__init__()
        self.mod1 = nn.Sequential(OrderedDict(conv1=Conv(bands, 64, 3), pool=max_pool()))
        self.stride = min(output_stride, 16)  # no later stage can halve the map
        _, _, (mod5_stride, mod5_dilation), (_, last_dilation) = stage_geometry(self.stride)
        designs = [  # blocks, widths, stride, dilation, dropout
            (3, (128, 128), 1, 1, 0.0),
            (3, (256, 256), 1, 1, 0.0),
            (6, (512, 512), 2, 1, 0.0),
            (3, (512, 1024), mod5_stride, mod5_dilation, 0.0),
            (1, (512, 1024, 2048), 1, last_dilation, 0.3),
            (1, (1024, 2048, 4096), 1, last_dilation, 0.5),
        ]
        inputs, stages = 64, []
        for depth, widths, stride, dilation, dropout in designs:
            stage = _stage(depth, inputs, widths, norms, stride, dilation=dilation, dropout=dropout)
            stages.append(stage)
            inputs = widths[-1]
        self.mod2, self.pool = stages[0], max_pool()
        self.mod3, self.mod4, self.mod5, self.mod6, self.mod7 = stages[1:]
        self.bn_out = norms(inputs)
        self.channels = Channels(256, 2048, 4096)
        self.initialise()

    def forward(self, images: Tensor) -> Features:
        low = self.mod3(self.pool(self.mod2(self.mod1(images))))
        middle = self.mod6(self.mod5(self.mod4(low)))
        return Features(low, middle, self.bn_out(self.mod7(middle)))


class PreactivationResNeXt(Backbone):
    first_conv = "mod1.conv1.weight"

    def __init__(
        self, depths: tuple[int, ...], *, output_stride: int, bands: int, norms: Norms
    ) -> None:
        super().__init__()
        self.mod1 = nn.Sequential(
            OrderedDict(
                conv1=Conv(bands, 64, 3, stride=2),
                bn1=norms(64),
                conv2=Conv(64, 64, 3),
                bn2=norms(64),
                conv3=Conv(64, 64, 3),
                pool=max_pool(),
            )
        )
        inputs, stages = 64, []
        for stage, (stride, dilation) in enumerate(stage_geometry(output_stride)):
            depth, widths = depths[stage], (128 << stage, 128 << stage, 256 << stage)
            stages.append(
                _stage(depth, inputs, widths, norms, stride, dilation=dilation, groups=64)
            )
            inputs = widths[-1]
        self.mod2, self.mod3, self.mod4, self.mod5 = stages
        self.bn_out = norms(inputs)
        self.channels = Channels(256, 1024, 2048)
        self.initialise()

    def forward(self, images: Tensor) -> Features:
        low = self.mod2(self.mod1(images))
        middle = self.mod4(self.mod3(low))
        return Features(low, middle, self.bn_out(self.mod5(middle)))


def resnext(name: str, **options: Any) -> PreactivationResNeXt:
    return PreactivationResNeXt(RESNEXT_DEPTHS[name], **options)
