"""Pooling with PyTorch's values and gradients, in less memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.runtime.gradients import has_tangent, is_batched
from leanseg.ops.runtime.torch_private import needs_stock_operators

SIZE, STRIDE, PADDING = 3, 2, 1
_WINDOW = (SIZE, SIZE), (STRIDE, STRIDE), (PADDING, PADDING)


def max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x, SIZE, STRIDE, PADDING)


def lean_max_pool(x: Tensor) -> Tensor:
    """Keeps one byte for each output, where `max_pool` keeps eight, and the input."""
    if needs_stock_operators():
        return max_pool(x)
    pooled: Tensor = _MaxPool.apply(x)
    return pooled


def lean_global_average(x: Tensor) -> Tensor:
    """Its gradient is a broadcast view, where PyTorch's is a full tensor, and not channels_last."""
    if needs_stock_operators():
        return F.adaptive_avg_pool2d(x, 1)
    pooled: Tensor = _GlobalAverage.apply(x)
    return pooled


class _GlobalAverage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return F.adaptive_avg_pool2d(x, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        cells: int = ctx.shape[2] * ctx.shape[3]
        return (dy / cells).expand(ctx.shape)


def _flat_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    return rows[:, None] * width + columns


def _window(pooled: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """In the input's flat plane: each window's corner [H, W], and the offsets from it [9]."""
    rows, columns, taps = (
        torch.arange(count, device=pooled.device) for count in (*pooled.shape[2:], SIZE)
    )
    corners = _flat_indices(rows * STRIDE - PADDING, columns * STRIDE - PADDING, width)
    return corners, _flat_indices(taps, taps, width).flatten()


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        pooled, indices = F.max_pool2d_with_indices(x, *_WINDOW)
        ctx.shape, width = x.shape, x.shape[3]
        ctx.layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
        corners, offsets = _window(pooled, width)
        tap_at = x.new_zeros((SIZE - 1) * (width + 1) + 1, dtype=torch.uint8)
        tap_at[offsets] = torch.arange(SIZE * SIZE, dtype=torch.uint8, device=x.device)
        # A window of nothing but -inf has no defined index on every device.
        ctx.save_for_backward(tap_at[indices.sub_(corners).clamp_(0, len(tap_at) - 1)])
        return pooled

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (taps,) = ctx.saved_tensors
        corners, offsets = _window(taps, ctx.shape[3])
        indices = offsets[taps.long()].add_(corners)
        dx = torch.empty(ctx.shape, dtype=dy.dtype, device=dy.device, memory_format=ctx.layout)
        # The operator reads only the input's shape and layout, so dx stands in for it.
        settings = *_WINDOW, (1, 1), False
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        # out= has no second derivative, and takes no batch of gradients.
        if torch.is_grad_enabled() or is_batched(dy) or has_tangent(dy):
            return torch.as_tensor(backward(dy, dx, *settings, indices))
        backward.grad_input(dy, dx, *settings, indices, grad_input=dx)
        return dx
