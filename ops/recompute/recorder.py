"""Notes each operator call of a forward pass, and drops what autograd saves unless a plan keeps it.

The graph is the ordinary one, and no module is called twice. Backward repeats operators alone,
with the random numbers that they drew and on copies of the running statistics. What a repeat might
get wrong is kept, as stock keeps it.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from leanseg.ops.recompute import history, planner, repeatable
from leanseg.ops.recompute.history import (
    ALWAYS,
    NEVER,
    Call,
    Value,
    View,
    layout_of,
    replaced,
    tensors_in,
)
from leanseg.ops.recompute.planner import Plan
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.ownership import Held, is_shared
from leanseg.ops.runtime.torch_private import (
    TorchDispatchMode,
    base_of,
    is_zero_tensor,
    no_dispatch_modes,
    no_function_modes,
    version_of,
)

StorageKey = weakref.ref[torch.UntypedStorage]


class _Local(threading.local):
    recorder: "Recorder | None" = None


local = _Local()


def current_recorder() -> "Recorder | None":
    """This thread's recorder, unless a checkpoint or other saved-tensor hooks are inside it."""
    recorder = local.recorder
    if recorder is None or (hooks := torch_private.current_saved_tensor_hooks()) is None:
        return None
    return recorder if hooks[1] is unpack else None


class Saved:
    """What autograd holds in place of a tensor that can be made again."""

    __slots__ = ("position", "view")

    def __init__(self, view: View, position: int) -> None:
        self.view, self.position = view, position


def unpack(saved: Saved | Held) -> Tensor:
    """The saved-tensor hook that gives backward its tensor."""
    return saved.read() if isinstance(saved, Held) else history.read(saved.view, saved.position)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's storage and layout say everything about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_inference())
        and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
    )


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or type(base_of(tensor)) is nn.Parameter


def _key(tensor: Tensor) -> StorageKey:
    return weakref.ref(tensor.untyped_storage())  # a storage has one Python object for life


class _HeldStorage(Held):
    """Keeps the old numbers after `tensor.data = ...`, which raises no version."""

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.tensor, self.version, self.storage = tensor, version, tensor.untyped_storage()

    def read(self) -> Tensor:
        tensor = super().read()
        if tensor.untyped_storage() is self.storage:
            return tensor
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


