"""A dilated 3×3 convolution with a cheaper weight gradient, for CPUs.

Most of a wide kernel's outer taps fall on padding. oneDNN's weight gradient multiplies them all
the same, and often unfolds the input, ninefold. One matrix product for each tap, over the cells
where it meets the map, does neither.
"""

import itertools
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import handle_torch_function, has_torch_function_unary

from leanseg.ops.recompute.recorder import current_recorder
from leanseg.ops.runtime.gradients import is_batched


@cache
def unfolds_every_dilation() -> bool:
    """With AVX-512, oneDNN unfolds only for a kernel that is taller than the map."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_worthwhile(dilation: int) -> bool:
    """Whether this CPU's own weight gradient is the slower one at a dilation."""
    return dilation >= (2 if unfolds_every_dilation() else 6)


def atrous_conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Convolves at stride 1, in one group, with no bias, and padded to keep the size."""
    y: Tensor
    if has_torch_function_unary(x):  # an estimate on meta tensors knows which device is meant
        y = handle_torch_function(atrous_conv, (x,), x, weight, dilation)
    else:
        if torch.is_autocast_enabled("cpu") and x.dtype is not torch.float64:
            x, weight = (each.to(torch.get_autocast_dtype("cpu")) for each in (x, weight))
        y = _AtrousConv.apply(x, weight, dilation)
    return y


def _overlap(tensor: Tensor, down: int, right: int) -> Tensor:
    """[cells, C]: the cells that are still in the map when moved up and left by these steps."""
    rows = slice(max(down, 0), tensor.shape[2] + min(down, 0))
    columns = slice(max(right, 0), tensor.shape[3] + min(right, 0))
    return tensor[:, :, rows, columns].movedim(1, -1).flatten(0, 2)


class _AtrousConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation, ctx.shares_saved_tensors = dilation, True  # backward only reads them
        convolve = partial(F.conv2d, padding=dilation, dilation=dilation)
        y = convolve(x, weight)
        if recorder := current_recorder():
            recorder.note_kernel(y, convolve, x, weight, arithmetic=9 * x.shape[1] * y.numel())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        dilation = ctx.dilation
        dx = dweight = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[1] and is_batched(dy):  # a batch fits in no single dweight
                dweight = conv2d_weight(x, weight.shape, dy, padding=dilation, dilation=dilation)
            elif ctx.needs_input_grad[1]:  # first, so that its copies are gone before dx is made
                dweight = torch.zeros_like(weight)
                for row, column in itertools.product(range(3), repeat=2):
                    down, right = (row - 1) * dilation, (column - 1) * dilation
                    if abs(down) < x.shape[2] and abs(right) < x.shape[3]:
                        tap = _overlap(dy, -down, -right).T @ _overlap(x, down, right)
                        dweight[:, :, row, column] = tap
            if ctx.needs_input_grad[0]:
                spacing = [dilation] * 2
                dx, _, _ = torch.ops.aten.convolution_backward(
                    dy, x, weight, None, [1, 1], spacing, spacing, False, [0, 0], 1, [1, 0, 0]
                )
        return dx, dweight, None
