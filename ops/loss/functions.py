"""Losses and the argmax of bilinearly upsampled logits, without ever holding those logits.

A loss and its gradient are worked out in the same pass, so each exponential is taken once. The
gradient has the size of the low-resolution logits, and is all that is kept for backward.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from leanseg.ops.abn.exchange import group_to_join, total_sums
from leanseg.ops.loss import stock
from leanseg.ops.loss.backends import loss_backend
from leanseg.ops.loss.backends.interface import Call, focus_of, working_dtype
from leanseg.ops.runtime.torch_private import (
    assert_async,
    is_zero_tensor,
    needs_stock_operators,
    without_dispatch_modes,
)

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LABELS = (torch.uint8, torch.int64)  # what the kernels read and write
_WIDENED = (torch.int8, torch.int16, torch.int32)
_MASKED_LOSS = 1e32  # only a label whose logit is −inf, read as LEAST_LOGIT, loses this much
_MAX_FOCAL = 100  # far beyond any use; the exponent multiplies the rounding error of log(1 − p)


def upsample_cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = 255,
    weight: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "scaled_sum"] = "mean",
    focal: float = 0.0,
    ohem: float = 0.0,
) -> Tensor:
    """Cross-entropy of logits that are upsampled bilinearly to the target's size.

    Logits are N × C × h × w and the target is N × H × W, at any ratio. The result is float32, or
    float64 for float64 logits. Where no pixel counts, it is 0 and not NaN.

    With p the probability of a pixel's label, `focal` multiplies its loss by (1 − p)^focal, and
    `ohem` counts only the hard pixels, whose p is lower. 0 switches either off. "scaled_sum" is
    the hard pixels' mean times the weight of all labelled ones: without `ohem`, the sum.

    A label out of range is a ValueError, or on CUDA a device assertion and a NaN loss. A logit of
    −inf masks its class at every pixel that it has a share in, and one of NaN or +inf gives NaN.
    `create_graph=True` and a gradient for `weight` are errors. Under `torch.func` and forward-mode
    AD, PyTorch's own operators run.

    On CUDA, the first call for a dtype and class count synchronises, so warm up before capturing a
    graph. Over 1,024 classes run there on the `torch` back end, which repeats bit for bit only
    with deterministic algorithms.
    """
    target = _checked_target(logits, target)
    if reduction not in ("mean", "sum", "scaled_sum"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'scaled_sum', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    if not 0 <= focal <= _MAX_FOCAL:
        raise ValueError(f"focal must be an exponent from 0 to {_MAX_FOCAL}, not {focal}")
    if not 0 <= ohem <= 1:
        raise ValueError(f"ohem must be a probability from 0 to 1, not {ohem}")
    if weight is not None:
        _check_weight(logits, weight)
    if reduction == "scaled_sum" and not 0 < ohem < 1:
        reduction = "sum"
    options = float(label_smoothing), float(focal), float(ohem), reduction
    rest = target, weight, ignore_index, *options
    if needs_stock_operators():
        return stock.cross_entropy(logits, *rest)
    run = _cross_entropy if _in_plain_memory(logits, target) else _cross_entropy_op
    loss: Tensor = _LossWithGradient.apply(logits, run, (*rest, _needs_grad(logits)))
    return loss


def upsample_dice(
    logits: Tensor, target: Tensor, ignore_index: int = 255, *, across_ranks: bool = False
) -> Tensor:
    """Soft Dice loss: the mean of 1 − 2·Σpt / (Σp + Σt) over the classes in the target.

    p is the softmax of the upsampled logits and t is the one-hot target. The sums run over the
    whole batch, without its ignored pixels. Where no pixel counts, the loss is 0.

    With `across_ranks` they run over every rank's batch. Each rank then gets the joint loss, and
    its gradient for that rank's logits.
    """
    target, joint = _checked_target(logits, target), across_ranks and bool(group_to_join(None))
    if joint and target.numel() == 0:
        raise ValueError("with across_ranks, every rank needs at least one pixel")
    if needs_stock_operators():
        return stock.dice(logits, target, ignore_index, joint)
    run = _dice if _in_plain_memory(logits, target) else _dice_op
    arguments = target, ignore_index, joint, _needs_grad(logits)
    loss: Tensor = _LossWithGradient.apply(logits, run, arguments)
    return loss


def upsample_argmax(
    logits: Tensor, size: Sequence[int], *, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Each pixel's class, as int64 or uint8: the argmax of the bilinearly upsampled logits."""
    _check_logits(logits)
    if len(size) != 2 or size[0] < 0 or size[1] < 0:
        raise ValueError(f"size must be (height, width), not {tuple(size)}")
    if dtype not in _LABELS or (dtype == torch.uint8 and logits.shape[1] > 256):
        raise ValueError(f"dtype must be int64, or uint8 for up to 256 classes, not {dtype}")
    if needs_stock_operators():
        return stock.argmax(logits, size, dtype)
    run = _argmax if _in_plain_memory(logits) else _argmax_op
    labels: Tensor = run(logits.detach(), size[0], size[1], dtype)
    return labels


