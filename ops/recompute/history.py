"""The operator calls of one forward pass, from which backward makes dropped tensors again.

A `Value` lives while a saved variable or another value's call refers to it. Reference counting
therefore frees each rebuilt tensor right after its last reader in backward.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanseg.ops.runtime.ownership import Held


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, memory: Tensor) -> Tensor:
        """A tensor of this layout in the other one's storage."""
        if memory.dtype is self.dtype:
            return memory.as_strided(*self[1:])
        view = memory.new_empty(0, dtype=self.dtype)
        return view.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(eq=False)
class Value:
    """What one storage holds between two writes."""

    nbytes: int
    version: int  # of its tensors; another shows a write that no operator made
    held: Held | None = None
    call: "Call | None" = None  # that makes it again
    number: int = -1  # among the values that have a call, in order
    saved_at: int = -1  # the position of the latest call when autograd last saved it
    kept: bool = False  # the plan holds it from forward on
    segment: int | None = None  # if it stays once that segment is rebuilt


class View(NamedTuple):
    value: Value
    layout: Layout


@dataclass(eq=False)
class Call:
    position: int
    function: Callable[..., Any]
    args: tuple[Any, ...]  # with a View in place of each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    written: list[Value]  # the inputs that it changes; their successors are its first outputs
    outputs: list[tuple["weakref.ref[Value]", Layout] | None] = field(default_factory=list)


def replaced(thing: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Arguments with each instance of `kind` changed. Quicker than a pytree."""
    if isinstance(thing, kind):
        return change(thing)
    if type(thing) in (list, tuple):
        return type(thing)([replaced(item, kind, change) for item in thing])
    if type(thing) is dict:
        return {key: replaced(item, kind, change) for key, item in thing.items()}
    return thing


def tensors_in(thing: object) -> list[Tensor]:
    if isinstance(thing, Tensor):
        return [thing]
    if isinstance(thing, list | tuple):
        return [tensor for item in thing for tensor in tensors_in(item)]
    return []


def copy_of_storage(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0).clone()


def read(view: View) -> Tensor:
    if view.value.held is None:
        _rebuild(view.value)
    assert view.value.held is not None
    return view.layout.over(view.value.held.read())


def _missing(target: Value) -> list[Call]:
    """The calls that make the target from what is held, the latest first."""
    found, waiting = set(), [target]
    while waiting:
        value = waiting.pop()
        if value.held is None and value.call is not None and value.call not in found:
            found.add(value.call)
            waiting += value.call.inputs
    return sorted(found, key=lambda call: -call.position)


def _rebuild(target: Value) -> None:
    calls = _missing(target)
    readers = Counter(value for call in calls for value in call.inputs)
    temporary: dict[Value, Tensor] = {}
    # A kept value is missing only in a pass that had no plan. Its segment's turn has not come.
    segment = -1 if target.kept else _segment_of(calls)
    while calls:
        call = calls.pop()
        readers.subtract(call.inputs)
        for value, tensor in _run(call, temporary, readers):
            stays = value.kept or value.segment == segment or (not calls and value.saved_at >= 0)
            if stays or value is target:
                value.held, value.call = Held(tensor), None
            elif readers[value]:
                temporary[value] = tensor
            del value, tensor
        for finished in [value for value in call.inputs if not readers[value]]:
            temporary.pop(finished, None)
            readers.pop(finished, None)
            del finished  # this may be the last reference to a held tensor


def _segment_of(calls: Iterable[Call]) -> int:
    made = (entry[0]() for call in calls for entry in call.outputs if entry)
    return next((v.segment for v in made if v is not None and v.segment is not None), -1)


def _run(
    call: Call, temporary: dict[Value, Tensor], readers: Counter[Value]
) -> list[tuple[Value, Tensor]]:
    memory = {v: temporary[v] if v.held is None else v.held.read() for v in call.inputs}
    for value in call.written:
        if value.held is not None or readers[value]:
            memory[value] = copy_of_storage(memory[value])
    args, kwargs = replaced(
        (call.args, call.kwargs), View, lambda view: view.layout.over(memory[view.value])
    )
    results = tensors_in(call.function(*args, **kwargs))
    changed = [memory[value] for value in call.written]
    made = []
    for index, (entry, tensor) in enumerate(zip(call.outputs, changed + results, strict=True)):
        if entry is None or (output := entry[0]()) is None or output.held is not None:
            continue
        layout = entry[1]
        if index >= len(changed) and Layout.of(tensor) != layout:  # another kernel was chosen
            blank = tensor.new_empty(output.nbytes // layout.dtype.itemsize, dtype=layout.dtype)
            tensor = layout.over(blank).copy_(tensor)
        made.append((output, tensor))
    return made
