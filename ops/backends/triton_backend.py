"""The back end for CUDA GPUs: three Triton launches forward, and three backward."""

import torch
from torch import Tensor

from leanseg.ops.activation import Activation
from leanseg.ops.backends import triton_plan
from leanseg.ops.backends.interface import Norm, Partial, Table, statistics_dtype
from leanseg.ops.backends.triton_capacity import Capacity, capacity_for
from leanseg.ops.backends.triton_launch import Launcher
from leanseg.ops.backends.triton_plan import CHANNEL_WARPS, WARPS, Plan
from leanseg.ops.kept import Kept, KeptBudget
from leanseg.ops.kernels import abn_triton_backward, abn_triton_channels, abn_triton_forward
from leanseg.ops.layout import Geometry

# Partial statistics have a hidden last row, which keeps a large mean exact between the two
# launches. Parts that come from other ranks lack it.
_OWN_ROWS: int = abn_triton_channels.OWN_ROWS.value

_statistics = Launcher(abn_triton_forward.statistics, WARPS)
_channel_table = Launcher(abn_triton_channels.channel_table, CHANNEL_WARPS)
_apply = Launcher(abn_triton_forward.apply, WARPS)
_gradient_sums = Launcher(abn_triton_backward.gradient_sums, WARPS)
_merge_sums = Launcher(abn_triton_channels.merge_sums, CHANNEL_WARPS)
_input_gradient = Launcher(abn_triton_backward.input_gradient, WARPS)


def _plan(
    geometry: Geometry,
    device: int,
    inputs: int,
    activation: Activation,
    first: Tensor,
    *others: Tensor | None,
) -> Plan:
    addresses = first.data_ptr()
    for tensor in others:
        if tensor is not None:
            addresses |= tensor.data_ptr()
    machine = triton_plan.machine_of(device)
    aligned = addresses % 16 == 0
    return triton_plan.plan(
        geometry, first.element_size(), aligned, inputs, activation.elu, machine
    )


def _slopes(activation: Activation) -> tuple[float, float]:
    negative = activation.stored_slope if activation.elu else activation.gradient_slope
    return negative, activation.inverse_slope


def statistics(
    x: Tensor, residual: Tensor | None, geometry: Geometry, activation: Activation
) -> Tensor:
    device = x.get_device()
    plan = _plan(geometry, device, 1 + (residual is not None), activation, x, residual)
    shape = plan.parts, _OWN_ROWS, geometry.channels
    partials = x.new_empty(shape, dtype=statistics_dtype(x.dtype))
    constants = plan.tile, activation.elu
    _statistics(
        device, plan.programs, (x, residual, partials), plan.sizes, constants, plan.registers
    )
    return partials[:, : Partial.ROWS]


def channel_table(partials: Tensor | None, norm: Norm, activation: Activation) -> Tensor:
    model = norm.running_mean if partials is None else partials
    assert model is not None
    device, channels = model.get_device(), model.shape[-1]
    table = model.new_empty((Table.ROWS, channels))
    parts = rows = 0
    if partials is not None:
        parts, rows = partials.shape[0], partials.stride(0) // channels
        if rows == _OWN_ROWS:
            partials = partials.as_strided((parts, rows, channels), partials.stride())
        else:
            partials, rows = partials.contiguous(), Partial.ROWS
    updates = norm.batch_statistics and norm.running_mean is not None
    batches = norm.batches if updates else None
    block = triton_plan.machine_of(device).merge_block
    # A cumulative average reads the counter that the launch raises, which only one program can.
    programs = 1 if updates and norm.momentum is None else -(-channels // block[1])
    _channel_table(
        device,
        programs,
        (partials, norm.weight, norm.bias, norm.running_mean, norm.running_var, batches, table),
        (
            parts,
            rows,
            channels,
            -1.0 if norm.momentum is None else float(norm.momentum),
            float(norm.eps),
            activation.reach,
            activation.elu_reach,
            activation.floor,
        ),
        (*block, norm.batch_statistics, activation.elu),
    )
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
    device = x.get_device()
    plan = _plan(geometry, device, 1 + (residual is not None), activation, x, residual, y)
    kept = None
    keeping: tuple[Tensor | None, ...] = (None, None, None, None)
    slots, watch = 0, 0.0
    if budget is not None:
        capacity = capacity_for(budget, table, geometry, activation)
        slots, watch = capacity.slots, capacity.watch if capacity.reports else 0.0
        kept = Kept(
            x.new_empty((geometry.outer, slots, geometry.inner)),
            x.new_empty(geometry.channels, dtype=torch.int32),
        )
        keeping = (*kept, capacity.last_risk, capacity.report)
    _apply(
        device,
        plan.programs,
        (x, residual, y, table, *keeping),
        (slots, watch, activation.stored_slope, *plan.sizes),
        (plan.tile, activation.elu, plan.keeping_tile),
        plan.registers,
    )
    return kept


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
    device = y.get_device()
    plan = _plan(geometry, device, 2 + (residual is not None), activation, dy, y, residual)
    values, slots = kept or (None, None)
    partials = table.new_empty((plan.parts, 3, geometry.channels))
    _gradient_sums(
        device,
        plan.programs,
        (dy, y, residual, values, slots, table, partials),
        (0 if values is None else values.shape[1], *_slopes(activation), *plan.sizes),
        (plan.tile, activation.elu),
        plan.registers,
    )
    sums = table.new_empty((3, geometry.channels))
    block = triton_plan.machine_of(device).merge_block
    numbers = plan.parts, geometry.channels, int(centre)
    _merge_sums(device, -(-geometry.channels // block[1]), (partials, table, sums), numbers, block)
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
    Capacity.backward_calls += 1
    device = y.get_device()
    plan = _plan(geometry, device, 2 + (residual is not None), activation, dy, y, residual, dx, dz)
    values, slots = kept or (None, None)
    _input_gradient(
        device,
        plan.programs,
        (dy, y, residual, values, slots, table, sums, dx, dz),
        (0 if values is None else values.shape[1], *_slopes(activation), *plan.sizes),
        (plan.tile, activation.elu),
        plan.registers,
    )
