"""Prepares a network for inference: folds its norms into its convolutions, and casts them once."""

from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanseg.models.backbones.resnet import Block, ResNet
from leanseg.models.heads.deeplab import DeepLabV3Plus
from leanseg.models.layers import Conv
from leanseg.models.segmenter import Segmenter
from leanseg.ops import winograd
from leanseg.ops.abn.activation import activate_
from leanseg.ops.modules import ABN
from leanseg.ops.runtime.torch_private import fused_convolution, pack_weight, packs

BAND_CELLS, REACH = 1 << 14, 2  # for DeepLabV3+'s decoder, and how many rows it sees to each side


class FoldedConv(nn.Module):
    """A convolution, and the norm, the residual add and the activation that follow it."""

    def __init__(self, conv: Conv, norm: ABN, dtype: torch.dtype) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.dtype, self.plain = dtype, conv.weight
        self.scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        # It stays in float32: rounded, it would change more pixels than all other rounding does.
        self.bias = norm.bias - norm.running_mean * self.scale
        self.geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self.has_onednn = conv.weight.is_cpu and packs(dtype)
        self._packed: tuple[object, Tensor] = None, conv.weight  # with the input's shape
        self.activation, self.dilation = (norm.activation, norm.activation_param), conv.dilation[0]
        self.is_3x3 = (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)

    @cached_property
    def weight(self) -> Tensor:
        return (self.plain * self.scale.view(-1, 1, 1, 1)).to(self.dtype)

    @cached_property
    def matrices(self) -> Tensor:
        return winograd.transformed(self.plain).mul_(self.scale).to(self.dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, is_relu = x.to(self.dtype), self.activation[0] == "relu"
        if self.is_3x3 and winograd.is_quicker(x, len(self.bias), self.dilation):
            y = winograd.convolve(x, self.matrices, self.bias, self.dilation, residual, is_relu)
            return y if is_relu else activate_(y, *self.activation)
        if self.has_onednn:
            is_done = is_relu and residual is None
            y = self._onednn(x, "relu" if is_done else "none")
            if is_done:
                return y
        else:
            y = F.conv2d(x, self.weight, None, *self.geometry).add_(self.bias.view(-1, 1, 1))
        return activate_(y if residual is None else y.add_(residual), *self.activation)

    def _onednn(self, x: Tensor, activation: str) -> Tensor:
        stride, padding, *rest = self.geometry
        shape, packed = self._packed
        if shape != x.shape:  # weights that were packed for another can be a hundred times slower
            packed = pack_weight(self.weight, padding, stride, *rest, x.shape)
            self._packed = x.shape, packed
        x = x.contiguous(memory_format=torch.channels_last)
        y: Tensor = fused_convolution(
            x, packed, self.bias, padding, stride, *rest, activation, [], ""
        )
        return y


@torch.no_grad()
def folded(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Returns a quicker model for autocast in `dtype`, valid until the weights change or move.

    It shares tensors with `model`. Code that leanseg did not write is left as it is.
    """
    if not isinstance(model, Segmenter):
        return model
    shared = [*model.parameters(), *model.buffers(), *[model.backbone] * model.is_external]
    if not all(each.sum().isfinite() for each in model.state_dict().values() if each.is_cpu):
        return model  # oneDNN's fused ReLU turns NaN into 0, which would hide the damage
    replaced: dict[int, Any] = {id(each): each for each in shared}
    ours = (part for part in model.children() if type(part).__module__.startswith("leanseg."))
    for conv, norm in (pair for part in ours for each in part.modules() for pair in _pairs(each)):
        # The norm's place, since only that is given the residual.
        replaced |= {id(conv): nn.Identity(), id(norm): FoldedConv(conv, norm, dtype)}
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not model.is_external:
            replaced |= {id(each): each.to(dtype) for each in layer.parameters()}
    on_cpu = next(model.parameters()).is_cpu
    if on_cpu and type(model.backbone) is ResNet:
        replaced[id(model.backbone.maxpool)] = _MaxPool()
    quick: Segmenter = deepcopy(model, replaced)
    if on_cpu and type(head := quick.head) is DeepLabV3Plus:
        vars(head)["decode"] = partial(_in_bands, partial(DeepLabV3Plus.decode, copy(head)))
    return quick


class _MaxPool(nn.Module):
    """A ResNet's pooling of 3×3 at stride 2. Torch's takes longer, since it also finds indices."""

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(2):  # rows, and then columns
            pooled, between = x[:, :, ::2].clone(), x[:, :, 1::2]
            pooled[:, :, : between.shape[2]].clamp_(min=between)
            pooled[:, :, 1:].clamp_(min=between[:, :, : pooled.shape[2] - 1])
            x = pooled.mT
        return x


def _in_bands(decode: Callable[[Tensor, Tensor], Tensor], x: Tensor, low: Tensor) -> Tensor:
    """Decodes some rows at a time. Their maps stay in the cache, and need no fresh pages."""
    rows, bands = max(8 * REACH, BAND_CELLS // (len(x) * x.shape[3])), []
    for top in range(0, x.shape[2], rows):
        seen = slice(max(0, top - REACH), top + rows + REACH)
        logits = decode(x[:, :, seen], low[:, :, seen])
        bands.append(logits[:, :, top - seen.start :][:, :, :rows])
    return torch.cat(bands, 2)


def _pairs(module: nn.Module) -> Iterator[tuple[Conv, ABN]]:
    """Yields the module's convolutions that only a norm reads, each with that norm."""
    if type(module) in (Block, ResNet) or type(module).forward is nn.Sequential.forward:
        for conv, norm in pairwise(module.children()):
            if type(conv) is Conv and conv.bias is None and _is_plain(norm):
                yield conv, norm


def _is_plain(norm: nn.Module) -> TypeGuard[ABN]:
    """Whether it is one of leanseg's own norms, with a scale, a shift and running statistics."""
    is_ours = isinstance(norm, ABN) and type(norm).__module__ == ABN.__module__
    return is_ours and bool(norm.affine and norm.track_running_stats)
