"""Frees an InPlaceABN's output when the next one starts, if no `recomputing` block is open.

A layer that does not invert keeps its input, and the convolutions after it save its output too.
The next layer finds them by walking back through autograd's graph, which records what really ran,
and gives them a way to make that output again. One that may have been written to is left alone.
"""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from leanseg.ops.recompute import history
from leanseg.ops.recompute.history import Call, Value, View, layout_of
from leanseg.ops.recompute.recorder import is_plain
from leanseg.ops.runtime.ownership import Held
from leanseg.ops.runtime.torch_private import (
    is_unwritten,
    saved_tensors_of,
    version_of,
    watch_writes,
)

MOST_NODES = 64  # that one layer looks at

_order = itertools.count()


class Output:
    """A layer's output, as its node in the graph knows it until its backward has run."""

    def __init__(self, y: Tensor, call: Call, inputs: tuple[Tensor, Tensor | None]) -> None:
        storage = y.untyped_storage()
        self.storage = weakref.ref(storage)
        self.value = Value(storage.nbytes(), version_of(y), layout_of(y), None, call)
        # Stock's ReLU holds y too, and code on another stream may rely on that.
        self.until_next_layer = [None if t is None else t.detach() for t in (y, *inputs)]
        call.outputs.append(weakref.ref(self.value))
        watch_writes(y)

    def let_go(self) -> None:
        """Stops holding the output. If a kernel marked it written but left it equal, unmarks it."""
        if not self.until_next_layer or self.value.call is None:
            return
        (y, *inputs), self.until_next_layer = self.until_next_layer, []
        assert y is not None
        # Some of the CPU's convolutions ask to write to their input, and only read it.
        is_suspect = y.is_cpu and not is_unwritten(y) and y.untyped_storage().resizable()
        if is_suspect and torch.equal(self.value.call.function(*inputs), y):
            watch_writes(y)

    def view_of(self, tensor: object) -> View | None:
        """A tensor as a view of this output, if it is one and has never been written to."""
        if type(tensor) is not Tensor or not is_plain(tensor):
            return None
        is_ours = tensor.untyped_storage() is self.storage()
        if is_ours and version_of(tensor) == self.value.version:
            return View(self.value, layout_of(tensor)) if is_unwritten(tensor) else None
        return None


def hand_over(x: Tensor, residual: Tensor | None) -> View | None:
    """Before a layer runs: drops the outputs of the layers before it. Gives the residual's view."""
    nodes = _nodes_behind((x, residual), past_layers=False)
    outputs = [node.output for node in nodes if isinstance(getattr(node, "output", None), Output)]
    for output in outputs:
        output.let_go()
    for saved in _saved_by(nodes) if outputs else ():
        if view := _view_among(outputs, saved.data):
            saved.register_hooks(lambda _, view=view: view, history.read)
    return _view_among(outputs, residual)


def _nodes_behind(tensors: tuple[Tensor | None, ...], past_layers: bool) -> list[Any]:
    """The nearest nodes of the graph that led to these tensors."""
    nodes: list[Any] = [t.grad_fn for t in tensors if t is not None and t.grad_fn is not None]
    for node in itertools.islice(nodes, MOST_NODES):
        if past_layers or not hasattr(node, "output"):
            nodes += [before for before, _ in node.next_functions if before and before not in nodes]
    return nodes[:MOST_NODES]


def _saved_by(nodes: list[Any]) -> list[Any]:
    """The handles of what these nodes saved, where no hook has taken it."""
    found = []
    for node in nodes:
        with suppress(RuntimeError):  # its backward has run, and freed what it saved
            found += [saved for saved in saved_tensors_of(node) if saved.unpack_hook is None]
    return found


def _is_saved_before(y: Tensor, residual: Tensor) -> bool:
    """Whether y's backward needs the residual anyway, so that its owner may not change it."""
    tensors = (saved.data for saved in _saved_by(_nodes_behind((y,), past_layers=True)))
    plain = (tensor for tensor in tensors if type(tensor) is Tensor and is_plain(tensor))
    return any(tensor.untyped_storage() is residual.untyped_storage() for tensor in plain)


def _view_among(outputs: list[Output], tensor: object) -> View | None:
    return next(filter(None, (output.view_of(tensor) for output in outputs)), None)


def offer(
    y: Tensor, again: Callable[..., Tensor], x: Tensor, residual: Tensor | None, view: View | None
) -> Output | None:
    """After a layer has run: says that `again(x, residual)` gives y. `view` is `hand_over`'s."""
    if not (is_plain(x) and is_plain(y)):
        return None
    if residual is not None:
        if view is not None:
            watch_writes(residual)  # the layer's kernel only read it, but took its address
        elif is_plain(residual) and _is_saved_before(y, residual):
            view = _held(residual)
        else:
            return None
    views = _held(x), view
    call = Call(next(_order), again, views, {}, [one.value for one in views if one])
    return Output(y, call, (x, residual))


def _held(tensor: Tensor) -> View:
    layout = layout_of(tensor)
    return View(Value(0, 0, layout, Held(tensor.detach())), layout)
