"""What autograd holds in place of a recorded tensor, and how backward gets the tensor back."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from leanseg.ops.recompute import history
from leanseg.ops.recompute.history import Layout, View
from leanseg.ops.runtime.ownership import Held
from leanseg.ops.runtime.torch_private import current_node


class Saved:
    """What autograd holds in place of a tensor that the recorder follows."""

    __slots__ = ("dtype", "position", "view")

    def __init__(self, view: View, position: int, dtype: torch.dtype | None = None) -> None:
        self.view, self.position, self.dtype = view, position, dtype  # if it is a cast of the view


def unpack(saved: Saved | Held) -> Tensor:
    """The saved-tensor hook that gives backward its tensor."""
    if type(saved) is not Saved:
        return saved.read()  # type: ignore[union-attr]
    tensor = history.read(saved.view, saved.position)
    if saved.dtype is not None:
        return tensor.to(saved.dtype)
    node = current_node()
    # Others' fused kernels may write their gradient over it, and a repeat may still need it.
    is_foreign = isinstance(node, FunctionCtx) and not hasattr(node, "shares_saved_tensors")
    return tensor.clone() if is_foreign else tensor


class HeldStorage(Held):
    """Keeps the old numbers after `tensor.data = ...`, which raises no version."""

    def __init__(self, tensor: Tensor, version: int, layout: Layout) -> None:
        self.tensor, self.version = tensor, version
        self.storage, self.layout = tensor.untyped_storage(), layout

    def read(self) -> Tensor:
        tensor = super().read()
        if tensor.untyped_storage() is self.storage:
            return tensor
        empty = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return history.laid_over(self.layout, empty.set_(self.storage))
