"""The layer's entry point, and its autograd function.

A call works in one of two ways. It *inverts*: it saves only its output y, and backward undoes the
activation and the affine step. Or it *keeps its input* x, and also y if a residual had a say in the
activation's slope.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanseg.ops.abn.activation import PRECISIONS, Activation, activate_, resolve_activation
from leanseg.ops.abn.backends import backend_for, torch_backend
from leanseg.ops.abn.backends.interface import Norm
from leanseg.ops.abn.compiled import compiled_activated_norm
from leanseg.ops.abn.exchange import Group
from leanseg.ops.abn.layout import matched
from leanseg.ops.abn.passes import backward_pass, forward_pass, repeat_pass
from leanseg.ops.abn.standard import stock_batch_norm, stock_gradients
from leanseg.ops.recompute import placed
from leanseg.ops.recompute.recorder import Recorder, current_recorder
from leanseg.ops.runtime.gradients import BATCHED, has_tangent, is_batched
from leanseg.ops.runtime.ownership import Witness, hooks_active, may_overwrite
from leanseg.ops.runtime.torch_private import (
    CAN_HAND_OVER,
    CAN_SAVE,
    FakeTensor,
    SyncBatchNormFunction,
    in_export,
    in_func_transform,
    needs_stock_operators,
    outside_graph,
)

_USE_STOCK = "Use leanseg.ops.ABN there, or leanseg.ops.revert(model)."
_NO_TANGENT = f"this layer cannot pass on a tangent of forward-mode AD. {_USE_STOCK}"


def _beyond_kernels(dy: Tensor) -> str | None:
    """Why the kernels cannot serve this backward pass, if they cannot."""
    if torch.is_grad_enabled():  # once_differentiable would silently drop a gradient penalty
        return f"this layer has no double backward (create_graph=True). {_USE_STOCK}"
    if is_batched(dy):
        return (
            f"this layer takes no {BATCHED}. Take one gradient at a time, with vectorize=False "
            f"or check_batched_grad=False. Or: {_USE_STOCK}"
        )
    return _NO_TANGENT if has_tangent(dy) else None


class InPlaceABNFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,  # also in the Norm; autograd sees only top-level arguments
        bias: Tensor | None,
        call: tuple[Norm, Activation, Group | None, bool, bool, bool, Recorder | None],
    ) -> Tensor | tuple[Tensor, Tensor]:
        """y, and the copy of x if it made one: only an output leads a double backward on to x."""
        norm, activation, group, overwrite, recording, may_invert, recorder = call
        if recorder is not None:
            recorder.before_write(norm.running_mean, norm.running_var, norm.batches)
        backend = backend_for(x.device) if CAN_SAVE else torch_backend  # kernels need private calls
        y, table, kept = forward_pass(
            x, residual, norm, activation, group, backend, overwrite, recording, may_invert
        )
        if recording:
            needs_y = kept is None or not (residual is None or activation.is_identity)
            # In this order, a checkpoint whose second run took the other way sees other shapes.
            # The recorder need not spend time on the small table.
            ctx.shares_saved_tensors = True  # backward asks before it writes to one
            ctx.table = table if recorder else None
            ctx.save_for_backward(kept, None if recorder else table, y if needs_y else None)
            ctx.settings = norm, activation, group, backend
            ctx.inverts, ctx.witness, ctx.output = kept is None, None, None
            again = partial(repeat_pass, table, activation)
            if recorder is not None:
                recorder.note_kernel(y, again, *((x,) if residual is None else (x, residual)))
            elif kept is not None:
                ctx.output = again, kept  # for `placed.offer`, once y has its final version
        if y is x:
            ctx.mark_dirty(x)
            if kept is not None:
                ctx.set_materialize_grads(False)
                return y, kept
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dcopy: Tensor | None = None) -> tuple[Any, ...]:
        if dy is None:
            return dcopy, None, None, None, None
        norm, activation, group, backend = ctx.settings
        _, wants_dz, wants_weight, wants_bias, _ = ctx.needs_input_grad
        obstacle = _beyond_kernels(dy)
        if obstacle and (ctx.inverts or group is not None):
            raise RuntimeError(obstacle)
        if ctx.witness is not None:
            ctx.witness.check()
        ctx.output = None
        x, table, y = ctx.saved_tensors
        table = ctx.table if table is None else table
        dz: Tensor | None
        if obstacle:
            dx, dz, dweight, dbias = stock_gradients(dy, x, y, table, norm, activation)
        else:
            # With these references gone, whatever still holds x or y is another reader.
            ctx.maybe_clear_saved_tensors()
            x = None if x is None else x.detach()
            y = None if y is None else y.detach()
            dx, dz, sums = backward_pass(
                dy, x, y, table, activation, norm.batch_statistics, group, backend, wants_dz
            )
            dbias, dweight, _ = sums.unbind()
        return (
            dx if dcopy is None else dx + dcopy,
            dz if wants_dz else None,
            dweight if wants_weight else None,
            dbias if wants_bias else None,
            None,
        )


def _is_recording(x: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or any(t is not None and t.requires_grad for t in (residual, norm.weight, norm.bias))
    )


def _may_read_risk(x: Tensor, inplace: bool) -> bool:
    """Reading it waits for any device but the CPU, so there the user has to ask for it."""
    if x.is_cpu:
        return True
    return inplace and not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _on_kernels(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    name: str,
    param: float,
    inplace: bool,
    group: Group | None,
    may_invert: bool,
    recorder: Recorder | None = None,
) -> Tensor:
    activation = resolve_activation(name, param, x.dtype)
    recording = _is_recording(x, residual, norm)
    # Nothing here may differ in a checkpoint's second run, as `may_overwrite` can.
    may_invert = may_invert and recording and residual is None and activation.inverse_slope > 0
    may_invert = may_invert and _may_read_risk(x, inplace)
    overwrite = inplace and may_overwrite(x, residual)
    is_alone = recording and CAN_HAND_OVER and not hooks_active()
    shortcut = placed.hand_over(x, residual) if is_alone else None
    call = norm, activation, group, overwrite, recording, may_invert, recorder
    result = InPlaceABNFunction.apply(x, residual, norm.weight, norm.bias, call)
    y: Tensor = result[0] if isinstance(result, tuple) else result
    if recording and recorder is None:
        node: Any = y.grad_fn
        if node.inverts:
            node.witness = None if is_alone else Witness(y)
        else:
            (again, kept), node.output = node.output, None
            if is_alone:
                node.output = placed.offer(y, again, kept, residual, shortcut)
    return y


def _synchronised(x: Tensor, norm: Norm, group: Group) -> Tensor:
    """Standard batch norm across ranks. As with stock's, the lean level keeps its output."""
    arguments = x, None, norm, "identity", 0.0, False, group, False
    if (recorder := current_recorder()) is None:
        return _on_kernels(*arguments)
    return recorder.unseen(_on_kernels, *arguments, None if recorder.level == "lean" else recorder)


