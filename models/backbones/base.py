"""What the backbones share: each is a chain of steps, and the heads read three of its outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from leanseg.models.layers import Conv
from leanseg.models.recompute.plan import TensorSizes
from leanseg.models.recompute.runner import PLAIN, Runner
from leanseg.ops.modules import ABN, InPlaceABN


class BackboneStep(NamedTuple):
    run: Callable[[Tensor, Runner], Tensor]
    footprint: TensorSizes


class Features(NamedTuple):
    low: Tensor  # at stride 4, for the V3+ decoder
    middle: Tensor  # the stage before the last, for the auxiliary head
    high: Tensor


class Tap(NamedTuple):
    position: int  # of the step whose output this is
    channels: int


class Backbone(nn.Module):
    low: Tap
    middle: Tap
    high: Tap
    stride: int | None = None  # of the last map, if that need not be the spec's output stride
    low_stride = 4
    first_conv = ""  # the key of the weight that reads the image, if other bands may adapt it

    def steps(self) -> list[BackboneStep]:
        raise NotImplementedError

    def forward(self, x: Tensor, runners: Sequence[Runner] | None = None) -> Features:
        outputs = []
        for position, step in enumerate(self.steps()):
            x = step.run(x, PLAIN if runners is None else runners[position].enter())
            if position in (self.low.position, self.middle.position):
                outputs.append(x)
        return Features(outputs[0], outputs[1], x)

    def initialise(self) -> None:
        # Every γ starts at 1. At 0, as in timm, the in-place norm would have to keep its input.
        for module in self.modules():
            if isinstance(module, Conv):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def zeros_for_groups(y: Tensor, norm: ABN, reader: Conv, run: Runner) -> Tensor:
    """`norm`'s output y, with true zeros if a grouped convolution is to read it in float16.

    A group is a few channels, which may all be dead. In float16 the next norm cannot tell their
    tiny negatives from real values, and magnifies them. A lean model rebuilds this copy in
    backward, where `exact_zeros` would hold one.
    """
    if reader.groups == 1 or y.dtype != torch.float16 or not isinstance(norm, InPlaceABN):
        return y
    slope = {"relu": 0, "identity": 1}.get(norm.activation, norm.activation_param)
    return run.call(torch.relu, y) if norm.training and slope == 0 else y


def stage_geometry(output_stride: int) -> list[tuple[int, int]]:
    """Stride and dilation of a ResNet's four stages. A dilated stage loses its stride."""
    return [(1, 1), (2, 1), *([(1, 2), (1, 4)] if output_stride == 8 else [(2, 1), (1, 2)])]
