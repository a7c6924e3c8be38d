"""Runs a model's own code on stand-ins, down every branch, and records the data flow.

torch.fx stops at the first test on a shape or a value, and most segmentation models have one. Here
the module is run again until it has gone both ways. One that still cannot be followed becomes a
single unknown operation, and the rest of the model is followed as usual.
"""

import dis
import gc
import inspect
import random
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanseg.ops.conversion import graph, operators
from leanseg.ops.conversion.graph import Call, Graph, Operation, Value
from leanseg.ops.conversion.symbols import CannotFollow, Symbol, Unknown, find, stand_in
from leanseg.ops.modules import ABN
from leanseg.ops.runtime import torch_private
from leanseg.ops.runtime.torch_private import HOOK_TABLES, BatchNorm, pytree

MAX_PATHS = 64  # through one module's own code
MAX_STEPS = 200_000  # in one trace: nested branches multiply
GUESSED_SIZE = 32
_NEVER_TRACED = (ABN, torch.jit.ScriptModule, nn.DataParallel, DistributedDataParallel)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Path:
    """The choices made in one run of a module: first the preset ones, then always 0."""

    preset: list[int]
    options: list[int] = field(default_factory=list)
    ops_at_choice: int = -1

    def next_path(self) -> "_Path | None":
        made = self.preset + [0] * (len(self.options) - len(self.preset))
        for index in reversed(range(len(self.options))):
            if made[index] + 1 < self.options[index]:
                return _Path([*made[:index], made[index] + 1])
        return None


