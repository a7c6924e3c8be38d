"""The autograd function: it saves the layer's output, and not its input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanseg.ops.abn.activation import Activation, resolve_activation
from leanseg.ops.abn.backends import backend_for
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.exchange import Group
from leanseg.ops.abn.passes import Repeat, backward_pass, every_channel, forward_pass, repeat_pass
from leanseg.ops.kept import NOTHING_KEPT, Kept, KeptBudget
from leanseg.ops.recompute.recipe import Recipe, as_a_repeat
from leanseg.ops.recompute.recorder import before_kernel
from leanseg.ops.runtime.gradients import BATCHED, has_tangent, is_batched
from leanseg.ops.runtime.ownership import Witness, hooks_active, may_overwrite
from leanseg.ops.runtime.torch_private import in_func_transform

_USE_STOCK = "Use leanseg.ops.ABN there, or leanseg.ops.revert(model)."


def refuse_double_backward() -> None:
    # once_differentiable would silently drop a gradient penalty when dy is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"this layer has no double backward (create_graph=True). {_USE_STOCK}")


def refuse_tangent(tensor: Tensor | None) -> None:
    if has_tangent(tensor):  # it would be dropped without a word
        raise RuntimeError(f"this layer cannot pass on a tangent of forward-mode AD. {_USE_STOCK}")


def refuse_func_transform() -> None:
    if in_func_transform():
        raise RuntimeError(f"this layer does not work under torch.func. {_USE_STOCK}")


def require_plain_backward(dy: Tensor) -> None:
    refuse_double_backward()
    if is_batched(dy):
        raise RuntimeError(
            f"this layer takes no {BATCHED}. Take one gradient at a time, with vectorize=False "
            f"or check_batched_grad=False. Or: {_USE_STOCK}"
        )
    refuse_tangent(dy)


class InPlaceABNFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,  # also in the Norm; autograd sees only top-level arguments
        bias: Tensor | None,
        call: tuple[Norm, Activation, bool, KeptBudget | None, Group | None],
        repeats: tuple[list[Repeat], bool] | None,
        source: Recipe | None = None,  # of x
    ) -> Tensor:
        norm, activation, overwrite, budget, group = call
        backend = backend_for(x.device)
        finish = before_kernel((x, residual), (x if overwrite else None, *norm[2:5]))
        y, _, table, kept = forward_pass(x, residual, *call, backend)
        if finish is not None:
            finish(partial(repeat_pass, table, activation, y is x), y, y is x)
        if repeats is not None:
            repeats[0].append(partial(repeat_pass, table, activation, repeats[1]))
        if y is x:
            ctx.mark_dirty(x)
        if budget is not None:
            sources: tuple[Tensor, ...] = ()
            if source and kept and 2 * kept.values.shape[1] > x.shape[1]:  # as where γ starts at 0
                kept, ctx.make_input, sources = None, source.function, source.sources
            ctx.save_for_backward(y, residual, table, *(kept or NOTHING_KEPT), *sources)
            ctx.settings = activation, norm.batch_statistics, group, backend, y.stride()
            ctx.witnesses = ()
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        require_plain_backward(dy)
        for witness in ctx.witnesses:
            witness.check()
        y, residual, table, values, slots, *sources = ctx.saved_tensors
        activation, batch_statistics, group, backend, strides = ctx.settings
        if y.stride() != strides:  # a hook changed y's layout, which must match the kept values
            y = y.new_empty_strided(y.shape, strides).copy_(y)
        if sources:
            with as_a_repeat():
                values, slots = every_channel(ctx.make_input(*sources), y)
        saved = y, residual, table, None if values is None else Kept(values.contiguous(), slots)
        _, wants_dz, wants_weight, wants_bias, *rest = ctx.needs_input_grad
        dx, dz, sums = backward_pass(
            dy, saved, activation, batch_statistics, wants_dz, group, backend
        )
        dbias, dweight, _ = sums.unbind()
        wanted = dweight if wants_weight else None, dbias if wants_bias else None
        return dx, dz, *wanted, *[None] * len(rest)


def is_recording(x: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or any(t is not None and t.requires_grad for t in (residual, norm.weight, norm.bias))
    )


def in_place_abn(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    name: str,
    param: float,
    exact_zeros: bool,
    inplace: bool,
    budget: KeptBudget,
    group: Group | None,
    repeats: list[Repeat] | None,
    source: Recipe | None = None,
) -> Tensor:
    """The residual has x's shape, dtype and device, and `needs_stock_operators()` is false."""
    recording = is_recording(x, residual, norm)
    activation = resolve_activation(
        name, param, x.dtype, recording and norm.batch_statistics, exact_zeros
    )
    overwrite = inplace and may_overwrite(x, residual)
    call = (norm, activation, overwrite, budget if recording else None, group)
    repeating = None if repeats is None else (repeats, inplace)
    y: Tensor = InPlaceABNFunction.apply(
        x, residual, norm.weight, norm.bias, call, repeating, source
    )
    if recording and hooks_active():
        watched = {"output": y, "residual": residual}
        node: Any = y.grad_fn
        node.witnesses = [Witness(t, role) for role, t in watched.items() if t is not None]
    return y