_on_kernels_outside_graph = outside_graph(_on_kernels)
_synchronised_outside_graph = outside_graph(_synchronised)


def is_exporting() -> bool:
    return in_export() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def activated_norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    name: str,
    param: float,
    inplace: bool,
    group: Group | None,
) -> Tensor:
    """act(bn(x) + residual) as InPlaceABN computes it, for an x that has passed `check_input`."""
    if needs_stock_operators() or is_exporting() or (group is None and x.numel() == 0):
        return standard_activated_norm(x, residual, norm, name, param, group)
    x, residual = matched(x, residual)
    if not (torch.compiler.is_compiling() or isinstance(x, FakeTensor)):
        if (recorder := current_recorder()) is None:
            return _on_kernels(x, residual, norm, name, param, inplace, group, True)
        # The engine drops the output, so keeping the input costs no more, and needs no wait.
        z = recorder.unseen(
            _on_kernels, x, residual, norm, name, param, False, group, False, recorder
        )
        return x.copy_(z) if inplace and recorder.may_overwrite(x, residual) else z
    if group is not None:  # the exchange does not fit in a compiled graph
        y: Tensor = _on_kernels_outside_graph(x, residual, norm, name, param, False, group, True)
        return y
    if _is_recording(x, residual, norm):
        return compiled_activated_norm(x, residual, norm, name, param)
    return standard_activated_norm(x, residual, norm, name, param, None)


def standard_batch_norm(x: Tensor, norm: Norm, group: Group | None) -> Tensor:
    """Batch norm that keeps its input, across `group` if there is one."""
    if group is not None:
        if in_func_transform():
            raise RuntimeError(f"this layer does not work under torch.func. {_USE_STOCK}")
        if any(map(has_tangent, (x, norm.weight, norm.bias))):  # it would be dropped without a word
            raise RuntimeError(_NO_TANGENT)
        if not x.is_cuda or SyncBatchNormFunction is None:  # torch cannot synchronise it then
            z: Tensor = _synchronised_outside_graph(x, norm, group)
            return z
    return stock_batch_norm(x, norm, group)


def standard_activated_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, name: str, param: float, group: Group | None
) -> Tensor:
    """act(bn(x) + residual) as ABN computes it, with one operator for each step."""
    z = standard_batch_norm(x, norm, group)
    if residual is not None:
        z = z.add_(residual) if residual.dtype == z.dtype else z + residual
    return activate_(z, name, param)


def check_input(x: Tensor, channels: int, norm: Norm, group: Group | None) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return
    if x.dim() < 2 or x.shape[1] != channels:
        raise ValueError(f"expected an input of shape (N, {channels}, ...), got {tuple(x.shape)}")
    if x.dtype not in PRECISIONS:
        raise TypeError(f"expected float16, bfloat16, float32 or float64 input, got {x.dtype}")
    if norm.batch_statistics and group is None and x.numel() == channels:
        raise ValueError(
            "Expected more than 1 value per channel when training, got input size "
            f"{tuple(x.shape)}: one value has no variance. Use a batch of 2 or more or a "
            "larger input, or call eval() on this layer to use its running statistics."
        )


def norm_arguments(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    group: Group | None = None,
) -> Norm:
    """F.batch_norm's arguments as a `Norm`. It checks them, and the input."""
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("pass both running_mean and running_var, or with training=True neither")
    if momentum is None and training and running_mean is not None:
        raise ValueError("momentum=None needs a count of batches: pass 1 / count instead")
    norm = Norm(weight, bias, running_mean, running_var, None, momentum or 0.0, eps, bool(training))
    sized = weight if running_mean is None else running_mean
    channels = sized.numel() if sized is not None else input.shape[1] if input.dim() > 1 else 0
    check_input(input, channels, norm, group)
    return norm