def _check_logits(logits: Tensor) -> None:
    if logits.dim() != 4 or 0 in logits.shape[1:] or logits.dtype not in _FLOATS:
        raise ValueError(
            "logits must be floats of shape (batch, classes, height, width), "
            f"not {logits.dtype} of shape {tuple(logits.shape)}"
        )


def _checked_target(logits: Tensor, target: Tensor) -> Tensor:
    _check_logits(logits)
    if target.dim() != 3 or target.shape[0] != logits.shape[0]:
        raise ValueError(
            f"the target must have shape ({logits.shape[0]}, height, width), "
            f"not {tuple(target.shape)}"
        )
    if target.dtype not in _LABELS + _WIDENED:
        raise ValueError(f"the target must hold class ids as integers, not {target.dtype}")
    if target.device != logits.device:
        raise ValueError(f"the logits are on {logits.device} but the target is on {target.device}")
    return target if target.dtype in _LABELS else target.long()


def _check_weight(logits: Tensor, weight: Tensor) -> None:
    if weight.shape != logits.shape[1:2]:
        raise ValueError(
            f"weight must have one value for each of the {logits.shape[1]} classes, "
            f"not shape {tuple(weight.shape)}"
        )
    if weight.device != logits.device:
        raise ValueError(f"the logits are on {logits.device} but weight is on {weight.device}")
    if _needs_grad(weight):
        raise ValueError("the loss has no gradient for weight: pass weight.detach()")


