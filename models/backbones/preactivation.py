"""The paper's backbones, WideResNet-38 A2 and pre-activation ResNeXt, with the authors' keys."""

from typing import Any, cast

from torch import Tensor, nn

from leanseg.choices import RESNEXT_DEPTHS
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


class PreactivationBlock(nn.Module):
    """Two widths make a basic block, and three a bottleneck.

    The shortcut reads the block's input, so the first norm writes to a new tensor. That costs no
    kept copy: the in-place norm saves only its output and the sum saves nothing, so the input is
    freed as soon as it has been added.
    """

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
        self.depth, self.dropout = len(widths), dropout
        self.bn1 = norms(inputs, inplace=False)
        if self.depth == 2:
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
            self.convs[f"conv{number}"] = conv
        self.proj_conv = None
        if stride != 1 or inputs != widths[-1]:
            self.proj_conv = Conv(inputs, widths[-1], 1, stride=stride)
        narrow, output = sum(widths[:-1]) / stride**2, widths[-1] / stride**2
        # The activated input and two gradients of its size. The output's gradient takes its place.
        self.footprint = TensorSizes(stride, narrow, 0, output, max(3 * inputs, narrow))

    def forward(self, x: Tensor, run: Runner = PLAIN) -> Tensor:
        y = run.norm(self.bn1, x)
        if self.proj_conv is not None:
            x = run.conv(self.proj_conv, y, "passing")
        for number in range(1, self.depth):
            conv, reader = (cast(Conv, self.convs[f"conv{n}"]) for n in (number, number + 1))
            norm = cast(ABN, self.convs[f"bn{number + 1}"])
            y = zeros_for_groups(run.conv_norm(conv, norm, y, "narrow"), norm, reader, run)
        y = run.dropout(y, self.dropout, self.training, channels=True)
        return run.conv_add(cast(Conv, self.convs[f"conv{self.depth}"]), y, x, "output")


class _PreactivationNetwork(Backbone):
    first_conv = "mod1.conv1.weight"
    bn_out: ABN

    def add_stage(self, number: int, blocks: list[PreactivationBlock]) -> None:
        named = {f"block{index}": block for index, block in enumerate(blocks, 1)}
        self.add_module(f"mod{number}", nn.ModuleDict(named))

    def stage_steps(self, *numbers: int) -> list[BackboneStep]:
        blocks = [block for number in numbers for block in getattr(self, f"mod{number}").values()]
        return [BackboneStep(block, block.footprint) for block in blocks]

    def last_step(self) -> BackboneStep:
        channels = self.bn_out.num_features
        return BackboneStep(self.finish, TensorSizes(1, 0, 0, channels, work=2 * channels))

    def finish(self, x: Tensor, run: Runner) -> Tensor:
        return run.norm(self.bn_out, x, "output")


class WideResNet38(_PreactivationNetwork):
    def __init__(self, *, output_stride: int, bands: int, norms: Norms) -> None:
        super().__init__()
        self.mod1 = nn.ModuleDict({"conv1": Conv(bands, 64, 3)})
        _, _, (mod5_stride, mod5_dilation), (_, last_dilation) = stage_geometry(output_stride)
        stages = [  # blocks, widths, stride, dilation, dropout
            (3, (128, 128), 1, 1, 0.0),
            (3, (256, 256), 1, 1, 0.0),
            (6, (512, 512), 2, 1, 0.0),
            (3, (512, 1024), mod5_stride, mod5_dilation, 0.0),
            (1, (512, 1024, 2048), 1, last_dilation, 0.3),
            (1, (1024, 2048, 4096), 1, last_dilation, 0.5),
        ]
        inputs = 64
        for number, (depth, widths, stride, dilation, dropout) in enumerate(stages, 2):
            blocks = []
            for _ in range(depth):
                blocks.append(
                    PreactivationBlock(
                        inputs, widths, norms, stride=stride, dilation=dilation, dropout=dropout
                    )
                )
                inputs, stride = widths[-1], 1
            self.add_stage(number, blocks)
        self.bn_out = norms(inputs, inplace=False)
        self.low, self.middle, self.high = Tap(7, 256), Tap(17, 2048), Tap(19, 4096)
        self.initialise()

    def steps(self) -> list[BackboneStep]:
        return [
            BackboneStep(self.stem, TensorSizes(2, 0, 0, 64 / 4, work=2 * 64)),
            *self.stage_steps(2),
            BackboneStep(self.pool, TensorSizes(2, 0, 0, 128 / 4, work=2 * 128)),
            *self.stage_steps(3, 4, 5, 6, 7),
            self.last_step(),
        ]

    def stem(self, x: Tensor, run: Runner) -> Tensor:
        return run.max_pool(run.conv(cast(Conv, self.mod1["conv1"]), x, "passing"))

    def pool(self, x: Tensor, run: Runner) -> Tensor:
        return run.max_pool(x)


class PreactivationResNeXt(_PreactivationNetwork):
    def __init__(
        self, depths: tuple[int, ...], *, output_stride: int, bands: int, norms: Norms
    ) -> None:
        super().__init__()
        self.mod1 = nn.ModuleDict(
            {
                "conv1": Conv(bands, 64, 3, stride=2),
                "bn1": norms(64),
                "conv2": Conv(64, 64, 3),
                "bn2": norms(64),
                "conv3": Conv(64, 64, 3),
            }
        )
        inputs, position, taps = 64, 0, []
        for stage, (stride, dilation) in enumerate(stage_geometry(output_stride)):
            widths, blocks = (128 << stage, 128 << stage, 256 << stage), []
            for _ in range(depths[stage]):
                blocks.append(
                    PreactivationBlock(
                        inputs, widths, norms, stride=stride, dilation=dilation, groups=64
                    )
                )
                inputs, stride = widths[-1], 1
            self.add_stage(stage + 2, blocks)
            position += len(blocks)
            taps.append(Tap(position, inputs))
        self.bn_out = norms(inputs, inplace=False)
        self.low, self.middle, self.high = taps[0], taps[2], Tap(position + 1, inputs)
        self.initialise()

    def steps(self) -> list[BackboneStep]:
        work = (2 + saves_input(self.bn_out)) * 64 / 4
        stem = TensorSizes(4, narrow=2 * 64 / 4, wide=0, output=64 / 16, work=work)
        return [BackboneStep(self.stem, stem), *self.stage_steps(2, 3, 4, 5), self.last_step()]

    def stem(self, x: Tensor, run: Runner) -> Tensor:
        for number in (1, 2):
            conv, norm = self.mod1[f"conv{number}"], self.mod1[f"bn{number}"]
            x = run.conv_norm(cast(Conv, conv), cast(ABN, norm), x, "narrow")
        return run.max_pool(run.conv(cast(Conv, self.mod1["conv3"]), x, "passing"))


def resnext(name: str, **options: Any) -> PreactivationResNeXt:
    return PreactivationResNeXt(RESNEXT_DEPTHS[name], **options)
