"""Chooses the fused loss's back end. It follows the layer's, unless its own kernels fail."""

import importlib
import os
from functools import cache
from typing import Any

from torch import Tensor

from leanseg.ops.abn.backends import backend_name, falling_back
from leanseg.ops.loss.backends import torch_backend
from leanseg.ops.loss.backends.interface import LossBackend
from leanseg.ops.loss.backends.self_check import Variant, self_check
from leanseg.ops.runtime.native import load_library

TRITON_CLASSES = 1024  # a pixel's classes must fit in one program's registers


def loss_backend(logits: Tensor, labels: Tensor, *, focal: bool = False) -> LossBackend:
    variant = logits.device, logits.dtype, labels.dtype, logits.shape[1], focal
    return _chosen(os.environ.get("LEANSEG_BACKEND"), *variant)


@cache
def _chosen(forced: str | None, *fields: Any) -> LossBackend:
    variant = Variant(*fields)
    name = backend_name(variant.device)
    if name == "torch" or (name == "triton" and variant.classes > TRITON_CLASSES):
        return torch_backend.run
    # Triton's interpreter, on a CPU, is for tests and is not checked.
    return _started(name, variant if variant.device.type == "cuda" else None, forced)


@cache
def _started(name: str, check: Variant | None, forced: str | None) -> LossBackend:
    with falling_back(f"the fused loss's {name} kernels cannot run", forced):
        backend: LossBackend = importlib.import_module(f"{__name__}.{name}_backend").run
        if name == "cpu":
            load_library("loss")
        if check:
            self_check(backend, check)
        return backend
    return torch_backend.run
