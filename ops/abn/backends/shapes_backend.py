"""The layer on meta tensors: it allocates what the kernels would, and computes nothing."""

from torch import Tensor

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends.interface import Backward, Norm, Partial, Table
from leanseg.ops.abn.layout import Geometry


def statistics(x: Tensor, geometry: Geometry, activation: Activation) -> Tensor:
    return x.new_empty((1, Partial.ROWS, geometry.channels), dtype=statistics_dtype(x.dtype))


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    per_channel = norm.running_mean if partials is None else partials
    assert per_channel is not None
    return per_channel.new_empty((Table.ROWS, per_channel.shape[-1]))


def apply(*_: object) -> None:
    """Does nothing, since the caller has allocated the result."""


def gradient_sums(call: Backward, centre: bool) -> Tensor:
    return call.table.new_empty((3, call.geometry.channels))


def input_gradient(*_: object) -> None:
    """Does nothing, since the caller has allocated the results."""
