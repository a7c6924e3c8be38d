"""When the layer may overwrite its input, and how it notices that a saved tensor has changed."""

import sys

import torch
from torch import Tensor

from leanseg.ops.runtime import torch_private


def hooks_active() -> bool:
    """Whether saved-tensor hooks, as of a checkpoint, have switched off the version checks."""
    return torch_private.current_saved_tensor_hooks() is not None


def may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    """Whether the layer may write over x: not if there is any sign that other code reads it."""
    if x is residual or torch_private.base_of(x) is not None:
        return False
    if x.requires_grad and (x.is_leaf or x.retains_grad or not torch.is_grad_enabled()):
        return False
    # Outside inference mode, forward gradients are off only inside an autograd function's forward.
    # That may be a reentrant checkpoint, which will run again from the same x.
    if not torch.is_inference_mode_enabled() and (
        x.is_inference() or not torch_private.forward_grad_enabled()
    ):
        return False
    if hooks_active():
        return False
    # Autograd holds a saved input itself, and a saved output or a view holds its storage.
    return torch_private.tensor_use_count(x) == 1 and not is_shared(x)


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor uses this one's memory."""
    return _storage_users(tensor)[0] != 2  # the tensor, and the Python object that was asked


def _storage_users(tensor: Tensor) -> tuple[int, int]:
    """Counts a storage's users in C++, and in Python, where all who ask get the same object."""
    storage = tensor.untyped_storage()
    handle = torch_private.storage_handle(storage)
    return torch_private.storage_use_count(handle), sys.getrefcount(storage)


# What Python counts for a storage that nobody holds depends on its version, and on torch's.
with torch_private.without_dispatch_modes():
    _UNSHARED = 2, _storage_users(torch.empty(1, device="cpu"))[1]


def is_last_reader(alias: Tensor) -> bool:
    """Whether nothing but `alias`, which the caller has just made, can reach its memory.

    Any other tensor on that memory counts as a user of the storage, whoever holds it.
    """
    if type(alias) is not Tensor or _storage_users(alias) != _UNSHARED:
        return False
    # Memory that NumPy has seen, or that torch did not allocate, cannot be resized.
    storage = alias.untyped_storage()
    return storage.resizable() and not (alias.is_cpu and storage.is_shared())


class Held:
    """A tensor for backward, with the version check that autograd leaves out under hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, torch_private.version_of(tensor)

    def detach(self) -> None:
        """Cuts the tensor from its graph, or a saved output would never be freed."""
        self.tensor = self.tensor.detach()  # shares the version counter

    def is_unchanged(self) -> bool:
        return torch_private.version_of(self.tensor) == self.version

    def read(self) -> Tensor:
        if not self.is_unchanged():
            raise RuntimeError(
                f"a tensor of shape {tuple(self.tensor.shape)} that backward needs was modified by "
                "an inplace operation. Make that operation out of place, or run backward before it."
            )
        return self.tensor


class Witness(Held):
    """Follows a tensor's version without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        alias = tensor.detach()
        alias.data = tensor.new_empty(0)  # drops the storage, keeps the version counter
        super().__init__(alias)

    def check(self) -> None:
        if not self.is_unchanged():
            raise RuntimeError(
                "the output of an InPlaceABN was modified by an inplace operation, and "
                "backward needs it. Make that operation out of place (y = y + r, inplace=False), "
                "or pass the shortcut to the layer: layer(x, residual=r)."
            )
