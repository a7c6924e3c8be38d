"""Imitates autocast and the choice of an attention kernel, which both pass meta tensors by.

The lists are those of torch.amp's reference, for the operators that segmentation networks use.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanseg.ops.recompute.atrous import atrous_conv
from leanseg.ops.recompute.history import replaced
from leanseg.ops.runtime.torch_private import fused_attention

_LOWERED = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "atrous_conv"),
}
_IN_FLOAT32 = {
    "cpu": {"grid_sample", "avg_pool3d", "max_unpool2d", "adaptive_avg_pool3d"},
    "cuda": {
        *("softmax", "log_softmax", "softplus", "layer_norm", "group_norm", "normalize", "norm"),
        *("sum", "cumsum", "prod", "exp", "log", "pow", "rsqrt", "reciprocal", "interpolate"),
    },
}


class AsOnDevice(TorchFunctionMode):
    """Treats meta tensors as a `target` type of device would, under autocast to `dtype`."""

    def __init__(self, target: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.target, self.dtype = target, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = name[2:-2] if name.startswith("__") else name
        if func is atrous_conv and self.target != "cpu":  # only a CPU runs it
            func, args = F.conv2d, (*args[:2], None, 1, args[2], args[2])
        widened = name in _IN_FLOAT32.get(self.target, ())
        if self.dtype != torch.float32 and (widened or name in _LOWERED):
            if any(kind not in (Tensor, nn.Parameter) for kind in types):
                return NotImplemented  # the subclass comes back with plain tensors
            dtype = torch.float32 if widened else self.dtype
            args, kwargs = replaced(
                (args, kwargs), Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t
            )
        if func is F.scaled_dot_product_attention:
            names = "query", "key", "value", "attn_mask", "dropout_p"
            given: Any = dict(zip(names, args, strict=False)) | kwargs
            query, key, value, mask, dropout = map(given.get, names)
            # A fused kernel holds no matrix of weights. The CPU's has the more conditions.
            learns_mask = mask is not None and mask.requires_grad
            cpu_can = not (dropout or learns_mask) and query.shape[-1] == value.shape[-1]
            if query.dim() == 4 and (cpu_can or self.target != "cpu"):
                mask = None if mask is None else mask.detach().to(query.dtype)
                return fused_attention(query, key, value, attn_mask=mask)[0]
        return func(*args, **kwargs)
