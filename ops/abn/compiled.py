"""The layer as two functional custom operators, which is what torch.compile sees.

Tracing the eager function's overwrite gives wrong gradients without an error, so these write
to a new tensor. They save the same tensors for backward, and so save the same memory.
"""

from typing import Any

import torch
from torch import Tensor

from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.backends.interface import Norm, Table, statistics_dtype
from leanseg.ops.abn.function import refuse_double_backward, refuse_tangent
from leanseg.ops.abn.layout import dense
from leanseg.ops.abn.passes import Saved, backward_pass, forward_pass
from leanseg.ops.kept import Kept, KeptBudget
from leanseg.ops.runtime.torch_private import assert_async

# The number of kept channels depends on the data, and a graph's shapes cannot. So the kept values
# travel as a one-element view, whose storage holds them all; the slots say how many there are.


def _pack(kept: Kept | None, x: Tensor) -> tuple[Tensor, Tensor]:
    if kept is None:
        return x.new_zeros(1), x.new_full((x.shape[1],), -1, dtype=torch.int32)
    return kept.values.view(-1)[:1].detach(), kept.slots


def _unpack(handle: Tensor, slots: Tensor, y: Tensor) -> Kept | None:
    outer, _, inner = dense(y)[1]
    stored = handle.untyped_storage().nbytes() // handle.element_size()
    capacity = stored // (outer * inner)
    if stored == 1:  # nothing was kept, or this is a copy of the view alone
        assert_async(
            (slots < capacity).all(),
            "a saved-tensor hook copied the kept channels of a compiled InPlaceABN and lost them: "
            "run the layer without torch.compile, or without the hook",
        )
    if not capacity:
        return None
    return Kept(handle.as_strided((outer, capacity, inner), (capacity * inner, inner, 1)), slots)


def _in_forward_layout(y: Tensor, channels_last: bool) -> Tensor:
    """A saved-tensor hook may have changed y's layout, which must match the kept values."""
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else y.contiguous()


@torch.library.custom_op("leanseg::abn_forward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def abn_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    name: str,
    param: float,
    exact_zeros: bool,
    budget_token: int,
    clears_residue: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """y, the table, the kept values and slots, and the batch's [mean, unbiased variance].

    Running statistics are given only when they are frozen.
    """
    moments = x.new_zeros((2, x.shape[1]), dtype=statistics_dtype(x.dtype))
    if running_mean is None:  # a momentum of 1 writes the batch's moments out
        batches = x.new_zeros((), dtype=torch.int64)
        norm = Norm(weight, bias, moments[0], moments[1], batches, 1.0, eps, True, clears_residue)
    else:
        norm = Norm(weight, bias, running_mean, running_var, None, None, eps, False, clears_residue)
    activation = resolve_activation(name, param, x.dtype, norm.batch_statistics, exact_zeros)
    budget = KeptBudget.of(budget_token)
    y, _, table, kept = forward_pass(x, residual, norm, activation, False, budget, None)
    return y, table, *_pack(kept, x), moments


@abn_forward.register_fake
def _(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    channels, dtype = x.shape[1], statistics_dtype(x.dtype)
    return (
        torch.empty_like(dense(x)[0]),
        x.new_empty((Table.ROWS, channels), dtype=dtype),
        x.new_empty(1),
        x.new_empty(channels, dtype=torch.int32),
        x.new_empty((2, channels), dtype=dtype),
    )


@torch.library.custom_op(
    "leanseg::abn_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def abn_backward(
    dy: Tensor,
    y: Tensor,
    residual: Tensor | None,
    table: Tensor,
    handle: Tensor,
    slots: Tensor,
    name: str,
    param: float,
    exact_zeros: bool,
    batch_statistics: bool,
    channels_last: bool,
    wants_dz: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dz (empty unless wanted), and the sums that start with dβ and dγ."""
    refuse_tangent(dy)
    activation = resolve_activation(name, param, y.dtype, batch_statistics, exact_zeros)
    y = _in_forward_layout(y, channels_last)
    saved = Saved(y, residual, table, _unpack(handle, slots, y))
    dx, dz, sums = backward_pass(dy, saved, activation, batch_statistics, wants_dz, None)
    if dz is not None and activation.is_identity:  # an operator may not return its input
        dz = torch.empty_like(dx).copy_(dz)
    return dx, y.new_empty(0) if dz is None else dz, sums


@abn_backward.register_fake
def _(dy: Tensor, y: Tensor, residual: Tensor | None, table: Tensor, *rest: object) -> Any:
    *_, channels_last, wants_dz = rest
    y = _in_forward_layout(y, bool(channels_last))
    dz = torch.empty_like(y) if wants_dz else y.new_empty(0)
    return torch.empty_like(y), dz, table.new_empty((3, y.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, residual, _, _, running_mean, _, _, name, param, exact_zeros, *_ = inputs
    y, table, handle, slots, moments = output
    ctx.mark_non_differentiable(table, handle, slots, moments)
    ctx.save_for_backward(y, residual, table, handle, slots)
    ctx.settings = name, param, exact_zeros, running_mean is None, bool(y.stride(1) == 1)


def _backward(ctx: Any, dy: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    wanted = ctx.needs_input_grad
    dx, dz, sums = abn_backward(dy, *ctx.saved_tensors, *ctx.settings, wanted[1])
    gradients = zip((dx, dz, sums[1], sums[0]), wanted, strict=False)
    return *(gradient if want else None for gradient, want in gradients), *[None] * len(wanted[4:])


abn_forward.register_autograd(_backward, setup_context=_save)


def compiled_abn(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    name: str,
    param: float,
    exact_zeros: bool,
    budget: KeptBudget,
) -> Tensor:
    frozen = (None, None) if norm.batch_statistics else (norm.running_mean, norm.running_var)
    settings = norm.eps, name, param, exact_zeros, budget.token, norm.clears_residue
    y: Tensor
    y, *_, moments = abn_forward(x, residual, norm.weight, norm.bias, *frozen, *settings)
    if norm.batches is not None and norm.running_mean is not None and norm.running_var is not None:
        norm.batches.add_(1)
        momentum = 1 / norm.batches if norm.momentum is None else norm.momentum
        norm.running_mean.copy_(norm.running_mean * (1 - momentum) + moments[0] * momentum)
        norm.running_var.copy_(norm.running_var * (1 - momentum) + moments[1] * momentum)
    return y
