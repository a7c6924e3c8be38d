"""The operator calls of one forward pass, from which backward makes dropped tensors again.

A `Value` lives while a saved tensor or another value's call refers to it. Reference counting
therefore frees each tensor right after its last reader in backward.
"""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanseg.ops.runtime.ownership import Held

ALWAYS, NEVER = math.inf, -math.inf  # as `hold_from`: kept by forward; dropped after each use

Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]  # dtype, shape, strides and offset

_ATOMS = frozenset((int, float, bool, type(None)))  # quicker to rule out than any other class
_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"

_order = attrgetter("order")
_local = threading.local()
_lock = threading.RLock()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """What one storage holds between two writes."""

    nbytes: int
    version: int  # of its tensors; another shows a write that no operator made
    layout: Layout  # of the tensor that it was made as, or first seen as
    held: Held | None = None  # a tensor of that layout
    call: "Call | None" = None  # that makes it again
    number: int = -1  # in the plan, which leaves out weights and their casts
    # Once backward has come down to this position, it stays when made. None if there is no plan.
    hold_from: float | None = None


class View(NamedTuple):
    """A tensor, as a place in a value's storage."""

    value: Value
    layout: Layout


@dataclass(eq=False, slots=True)
class Call:
    """One call of an operator or a kernel."""

    order: int  # later than the calls that made its inputs
    function: Callable[..., Any]
    args: Sequence[Any]  # with a View in place of each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    written: Value | None = None  # the input that it changes, whose successor is its first output
    outputs: list["weakref.ref[Value] | None"] = field(default_factory=list)


def layout_of(tensor: Tensor) -> Layout:
    """Where a tensor's numbers lie in its storage."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def laid_over(layout: Layout, memory: Tensor) -> Tensor:
    """A tensor of this layout in another tensor's storage."""
    dtype, shape, strides, offset = layout
    if memory.dtype is dtype:
        return memory.as_strided(shape, strides, offset)
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)


def replaced(thing: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested arguments with each instance of `kind` changed. Quicker than a pytree."""
    if type(thing) in (list, tuple):
        return type(thing)([x if type(x) in _ATOMS else replaced(x, kind, change) for x in thing])
    if type(thing) is dict:
        return {key: replaced(item, kind, change) for key, item in thing.items()}
    return change(thing) if isinstance(thing, kind) else thing


def tensors_in(thing: object) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(thing, Tensor):
        return [thing]
    if isinstance(thing, list | tuple):
        return [tensor for x in thing if type(x) not in _ATOMS for tensor in tensors_in(x)]
    return tensors_in([*thing.values()]) if isinstance(thing, Mapping) else []


def copy_of(value: Value, tensor: Tensor) -> Tensor:
    """A value's tensor on a copy of its whole storage."""
    flat = tensor.detach().as_strided((value.nbytes // tensor.element_size(),), (1,), 0)
    return laid_over(value.layout, flat.clone())


def is_repeating() -> bool:
    """Whether this thread is making a dropped tensor again."""
    return bool(getattr(_local, "repeating", False))


def read(view: View, position: float = 0) -> Tensor:
    """The tensor for the part of backward that is at `position`, made again if it was dropped."""
    value, layout = view
    if value.held is not None:
        tensor = value.held.read()
    elif torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)):
        with torch.no_grad(), ExitStack() as stack:  # the calls include autocast's own casts
            for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
                stack.enter_context(torch.autocast(kind, enabled=False))
            return read(view, position)
    else:
        _local.repeating = True
        try:
            with _lock:  # each device has its own thread in backward
                tensor = _make_again(value, position)
        finally:
            _local.repeating = False
    return tensor if layout is value.layout else laid_over(layout, tensor)


def _missing(target: Value) -> tuple[list[Call], dict[Value, int]]:
    """The calls that make the target from what is held, latest first, and each input's readers."""
    calls, readers = [target.call] if target.call else [], dict[Value, int]()
    for call in calls:
        for value in call.inputs:
            readers[value] = readers.get(value, 0) + 1
            if value.held is None and value.call is not None and value.call not in calls:
                calls.append(value.call)
    calls.sort(key=_order, reverse=True)
    return calls, readers


def _make_again(target: Value, position: float) -> Tensor:
    calls, readers = _missing(target)
    passing: dict[Value, Tensor] = {}  # made on the way, and not to be held
    readers[target] = 1
    while calls:
        _run(calls.pop(), passing, readers, position, len(calls))
    return passing[target] if target.held is None else target.held.read()


def _run(
    call: Call, passing: dict[Value, Tensor], readers: dict[Value, int], position: float, left: int
) -> None:
    """Repeats one call, holds or passes on its outputs, and lets go of its finished inputs."""
    memory = {v: passing[v] if v.held is None else v.held.read() for v in call.inputs}
    for value in call.inputs:
        readers[value] -= 1
        if not readers[value]:
            del readers[value]
            passing.pop(value, None)
    if (written := call.written) is not None and (written.held is not None or written in readers):
        memory[written] = copy_of(written, memory[written])

    def tensor_of(view: View) -> Tensor:
        value, layout = view
        return memory[value] if layout is value.layout else laid_over(layout, memory[value])

    args = [tensor_of(x) if type(x) is View else replaced(x, View, tensor_of) for x in call.args]
    result = call.function(*args, **(call.kwargs and replaced(call.kwargs, View, tensor_of)))
    results = [result] if type(result) is Tensor else tensors_in(result)
    for index, reference in enumerate(call.outputs):
        if reference is None or (output := reference()) is None or output.held is not None:
            continue
        if written is not None and index == 0:
            tensor = laid_over(output.layout, memory[written])
        elif layout_of(tensor := results[index - (written is not None)]) != output.layout:
            dtype = output.layout[0]  # another kernel was chosen this time
            blank = tensor.new_empty(output.nbytes // dtype.itemsize, dtype=dtype)
            tensor = laid_over(output.layout, blank).copy_(tensor)
        if _stays(output, position, left):
            output.held, output.call = Held(tensor), None
        elif output in readers:
            passing[output] = tensor


def _stays(value: Value, position: float, left: int) -> bool:
    """Whether to hold a value that was made with `left` calls to go to the target."""
    if value.hold_from is not None:
        return position <= value.hold_from
    # Holding ever sparser links of a chain of n takes log n tensors, and n log n calls.
    return left in (0, 2, 8, 26, 80)
