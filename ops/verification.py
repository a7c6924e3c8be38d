"""`verify`: measures what the in-place layers save in a model, and what they cost in accuracy."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from leanseg.ops.conversion.model import apply_conversion, conversion_report, revert
from leanseg.ops.modules import ABN
from leanseg.ops.recompute.history import replaced, tensors_in
from leanseg.ops.runtime.torch_private import TorchDispatchMode

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class Verification(NamedTuple):
    """What `verify` measured. Memory is the bytes that a forward pass leaves for backward.

    An error is the distance of all parameters' gradients from float64's, over the size of those.
    """

    memory: int
    stock_memory: int
    error: float
    stock_error: float

    def __str__(self) -> str:
        ours, stock = self.memory / 2**20, self.stock_memory / 2**20
        return (
            f"Kept for backward: {ours:,.1f} MiB, {ours / stock:.0%} of PyTorch's {stock:,.1f}.\n"
            f"Gradient error against float64: {self.error:.1e}. PyTorch's own is "
            f"{self.stock_error:.1e}."
        )


def verify(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Verification:
    """Trains copies of the model for one pass: in place, on stock operators, and in float64.

    The model is not changed. One that has not been converted is measured as `convert` would make
    it. Call this under your own autocast, if you use one. Dropout layers are switched off.
    """
    stock, lean = revert(copy.deepcopy(model)), copy.deepcopy(model)
    report = conversion_report(lean)
    is_hand_placed = any(isinstance(module, ABN) for module in lean.modules())
    if not report.converted and (report.left_alone or not is_hand_placed):
        apply_conversion(lean)
    state, arguments = copy.deepcopy(lean.state_dict()), (inputs, keywords)
    _one_pass(lean, arguments)  # each pass is planned from the one before
    lean.load_state_dict(state)
    doubled = replaced(arguments, Tensor, lambda x: x.double() if x.is_floating_point() else x)
    exact, _ = _one_pass(copy.deepcopy(stock).double(), doubled)  # autocast leaves float64 alone
    (ours, memory), (theirs, stock_memory) = (_one_pass(m, arguments) for m in (lean, stock))
    error, stock_error = (float((one - exact).norm() / exact.norm()) for one in (ours, theirs))
    return Verification(memory, stock_memory, error, stock_error)


def _one_pass(model: nn.Module, arguments: Any) -> tuple[Tensor, int]:
    """The gradient of a fixed random mix of the outputs, and the bytes that forward left."""
    if not (parameters := [one for one in model.parameters() if one.requires_grad]):
        raise ValueError("verify needs a model with a parameter that requires a gradient")
    for module in model.modules():
        if isinstance(module, _DROPOUTS):  # a GPU draws other numbers for float64
            module.eval()
    device = parameters[0].device
    inputs, keywords = replaced(arguments, Tensor, lambda x: x.detach().clone())
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        with _Allocations() as allocations:
            outputs = [x for x in tensors_in(model(*inputs, **keywords)) if x.requires_grad]
        kept, generator = allocations.alive(), torch.Generator().manual_seed(0)
        if not outputs:
            raise ValueError("verify needs a model that returns a tensor with a gradient")
        mix = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
        with torch.autocast(device.type, enabled=False):
            gradients = torch.autograd.grad(outputs, parameters, mix, materialize_grads=True)
    return torch.cat([one.flatten().double().cpu() for one in gradients]), kept


class _Allocations(TorchDispatchMode):
    """Follows the memory that operators allocate, without keeping any of it alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tensors_in(args):  # a view of a weight or an input allocates nothing
            self._note(x, is_new=False)
        result = func(*args, **(kwargs or {}))
        for x in tensors_in(result):
            self._note(x, is_new=True)
        return result

    def _note(self, x: Tensor, is_new: bool) -> None:
        if x.layout is torch.strided:
            storage = x.untyped_storage()
            self._sizes.setdefault(StorageWeakRef(storage), storage.nbytes() * is_new)

    def alive(self) -> int:
        return sum(size for storage, size in self._sizes.items() if not storage.expired())
