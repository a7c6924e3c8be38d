"""Standard batch norm, which keeps its input. torch cannot sync it on CPUs, so this does."""

from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.backends import torch_backend
from leanseg.ops.abn.backends.interface import Norm, Table, statistics_dtype
from leanseg.ops.abn.exchange import Group, total_sums
from leanseg.ops.abn.function import refuse_func_transform, refuse_tangent, require_plain_backward
from leanseg.ops.abn.passes import forward_pass, repeat_pass
from leanseg.ops.recompute.recorder import before_kernel
from leanseg.ops.runtime.torch_private import CAN_SAVE, SyncBatchNormFunction


class _SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, group: Group
    ) -> Tensor:
        # Without a residue floor, as the CUDA operator.
        identity = resolve_activation("identity", 0.0, x.dtype, False)._replace(residue_floor=0.0)
        backend = None if CAN_SAVE else torch_backend  # the kernels rely on private calls
        finish = before_kernel((x, None), norm[2:5])
        saved = forward_pass(x, None, norm, identity, False, None, group, backend)
        if finish is not None:
            finish(partial(repeat_pass, saved.table, identity, False), saved.y, False)
        ctx.save_for_backward(x, saved.table)
        ctx.group = group
        return saved.y

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        require_plain_backward(dz)
        x, table = ctx.saved_tensors
        per_channel = (-1, x.shape[1], *[1] * (x.dim() - 2))
        rows = table.view(per_channel)
        axes = (0, *range(2, x.dim()))
        normalised = (x - rows[Table.MEAN]).mul_(rows[Table.INVSTD])
        sums = torch.stack([dz.sum(axes, dtype=table.dtype), (normalised * dz).sum(axes)])
        shift, slope = total_sums(sums, ctx.group).view(per_channel) / -rows[Table.COUNT]
        dx = normalised.mul_(slope).add_(shift).add_(dz)
        dx.mul_(rows[Table.WEIGHT] * rows[Table.INVSTD])
        _, wants_weight, wants_bias, _, _ = ctx.needs_input_grad
        return dx, sums[1] if wants_weight else None, sums[0] if wants_bias else None, None, None


def standard_batch_norm(x: Tensor, norm: Norm, group: Group | None) -> Tensor:
    """Batch norm on stock operators, across `group` if there is one."""
    if group is not None:
        refuse_func_transform()
        for tensor in (x, norm.weight, norm.bias):
            refuse_tangent(tensor)
        if not x.is_cuda or SyncBatchNormFunction is None:
            return cast(Tensor, _SyncBatchNorm.apply(x, norm.weight, norm.bias, norm, group))
    momentum = 0.0
    if norm.batches is not None:
        norm.batches.add_(1)
        momentum = 1 / float(norm.batches) if norm.momentum is None else norm.momentum
    mean, variance = norm.running_mean, norm.running_var
    if group is None:
        return F.batch_norm(
            x, mean, variance, norm.weight, norm.bias, norm.batch_statistics, momentum, norm.eps
        )
    if mean is None:  # the CUDA operator would take its dtype from x, and refuse a half one
        mean, variance = x.new_zeros((2, x.shape[1]), dtype=statistics_dtype(x.dtype)).unbind()
    arguments = norm.weight, norm.bias, mean, variance, norm.eps, momentum, group
    return cast(Tensor, SyncBatchNormFunction.apply(x, *arguments, dist.get_world_size(group)))
