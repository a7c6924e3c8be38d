"""Calls the fused loss's C++ kernels."""

import ctypes

import torch
from torch import Tensor

from leanseg.ops.loss.backends.interface import Call, Focus, working_dtype
from leanseg.ops.runtime.native import DTYPE_CODES, addresses, load_library


class _Arguments(ctypes.Structure):
    """Mirrors `Call` in kernels/loss/cells.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "labels", "table", "gradient", "sums")),
        *((name, ctypes.c_int64) for name in ("dtype", "label_bytes", "ignore")),
        ("sizes", ctypes.c_int64 * 6),
        ("strides", ctypes.c_int64 * 8),
        *((name, ctypes.c_double) for name in Focus._fields),
    )


def run(call: Call) -> Tensor:
    task, logits, labels, ignore, table, gradient, focus = call
    totals = logits.new_zeros(call.count_of_sums(), dtype=torch.float64)
    arguments = _Arguments(
        *addresses(logits, labels, table, gradient, totals),
        DTYPE_CODES[logits.dtype],
        labels.element_size(),
        ignore,
        (*logits.shape, *labels.shape[1:]),
        (*logits.stride(), *(logits if gradient is None else gradient).stride()),
        *focus,
    )
    if not getattr(load_library("loss"), task)(ctypes.byref(arguments)):
        raise torch.OutOfMemoryError("out of memory for the fused loss's work space")
    return totals.to(working_dtype(logits))
