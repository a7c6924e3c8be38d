"""Scaled dot-product attention that is quick on a CPU in bfloat16.

There, plain matrix products take under half the time of PyTorch's fused kernel. They run for a few
heads at a time, and backward makes the weights again, so no more is kept than that kernel keeps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.recompute.recorder import current_recorder
from leanseg.ops.runtime.torch_private import needs_stock_operators

MOST_TOKENS = 4200  # beyond this, one head's weights take too much memory
WEIGHTS_AT_ONCE = 1 << 19  # so that they stay in the cache


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`F.scaled_dot_product_attention` of three tensors of N × heads × tokens × width."""
    is_suited = query.is_cpu and query.dtype is torch.bfloat16 and not torch.compiler.is_compiling()
    if not is_suited or query.shape[2] > MOST_TOKENS or needs_stock_operators():
        return F.scaled_dot_product_attention(query, key, value)
    result: Tensor = _Attention.apply(query, key, value)
    return result


def _by_heads(query: Tensor, key: Tensor, *others: Tensor) -> Any:
    """Yields the softmax weights of a few heads at a time, and those heads of every argument."""
    # The softmax ignores the keys' mean. Without it the scores are small, and so round less.
    key = (key - key.mean(2, keepdim=True)) * key.shape[3] ** -0.5
    count = max(1, WEIGHTS_AT_ONCE // query.shape[2] ** 2)
    for heads in zip(*(x.flatten(0, 1).split(count) for x in (query, key, *others)), strict=True):
        yield (heads[0] @ heads[1].mT).softmax(2), *heads


def _forward(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    parts = [weights @ v for weights, _, _, v in _by_heads(query, key, value)]
    return torch.cat(parts).view(value.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.shares_saved_tensors = True  # backward only reads them
        if (recorder := current_recorder()) is None:
            return _forward(query, key, value)
        y = recorder.unseen(_forward, query, key, value)
        recorder.note_kernel(y, _forward, query, key, value, arithmetic=2 * y.shape[2] * y.numel())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        query, key, value = ctx.saved_tensors
        parts = []
        for weights, q, k, v, d in _by_heads(query, key, value, dy):
            weighted = (d @ v.mT).mul_(weights)
            dscores = weighted.addcmul(weights, weighted.sum(2, keepdim=True), value=-1)
            parts.append((dscores @ k, dscores.mT @ q * q.shape[2] ** -0.5, weights.mT @ d))
        return tuple(torch.cat(each).view(dy.shape) for each in zip(*parts, strict=True))
