"""The layer's forward and backward passes, as calls to a back end. Autograd is not involved.

    forward    z = γ·x̂ + β + r           y = act(z)
    backward   dz = dy·act′(z)           x̂ = (x − μ) / σ, or without x, (act⁻¹(y) − β) / γ
               dβ = Σ dz                 dγ = Σ dz·x̂
               dx = γ/σ · (dz − dβ/m − x̂·dγ/m), or γ/σ · dz with frozen statistics

Across ranks, dx uses the sums and the count m of all ranks, while dγ and dβ stay local for DDP to
average.
"""

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation, statistics_dtype
from leanseg.ops.abn.backends import backend_for, torch_backend
from leanseg.ops.abn.backends.interface import Backend, Backward, Forward, Norm, Partial, Table
from leanseg.ops.abn.exchange import Group, gather_statistics, total_sums
from leanseg.ops.abn.layout import dense, laid_out_as, without_memory
from leanseg.ops.runtime.ownership import is_last_reader


def _checked_for_kernels(
    norm: Norm, device: torch.device, channels: int, dtype: torch.dtype
) -> Norm:
    """Checks a norm's tensors, and copies them if needed: kernels trust addresses and lengths."""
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


def forward_pass(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: Activation,
    group: Group | None,
    backend: Backend,
    overwrite: bool,
    recording: bool,
    may_invert: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Runs the layer, and returns y, the channel table, and the input that backward needs.

    That is x, a copy if y took its place, or None. x may be empty only with a `group`.
    """
    source, geometry = dense(x)
    dtype = statistics_dtype(x.dtype)
    given, norm = norm, _checked_for_kernels(norm, x.device, geometry.channels, dtype)

    partials = None
    empty = not geometry.outer * geometry.inner
    if empty:
        backend = torch_backend
        partials = x.new_zeros((1, Partial.ROWS, geometry.channels), dtype=dtype)
    elif norm.batch_statistics or may_invert:
        partials = backend.statistics(source, geometry, activation)
    if group is not None and partials is not None:
        partials = gather_statistics(partials, group)
    table = backend.channel_table(partials, norm, activation)
    if norm is not given and norm.batch_statistics:
        for buffer, updated in zip(given[2:4], norm[2:4], strict=True):
            if buffer is not updated and buffer is not None and updated is not None:
                buffer.copy_(updated)

    y = source if overwrite or source is not x else torch.empty_like(source)
    kept = None
    if recording and not (may_invert and table[Table.RISK].max().item() < 1):  # NaN is a risk too
        kept = x.clone() if y is x else x
    if not empty:
        shortcut = None if residual is None else laid_out_as(residual, source)
        backend.apply(Forward(source, shortcut, table, geometry, activation), y)
    return y, table, kept


def repeat_pass(
    table: Tensor, activation: Activation, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Computes a forward pass's output again, bit for bit. It changes no statistics.

    x and the residual have the shape and the dtype that `forward_pass` got, and need no gradient.
    """
    source, geometry = dense(x)
    y = torch.empty_like(x) if source is x else source
    if geometry.outer * geometry.inner:
        shortcut = None if residual is None else laid_out_as(residual, source)
        backend_for(x.device).apply(Forward(source, shortcut, table, geometry, activation), y)
    return y


def _over(saved: Tensor) -> Tensor:
    return saved if is_last_reader(saved) else torch.empty_like(saved)


def backward_pass(
    dy: Tensor,
    x: Tensor | None,
    y: Tensor | None,
    table: Tensor,
    activation: Activation,
    batch_statistics: bool,
    group: Group | None,
    backend: Backend,
    wants_dz: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Computes dx, dz (dy itself for the identity) and the local sums: dβ, dγ and Σ x̂.

    x and y are the caller's own aliases. If no other tensor shares the memory of x, or of y where
    there is no x, dx is written over it.
    """
    if x is None:
        assert y is not None
        y, geometry = dense(y)
        dx, dz = _over(y), None
    else:
        x, geometry = dense(x)
        y = None if y is None else laid_out_as(y, x)
        # Not dz over y: autograd adds no gradient in place to memory whose users were counted.
        dx, dz = _over(x), torch.empty_like(x) if wants_dz and y is not None else None
    dy = laid_out_as(dy, dx)
    call = Backward(dy, x, y, table, geometry, activation)
    empty = not geometry.outer * geometry.inner

    if empty:
        sums = table.new_zeros((3, geometry.channels))
    else:
        sums = backend.gradient_sums(call, batch_statistics and group is None)
    totals = sums
    if group is not None:  # centring has to wait for Σ x̂ over all ranks
        totals = total_sums(sums, group)
        offset = totals[2] / table[Table.COUNT].clamp(min=1)
        for rows in (sums, totals):
            rows[1] -= rows[0] * offset

    if not empty:
        backend.input_gradient(call, totals if batch_statistics else None, dx, dz)
    return dx, (dy if wants_dz and dz is None else dz), sums
