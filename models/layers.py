"""The convolutions and norms that networks are made of, and the `bn` choice for other networks."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import nn

from leanseg.ops.conversion.model import apply_conversion, synchronise_norms, undo_conversion
from leanseg.ops.modules import ABN, ABNSync, InPlaceABN, InPlaceABNSync

_STANDARD: dict[type, type[ABN]] = {InPlaceABN: ABN, InPlaceABNSync: ABNSync}


class Conv(nn.Conv2d):
    """A convolution padded to keep the size. It has no bias unless asked, as a norm follows."""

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


def apply_norm(network: nn.Module, layer: type[ABN]) -> None:
    """Makes the network's batch norms work as `layer` does. Their activations stay their own."""
    undo_conversion(network)
    if issubclass(layer, ABNSync | InPlaceABNSync):
        synchronise_norms(network)
    if issubclass(layer, InPlaceABN):
        apply_conversion(network)
        return
    for module in network.modules():  # or the twin would not be standard
        module.__class__ = _STANDARD.get(type(module), type(module))
