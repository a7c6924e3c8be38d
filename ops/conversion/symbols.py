"""Stand-ins for tensors and sizes, on which a model's own code runs without any data."""

import copy
import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import partial
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from leanseg.ops.conversion.graph import Value
from leanseg.ops.runtime.torch_private import tensor_without_storage

_SIZE_ATTRIBUTES = ("shape", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_nested", "is_leaf")
_SIZE_METHODS = ("size", "dim", "ndimension", "numel", "stride", "is_contiguous")
_CONTAINERS = (list, deque, set, dict)
_ASSUMED = {"dtype": torch.float32, "device": torch.device("cpu"), "layout": torch.strided}


class CannotFollow(BaseException):
    """Not an Exception, so that the model's own `except` clauses let it through."""


class Recorder(Protocol):
    def record(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Note an operator's call, and return a stand-in for its result."""

    def choose(self, options: int) -> int:
        """Pick a branch. The module is run again until it has taken every one."""

    def guess_size(self) -> int:
        """A number for code that insists on one."""


class Symbol(Tensor):
    """A tensor of unknown shape, or an unknown container of tensors."""

    _recorder: Recorder
    _value: Value
    _real: Tensor | None  # a parameter or buffer, whose shape is known

    @staticmethod
    def __new__(cls, recorder: Recorder, value: Value, real: Tensor | None = None) -> "Symbol":
        symbol = tensor_without_storage(cls, (0,), device=torch.device("meta"))
        symbol._recorder, symbol._value, symbol._real = recorder, value, real
        return symbol

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _record(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise CannotFollow(f"compiled code calls {func}")

    def __getattribute__(self, name: str) -> Any:
        # Methods bypass PyTorch's argument parser, which would refuse unknown sizes.
        if name.startswith("_") or not hasattr(Tensor, name):
            return object.__getattribute__(self, name)
        if name in _ASSUMED:
            return _ASSUMED[name]
        if name in _SIZE_ATTRIBUTES + _SIZE_METHODS:
            return Unknown(self._recorder) if self._real is None else getattr(self._real, name)
        member = getattr(Tensor, name)
        if callable(member):
            return lambda *args, **kwargs: _record(member, (self, *args), kwargs)
        return _record(member, (self,), {})

    def __bool__(self) -> bool:
        _record(Tensor.__bool__, (self,), {})
        return bool(self._recorder.choose(2))

    def __iter__(self) -> Iterator[Any]:
        count = _unpacked_count(sys._getframe(1))
        if count is None:
            raise CannotFollow("it loops over a tensor, or over an argument that may be a list")
        return iter([self[index] for index in range(count)])

    def __len__(self) -> NoReturn:
        raise CannotFollow("it takes the length of a tensor, or of an argument that may be a list")

    def __index__(self) -> NoReturn:
        raise CannotFollow("it needs a tensor's value as a Python number")

    __int__ = __float__ = __index__

    def __repr__(self) -> str:  # type: ignore[override]
        return "Symbol"


class Unknown:
    """A size, a shape, or something computed from them. A test on it goes both ways."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _record(func, args, kwargs or {})

    def __bool__(self) -> bool:
        return bool(self._recorder.choose(2))

    def __len__(self) -> int:
        return 2 + self._recorder.choose(4)  # the ranks that BatchNorm takes

    def __iter__(self) -> Iterator["Unknown"]:
        return iter([self] * (_unpacked_count(sys._getframe(1)) or 2))

    def __index__(self) -> NoReturn:
        raise CannotFollow("it needs a size as a Python number")

    def __int__(self) -> int:
        return self._recorder.guess_size()

    def __float__(self) -> float:
        return float(int(self))

    def _combine(self, *others: Any) -> Any:
        return NotImplemented if others and isinstance(others[0], Tensor) else self

    def _same(self, *_: Any, **__: Any) -> "Unknown":
        return self

    __hash__ = object.__hash__
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _combine
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _combine
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = _combine
    __neg__ = __abs__ = __ceil__ = __floor__ = __round__ = __getitem__ = __call__ = _same


def find(kind: Any, thing: Any, depth: int = 6) -> Iterator[Any]:
    """Every instance of `kind` inside nested containers and plain objects."""
    if isinstance(thing, kind):
        yield thing
        return
    if depth == 0 or isinstance(thing, Tensor | Unknown | nn.Module | type | ModuleType):
        return
    if isinstance(thing, dict):
        parts = list(thing.values())
    elif isinstance(thing, list | tuple | set | deque):
        parts = list(thing)
    elif isinstance(thing, slice):
        parts = [thing.start, thing.stop, thing.step]
    elif isinstance(thing, partial):
        parts = [thing.args, thing.keywords]
    else:
        parts = list(getattr(thing, "__dict__", {}).values())
        parts += [getattr(thing, slot, None) for slot in getattr(thing, "__slots__", ())]
    for part in parts:
        yield from find(kind, part, depth - 1)


def stand_in(thing: Any, recorder: Recorder, copies: dict[int, Any]) -> Any:
    """A module's state with Symbols for tensors, in containers that `forward` is free to change."""
    if id(thing) in copies:
        return copies[id(thing)]
    if isinstance(thing, Tensor):
        return Symbol(recorder, Value(), thing)
    if type(thing) is tuple:
        return tuple(stand_in(part, recorder, copies) for part in thing)
    is_record = isinstance(thing, SimpleNamespace) or is_dataclass(type(thing))
    if isinstance(thing, nn.Module) or not (is_record or isinstance(thing, _CONTAINERS)):
        return thing
    copied = copies[id(thing)] = copy.copy(thing)
    if isinstance(thing, list | deque):
        for index, part in enumerate(thing):
            copied[index] = stand_in(part, recorder, copies)
    elif not isinstance(thing, set):
        entries = copied if isinstance(thing, dict) else getattr(copied, "__dict__", {})
        for key, part in list(entries.items()):
            if (replacement := stand_in(part, recorder, copies)) is not part:
                entries[key] = replacement
    return copied


def _record(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(find(Symbol | Unknown, (args, kwargs)))._recorder.record(function, args, kwargs)


def _unpacked_count(frame: FrameType) -> int | None:
    """n, if the frame is in the middle of `a1, ..., an = thing`."""
    operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return count if dis.opname[operation] == "UNPACK_SEQUENCE" else None
