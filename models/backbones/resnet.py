"""ResNet, ResNeXt and wide ResNet, with the state-dict keys of torchvision and timm."""

from typing import Any, cast

from torch import Tensor, nn

from leanseg.choices import DESIGNS, Design
from leanseg.models.backbones.base import (
    Backbone,
    BackboneStep,
    Tap,
    stage_geometry,
    zeros_for_groups,
)
from leanseg.models.layers import Conv, Norms, saves_input
from leanseg.models.recompute.plan import TensorSizes
from leanseg.models.recompute.runner import PLAIN, Runner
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
        stride, narrow = 1, 0.0
        for conv in convs[:-1]:
            stride *= conv.stride[0]
            narrow += conv.out_channels / stride**2
        self.downsample = None
        if stride != 1 or inputs != outputs:
            projection = Conv(inputs, outputs, 1, stride=stride)
            self.downsample = nn.ModuleList([projection, norms(outputs, activated=False)])
        output = outputs / stride**2
        wide = output * ((self.downsample is not None) + saves_input(self.layer(1)[1]))
        # Three gradients at the last norm; two of the input where the shortcut's joins.
        self.footprint = TensorSizes(stride, narrow, wide, output, max(3 * output, 2 * inputs))

    def layer(self, number: int) -> tuple[Conv, ABN]:
        return getattr(self, f"conv{number}"), getattr(self, f"bn{number}")

    def forward(self, x: Tensor, run: Runner = PLAIN) -> Tensor:
        y = x
        for number in range(1, self.depth):
            y = run.conv_norm(*self.layer(number), y, "narrow")
            y = zeros_for_groups(y, self.layer(number)[1], self.layer(number + 1)[0], run)
        if self.downsample is not None:  # made late, so that backward is done with it early
            conv, norm = self.downsample
            x = run.conv_norm(cast(Conv, conv), cast(ABN, norm), x, "shortcut")
        return run.conv_norm(*self.layer(self.depth), y, "output", residual=x)


class ResNet(Backbone):
    def __init__(self, design: Design, *, output_stride: int, bands: int, norms: Norms) -> None:
        super().__init__()
        self.conv1: Conv | nn.ModuleDict
        if design.deep_stem:  # the gaps in the numbers are timm's activations
            self.conv1 = nn.ModuleDict(
                {
                    "0": Conv(bands, 32, 3, stride=2),
                    "1": norms(32),
                    "3": Conv(32, 32, 3),
                    "4": norms(32),
                    "6": Conv(32, 64, 3),
                }
            )
        else:
            self.conv1 = Conv(bands, 64, 7, stride=2)
        self.first_conv = "conv1.0.weight" if design.deep_stem else "conv1.weight"
        self.bn1 = norms(64)

        inputs, earlier_dilation, position, taps = 64, 1, 0, []
        for stage, (stride, dilation) in enumerate(stage_geometry(output_stride)):
            blocks = nn.ModuleList()
            for _ in range(design.depths[stage]):
                # The convolution that has lost its stride still reads the earlier stage's grid.
                convs = _branch(design, stage, inputs, stride, earlier_dilation, dilation)
                blocks.append(Block(convs, norms))
                inputs, stride, earlier_dilation = convs[-1].out_channels, 1, dilation
            self.add_module(f"layer{stage + 1}", blocks)
            position += len(blocks)
            taps.append(Tap(position, inputs))
        self.low, _, self.middle, self.high = taps
        self.initialise()

    def steps(self) -> list[BackboneStep]:
        copies = 1 + saves_input(self.bn1)
        narrow = 0 if isinstance(self.conv1, Conv) else 2 * 32 / 4
        stem = TensorSizes(4, narrow, wide=copies * 64 / 4, output=64 / 16, work=2 * 64 / 4)
        blocks = [block for stage in range(1, 5) for block in getattr(self, f"layer{stage}")]
        return [
            BackboneStep(self.stem, stem),
            *(BackboneStep(block, block.footprint) for block in blocks),
        ]

    def stem(self, x: Tensor, run: Runner) -> Tensor:
        conv = self.conv1
        if not isinstance(conv, Conv):
            x = run.conv_norm(cast(Conv, conv["0"]), cast(ABN, conv["1"]), x, "narrow")
            x = run.conv_norm(cast(Conv, conv["3"]), cast(ABN, conv["4"]), x, "narrow")
            conv = cast(Conv, conv["6"])
        return run.max_pool(run.conv_norm(conv, self.bn1, x, "wide"))


def resnet(name: str, **options: Any) -> ResNet:
    return ResNet(DESIGNS[name], **options)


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
