"""The two layers that every network here is made of."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import nn

from leanseg.ops.modules import ABN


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


@dataclass(frozen=True)
class Norms:
    """Makes a network's norms, each with its activation."""

    layer: type[ABN]
    activation: str = "relu"
    activation_param: float = 0.01

    def __call__(self, channels: int, *, activated: bool = True) -> ABN:
        return self.layer(
            channels,
            activation=self.activation if activated else "identity",
            activation_param=self.activation_param,
        )


class ConvNorm(nn.Sequential):
    conv: Conv
    bn: ABN

    def __init__(self, conv: Conv, norms: Norms) -> None:
        super().__init__(OrderedDict(conv=conv, bn=norms(conv.out_channels)))
