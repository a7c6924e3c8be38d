"""When the layer may overwrite its input, and how it notices that a saved tensor has changed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_local = threading.local()


@contextmanager
def trusted_hooks() -> Iterator[None]:
    """Promise that no saved-tensor hook in this block holds on to a layer's input."""
    before = getattr(_local, "trusted", False)
    _local.trusted = True
    try:
        yield
    finally:
        _local.trusted = before


def hooks_active() -> bool:
    """Saved-tensor hooks (checkpointing, offloading) switch off autograd's version checks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    """False wherever it can be seen that something else still reads x."""
    if x is residual or x._is_view():
        return False
    if x.requires_grad and (x.is_leaf or x.retains_grad or not torch.is_grad_enabled()):
        return False
    # Outside inference mode, forward gradients are off only inside an autograd function's forward.
    # That may be a reentrant checkpoint, which will run again from the same x.
    if not torch.is_inference_mode_enabled() and (
        x.is_inference() or not torch._C._is_fwd_grad_enabled()
    ):
        return False
    if hooks_active() and not getattr(_local, "trusted", False):
        return False
    # Autograd holds a saved input itself, and a saved output or a view holds its storage.
    # The storage's two rightful holders are x and the handle made here.
    storage = x.untyped_storage()
    holders: int = x._use_count()  # type: ignore[attr-defined]
    return holders == 1 and torch._C._storage_Use_Count(storage._cdata) == 2


class Witness:
    """Follows a tensor's version without keeping its memory alive."""

    def __init__(self, tensor: Tensor, role: str) -> None:
        self.alias = tensor.detach()
        self.alias.data = tensor.new_empty(0)  # drops the storage, keeps the version counter
        self.version = self.alias._version
        self.role = role

    def check(self) -> None:
        if self.alias._version != self.version:
            raise RuntimeError(
                f"the {self.role} of an InPlaceABN was modified by an inplace operation, and "
                "backward needs it. Make that operation out of place (y = y + r, inplace=False), "
                "or pass the shortcut to the layer: layer(x, residual=r)."
            )
