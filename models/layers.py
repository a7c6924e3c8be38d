"""The two layers that every network here is made of."""

from dataclasses import dataclass

from torch import Tensor, nn

from leanseg.ops.modules import ABN, InPlaceABN
from leanseg.ops.recompute.atrous import atrous_conv, is_worthwhile
from leanseg.ops.runtime.torch_private import convolve


class Conv(nn.Conv2d):
    """Keeps the size, but for the stride. It has no bias unless asked: a norm follows."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> None:
        padding = dilation * (size // 2)
        super().__init__(inputs, outputs, size, stride, padding, dilation, groups, bias)
        self.atrous = size == 3 and is_worthwhile(dilation) and stride == groups == 1 and not bias

    def forward(self, input: Tensor, lean_weight: Tensor | None = None) -> Tensor:
        """A lean model passes the weight itself, so that it can track autocast's copy."""
        on_cpu = input.is_cpu or input.is_meta  # meta stands in for a CPU
        if lean_weight is not None and self.atrous and on_cpu:
            return atrous_conv(input, lean_weight, self.dilation[0])
        weight = self.weight if lean_weight is None else lean_weight
        return convolve(self, input, weight, self.bias)


@dataclass(frozen=True)
class Norms:
    """Makes a network's norms, each with its activation."""

    layer: type[ABN]
    activation: str = "relu"
    activation_param: float = 0.01

    def __call__(self, channels: int, *, activated: bool = True, inplace: bool = True) -> ABN:
        return self.layer(
            channels,
            activation=self.activation if activated else "identity",
            activation_param=self.activation_param,
            inplace=inplace,
        )


def saves_input(norm: ABN) -> bool:
    return not isinstance(norm, InPlaceABN)


class ConvNorm(nn.Module):
    """Names a convolution and its norm. `Runner.conv_norm` runs them."""

    def __init__(self, conv: Conv, norms: Norms) -> None:
        super().__init__()
        self.conv = conv
        self.bn = norms(conv.out_channels)
