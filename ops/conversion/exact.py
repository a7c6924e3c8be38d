"""True zeros for a ReLU's readers, without a second tensor for backward.

The readers get a copy of the layer's output with zeros in place of the tiny negatives. Where one
of them saves that copy, the layer's own output is saved instead, and backward makes the copy again.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from leanseg.ops.conversion import operators
from leanseg.ops.runtime.ownership import trusted_hooks
from leanseg.ops.runtime.torch_private import current_saved_tensor_hooks, pytree, version_of


class _TrueZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        return source.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient  # the layer applies ReLU's mask


class Exact(Tensor):
    """Has stock's values and gradient, so code that bypasses it loses only the saving."""

    plain: Tensor
    source: Tensor  # the layer's output

    @staticmethod
    def of(source: Tensor) -> "Exact":
        if torch.compiler.is_compiling():  # tells the compiler to recompute rather than save
            plain = checkpoint(_TrueZeros.apply, source, use_reentrant=False)
        else:
            plain = _TrueZeros.apply(source)
        exact: Exact = plain.as_subclass(Exact)
        exact.plain, exact.source = plain, source
        return exact

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "reads_exact") for kind in types):
            return NotImplemented
        return call_saving_sources(func, *args, **(kwargs or {}))


def call_saving_sources(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function's result on plain tensors, with each Exact one's source saved in its place."""
    exact = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Exact)]
    if not exact:
        return function(*args, **kwargs)
    args, kwargs = _plain((args, kwargs))
    if torch.compiler.is_compiling():  # which cannot follow hooks
        if function not in operators.WEIGHTED or args[0] is not exact[0].plain:
            return function(*args, **kwargs)

        def read(source: Tensor) -> Any:
            return function(_TrueZeros.apply(source), *args[1:], **kwargs)

        return checkpoint(read, exact[0].source, use_reentrant=False)
    hooks = _SourceHooks(list(exact))
    trust = trusted_hooks() if hooks.outer is None else nullcontext()
    with ExitStack() as stack:
        stack.callback(hooks.exact.clear)  # the hooks live until backward
        with suppress(RuntimeError):  # under disable_saved_tensors_hooks, the copy is saved
            stack.enter_context(saved_tensors_hooks(hooks.pack, hooks.unpack))
            stack.enter_context(trust)
        result = function(*args, **kwargs)
    # An operation may return its input, as dropout does when it has nothing to drop.
    return next((each for each in exact if result is each.plain), result)


def _plain(thing: Any) -> Any:
    return pytree.tree_map(lambda leaf: leaf.plain if isinstance(leaf, Exact) else leaf, thing)


class _SourceHooks:
    """Only the innermost saved-tensor hooks run, so these call the ones around them."""

    def __init__(self, exact: list[Exact]) -> None:
        self.exact = exact
        self.outer = current_saved_tensor_hooks()

    def pack(self, tensor: Tensor) -> tuple[Any, bool]:
        is_unchanged = version_of(tensor) == 0
        sources = [each.source for each in self.exact if is_unchanged and tensor is each.plain]
        saved = sources[0] if sources else tensor
        return (self.outer[0] if self.outer else _hold)(saved), bool(sources)

    def unpack(self, packed: tuple[Any, bool]) -> Tensor:
        saved, is_source = packed
        tensor: Tensor = (self.outer[1] if self.outer else _release)(saved)
        return tensor.detach().relu() if is_source else tensor


def _hold(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _release(held: tuple[Tensor, int]) -> Tensor:
    """With the version check that autograd leaves out under hooks."""
    tensor, version = held
    if version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that backward needs was modified by an "
            "inplace operation. Make that operation out of place, or run backward before it."
        )
    return tensor
