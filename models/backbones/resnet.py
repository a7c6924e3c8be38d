"""ResNet, ResNeXt and wide ResNet, with the state-dict keys of torchvision and timm."""

from collections import OrderedDict
from typing import Any, cast

from torch import Tensor, nn

from leanseg.choices import DESIGNS, Design
from leanseg.models.backbones.base import Backbone, Channels, Features, max_pool, stage_geometry
from leanseg.models.layers import Conv, Norms
from leanseg.ops.modules import ABN


class Block(nn.Module):
    """A basic block or a bottleneck. Its last norm adds the shortcut before it activates."""

    def __init__(self, convs: list[Conv], norms: Norms) -> None:
        super().__init__()
        self.depth = len(convs)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norms(conv.out_channels))
        inputs, outputs = convs[0].in_channels, convs[-1].out_channels
        stride = max(conv.stride[0] for conv in convs)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            projection = Conv(inputs, outputs, 1, stride=stride)
            self.downsample = nn.Sequential(projection, norms(outputs, activated=False))

    def layer(self, number: int) -> tuple[Conv, ABN]:
        return getattr(self, f"conv{number}"), getattr(self, f"bn{number}")

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth):
            conv, norm = self.layer(number)
            y = conv(y)  # apart from the norm, so that its input is freed first
            y = norm(y)
        if self.downsample is not None:  # made late, so that backward is done with it early
            x = self.downsample(x)
        conv, norm = self.layer(self.depth)
        y = conv(y)
        return cast(Tensor, norm(y, x))


class ResNet(Backbone):
    def __init__(self, design: Design, *, output_stride: int, bands: int, norms: Norms) -> None:
        super().__init__()
        self.conv1 = _deep_stem(bands, norms) if design.deep_stem else Conv(bands, 64, 7, stride=2)
        self.first_conv = "conv1.0.weight" if design.deep_stem else "conv1.weight"
        self.bn1 = norms(64)
        self.maxpool = max_pool()

        inputs, earlier_dilation, stages, outputs = 64, 1, [], []
        for stage, (stride, dilation) in enumerate(stage_geometry(output_stride)):
            blocks = nn.Sequential()
            for _ in range(design.depths[stage]):
                # The convolution that has lost its stride still reads the earlier stage's grid.
                convs = _branch(design, stage, inputs, stride, earlier_dilation, dilation)
                blocks.append(Block(convs, norms))
                inputs, stride, earlier_dilation = convs[-1].out_channels, 1, dilation
            stages.append(blocks)
            outputs.append(inputs)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.channels = Channels(outputs[0], outputs[2], outputs[3])
        self.initialise()

    def forward(self, images: Tensor) -> Features:
        low = self.layer1(self.maxpool(self.bn1(self.conv1(images))))
        middle = self.layer3(self.layer2(low))
        return Features(low, middle, self.layer4(middle))


def resnet(name: str, **options: Any) -> ResNet:
    return ResNet(DESIGNS[name], **options)


def _deep_stem(bands: int, norms: Norms) -> nn.Module:
    layers = {  # the gaps in the numbers are timm's activations
        "0": Conv(bands, 32, 3, stride=2),
        "1": norms(32),
        "3": Conv(32, 32, 3),
        "4": norms(32),
        "6": Conv(32, 64, 3),
    }
    return nn.Sequential(OrderedDict(layers))


def _branch(
    design: Design, stage: int, inputs: int, stride: int, first_dilation: int, dilation: int
) -> list[Conv]:
    if design.width is None:
        width = 64 << stage
        return [
            Conv(inputs, width, 3, stride=stride, dilation=first_dilation),
            Conv(width, width, 3, dilation=dilation),
        ]
    width = design.width << stage
    return [
        Conv(inputs, width, 1),
        Conv(width, width, 3, stride=stride, dilation=first_dilation, groups=design.groups),
        Conv(width, 256 << stage, 1),
    ]
