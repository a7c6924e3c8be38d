"""The layer's forward and backward passes, as calls to a back end. Autograd is not involved.

    forward    z = γ·x̂ + β + r           y = act(z), written over x
    backward   dz = dy·act′(y)           x̂ = (act⁻¹(y) − r − β) / γ
               dβ = Σ dz                 dγ = Σ dz·x̂
               dx = γ/σ · (dz − dβ/m − x̂·dγ/m), or γ/σ · dz with frozen statistics

Across ranks, dx uses the sums and the count m of all ranks, while dγ and dβ stay local for DDP to
average.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation
from leanseg.ops.abn.backends import backend_for, torch_backend
from leanseg.ops.abn.backends.interface import Backend, Norm, Partial, Table, statistics_dtype
from leanseg.ops.abn.exchange import Group, gather_statistics, total_sums
from leanseg.ops.abn.layout import Geometry, dense, laid_out_as, matched, without_memory
from leanseg.ops.kept import Kept, KeptBudget

# repeat(x, residual) gives an earlier call's output bit for bit, and changes no statistics.
Repeat = Callable[[Tensor, Tensor | None], Tensor]


class Saved(NamedTuple):
    """What backward needs, which does not include x."""

    y: Tensor
    residual: Tensor | None
    table: Tensor
    kept: Kept | None


def _checked_for_kernels(
    norm: Norm, device: torch.device, channels: int, dtype: torch.dtype
) -> Norm:
    """`norm`, or a copy that the kernels can read: they trust each tensor's address and length."""
    if norm.batches is not None and (
        norm.batches.dtype is not torch.int64 or norm.batches.device != device
    ):
        raise RuntimeError(
            f"num_batches_tracked is {norm.batches.dtype} on {norm.batches.device}: it must be "
            f"torch.int64 on {device}, with the input"
        )
    ready = True
    for tensor in norm[:4]:
        if tensor is not None:
            if tensor.device != device or tensor.numel() != channels:
                raise RuntimeError(
                    f"the input has {channels} channels on {device}, but the layer holds "
                    f"{tensor.numel()} values on {tensor.device}: match the two"
                )
            if not (tensor.data_ptr() or tensor.is_meta):
                raise without_memory(tensor)
            ready = ready and tensor.dtype is dtype and tensor.is_contiguous()
    if ready:
        return norm
    copies = [None if tensor is None else tensor.to(dtype).contiguous() for tensor in norm[:4]]
    return Norm._make([*copies, *norm[4:]])


def _operands(
    x: Tensor, residual: Tensor | None, overwrite: bool
) -> tuple[Tensor, Tensor | None, Tensor, Geometry]:
    """x, the residual and the tensor for y, all dense and in one layout."""
    source, geometry = dense(x)
    y = source if overwrite or source is not x else torch.empty_like(source)
    return source, None if residual is None else laid_out_as(residual, source), y, geometry


def forward_pass(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: Activation,
    overwrite: bool,
    budget: KeptBudget | None,
    group: Group | None,
    backend: Backend | None = None,  # by default, the device's
) -> Saved:
    """`budget` is None when no backward will follow. x may be empty only with a `group`."""
    device = x.device
    backend = backend or backend_for(device)
    source, shortcut, y, geometry = _operands(x, residual, overwrite)
    dtype = statistics_dtype(x.dtype)
    given, norm = norm, _checked_for_kernels(norm, device, geometry.channels, dtype)

    if not norm.clears_residue:
        activation = activation._replace(residue_floor=0.0)
    partials = kept = None
    empty = not geometry.outer * geometry.inner
    if empty:
        backend = torch_backend
        partials = x.new_zeros((1, Partial.ROWS, geometry.channels), dtype=dtype)
    elif norm.batch_statistics or budget is not None:
        partials = backend.statistics(source, shortcut, geometry, activation)
    if group is not None and partials is not None:
        partials = gather_statistics(partials, group)
    table = backend.channel_table(partials, norm, activation)
    if not empty:
        kept = backend.apply(source, shortcut, y, table, geometry, activation, budget)

    if norm is not given and norm.batches is not None:
        for buffer, updated in zip(given[2:4], norm[2:4], strict=True):
            if buffer is not updated and buffer is not None and updated is not None:
                buffer.copy_(updated)
    return Saved(y, residual, table, kept)


def repeat_pass(
    table: Tensor, activation: Activation, overwrite: bool, x: Tensor, residual: Tensor | None
) -> Tensor:
    """A forward pass's output again, from its table: no statistics and no exchange."""
    source, shortcut, y, geometry = _operands(*matched(x, residual), overwrite)
    if y.numel():
        backend_for(x.device).apply(source, shortcut, y, table, geometry, activation, None)
    return y


def every_channel(x: Tensor, y: Tensor) -> Kept:
    """The whole input of a forward pass as its kept channels."""
    y, geometry = dense(y)
    slots = torch.arange(geometry.channels, dtype=torch.int32, device=y.device)
    return Kept(geometry.view(laid_out_as(x, y)), slots)


def backward_pass(
    dy: Tensor,
    saved: tuple[Tensor, Tensor | None, Tensor, Kept | None],  # as in `Saved`
    activation: Activation,
    batch_statistics: bool,
    wants_dz: bool,
    group: Group | None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """dx, dz (which is dy itself for the identity) and the local sums: dβ, dγ and Σ x̂."""
    y, residual, table, kept = saved
    backend = backend or backend_for(y.device)
    y, geometry = dense(y)
    dy = laid_out_as(dy, y)
    shortcut = None if residual is None else laid_out_as(residual, y)
    empty = not geometry.outer * geometry.inner

    if empty:
        sums = table.new_zeros((3, geometry.channels))
    else:
        centre = batch_statistics and group is None
        sums = backend.gradient_sums(dy, y, shortcut, kept, table, geometry, activation, centre)
    totals = sums
    if group is not None:  # centring has to wait for Σ x̂ over all ranks
        totals = total_sums(sums, group)
        offset = totals[2] / table[Table.COUNT].clamp(min=1)
        for rows in (sums, totals):
            rows[1] -= rows[0] * offset

    dx = torch.empty_like(y)
    dz = torch.empty_like(y) if wants_dz and not activation.is_identity else None
    if not empty:
        used = totals if batch_statistics else None
        backend.input_gradient(dy, y, shortcut, kept, table, geometry, activation, used, dx, dz)
    return dx, (dy if wants_dz and dz is None else dz), sums