class Recorder(TorchDispatchMode):
    """Records one forward pass, and holds what `plan`, from the pass before, says to keep."""

    def __init__(self, plan: Plan, level: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan, self.level = plan, level
        self.fuses_norms = False  # whether F.batch_norm runs on leanseg's kernels
        self.start = torch_private.nodes_made()
        self.current: dict[StorageKey, Value] = {}
        self.exposed: set[StorageKey] = set()  # code that calls no operator may write to these
        self.values: list[Value] = []  # by number
        self.facts: list[tuple[int, bool, list[Saved]]] = []  # its step, gradient and savers
        self.steps: list[planner.Step] = []
        self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, repeatable.traits_of(func)
        if not (traits.repeatable or traits.writes):
            return func(*args, **kwargs)
        named = [
            args[i] if i < len(args) else kwargs.get(traits.arguments[i]) for i in traits.writes
        ]
        targets = [tensor for tensor in tensors_in(named) if is_plain(tensor)]
        call = None
        # Without gradients this may be an autograd function, which can write through pointers.
        in_the_open = torch.is_grad_enabled() or traits.name == "batch_norm_elemt"  # SyncBatchNorm
        if traits.repeatable and in_the_open and kwargs.get("generator") is None:
            inputs = tensors_in([*args, *kwargs.values()])
            call = self._operator_call(func, traits, args, kwargs, inputs, targets)
        self.before_write(*targets, *[args[i] for i in traits.statistics if i < len(args)])
        result = func(*args, **kwargs)
        if traits.name.startswith("_foreach_"):  # under a dispatch mode, nothing else does this
            increment_version(targets)
        if call is None or not (outputs := tensors_in(result)):
            return result
        if traits.name == "_to_copy" and _is_weight(args[0]) and is_plain(result):
            self._define(call, result, version_of(result), None)  # autocast's copy
            return result
        arithmetic = repeatable.arithmetic_of(traits, args, outputs[0])
        step = self._add_step(call, outputs[0], arithmetic, traits.name in ("add", "add_"))
        if "batch_norm" in traits.name and self.level == "lean" and not self.fuses_norms:
            step = -1  # making its output again is what `convert` and the layer add
        if targets:  # autograd raises the version once this returns
            self._define(call, targets[0], version_of(targets[0]) + 1, step)
        known = {_key(tensor) for tensor in inputs}
        for output in outputs if call.written or not targets else ():
            if is_plain(output) and output.numel() and _key(output) not in known:
                self._define(call, output, version_of(output), step)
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
        """The call, as backward would repeat it, or None if it should not."""
        if len(targets) > 1 or not all(map(self._can_follow, inputs)):
            return None
        if repeatable.fills_storage(traits, args):
            function = partial(repeatable.on_blank, function, layout_of(args[0]), args[0].device)
            args, targets = args[1:], []
        elif targets and not self._was_made(targets[0]):
            return None  # a copy of the target would be held in place of the result
        elif not any(tensor.requires_grad or self._was_made(tensor) for tensor in inputs):
            return None  # a frozen start of the network saves nothing
        if traits.random:
            if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
                return None  # a CUDA graph draws other numbers on each replay
            function = repeatable.with_same_draws(function, inputs[0].device)
        if traits.statistics:
            function, args = repeatable.on_copies(function, args, traits.statistics)
        call = self._call(function, args, kwargs)
        call.written = self._value(targets[0]) if targets else None
        return call

    def unseen(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Runs a kernel of ours that reports itself, and so need not pay for being watched."""
        is_alone = torch_private.dispatch_modes() == 1  # a memory meter must still see it
        with no_function_modes(), no_dispatch_modes() if is_alone else nullcontext():
            return function(*args)

    def may_overwrite(self, x: Tensor, residual: Tensor | None) -> bool:
        """Whether a layer that was asked to may write over x, whose old value is recorded."""
        return x is not residual and not x.is_leaf and base_of(x) is None and self._can_follow(x)

    def note_kernel(
        self,
        output: Tensor,
        again: Callable[..., Tensor],
        *args: Tensor | None,
        arithmetic: int = 0,
    ) -> None:
        """Says, from an autograd function's forward, that `again(*args)` gives its new output."""
        if all(tensor is None or self._can_follow(tensor) for tensor in args):
            call = self._call(again, args, {})
            step = self._add_step(call, output, arithmetic, not arithmetic)
            self._define(call, output, version_of(output), step)

    def before_write(self, *tensors: Tensor | None) -> None:
        """Copies what is held of these tensors, since their storage is about to change."""
        for tensor in tensors:
            if tensor is not None and (value := self.current.pop(_key(tensor), None)):
                _set_aside(value)

    def expose(self, tensor: Tensor) -> None:
        """Keeps a tensor as stock does from now on, because its memory goes to other code."""
        if not is_plain(tensor) or (key := _key(tensor)) in self.exposed:
            return
        self.exposed.add(key)
        if (value := self.current.pop(key, None)) is None:
            return
        _set_aside(value)
        if value.number >= 0:  # those that saved it see later writes, as in stock
            savers = self.facts[value.number][2]
            live = Value(value.nbytes, value.version, Held(tensor.detach()))
            while savers:
                saved = savers.pop()
                saved.view = View(live, saved.view.layout)

    def _can_follow(self, tensor: Tensor) -> bool:
        """Whether every write to a tensor goes through an operator."""
        if not is_plain(tensor):
            return False
        storage = tensor.untyped_storage()
        if self.exposed and weakref.ref(storage) in self.exposed:
            return False
        return storage.resizable() or _is_weight(tensor)  # NumPy's memory is not

    def _was_made(self, tensor: Tensor) -> bool:
        value = self.current.get(_key(tensor))
        return value is not None and value.call is not None and value.version == version_of(tensor)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        inputs: dict[Value, None] = {}

        def note(tensor: Tensor) -> View:
            inputs[value := self._value(tensor)] = None
            return View(value, layout_of(tensor))

        views = replaced((tuple(args), kwargs), Tensor, note)
        self.calls += 1
        return Call(self.calls, function, views[0], views[1], list(inputs))

    def _add_step(self, call: Call, output: Tensor, arithmetic: int, is_lean: bool) -> int:
        sources = [value for value in call.inputs if value.number >= 0]
        moved = output.numel() + sum([value.nbytes for value in sources]) // output.element_size()
        cost, numbers = arithmetic + repeatable.PASS * moved, tuple([v.number for v in sources])
        self.steps.append(planner.Step(self._position(), cost, numbers, arithmetic > 0, is_lean))
        return len(self.steps) - 1

    def _position(self) -> int:
        """That of the latest node of the graph. Backward runs the later nodes first."""
        return torch_private.nodes_made() - self.start

    def _value(self, tensor: Tensor) -> Value:
        """The value that a tensor shows. One that no recorded call made is held as it is."""
        key, version = _key(tensor), version_of(tensor)
        value = self.current.get(key)
        if value is not None:
            if value.version == version:
                return value
            _set_aside(value)  # it was changed unseen
        held = _HeldStorage(tensor, version)
        value = self.current[key] = Value(held.storage.nbytes(), version, held)
        if not _is_weight(tensor):
            self._number(value, -1, False)
        return value

    def _define(self, call: Call, tensor: Tensor, version: int, step: int | None) -> None:
        """Notes a call's next output. One without a step is left out of the plan, and dropped."""
        storage = tensor.untyped_storage()
        value = self.current[weakref.ref(storage)] = Value(storage.nbytes(), version, None, call)
        call.outputs.append((weakref.ref(value), layout_of(tensor)))
        if step is None:
            value.hold_from = NEVER
            return
        self._number(value, step, tensor.is_floating_point())
        if value.number < len(self.plan) and self.plan[value.number] == ALWAYS:
            value.held = _HeldStorage(tensor, version)

    def _number(self, value: Value, step: int, has_gradient: bool) -> None:
        value.number = len(self.values)
        self.values.append(value)
        self.facts.append((step, has_gradient, []))

    def pack(self, tensor: Tensor) -> Saved | Held:
        """The saved-tensor hook that takes a tensor from autograd."""
        if type(tensor) is nn.Parameter:
            return Held(tensor)
        if not self._can_follow(tensor):
            return Held(tensor.detach())
        value = self._value(tensor)
        saved = Saved(View(value, layout_of(tensor)), self._position())
        if value.number >= 0:
            self.facts[value.number][2].append(saved)
        return saved

    def make_plan(self, after: int) -> Plan:
        """Plans this pass, for its own backward and for the next forward pass."""
        if not (self.steps and self.values):
            return self.plan
        made = [
            planner.Made(value.nbytes, step, tuple([s.position for s in savers]), has_gradient)
            for value, (step, has_gradient, savers) in zip(self.values, self.facts, strict=True)
        ]
        return planner.plan(tuple(self.steps), tuple(made), after, self.level)

    def finish(self, plan: Plan) -> None:
        """Applies this pass's plan, and leaves the values to the graph's saved tensors."""
        values, facts = self.values, self.facts
        self.values, self.facts, self.current = [], [], {}
        for value, (_, _, savers) in zip(values, facts, strict=True):
            value.hold_from = plan[value.number] if value.number < len(plan) else ALWAYS
            if (held := value.held) is None:
                continue
            if value.call is not None and not (value.hold_from == ALWAYS and held.is_unchanged()):
                value.held = None
                continue
            held.detach()
            value.call = None
            if not savers and is_shared(held.tensor):  # stock lets its owner change it
                _set_aside(value)


def _set_aside(value: Value) -> None:
    if value.held is not None and value.held.is_unchanged():
        value.held = Held(history.copy_of_storage(value.held.read()))
