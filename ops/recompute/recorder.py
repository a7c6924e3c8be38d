"""Recomputation for any network: notes each operator call, and drops what autograd saves.

The graph is the ordinary one, and no module is called twice. Backward repeats operators alone,
with the random numbers that they drew and on copies of the running statistics.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from leanseg.ops.recompute import history, repeatable, segments
from leanseg.ops.recompute.history import Call, Layout, Value, View, replaced, tensors_in
from leanseg.ops.recompute.recipe import as_a_repeat
from leanseg.ops.recompute.segments import Cost, Made, Plan
from leanseg.ops.runtime.ownership import Held, trusted_hooks
from leanseg.ops.runtime.torch_private import (
    CAN_RECORD,
    TorchDispatchMode,
    is_zero_tensor,
    needs_stock_operators,
    version_of,
)

Finish = Callable[[Callable[..., Tensor], Tensor, bool], None]

_local = threading.local()
_plans: "weakref.WeakKeyDictionary[nn.Module, Plan]" = weakref.WeakKeyDictionary()


@contextmanager
def recomputing(model: nn.Module, recompute: str = "max", *, after: int = 0) -> Iterator[None]:
    """Run the model's forward pass in this block, and backward after it, in less memory.

    `recompute` is none, light or max. Each pass is planned from the sizes in the model's last one,
    so the first is slower. `after` is the peak, in bytes, of what runs between the block and its
    backward, such as a head or a large loss.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"recomputing takes a torch.nn.Module, got {type(model).__name__}")
    if recompute not in ("none", "light", "max"):
        raise ValueError(f"recompute must be none, light or max, not {recompute!r}")
    if torch.compiler.is_compiling() and recompute != "none":
        raise RuntimeError("recomputing cannot be compiled: use one of it and torch.compile")
    idle = recompute == "none" or not (CAN_RECORD and torch.is_grad_enabled())
    if idle or needs_stock_operators() or getattr(_local, "recorder", None) is not None:
        yield
        return
    _local.recorder = recorder = _Recorder(_plans.get(model, segments.NO_PLAN))
    try:
        with saved_tensors_hooks(recorder.pack, recorder.unpack), trusted_hooks(), recorder:
            yield
    finally:
        _local.recorder = None
        if plan := recorder.finish(after, recompute):
            _plans[model] = plan


def before_kernel(
    inputs: Sequence[Tensor | None], writes: Sequence[Tensor | None]
) -> Finish | None:
    """For an autograd function's forward, whose kernels no recorder can see.

    Call the result, if there is one, as `finish(again, output, is_first_input)`. `again(*inputs)`
    must give the output again. An output that is the first input must be marked as dirty.
    """
    recorder: _Recorder | None = getattr(_local, "recorder", None)
    return None if recorder is None else recorder.before_kernel(inputs, writes)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its storage and layout say everything about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_inference())
        and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
    )


def _is_in_numpy(tensor: Tensor) -> bool:
    """Whether NumPy may hold its memory: `.numpy()` fixes the size of a storage."""
    return not tensor.untyped_storage().resizable()


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # reserves its identity, but not its memory


class _HeldStorage(Held):
    """Keeps the old numbers after `tensor.data = ...`, which raises no version."""

    def __init__(self, tensor: Tensor, version: int | None = None) -> None:
        super().__init__(tensor, version)
        self.storage = tensor.untyped_storage()

    def read(self) -> Tensor:
        tensor = super().read()
        if tensor.untyped_storage() is self.storage:
            return tensor
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


