"""Batch norm and the layer's gradients on stock operators, which every tool of torch can follow."""

from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends.interface import Norm, Table
from leanseg.ops.abn.exchange import Group
from leanseg.ops.runtime.torch_private import SyncBatchNormFunction


def stock_batch_norm(x: Tensor, norm: Norm, group: Group | None) -> Tensor:
    """Runs torch's own batch norm, which takes a `group` only on CUDA."""
    momentum = norm.momentum or 0.0
    if norm.batches is not None:
        norm.batches.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.batches)
    mean, variance = norm.running_mean, norm.running_var
    if group is None:
        return F.batch_norm(
            x, mean, variance, norm.weight, norm.bias, norm.batch_statistics, momentum, norm.eps
        )
    if mean is None:  # the CUDA operator would take its dtype from x, and refuse a half one
        mean, variance = x.new_zeros((2, x.shape[1]), dtype=statistics_dtype(x.dtype)).unbind()
    arguments = norm.weight, norm.bias, mean, variance, norm.eps, momentum, group
    return cast(Tensor, SyncBatchNormFunction.apply(x, *arguments, dist.get_world_size(group)))


def _following(value: Tensor, parameter: Tensor | None) -> Tensor:
    """Returns the `value` that forward used, with its gradient routed to `parameter`."""
    return value if parameter is None else value + (parameter - parameter.detach()).view_as(value)


def stock_gradients(
    dy: Tensor, x: Tensor, y: Tensor | None, table: Tensor, norm: Norm, activation: Activation
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Computes dx, dz, dγ and dβ so that they are differentiable. dy may be batched or dual."""
    axes = [0, *range(2, x.dim())]
    mean, invstd, weight, bias = table[: Table.RISK].view(-1, x.shape[1], *[1] * (x.dim() - 2))
    weight, bias = _following(weight, norm.weight), _following(bias, norm.bias)
    centred = x - mean
    if norm.batch_statistics:  # again, as functions of x
        centred = centred - centred.mean(axes, keepdim=True)
        invstd = (centred.square().mean(axes, keepdim=True) + norm.eps).rsqrt()
    normalised = centred * invstd

    dz = dy.to(table.dtype)
    signed = normalised * weight + bias if y is None else y.to(table.dtype)
    if activation.elu:
        alpha = activation.slope
        slope = alpha * signed.clamp(max=0).exp() if y is None else signed + alpha
        dz = torch.where(signed > 0, dz, dz * slope)
    elif not activation.is_identity:
        dz = torch.where(signed > 0, dz, dz * activation.slope if activation.slope else 0)

    dx, product = dz, dz * normalised
    if norm.batch_statistics:
        dx = dz - dz.mean(axes, keepdim=True) - normalised * product.mean(axes, keepdim=True)
    return dx * (weight * invstd), dz, product.sum(axes), dz.sum(axes)
