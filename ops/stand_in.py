"""How `update_bn` and `convert_sync_batchnorm` find a layer that is not a BatchNorm.

Both look for BatchNorms and have no hook, so the layer shows them one that stands in for it. No
other caller may see it. A loop that initialises, freezes, folds or groups a model's norms would
meet the layer twice, or fail on a norm without weights. Only the call stack tells them apart.
"""

import inspect
from types import FrameType
from typing import Any

import torch
from torch import nn

from leanseg.ops.runtime.torch_private import BatchNorm, NormBase

STAND_IN = "batch_norm_stand_in"  # its name among the layer's children
_WALKS = frozenset(("modules", "named_modules", "named_children"))


class StandIn(BatchNorm):
    """A BatchNorm without tensors, which passes on to the layer what `update_bn` does to it."""

    def __init__(self, layer: NormBase) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, False, False)
        vars(self)["layer"] = layer  # not as a child, or a walk would never end

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "momentum" and "layer" in vars(self):
            vars(self)["layer"].momentum = value

    def reset_running_stats(self) -> None:
        if "layer" in vars(self):
            vars(self)["layer"].reset_running_stats()


def shows_stand_in(layer: nn.Module, function: str) -> bool:
    """Whether it is torch's or timm's `function` that is walking over the layer."""
    if isinstance(layer, BatchNorm) or torch.compiler.is_compiling():  # converted norms are found
        return False
    frame: FrameType | None = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_code.co_name in _WALKS:
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != function:
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "timm")