class _Recorder(TorchDispatchMode):
    def __init__(self, plan: Plan) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan = plan
        self.current: dict[StorageWeakRef, Value] = {}
        self.given: list[Value] = []  # by no call that can be repeated, and so held
        self.made: list[tuple[Value, Cost]] = []
        self.exposed: set[StorageWeakRef] = set()  # made here, and then handed to NumPy
        self.calls = 0
        self.finished = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, repeatable.traits_of(func)
        if not (traits.repeatable or traits.writes):
            return func(*args, **kwargs)
        named = [
            args[i] if i < len(args) else kwargs.get(traits.arguments[i]) for i in traits.writes
        ]
        targets = [tensor for tensor in tensors_in(named) if _is_plain(tensor)]
        inputs = tensors_in([*args, *kwargs.values()])
        call = None
        # Without gradients this may be an autograd function, which can write through pointers.
        in_the_open = torch.is_grad_enabled() or traits.name == "batch_norm_elemt"  # SyncBatchNorm
        if traits.repeatable and in_the_open and kwargs.get("generator") is None:
            call = self._operator_call(func, traits, args, kwargs, inputs, targets)
        for target in (
            *targets,
            *tensors_in([args[i] for i in traits.statistics if i < len(args)]),
        ):
            self._before_write(target)
        result = func(*args, **kwargs)
        if traits.name.startswith("_foreach_"):  # under a dispatch mode, nothing else does this
            increment_version(targets)
        if call is not None and (outputs := tensors_in(result)):
            cost = repeatable.cost_of(traits, args, outputs[0])
            known = {_key(tensor) for tensor in inputs}
            if not repeatable.fills_storage(traits, args):
                outputs = [*targets, *outputs]
            for index, output in enumerate(outputs):
                if index < len(targets):  # autograd raises the version once this returns
                    self._define(call, output, cost, version_of(output) + 1)
                elif _is_plain(output) and output.numel() and _key(output) not in known:
                    self._define(call, output, cost, version_of(output))
                    known.add(_key(output))
                else:
                    call.outputs.append(None)
        return result

    def _operator_call(
        self,
        function: Any,
        traits: repeatable.Traits,
        args: Any,
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        targets: list[Tensor],
    ) -> Call | None:
        if not all(map(self._can_follow, inputs)) or len(targets) > 1:
            return None
        if repeatable.fills_storage(traits, args):
            function = partial(repeatable.on_blank, function, Layout.of(args[0]), args[0].device)
            args, targets = args[1:], []
        elif not self._follows_gradients(inputs):
            return None
        if traits.random:
            function = repeatable.with_same_draws(function, inputs[0].device)
        if traits.statistics:
            function, args = repeatable.on_copies(function, args, traits.statistics)
        return self._call(function, args, kwargs, targets)

    def before_kernel(
        self, inputs: Sequence[Tensor | None], writes: Sequence[Tensor | None]
    ) -> Finish | None:
        tensors = tensors_in(inputs)
        # A first input that cannot be made again would be held in place of the output.
        repeats = all(map(self._can_follow, tensors)) and self._was_made(tensors[0])
        call = self._call(None, inputs, {}, []) if repeats else None
        for target in filter(_is_plain, tensors_in(writes)):
            self._before_write(target)
        return None if call is None else partial(self._after_kernel, call)

    def _after_kernel(
        self, call: Call, again: Callable[..., Tensor], output: Tensor, is_first_input: bool
    ) -> None:
        call.function = again
        self._define(call, output, Cost.CHEAP, version_of(output) + is_first_input)
        if is_first_input:
            call.written.append(call.inputs[0])
            call.outputs.append(None)

    def _can_follow(self, tensor: Tensor) -> bool:
        """Whether every write to a tensor goes through an operator. NumPy's do not."""
        if not _is_plain(tensor):
            return False
        if not _is_in_numpy(tensor):
            return True
        if self._was_made(tensor):
            self.exposed.add(_key(tensor))
        return _key(tensor) not in self.exposed

    def _follows_gradients(self, inputs: list[Tensor]) -> bool:
        """A frozen start of the network saves nothing, so it is not worth repeating."""
        return any(tensor.requires_grad for tensor in inputs) or any(map(self._was_made, inputs))

    def _was_made(self, tensor: Tensor) -> bool:
        value = self.current.get(_key(tensor))
        return value is not None and value.call is not None and value.version == version_of(tensor)

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Call:
        inputs: dict[Value, None] = {}

        def note(tensor: Tensor) -> View:
            inputs[value := self._value(tensor)] = None
            return View(value, Layout.of(tensor))

        views = replaced((tuple(args), kwargs), Tensor, note)
        self.calls += 1
        written = [self._value(target) for target in targets]
        return Call(self.calls - 1, function, views[0], views[1], list(inputs), written)

    def _value(self, tensor: Tensor) -> Value:
        key, version = _key(tensor), version_of(tensor)
        value = self.current.get(key)
        if value is not None and value.version == version:
            return value
        if value is not None:  # changed unseen, or read through .data
            self._set_aside(value)
        value = Value(tensor.untyped_storage().nbytes(), version, _HeldStorage(tensor))
        self.current[key] = value
        self.given.append(value)
        return value

    def _define(self, call: Call, tensor: Tensor, cost: Cost, version: int) -> None:
        value = Value(tensor.untyped_storage().nbytes(), version, None, call, len(self.made))
        if value.number in self.plan.held:
            value.held = _HeldStorage(tensor, version)
        self.current[_key(tensor)] = value
        self.made.append((value, cost))
        call.outputs.append((weakref.ref(value), Layout.of(tensor)))

    def _before_write(self, tensor: Tensor) -> None:
        if (value := self.current.pop(_key(tensor), None)) is not None:
            self._set_aside(value)

    def _set_aside(self, value: Value) -> None:
        """Copies what is held, since later writes to the storage will not find this value."""
        if value.held is not None and value.held.is_unchanged():
            value.held = Held(history.copy_of_storage(value.held.read()))

    def pack(self, tensor: Tensor) -> View | Held:
        if not self._can_follow(tensor):
            return Held(tensor.detach())
        value = self._value(tensor)
        value.saved_at = max(self.calls - 1, 0)
        return View(value, Layout.of(tensor))

    def unpack(self, packed: View | Held) -> Tensor:
        if not self.finished:
            raise RuntimeError(
                "backward ran inside `with recomputing(...)`: run it after the block"
            )
        if isinstance(packed, Held):
            return packed.read()
        with as_a_repeat():
            return history.read(packed)

    def finish(self, after: int, recompute: str) -> Plan | None:
        """Leaves the values to autograd's saved variables, which hold on to this recorder."""
        made, given = self.made, self.given
        self.made, self.given, self.current, self.finished = [], [], {}, True
        plan = (
            segments.plan(tuple(_describe(*each) for each in made), after, recompute)
            if made
            else None
        )
        for value, _ in made:
            assert plan is not None
            value.kept, value.segment = value.number in plan.kept, plan.segments.get(value.number)
            held = value.held if value.number in plan.held else None
            if held is not None and held.is_unchanged() and not _is_in_numpy(held.tensor):
                held.detach()
                value.call = None
            else:
                value.held = None
        for value in given:
            assert value.held is not None
            value.held.detach()
        return plan


def _describe(value: Value, cost: Cost) -> Made:
    assert value.call is not None
    sources = tuple(source.number for source in value.call.inputs if source.number >= 0)
    return Made(value.nbytes, value.call.position, cost, sources, value.saved_at)
