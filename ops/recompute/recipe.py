"""How to make a tensor again from others that backward keeps anyway."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanseg.ops.recompute.history import replaced
from leanseg.ops.runtime.torch_private import version_of

_local = threading.local()


def is_repeating() -> bool:
    return bool(getattr(_local, "repeating", False))


@contextmanager
def as_a_repeat() -> Iterator[None]:
    """No gradients, and no autocast, whose casts a repeat makes by itself."""
    with ExitStack() as stack:
        stack.callback(setattr, _local, "repeating", is_repeating())
        _local.repeating = True
        stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _itself(tensor: Tensor) -> Tensor:
    return tensor


class Recipe(NamedTuple):
    function: Callable[..., Tensor]  # of the sources; it holds no tensor
    sources: tuple[Tensor, ...]
    versions: tuple[int, ...]
    calls: int  # that the function makes

    @staticmethod
    def of(tensor: Tensor) -> "Recipe":
        return Recipe(_itself, (tensor,), (version_of(tensor),), 0)

    def is_current(self) -> bool:
        return self.versions == tuple(map(version_of, self.sources))


class _Operand(NamedTuple):
    function: Callable[..., Tensor]
    sources: slice


def compose(
    function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any], dtype: torch.dtype
) -> Recipe:
    """For a call with a Recipe in place of each tensor, which computed in `dtype`."""
    parts: list[Recipe] = []

    def operand(recipe: Recipe) -> _Operand:
        start = sum(len(part.sources) for part in parts)
        parts.append(recipe)
        return _Operand(recipe.function, slice(start, start + len(recipe.sources)))

    operands = replaced((args, kwargs), Recipe, operand)

    def again(*sources: Tensor) -> Tensor:
        def made(operand: _Operand) -> Tensor:
            tensor = operand.function(*sources[operand.sources])
            return tensor.to(dtype) if tensor.dim() else tensor  # as autocast or promotion did

        args, kwargs = replaced(operands, _Operand, made)
        return function(*args, **kwargs)

    return Recipe(
        again,
        tuple(source for part in parts for source in part.sources),
        tuple(version for part in parts for version in part.versions),
        1 + sum(part.calls for part in parts),
    )
