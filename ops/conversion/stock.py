"""Turns a hand-placed ABN layer into one that runs, and unpickles, without leanseg.

No class in torch.nn has BatchNorm's state-dict keys, an activation and a second argument. So the
layer becomes the base class of torch's norms, with a `forward` put together from stock callables.
It is no BatchNorm2d, or tools that replace or fold BatchNorms would drop its activation.
"""

import operator
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import fx, nn

from leanseg.ops.modules import ABN, ABNSync, InPlaceABNSync
from leanseg.ops.runtime.torch_private import CHANNEL_CHECK, RANK_CHECK, BatchNorm, NormBase

_OWN_ATTRIBUTES = ("budget", "exact_zeros", "inplace", "group")


def _add_and_activate(activation: str, param: float) -> fx.GraphModule:
    """activation(norm(x) + residual), in a form that pickles as its own code."""
    graph = fx.Graph()
    norm, defaults, x = (graph.placeholder(name) for name in ("norm", "defaults", "x"))
    residual = graph.placeholder("residual", default_value=None)
    z = graph.call_method("__call__", (norm, x))
    # A graph cannot branch, so {None: 0}.get stands in for `0 if residual is None else residual`.
    term = graph.call_method("get", (defaults, residual, residual))
    z = graph.call_function(operator.add, (z, term))
    if activation == "relu":
        z = graph.call_function(F.relu, (z, True))
    elif activation != "identity":
        z = graph.call_function(getattr(F, activation), (z, param, True))
    graph.output(z)
    return fx.GraphModule(nn.Module(), graph, "AddAndActivate")


def make_stock(layer: ABN) -> None:
    """In place, so that the parameters, the hooks and every reference to the layer stay."""
    state, description = vars(layer), layer.extra_repr()
    normalise: Callable[..., torch.Tensor] = BatchNorm.forward
    if isinstance(layer, ABNSync | InPlaceABNSync):
        normalise = nn.SyncBatchNorm.forward
        state["process_group"] = layer.group
        state[CHANNEL_CHECK] = torch.is_tensor
    tail = _add_and_activate(layer.activation, layer.activation_param)
    state["forward"] = partial(tail.forward, partial(normalise, layer), {None: 0})
    state[RANK_CHECK] = torch.is_tensor  # a picklable no-op: any number of dimensions is fine
    state["extra_repr"] = partial(str, description)
    for name in _OWN_ATTRIBUTES:
        state.pop(name, None)
    layer.__class__ = NormBase  # type: ignore[assignment]
