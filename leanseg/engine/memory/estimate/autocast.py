"""What autocast and the choice of an attention kernel would do, for tensors on the meta device.

Both pass meta tensors by. The lists are those of torch.amp's reference, for the operators that
segmentation networks use.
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
            args, kwargs = _cast((args, kwargs), torch.float32 if widened else self.dtype)
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *others: Any,
        **options: Any,
    ) -> Tensor:
        """A fused kernel holds no matrix of weights. The CPU's has the more conditions."""
        learns_mask = attn_mask is not None and attn_mask.requires_grad
        cpu_can = not (dropout_p or learns_mask) and query.shape[-1] == value.shape[-1]
        if query.dim() != 4 or (self.target == "cpu" and not cpu_can):
            arguments: Any = (query, key, value, attn_mask, dropout_p, *others)
            return F.scaled_dot_product_attention(*arguments, **options)
        mask = None if attn_mask is None else attn_mask.detach().to(query.dtype)
        result: Tensor = fused_attention(query, key, value, attn_mask=mask)[0]
        return result


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    return replaced(arguments, Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)
