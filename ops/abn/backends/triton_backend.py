"""The back end for GPUs: three Triton launches forward, and three backward.

A network makes hundreds of these calls per step, and a GPU waits for each. So all that follows from
a call's shape is worked out once, into a `Launch`. The keys of the caches hold whatever decides a
kernel's dtypes, and which of its tensors are None.
"""

import itertools
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.backends import triton_plan
from leanseg.ops.abn.backends.interface import Norm, Table, statistics_dtype
from leanseg.ops.abn.backends.triton_capacity import Capacity, capacity_for
from leanseg.ops.abn.backends.triton_plan import CHANNEL_THREADS, THREADS, LaunchPlan
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kept import NOTHING_KEPT, Kept, KeptBudget
from leanseg.ops.kernels.abn import backward, channels, forward
from leanseg.ops.runtime.triton_launch import Launch


class _Launches:
    """The launches for one kind of call. `aligned`: its full-size tensors start on 16 bytes."""

    def __init__(
        self,
        geometry: Geometry,
        activation: Activation,
        dtype: torch.dtype,
        device: torch.device,
        aligned: bool,
        no_residual: bool,
    ) -> None:
        index, elu = _index(device), activation.elu
        machine = triton_plan.machine_of(index)
        fwd_plan, bwd_plan = (
            triton_plan.plan(geometry, dtype.itemsize, aligned, inputs - no_residual, elu, machine)
            for inputs in (2, 3)
        )

        def launch(kernel: Any, plan: LaunchPlan, numbers: Any, *more: object) -> Launch:
            last = (*numbers, *plan.sizes, plan.tile, elu, *more)
            return Launch(kernel, index, plan.programs, last, THREADS, plan.registers)

        self.statistics_dtype = statistics_dtype(dtype)
        # One more row than `Partial` has, which keeps a large mean exact between the two launches.
        # Parts that come from other ranks lack it.
        self.statistics_shape = fwd_plan.parts, channels.OWN_ROWS.value, geometry.channels
        self.sums_shape = bwd_plan.parts, 3, geometry.channels
        self.statistics = launch(forward.statistics, fwd_plan, ())
        self.apply, self.apply_and_keep = (
            launch(forward.apply, fwd_plan, [activation.stored_slope], fwd_plan.keeping_tile)
            for _ in range(2)
        )
        negative = activation.stored_slope if elu else activation.gradient_slope
        slopes = negative, activation.inverse_slope
        # Indexed by which of `kept`, `sums` and `dz` are None.
        self.gradient_sums = [launch(backward.gradient_sums, bwd_plan, slopes) for _ in range(2)]
        self.input_gradient = {
            absent: launch(backward.input_gradient, bwd_plan, slopes)
            for absent in itertools.product((False, True), repeat=3)
        }
        programs = cdiv(geometry.channels, machine.merge_block[1])
        last = bwd_plan.parts, geometry.channels, *machine.merge_block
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
    limits = activation.reach, activation.elu_reach, activation.floor, activation.residue_floor
    last = (*shape, *limits, *block, batch_statistics, activation.elu)
    return Launch(channels.channel_table, index, programs, last, CHANNEL_THREADS)


def _index(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def statistics(
    x: Tensor, residual: Tensor | None, geometry: Geometry, activation: Activation
) -> Tensor:
    addresses = x.data_ptr() | (0 if residual is None else residual.data_ptr())
    device = x.device
    run = _launches(geometry, activation, x.dtype, device, not addresses % 16, residual is None)
    partials = torch.empty(*run.statistics_shape, dtype=run.statistics_dtype, device=device)
    run.statistics(x, residual, partials)
    return partials


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    weight, bias, mean, variance, batches, momentum, eps, batch_statistics, _ = norm
    per_channel = mean if partials is None else partials
    assert per_channel is not None
    shape = (0, 0, len(per_channel)) if partials is None else partials.shape
    dtype, device = per_channel.dtype, per_channel.device
    if not batch_statistics or mean is None:
        batches = None
    cumulative = momentum is None and batches is not None
    absent = weight is None, bias is None, mean is None, variance is None, batches is None
    launch = _table_launch(shape, activation, dtype, device, batch_statistics, cumulative, *absent)
    table = torch.empty(Table.ROWS, shape[2], dtype=dtype, device=device)
    share = -1.0 if momentum is None else float(momentum)
    launch(partials, weight, bias, mean, variance, batches, table, share, float(eps))
    return table


def apply(
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    budget: KeptBudget | None,
) -> Kept | None:
    addresses = x.data_ptr() | y.data_ptr() | (0 if residual is None else residual.data_ptr())
    dtype, device = x.dtype, x.device
    run = _launches(geometry, activation, dtype, device, not addresses % 16, residual is None)
    if budget is None:
        run.apply(x, residual, y, table, None, None, None, None, 0, 0.0)
        return None
    sizing = capacity_for(budget, table, geometry, activation)
    values = torch.empty(geometry.outer, sizing.slots, geometry.inner, dtype=dtype, device=device)
    slots = torch.empty(geometry.channels, dtype=torch.int32, device=device)
    watch = sizing.watch if sizing.reports else 0.0
    run.apply_and_keep(
        x, residual, y, table, values, slots, sizing.last_risk, sizing.report, sizing.slots, watch
    )
    return Kept(values, slots)


def gradient_sums(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    kept: Kept | None,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    centre: bool,
) -> Tensor:
    Capacity.backward_calls += 1
    addresses = dy.data_ptr() | y.data_ptr() | (0 if residual is None else residual.data_ptr())
    device = y.device
    run = _launches(geometry, activation, y.dtype, device, not addresses % 16, residual is None)
    values, slots = kept or NOTHING_KEPT
    capacity = 0 if values is None else values.shape[1]
    partials = torch.empty(*run.sums_shape, dtype=run.statistics_dtype, device=device)
    run.gradient_sums[kept is None](dy, y, residual, values, slots, table, partials, capacity)
    sums = torch.empty(3, geometry.channels, dtype=run.statistics_dtype, device=device)
    run.merge_sums(partials, table, sums, int(centre))
    return sums


def input_gradient(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    kept: Kept | None,
    table: Tensor,
    geometry: Geometry,
    activation: Activation,
    sums: Tensor | None,
    dx: Tensor,
    dz: Tensor | None,
) -> None:
    addresses = dy.data_ptr() | y.data_ptr() | (0 if residual is None else residual.data_ptr())
    addresses |= dx.data_ptr() | (0 if dz is None else dz.data_ptr())
    run = _launches(geometry, activation, y.dtype, y.device, not addresses % 16, residual is None)
    values, slots = kept or NOTHING_KEPT
    capacity = 0 if values is None else values.shape[1]
    launch = run.input_gradient[kept is None, sums is None, dz is None]
    launch(dy, y, residual, values, slots, table, sums, dx, dz, capacity)
