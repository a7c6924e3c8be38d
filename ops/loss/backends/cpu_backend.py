"""Calls the fused loss's C++ kernels."""

import ctypes

import torch
from torch import Tensor

from leanseg.ops.loss.backends.interface import Focus, working_dtype
from leanseg.ops.runtime.native import DTYPE_CODES, addresses, load_library


class Call(ctypes.Structure):
    """Mirrors `Call` in kernels/loss/cells.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "labels", "table", "gradient", "sums")),
        *((name, ctypes.c_int64) for name in ("dtype", "label_bytes", "ignore")),
        ("sizes", ctypes.c_int64 * 6),
        ("strides", ctypes.c_int64 * 8),
        *((name, ctypes.c_double) for name in Focus._fields),
    )


def _call(
    name: str,
    logits: Tensor,
    labels: Tensor,
    ignore: int = 0,
    table: Tensor | None = None,
    gradient: Tensor | None = None,
    sums: int = 0,
    focus: tuple[float, float] = (0.0, 0.0),
) -> Tensor:
    totals = logits.new_zeros(sums, dtype=torch.float64)
    call = Call(
        *addresses(logits, labels, table, gradient, totals),
        DTYPE_CODES[logits.dtype],
        labels.element_size(),
        ignore,
        (*logits.shape, *labels.shape[1:]),
        (*logits.stride(), *(logits if gradient is None else gradient).stride()),
        *focus,
    )
    if not getattr(load_library("loss"), name)(ctypes.byref(call)):
        raise torch.OutOfMemoryError("out of memory for the fused loss's work space")
    return totals.to(working_dtype(logits))


def cross_entropy(
    logits: Tensor, target: Tensor, ignore: int, weights: Tensor, gradient: Tensor | None
) -> Tensor:
    return _call("cross_entropy", logits, target, ignore, weights, gradient, sums=3)


def focal(
    logits: Tensor,
    target: Tensor,
    ignore: int,
    weights: Tensor,
    gradient: Tensor | None,
    focus: Focus,
) -> Tensor:
    return _call("focal", logits, target, ignore, weights, gradient, sums=4, focus=focus)


def dice_sums(logits: Tensor, target: Tensor, ignore: int) -> tuple[Tensor, Tensor]:
    sums = _call("dice_sums", logits, target, ignore, sums=3 * logits.shape[1] + 1)
    return sums[:-1].view(-1, 3), sums[-1]


def dice_gradient(
    logits: Tensor, target: Tensor, ignore: int, slopes: Tensor, gradient: Tensor
) -> None:
    _call("dice_gradient", logits, target, ignore, slopes, gradient)


def argmax(logits: Tensor, labels: Tensor) -> None:
    _call("argmax", logits, labels)
