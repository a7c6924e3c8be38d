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
import torch.nn.functional as F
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
from leanseg.ops.recompute.saved import HeldStorage, Saved, unpack
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.ownership import Held, is_shared
from leanseg.ops.runtime.torch_private import (
    CAN_HAND_OVER,
    TorchDispatchMode,
    base_of,
    is_unwritten,
    is_zero_tensor,
    no_dispatch_modes,
    no_function_modes,
    nodes_made,
    version_of,
    watch_writes,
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


class Recorder(TorchDispatchMode):
    """Records one forward pass, and holds what the plan of the pass before says to keep."""

    def __init__(self, plans: planner.Plans, level: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plans, self.plan, self.level = plans, plans.latest, level
        self.fuses_norms = False  # whether F.batch_norm runs on leanseg's kernels
        self.start = nodes_made()
        self.current: dict[StorageKey, Value] = {}  # a storage has one Python object for life
        self.seen: dict[int, tuple[weakref.ref[Tensor], View]] = {}  # a shortcut, by `id`
        self.exposed: set[StorageKey] = set()  # code that calls no operator may write to these
        self.watched: set[StorageKey] = set()  # they show it if such code takes their address
        self.in_kernel = False  # one of ours, which takes addresses only to read
        self.written: set[StorageKey] = set()
        self.values: list[Value] = []  # by number
        self.facts: list[tuple[int, bool, list[Saved]]] = []  # its step, gradient and savers
        self.biases: list[Value] = []
        self.stream: torch.Stream | None = None  # on a GPU, the only one that repeats calls
        self.steps: list[planner.Step] = []
        self.calls = 0
        self.is_estimate = False  # on meta tensors
        self.cast: tuple[Tensor, View] | None = None  # of a weight, while its convolution runs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, repeatable.traits_of(func)
        if traits.is_view:
            return func(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        watched = self._check_watched(inputs)
        targets = tensors_in(
            [args[i] if i < len(args) else kwargs.get(traits.arguments[i]) for i in traits.writes]
        )
        call = None
        # Without gradients this may be an autograd function, which can write through pointers.
        in_the_open = torch.is_grad_enabled() or traits.name == "batch_norm_elemt"  # SyncBatchNorm
        if traits.repeatable and in_the_open and kwargs.get("generator") is None:
            func, call = self._operator_call(func, traits, args, kwargs, inputs, targets)
        if targets or traits.statistics:
            self.before_write(*targets, *[args[i] for i in traits.statistics if i < len(args)])
        result = func(*args, **kwargs)
        self._watch_again(watched)
        if traits.name.startswith("_foreach_"):  # under a dispatch mode, nothing else does this
            increment_version(targets)
        if call is not None and (outputs := tensors_in(result)):
            self._note_results(call, traits, args, targets, outputs)
        return result

    def _operator_call(
        self,
        function: Any,
        traits: repeatable.Traits,
        args: Any,
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        targets: list[Tensor],
    ) -> tuple[Any, Call | None]:
        """The function to run now, and the call that backward would repeat, if it should."""
        if len(targets) > 1 or kwargs.get("non_blocking") or not all(map(self.can_follow, inputs)):
            return function, None
        fills = repeatable.fills_storage(traits, args)
        if targets and not (fills or self._was_made(targets[0])):
            return function, None  # a copy of the target would be held in place of the result
        if not (fills or any(tensor.requires_grad or self._was_made(tensor) for tensor in inputs)):
            return function, None  # a frozen start of the network saves nothing
        if traits.random:
            if (drawing := repeatable.with_same_draws(function, traits, inputs[0].device)) is None:
                return function, None
            function = drawing
        now = function
        if fills:
            function = partial(repeatable.on_blank, function, layout_of(args[0]), args[0].device)
            args, targets = args[1:], []
        if traits.statistics:
            function, args = repeatable.on_copies(function, args, traits.statistics)
        views: list[View] = []

        def view_of(tensor: Tensor) -> View:
            views.append(self._view(tensor))
            return views[-1]

        args, kwargs = replaced((args, kwargs), Tensor, view_of)
        call = self._call(function, args, kwargs, views)
        call.written = self._view(targets[0]).value if targets else None
        return now, call

    def _note_results(
        self,
        call: Call,
        traits: repeatable.Traits,
        args: Any,
        targets: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        step: int | None = None  # autocast's copy of a weight is always dropped
        if not (traits.name == "_to_copy" and _is_weight(args[0])):
            arithmetic = repeatable.arithmetic_of(traits, args, outputs[0])
            step = self._add_step(
                call, outputs[0], arithmetic, 2 * (traits.name in ("add", "add_"))
            )
        if "batch_norm" in traits.name and self.level == "lean" and not self.fuses_norms:
            step = -1  # making its output again is what `convert` and the layer add
        if targets:  # autograd raises the version once this returns
            self._define(call, targets[0], version_of(targets[0]) + 1, step)
        for output in outputs if call.written or not targets else ():
            is_new = is_plain(output) and weakref.ref(output.untyped_storage()) not in self.current
            if is_new and output.numel():
                self._define(call, output, version_of(output), step)
            else:
                call.outputs.append(None)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
        """Runs and records the usual `F.conv2d`, in half the host's time. None for any other."""
        watched = self._check_watched((x,))
        if torch_private.dispatch_modes() != 1 or not (self.can_follow(x) and x.requires_grad):
            return None
        dtype, kind = weight.dtype, x.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and dtype is torch.float32:
            dtype = torch.get_autocast_dtype(kind)
            if x.dtype is not dtype:
                return None
        elif kind not in ("cpu", "cuda") or torch.is_autocast_enabled(kind):
            return None
        weights = (weight,) if bias is None else (weight, bias)
        if not all(type(each) is nn.Parameter and self.can_follow(each) for each in weights):
            return None
        views = [self._view(each) for each in (x, *weights)]
        with no_dispatch_modes():
            self.cast = (cast := weight.to(dtype)), views[1]
            y = F.conv2d(x, cast, bias, *rest)
            self.cast = None
        self._watch_again(watched)
        call = self._call(partial(repeatable.convolve_again, rest), views, {}, views)
        step = self._add_step(call, y, weight.numel() // weight.shape[0] * y.numel(), 0)
        self._define(call, y, version_of(y), step)
        return y

    def unseen(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Runs a kernel of ours that reports itself, and so need not pay for being watched."""
        is_alone = torch_private.dispatch_modes() == 1  # a memory meter must still see it
        with no_function_modes(), no_dispatch_modes() if is_alone else nullcontext():
            watched, self.in_kernel = self._check_watched(args), True
            try:
                return function(*args)
            finally:
                self.in_kernel = False
                self._watch_again(watched)

    def may_overwrite(self, x: Tensor, residual: Tensor | None) -> bool:
        """Whether a layer that was asked to may write over x, whose old value is recorded."""
        return x is not residual and not x.is_leaf and base_of(x) is None and self.can_follow(x)

    def note_kernel(
        self, output: Tensor, again: Callable[..., Tensor], *args: Tensor, arithmetic: int = 0
    ) -> None:
        """Says, from an autograd function's forward, that `again(*args)` gives its new output."""
        if all(map(self.can_follow, args)):
            views = [self._view(tensor) for tensor in args]
            call = self._call(again, views, {}, views)
            step = self._add_step(call, output, arithmetic, int(not arithmetic))  # dx over x
            self._define(call, output, version_of(output), step)

    def before_write(self, *tensors: Tensor | None) -> None:
        """Copies what is held of these tensors, since their storage is about to change."""
        for tensor in tensors:
            if tensor is not None and tensor.layout is torch.strided:
                _retire(self.current.pop(key := weakref.ref(tensor.untyped_storage()), None))
                self.written.add(key)
                self._stop_watching(key)

    def expose(self, tensor: Tensor) -> None:
        """Keeps a tensor as stock does from now on, because its memory goes to other code."""
        if not is_plain(tensor):
            return
        self.exposed.add(key := weakref.ref(tensor.untyped_storage()))
        self._stop_watching(key)
        _retire(value := self.current.pop(key, None))
        if value is not None and value.number >= 0:  # its savers see later writes, as in stock
            savers = self.facts[value.number][2]
            live = Value(value.nbytes, -1, layout_of(tensor), Held(tensor.detach()))
            while savers:
                saved = savers.pop()
                saved.view = View(live, saved.view.layout)

    def _check_watched(self, args: Sequence[object]) -> list[tuple[Tensor, StorageKey]]:
        """The watched arguments, after exposing any whose address a C++ extension has taken."""
        watched = []
        for tensor in () if self.in_kernel else args:
            if type(tensor) is not Tensor or tensor.layout is not torch.strided:
                continue
            if (key := weakref.ref(tensor.untyped_storage())) not in self.watched:
                continue
            if is_unwritten(tensor):
                watched.append((tensor, key))
            else:
                _distrust(self.current[key])
                self.expose(tensor)
        return watched

    def _watch_again(self, watched: list[tuple[Tensor, StorageKey]]) -> None:
        """Many kernels ask to write to what they only read."""
        for tensor, key in watched:
            if not is_unwritten(tensor) and key in self.watched:
                watch_writes(tensor)

    def _stop_watching(self, key: StorageKey) -> None:
        """Makes a storage an ordinary one again, as `resize_` and `record_stream` need it."""
        if key in self.watched and (storage := key()) is not None:
            self.watched.remove(key)
            storage.data_ptr()

    def _known(self, tensor: Tensor) -> View | None:
        """The view that this very tensor has had since it was last written to."""
        entry = self.seen.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            view = entry[1]
            return view if view[0].version == version_of(tensor) else None
        return None

    def can_follow(self, tensor: Tensor) -> bool:
        """Whether every write to a tensor goes through an operator."""
        if self._known(tensor) is not None:
            return True
        if not is_plain(tensor):
            return False
        storage = tensor.untyped_storage()
        if (key := weakref.ref(storage)) in self.exposed:
            return False
        if _is_weight(tensor):  # the next pass would write too, perhaps before this one's backward
            return key not in self.written
        if key in self.current:
            return True
        # NumPy's memory cannot be resized. A slice of a whole data set is too large to copy.
        return storage.resizable() and storage.nbytes() <= 2 * tensor.nbytes

    def _was_made(self, tensor: Tensor) -> bool:
        value = self.current.get(weakref.ref(tensor.untyped_storage()))
        return value is not None and value.call is not None and value.version == version_of(tensor)

    def _view(self, tensor: Tensor) -> View:
        """A tensor as a place in its value. One that no recorded call made is held as it is."""
        if (view := self._known(tensor)) is not None:
            return view
        storage, version, layout = tensor.untyped_storage(), version_of(tensor), layout_of(tensor)
        value = self.current.get(key := weakref.ref(storage))
        if value is None or value.version != version:
            _retire(value)  # it was changed unseen
            self._stop_watching(key)
            held = HeldStorage(tensor, version, layout)
            value = self.current[key] = Value(storage.nbytes(), version, layout, held)
            if not _is_weight(tensor):
                self._number(value, -1, False)
            elif tensor.dim() < 2:
                self.biases.append(value)
        self.seen[id(tensor)] = weakref.ref(tensor), (view := View(value, layout))
        return view

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any], views: list[View]) -> Call:
        self.calls += 1
        return Call(self.calls, function, args, kwargs, list({view[0]: None for view in views}))

    def _add_step(self, call: Call, output: Tensor, arithmetic: int, reusing: int) -> int:
        numbers, read, self.is_estimate = [], 0, output.is_meta
        for value in call.inputs:
            if value.number >= 0:
                numbers.append(value.number)
                read += value.nbytes
        cost = arithmetic + repeatable.PASS * (output.numel() + read // output.element_size())
        position = nodes_made() - self.start  # backward runs the later nodes first
        self.steps.append(planner.Step(position, cost, tuple(numbers), arithmetic > 0, reusing))
        return len(self.steps) - 1

    def _define(self, call: Call, tensor: Tensor, version: int, step: int | None) -> None:
        """Notes a call's next output. One without a step is left out of the plan, and dropped."""
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        value = Value(storage.nbytes(), version, layout, None, call)
        self.current[key := weakref.ref(storage)] = value
        if CAN_HAND_OVER and (tensor.is_cpu or tensor.is_cuda) and storage.resizable():
            watch_writes(tensor)
            self.watched.add(key)
        self.seen[id(tensor)] = weakref.ref(tensor), View(value, layout)
        call.outputs.append(weakref.ref(value))
        if step is None:
            value.hold_from = NEVER
            return
        self._number(value, step, layout[0].is_floating_point)
        if value.number < len(self.plan) and self.plan[value.number] == ALWAYS:
            value.held = HeldStorage(tensor, version, layout)

    def _number(self, value: Value, step: int, has_gradient: bool) -> None:
        value.number = len(self.values)
        self.values.append(value)
        self.facts.append((step, has_gradient, []))

    def pack(self, tensor: Tensor) -> Saved | Held:
        """The saved-tensor hook that takes a tensor from autograd."""
        if type(tensor) is nn.Parameter:
            return Held(tensor)
        if tensor.is_cuda:
            stream = torch.accelerator.current_stream()
            self.stream = self.stream or stream
            if stream != self.stream:
                return Held(tensor.detach())
        self._check_watched((tensor,))  # an autograd function may have written to it
        if (view := self._known(tensor)) is None:
            if self.cast is not None and self.cast[0] is tensor:
                return Saved(self.cast[1], 0, tensor.dtype)
            if not self.can_follow(tensor):
                return Held(tensor.detach())
            view = self._view(tensor)
        saved = Saved(view, nodes_made() - self.start)
        if (number := view[0].number) >= 0:
            self.facts[number][2].append(saved)
        return saved

    def make_plan(self, after: int) -> Plan:
        """Plans this pass, for its own backward and for the next forward pass."""
        if not (self.steps and self.values):
            return self.plan
        made = [
            (value.nbytes, step, tuple([saved.position for saved in savers]), has_gradient)
            for value, (step, has_gradient, savers) in zip(self.values, self.facts, strict=True)
        ]
        return self.plans.update(self.steps, made, after, self.level, self.is_estimate)

    def finish(self, plan: Plan) -> None:
        """Applies this pass's plan, and leaves the values to the graph's saved tensors."""
        values, facts = self.values, self.facts
        for key in list(self.watched):
            if (held := self.current[key].held) is not None and not is_unwritten(held.tensor):
                _distrust(self.current[key])
            self._stop_watching(key)
        self.values, self.facts, self.current, self.seen, self.cast = [], [], {}, {}, None
        while self.biases:  # stock's backward reads no bias, so one may change before it
            _retire(self.biases.pop())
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
                _retire(value)


def _distrust(value: Value) -> None:
    """Lets go of a value's memory, which other code may have changed, if a call can make it."""
    if value.call is not None:
        value.held = None


def _retire(value: Value | None) -> None:
    """Parts a value from its storage, which may be written to from now on."""
    if value is not None:
        value.version = -1
        if value.held is not None and value.held.is_unchanged():
            value.held = Held(history.copy_of(value, value.held.read()))
