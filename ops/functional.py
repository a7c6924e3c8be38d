"""The in-place layer as a function, for modules that hold their own weights and statistics."""

from torch import Tensor

from leanseg.ops.abn.activation import activation_name, check_activation
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.exchange import Group, group_to_join
from leanseg.ops.abn.function import activated_norm, norm_arguments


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
    """Runs batch norm and an activation as `InPlaceABN` does. Use the result: x stays as it is.

    It scales by `weight`, as BatchNorm does. For mapillary/inplace_abn's scale, pass
    `weight.abs() + eps`.
    """
    norm = norm_arguments(x, running_mean, running_var, weight, bias, training, momentum, eps)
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
    """Runs `inplace_abn` with statistics over every rank in `group` (by default, all)."""
    group = group_to_join(group) if training else None
    tensors = running_mean, running_var, weight, bias
    norm = norm_arguments(x, *tensors, training, momentum, eps, group=group)
    return _run(x, norm, activation, activation_param, group)


def _run(x: Tensor, norm: Norm, activation: str, param: float, group: Group | None) -> Tensor:
    activation = activation_name(activation)
    check_activation(activation, param)
    return activated_norm(x, None, norm, activation, param, False, group)
