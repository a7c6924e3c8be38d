"""The back end for GPUs: three Triton launches forward, and three backward.

A network makes hundreds of these calls per step, and a GPU waits for each. So all that follows from
a call's shape is worked out once, into a `Launch`. The keys of the caches hold whatever decides a
kernel's dtypes, and which of its tensors are None.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends import triton_plan
from leanseg.ops.abn.backends.interface import Backward, Forward, Norm, Table
from leanseg.ops.abn.backends.triton_plan import CHANNEL_THREADS, THREADS
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kernels.abn import channels, passes
from leanseg.ops.runtime.triton_launch import Launch


class _Launches:
    """The launches that read a number of full-size `inputs`. `aligned`: all start on 16 bytes."""

    def __init__(
        self,
        geometry: Geometry,
        activation: Activation,
        dtype: torch.dtype,
        device: torch.device,
        aligned: bool,
        inputs: int,
    ) -> None:
        index, elu = _index(device), activation.elu
        machine = triton_plan.machine_of(index)
        plan = triton_plan.plan(geometry, dtype.itemsize, aligned, inputs, elu, machine)

        def launch(kernel: Any, *numbers: float) -> Launch:
            last = (*numbers, *plan.sizes, plan.tile, elu)
            return Launch(kernel, index, plan.programs, last, THREADS, plan.registers)

        self.statistics_dtype = statistics_dtype(dtype)
        # One more row than `Partial` has, which keeps a large mean exact between the two launches.
        # Parts that come from other ranks lack it.
        self.statistics_shape = plan.parts, channels.OWN_ROWS.value, geometry.channels
        self.sums_shape = plan.parts, 3, geometry.channels
        self.statistics = launch(passes.statistics)
        self.apply = launch(passes.apply, activation.slope)
        slopes = activation.slope, activation.inverse_slope
        # Indexed by which of x, `sums` and dz are None.
        self.gradient_sums = [launch(passes.gradient_sums, *slopes) for _ in range(2)]
        self.input_gradient: dict[tuple[bool, bool, bool], Launch] = defaultdict(
            lambda: launch(passes.input_gradient, *slopes)
        )
        programs = cdiv(geometry.channels, machine.merge_block[1])
        last = plan.parts, geometry.channels, *machine.merge_block
        self.merge_sums = Launch(channels.merge_sums, index, programs, last, CHANNEL_THREADS)


_launches = lru_cache(maxsize=4096)(_Launches)


@lru_cache(maxsize=4096)
def _table_launch(
    shape: tuple[int, int, int],
    activation: Activation,
    dtype: torch.dtype,
    device: torch.device,
    batch_statistics: bool,
    cumulative: bool,
    *absent: bool,
) -> Launch:
    index = _index(device)
    block = triton_plan.machine_of(index).merge_block
    # A cumulative average reads the counter that it increments, so it needs a single program.
    programs = 1 if cumulative else cdiv(shape[2], block[1])
    limits = activation.reach, activation.elu_reach, activation.floor
    last = (*shape, *limits, *block, batch_statistics, activation.elu)
    return Launch(channels.channel_table, index, programs, last, CHANNEL_THREADS)


def _index(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def statistics(x: Tensor, geometry: Geometry, activation: Activation) -> Tensor:
    device = x.device
    run = _launches(geometry, activation, x.dtype, device, not x.data_ptr() % 16, 1)
    partials = torch.empty(*run.statistics_shape, dtype=run.statistics_dtype, device=device)
    run.statistics(x, partials)
    return partials


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    weight, bias, mean, variance, batches, momentum, eps, batch_statistics = norm
    per_channel = mean if partials is None else partials
    assert per_channel is not None
    shape = (0, 0, len(per_channel)) if partials is None else partials.shape
    dtype, device = per_channel.dtype, per_channel.device
    cumulative = momentum is None and batches is not None
    absent = weight is None, bias is None, mean is None, variance is None, batches is None
    launch = _table_launch(shape, activation, dtype, device, batch_statistics, cumulative, *absent)
    table = torch.empty(Table.ROWS, shape[2], dtype=dtype, device=device)
    share = -1.0 if momentum is None else float(momentum)
    launch(partials, weight, bias, mean, variance, batches, table, share, float(eps))
    return table


def apply(call: Forward, y: Tensor) -> None:
    x, residual, table, geometry, activation = call
    addresses, inputs = x.data_ptr() | y.data_ptr(), 1
    if residual is not None:
        addresses, inputs = addresses | residual.data_ptr(), 2
    run = _launches(geometry, activation, x.dtype, x.device, not addresses % 16, inputs)
    run.apply(x, residual, y, table)


def _backward_launches(call: Backward, addresses: int) -> _Launches:
    """The launches for a call, given the bitwise or of the addresses that it writes to."""
    dy, x, y, _, geometry, activation = call
    addresses |= dy.data_ptr() | (0 if x is None else x.data_ptr())
    addresses |= 0 if y is None else y.data_ptr()
    inputs = 2 if x is None or y is None else 3
    return _launches(geometry, activation, dy.dtype, dy.device, not addresses % 16, inputs)


def gradient_sums(call: Backward, centre: bool) -> Tensor:
    dy, x, y, table, geometry, _ = call
    run, device = _backward_launches(call, 0), dy.device
    partials = torch.empty(*run.sums_shape, dtype=run.statistics_dtype, device=device)
    run.gradient_sums[x is None](dy, x, y, table, partials)
    sums = torch.empty(3, geometry.channels, dtype=run.statistics_dtype, device=device)
    run.merge_sums(partials, table, sums, int(centre))
    return sums


def input_gradient(call: Backward, sums: Tensor | None, dx: Tensor, dz: Tensor | None) -> None:
    dy, x, y, table, _, _ = call
    run = _backward_launches(call, dx.data_ptr() | (0 if dz is None else dz.data_ptr()))
    run.input_gradient[x is None, sums is None, dz is None](dy, x, y, table, sums, dx, dz)
