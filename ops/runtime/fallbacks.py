"""Public replacements for private parts of torch. They are slower, and give the same results."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn


class Absent:
    """In place of a class. Nothing is an instance of it."""


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def parameters_and_buffers(norm: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    names = "running_mean", "running_var", "num_batches_tracked"
    return {"weight": norm.weight, "bias": norm.bias}, {name: getattr(norm, name) for name in names}


def common_base(one: type, other: type) -> Any:
    return next(base for base in one.__mro__ if issubclass(other, base))


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors_of(node: Any) -> list[Any]:
    """The handles of the tensors that a node of autograd's graph has saved."""
    found = [getattr(node, name) for name in _saved_names(type(node))]
    return [one for each in found for one in (each if isinstance(each, tuple) else (each,))]
