"""Chooses the fused loss's back end for a tensor."""

from torch import Tensor

from leanseg.ops.backends import loss_torch
from leanseg.ops.backends.loss_interface import LossBackend


def loss_backend(logits: Tensor) -> LossBackend:
    return loss_torch
