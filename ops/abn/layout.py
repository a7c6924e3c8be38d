"""The two memory layouts that the kernels read, and how other tensors get into them."""

from typing import NamedTuple

import torch
from torch import Tensor

from leanseg.ops.runtime.torch_private import FakeTensor, is_zero_tensor


class Geometry(NamedTuple):
    """A dense tensor's memory as outer × channels × inner.

    NCHW is (N, C, H·W), and channels_last is (N·H·W, C, 1).
    """

    outer: int
    channels: int
    inner: int

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self, (self.channels * self.inner, self.inner, 1))


def _channels_innermost(x: Tensor) -> bool:
    if x.dim() == 4:
        return x.is_contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).is_contiguous()


def without_memory(tensor: Tensor) -> TypeError:
    return TypeError(
        f"the kernels cannot read a {type(tensor).__name__}, which has no memory of its own: "
        "pass its local tensor, or use leanseg.ops.ABN"
    )


def _materialised(tensor: Tensor) -> Tensor:
    """Copies a lazy tensor of autograd's, whose memory is missing or does not hold its values."""
    if tensor.is_neg() or is_zero_tensor(tensor):
        return torch.empty_like(tensor).copy_(tensor)
    if type(tensor) is Tensor or isinstance(tensor, FakeTensor):
        return tensor
    if tensor.numel() and not (tensor.is_meta or tensor.data_ptr()):
        raise without_memory(tensor)
    return tensor


def dense(x: Tensor) -> tuple[Tensor, Geometry]:
    """Returns x and its geometry. If no kernel can read x, it is copied to the nearer layout."""
    x = _materialised(x)
    batch, channels = x.shape[:2]
    values = x.numel() // channels
    if _channels_innermost(x):
        return x, Geometry(values, channels, 1)
    if x.stride(1) == 1 and channels > 1:
        order = (0, *range(2, x.dim()), 1)
        copy = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
        return copy, Geometry(values, channels, 1)
    return x.contiguous(), Geometry(batch, channels, values // max(batch, 1))


def laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    """Gives a tensor the memory order of the dense `model`, copying it only if that differs."""
    strides, wanted = tensor.stride(), model.stride()
    if strides == wanted or all(
        size == 1 or have == want
        for size, have, want in zip(model.shape, strides, wanted, strict=True)
    ):
        return _materialised(tensor)
    return torch.empty_like(model).copy_(tensor)


def matched(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Brings x and the residual to one shape and one dtype, as `+` would."""
    if residual is None:
        return x, None
    if not isinstance(residual, Tensor):
        raise TypeError(f"the residual must be a tensor, got {type(residual).__name__}")
    if residual.device != x.device:
        raise RuntimeError(f"the residual is on {residual.device}: move it to {x.device}, with x")
    if residual.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    return x, residual if residual.shape == x.shape else residual.expand_as(x)
