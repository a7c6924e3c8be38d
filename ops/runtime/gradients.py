"""Gradients that are more than a plain tensor, which kernels and collectives cannot take."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from leanseg.ops.runtime.torch_private import needs_stock_operators

BATCHED = "batched gradients (is_grads_batched=True, vectorize=True, or vmap over autograd.grad)"


def is_batched(tensor: Tensor) -> bool:
    """Whether a tensor is vmap's batch, which looks like one tensor but has no address."""
    if type(tensor) is Tensor:
        try:
            tensor.data_ptr()
        except RuntimeError:
            return tensor.layout == torch.strided
    return False


def has_tangent(tensor: Tensor | None) -> bool:
    may_have = needs_stock_operators()  # far quicker than unpacking
    return may_have and tensor is not None and unpack_dual(tensor).tangent is not None
