"""The layer on meta tensors: it allocates what the kernels would, and computes nothing."""

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.backends.interface import Norm, Partial, Table, statistics_dtype
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import Kept, KeptBudget


def statistics(
    x: Tensor, residual: Tensor | None, geometry: Geometry, activation: Activation
) -> Tensor:
    return x.new_empty((1, Partial.ROWS, geometry.channels), dtype=statistics_dtype(x.dtype))


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    per_channel = norm.running_mean if partials is None else partials
    assert per_channel is not None
    return per_channel.new_empty((Table.ROWS, per_channel.shape[-1]))


def apply(
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    budget: KeptBudget | None,
) -> Kept | None:
    if budget is None:
        return None
    capacity = budget.capacity if activation.reach else geometry.channels
    if not capacity:
        return None
    values = x.new_empty((geometry.outer, capacity, geometry.inner))
    return Kept(values, x.new_empty(geometry.channels, dtype=torch.int32))


def gradient_sums(
    dy: Tensor, y: Tensor, residual: Tensor | None, kept: Kept | None, table: Tensor, *_: object
) -> Tensor:
    return table.new_empty((3, table.shape[1]))


def input_gradient(*_: object) -> None:
    """The caller has allocated the results."""