def _needs_grad(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def _in_plain_memory(*tensors: Tensor) -> bool:
    """Whether a kernel can read them from their addresses. Others go through the custom ops.

    Plain tensors skip those, because the first call of one imports Dynamo, which takes seconds.
    """
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if type(x) is not Tensor or x.is_meta or x.is_neg() or is_zero_tensor(x):
            return False
    return True


class _LossWithGradient(torch.autograd.Function):
    """A loss that `run(logits, *rest)` returns together with its gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, run: Callable[..., tuple[Tensor, Tensor]], rest: tuple[Any, ...]
    ) -> Tensor:
        loss, gradient = run(logits, *rest)
        ctx.save_for_backward(gradient)
        ctx.dtype = logits.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():  # or a gradient penalty would silently lose this term
            raise RuntimeError(
                "the fused loss has no second derivative: with create_graph=True, "
                "use interpolate and cross_entropy"
            )
        (gradient,) = ctx.saved_tensors
        return (gradient * dloss).to(ctx.dtype), None, None  # rounded after any loss scaling


def _zeros(logits: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
    """A loss of 0, and its gradient if one is wanted."""
    return logits.new_zeros((), dtype=working_dtype(logits)), _zero_gradient(logits, differentiate)


def _zero_gradient(logits: Tensor, wanted: bool) -> Tensor:
    dtype = working_dtype(logits)
    return torch.zeros_like(logits, dtype=dtype) if wanted else logits.new_zeros(0, dtype=dtype)


def _label_rule(classes: int, ignore: int) -> str:
    return f"labels must be from 0 to {classes - 1}, or ignore_index ({ignore})"


def _refuse_bad_labels(
    loss: Tensor, bad: Tensor, target: Tensor, classes: int, ignore: int
) -> Tensor:
    if loss.is_cuda:  # reading the count would stall the host
        return _refuse_on_device(loss, bad, target, classes, ignore)
    if bad:
        found = [v for v in target.unique().tolist() if v != ignore and not 0 <= v < classes]
        held = ", ".join(map(str, found[:8]))
        raise ValueError(f"{_label_rule(classes, ignore)}, but the target holds {held}")
    return loss.clone()  # not a view of the sums, just as on a GPU


def _refuse_on_device(loss: Tensor, bad: Tensor, _: Tensor, classes: int, ignore: int) -> Tensor:
    clean = bad.logical_not()
    assert_async(clean, _label_rule(classes, ignore))
    # Some builds of torch leave assertions out.
    return loss.where(clean, _constant((torch.nan,), (), loss.dtype, loss.device))


@cache  # never evicted, since a queued kernel or a CUDA graph may still read one
def _constant(
    row: tuple[float, ...], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Repeats `row` to fill a shape. The copy waits, so it is ready on every stream."""
    with without_dispatch_modes(), torch.inference_mode(False):
        values = torch.tensor(row, dtype=dtype, device="cpu").squeeze(0)
        return values.expand(shape).contiguous().to(device)


def _reciprocal(x: Tensor) -> Tensor:
    """Returns 1 / x, or 0 where x is 0."""
    return x.reciprocal().nan_to_num_(torch.nan, 0, 0)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore: int,
    smoothing: float,
    focal: float,
    ohem: float,
    reduction: str,
    differentiate: bool,
) -> tuple[Tensor, Tensor]:
    if target.numel() == 0:
        return _zeros(logits, differentiate)
    classes, gradient = logits.shape[1], _zero_gradient(logits, differentiate)
    shares = 1 - smoothing, smoothing / classes, 1.0
    weights = _constant(shares, (classes, 3), gradient.dtype, gradient.device)
    if weight is not None:
        weights = weights * weight.to(gradient.dtype)[:, None]
    arguments = logits, target.contiguous(), ignore, weights, gradient if differentiate else None
    if focus := focus_of(focal, ohem, classes):
        sums = loss_backend(logits, target, focal=True)(Call("focal", *arguments, focus))
        loss, labelled, bad, kept = sums.unbind()
    else:
        sums = loss_backend(logits, target)(Call("cross_entropy", *arguments))
        loss, labelled, bad = sums.unbind()
        kept = labelled
    loss.masked_fill_(loss > _MASKED_LOSS, torch.inf)
    if reduction != "sum":
        scale = _reciprocal(kept) if reduction == "mean" else _reciprocal(kept) * labelled
        loss.mul_(scale)
        gradient.mul_(scale)
    return _refuse_bad_labels(loss, bad, target, classes, ignore), gradient


def _dice(
    logits: Tensor, target: Tensor, ignore: int, joint: bool, differentiate: bool
) -> tuple[Tensor, Tensor]:
    loss, gradient = _zeros(logits, differentiate)
    if target.numel() == 0:
        return loss, gradient
    backend, target = loss_backend(logits, target), target.contiguous()
    sums = backend(Call("dice_sums", logits, target, ignore))
    sums, bad = sums[:-1].view(-1, 3), sums[-1]
    overlap, predicted, labelled = (total_sums(sums.contiguous(), None) if joint else sums).T
    present = (labelled > 0).to(loss.dtype)
    share = present * _reciprocal(present.sum())
    inverse = (predicted + labelled).clamp(min=1).reciprocal()  # clamps absent classes only
    score = 2 * overlap * inverse
    loss = _refuse_bad_labels((share * (1 - score)).sum(), bad, target, logits.shape[1], ignore)
    if differentiate:
        slopes = torch.stack([-2 * share * inverse, share * score * inverse], 1)
        backend(Call("dice_gradient", logits, target, ignore, slopes, gradient))
    return loss, gradient


def _empty_labels(logits: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    return logits.new_empty((logits.shape[0], height, width), dtype=dtype)


def _argmax(logits: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    labels = _empty_labels(logits, height, width, dtype)
    if labels.numel():
        loss_backend(logits, labels)(Call("argmax", logits, labels))
    return labels


_cross_entropy_op = torch.library.custom_op(
    "leanseg::upsample_cross_entropy", _cross_entropy, mutates_args=()
)
_dice_op = torch.library.custom_op("leanseg::upsample_dice", _dice, mutates_args=())
_argmax_op = torch.library.custom_op("leanseg::upsample_argmax", _argmax, mutates_args=())
_cross_entropy_op.register_fake(lambda logits, *rest: _zeros(logits, differentiate=rest[-1]))
_dice_op.register_fake(lambda logits, *rest: _zeros(logits, differentiate=rest[-1]))
_argmax_op.register_fake(_empty_labels)