class Tracer:
    def __init__(self, root: nn.Module, is_model: bool) -> None:
        """`is_model` is false for a part whose caller could not be followed."""
        self.root, self.is_model = root, is_model
        self.failures: dict[nn.Module, str] = {}
        self._ops: list[Operation] = []
        self._calls: list[Call] = []
        self._paths: list[_Path] = []
        self._alive: weakref.WeakValueDictionary[Value, Symbol] = weakref.WeakValueDictionary()
        self._recorded = 0
        self._guessed = False

    def trace(self, training: bool, example: Arguments | None) -> Graph:
        """The model is left as it was found."""
        self._ops, self._recorded, self._guessed = [], 0, False
        copies: dict[int, Any] = {}
        with _without_side_effects(), ExitStack() as restore:
            for module in self.root.modules():
                restore.callback(object.__setattr__, module, "__dict__", module.__dict__)
                state = self._stand_in_state(module, training, copies)
                object.__setattr__(module, "__dict__", state)
            self._run_root(example)
            self._note_stored_values()
        return Graph(self._ops, self._guessed)

    def record(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._recorded += 1
        if self._recorded > MAX_STEPS:
            raise CannotFollow("it has too many branches")
        name, in_place = operators.identify(getattr(function, "__name__", ""), args, kwargs)
        inputs = _values((args, kwargs))
        if not inputs and name == "_assert":
            return None
        if name.endswith("_like") or name.startswith("new_"):
            return self._symbol(Value())  # only the shape is read
        if _has_unknown_effect(function, args, kwargs, in_place):
            name, in_place = graph.UNKNOWN, False
        fresh = name in operators.FRESH
        result = args[0] if in_place else self._symbol(Value(() if fresh else tuple(inputs)))
        op = self._add(name, inputs, output=result._value, function=function, in_place=in_place)
        if hooks := torch_private.current_saved_tensor_hooks():
            op.region = weakref.ref(hooks[0])  # a checkpoint's hook holds its inputs
        op.args = tuple(_value_of(arg) for arg in args)
        op.kwargs = {key: _value_of(arg) for key, arg in kwargs.items()}
        if name == "chunk" and len(args) > 1 and isinstance(args[1], int):
            return tuple(result[index] for index in range(args[1]))
        return result

    def choose(self, options: int) -> int:
        path = self._paths[-1]
        if len(path.options) >= MAX_PATHS:
            raise CannotFollow("it loops on a size or a value")
        path.options.append(options)
        path.ops_at_choice = len(self._ops)
        return path.preset[len(path.options) - 1] if len(path.options) <= len(path.preset) else 0

    def guess_size(self) -> int:
        self._guessed = True
        return GUESSED_SIZE

    def _symbol(self, value: Value) -> Symbol:
        symbol = self._alive[value] = Symbol(self, value)
        return symbol

    def _add(self, name: str, inputs: list[Value], **fields: Any) -> Operation:
        self._ops.append(Operation(name, inputs, tuple(self._calls), **fields))
        return self._ops[-1]

    def _stand_in_state(
        self, module: nn.Module, training: bool, copies: dict[int, Any]
    ) -> dict[str, Any]:
        state: dict[str, Any] = stand_in(module.__dict__, self, copies)
        state |= {table: {} for table in HOOK_TABLES} | {torch_private.COMPILED_CALL: None}
        # SyncBatchNorm has the same data flow in eval mode, where it starts no collective.
        state["training"] = training and not isinstance(module, nn.SyncBatchNorm)
        if isinstance(module, BatchNorm):
            state["momentum"] = 0.1  # None would need the batch counter's value
            state[torch_private.RANK_CHECK] = lambda _: None  # or it branches on x.dim()
        forward = _refuse_to_trace if isinstance(module, _NEVER_TRACED) else module.forward
        state["forward"] = partial(self._call, module, forward)
        return state

    def _run_root(self, example: Arguments | None) -> None:
        if example is None:
            forward = self.root.__dict__["forward"].args[1]
            example = self._required_arguments(forward)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: Symbol(self, Value()), example)
        path: _Path | None = _Path([])
        while path is not None:  # once for each kind of result
            self._paths = [path]
            result = self.root.forward(*args, **kwargs)
            self._add(graph.OUTPUT if self.is_model else graph.UNKNOWN, _values(result))
            path = path.next_path()

    @staticmethod
    def _required_arguments(forward: Callable[..., Any]) -> Arguments:
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        named = {p.name: torch.empty(0) for p in required if p.kind == p.KEYWORD_ONLY}
        count = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required)
        return (torch.empty(0),) * (count or int(not named)), named

    def _note_stored_values(self) -> None:
        """A value that outlives the call was stored somewhere, so unknown code may read it."""
        if self._alive:
            gc.collect()
        self._add(graph.UNKNOWN, list(self._alive))

    def _call(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = _values((args, kwargs))
        self._add(graph.BOUNDARY, inputs, module=module)
        start = len(self._ops)
        self._calls.append(Call(module, inputs))
        try:
            kinds = self._explore(forward, args, kwargs)
        except (Exception, CannotFollow) as error:
            reason = str(error).partition("\n")[0]
            if not isinstance(error, CannotFollow):
                reason = f"{type(error).__name__}: {reason}"
            self.failures[module] = reason
            del self._ops[start:]
            result = self._symbol(Value(tuple(inputs)))
            self._add(graph.UNKNOWN, [*inputs, result._value], module=module)
            return result
        finally:
            self._calls.pop()
        # Results of different structure cannot be merged, so the caller goes on with each in turn.
        runs = kinds[self.choose(len(kinds)) if len(kinds) > 1 else 0]
        for ops, _ in runs:
            self._ops += ops
            if len(runs) > 1:
                _mark_conditional_writes(ops)
        results = [result for _, result in runs]
        result = pytree.tree_map(self._merge, *results) if len(runs) > 1 else results[0]
        self._add(graph.BOUNDARY, _values(result), module=module)
        return result

    def _explore(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[list[tuple[list[Operation], Any]]]:
        """The operations and result of every path that returns, grouped by result structure."""
        kinds: dict[Any, list[tuple[list[Operation], Any]]] = defaultdict(list)
        start, given = len(self._ops), _values((args, kwargs))
        path: _Path | None = _Path([])
        for _ in range(MAX_PATHS):
            assert path is not None
            self._paths.append(path)
            try:
                result = forward(*args, **kwargs)
                kinds[_structure(result)].append((self._ops[start:], result))
            except Exception as error:
                # A `raise` straight after a test is an input check, so that path is ignored.
                if path.ops_at_choice != len(self._ops) or not _raised_on_purpose(error):
                    raise
            finally:
                self._paths.pop()
            del self._ops[start:]
            if (path := path.next_path()) is None:
                if not kinds:
                    raise CannotFollow("every path through it raises")
                return list(kinds.values())
            if _values((args, kwargs)) != given:
                raise CannotFollow("it both branches and changes a list that it was given")
        raise CannotFollow("it has too many branches")

    def _merge(self, *alternatives: Any) -> Any:
        first = alternatives[0]
        if not isinstance(first, Symbol) or all(other is first for other in alternatives):
            return first
        values = _values(alternatives)
        result = self._symbol(Value(tuple(values)))
        self._add(graph.MERGE, values, output=result._value)
        return result


def _mark_conditional_writes(branch: list[Operation]) -> None:
    own = {op.output for op in branch if not op.in_place}
    for op in branch:
        op.conditional |= op.in_place and op.output not in own


def _has_unknown_effect(function: Any, args: Any, kwargs: dict[str, Any], in_place: bool) -> bool:
    if in_place and not (args and isinstance(args[0], Symbol)):
        return True  # it writes to a tensor that is not traced
    if (getattr(function, "__module__", None) or "torch").partition(".")[0] != "torch":
        return True  # another library's function may have an operator's name and do something else
    # Grad mode is off inside a custom Function, whose backward may save anything.
    return kwargs.get("out") is not None or not torch.is_grad_enabled()


def _values(thing: Any) -> list[Value]:
    return [symbol._value for symbol in find(Symbol, thing)]


def _value_of(arg: Any) -> Any:
    """Operations hold no Symbol, since a Symbol that stays alive counts as stored."""
    if isinstance(arg, Symbol):
        return arg._value
    return arg if isinstance(arg, int | float | str) else None


def _structure(result: Any) -> Any:
    if isinstance(result, Symbol):
        return Symbol
    leaves, structure = pytree.tree_flatten(result)
    return str(structure), *(type(x) if isinstance(x, Symbol | Unknown) else id(x) for x in leaves)


def _raised_on_purpose(error: Exception) -> bool:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    by_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return by_statement and not isinstance(error, AttributeError)


def _refuse_to_trace(*_: Any, **__: Any) -> None:
    raise CannotFollow("it is a scripted module, a parallel wrapper or a hand-placed ABN")


@contextmanager
def _without_side_effects() -> Iterator[None]:
    """Restores the random generators afterwards, and hides the model's warnings."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(random.setstate, random.getstate())
        if "torch._dynamo" in sys.modules:  # importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
