"""The in-place layer as a function, for modules that hold their own weights and statistics."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanseg.ops.abn.activation import activate_, check_activation
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.exchange import Group, group_to_join
from leanseg.ops.abn.standard import standard_batch_norm
from leanseg.ops.arguments import activation_name
from leanseg.ops.modules import InPlaceABN, is_exporting
from leanseg.ops.runtime.torch_private import outside_graph

# A layer without tensors for each caller, so that a GPU need not be asked for its budget each time.
_layers = WeakIdKeyDictionary()


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
) -> Tensor:
    """`InPlaceABN` on the given tensors. Use the result: x may or may not be overwritten.

    It scales by `weight`, as BatchNorm does. For mapillary/inplace_abn's scale, pass
    `weight.abs() + eps`.
    """
    norm = _norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return _run(x, norm, activation, activation_param, None)


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: Group | None = None,
) -> Tensor:
    """`inplace_abn` whose statistics cover every rank in `group` (by default, all)."""
    if isinstance(training, dict):
        raise TypeError(
            "the sixth argument is `training`: leave out nn.DataParallel's queues, and run one "
            "process a GPU with DistributedDataParallel"
        )
    if isinstance(group, bool):  # older code says here whether batches are equal: they need not be
        group = None
    norm = _norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return _run(x, norm, activation, activation_param, group_to_join(group) if training else None)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Norm:
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise ValueError("pass both running_mean and running_var, or with training=True neither")
    batches = None
    if training and mean is not None:
        if momentum is None:
            raise ValueError("momentum=None needs a count of batches: pass 1 / count instead")
        batches = x.new_zeros((), dtype=torch.int64)  # statistics are updated only beside a count
    return Norm(weight, bias, mean, variance, batches, momentum, eps, bool(training))


def _run(x: Tensor, norm: Norm, activation: str, param: float, group: Group | None) -> Tensor:
    activation = activation_name(activation)
    if is_exporting():
        check_activation(activation, param)
        return activate_(standard_batch_norm(x, norm, group), activation, param)
    if torch.compiler.is_compiling():  # a graph cannot look a layer up by a tensor's identity
        return _run_outside_graph(x, norm, activation, param, group, False)
    return _run_layer(x, norm, activation, param, group, True)


def _run_layer(
    x: Tensor, norm: Norm, activation: str, param: float, group: Group | None, inplace: bool
) -> Tensor:
    # The weight comes last, because it may be computed anew for each call.
    key = next((t for t in (norm.running_mean, norm.bias, norm.weight) if t is not None), None)
    layers = {} if key is None else _layers.setdefault(key, {})
    settings = activation, param, inplace
    if settings not in layers:
        layers.clear()  # a slope on a schedule must not pile them up
        channels = key.numel() if key is not None else x.shape[1] if x.dim() > 1 else 0
        layers[settings] = InPlaceABN(
            channels, 0, None, False, False, *settings[:2], inplace=inplace
        )
    layer: InPlaceABN = layers[settings]
    layer._check_input(x, norm.batch_statistics and group is None)
    return layer._compute(x, None, norm, group, None)


_run_outside_graph: Callable[..., Tensor] = outside_graph(_run_layer)
