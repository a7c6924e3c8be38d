"""The layer for torch.compile: stock operators, arranged so that it keeps x and makes y again."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from leanseg.ops.abn.activation import activate_, statistics_dtype
from leanseg.ops.abn.backends.interface import Norm


def _statistics(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The mean and the variance that normalise x. It updates the running ones."""
    dtype = statistics_dtype(x.dtype)
    running_mean, running_var = norm.running_mean, norm.running_var
    if not norm.batch_statistics:
        assert running_mean is not None and running_var is not None
        return running_mean.to(dtype), running_var.to(dtype)
    variance, mean = torch.var_mean(x.to(dtype), [0, *range(2, x.dim())], correction=0)
    if running_mean is not None and running_var is not None:
        share: Tensor | float = norm.momentum or 0.0
        if norm.batches is not None:
            norm.batches.add_(1)
            if norm.momentum is None:
                share = 1 / norm.batches.to(dtype)
        count = x.numel() // x.shape[1]
        unbiased = variance.detach() * count / (count - 1)
        running_mean.copy_(running_mean * (1 - share) + mean.detach() * share)
        running_var.copy_(running_var * (1 - share) + unbiased * share)
    return mean, variance


def compiled_activated_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, name: str, param: float
) -> Tensor:
    """Computes act(bn(x) + residual) under torch.compile. The residual has x's shape and dtype."""
    shape = (-1, *[1] * (x.dim() - 2))
    mean, variance = _statistics(x, norm)
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight

    def output(
        x: Tensor, residual: Tensor | None, mean: Tensor, scale: Tensor, bias: Tensor | None
    ) -> Tensor:
        z = (x - mean.view(shape)) * scale.view(shape)
        if bias is not None:
            z = z + bias.view(shape)
        if residual is not None:
            z = z + residual
        return activate_(z, name, param).to(x.dtype)

    # The compiler repeats a checkpoint's operators for any reader of their result.
    y: Tensor = checkpoint(
        output, x, residual, mean, scale, norm.bias, use_reentrant=False, preserve_rng_state=False
    )
    return y
