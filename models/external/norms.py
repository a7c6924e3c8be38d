"""The `bn` choice, for a network whose norms are PyTorch's."""

from torch import nn

from leanseg.ops.conversion.model import apply_conversion, synchronise_norms, undo_conversion
from leanseg.ops.modules import ABN, ABNSync, InPlaceABN, InPlaceABNSync

_STANDARD: dict[type, type[ABN]] = {InPlaceABN: ABN, InPlaceABNSync: ABNSync}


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
