"""Functions that take the place of a module's `forward`, and leave its class and code alone.

Hooks could not do this job: torch skips them after a KeyboardInterrupt, which would leave the
recorder running.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from leanseg.ops.abn.exchange import Group, group_to_join
from leanseg.ops.abn.function import activated_norm, norm_arguments, standard_batch_norm
from leanseg.ops.recompute.engine import can_record, recomputing
from leanseg.ops.recompute.recorder import current_recorder
from leanseg.ops.runtime.ownership import hooks_active
from leanseg.ops.runtime.torch_private import (
    BatchNorm,
    has_forward_hook,
    outside_graph,
    remove_forward_hook,
)

_called = threading.local()


def _note_copy(module: nn.Module, _: object) -> None:
    """A shallow copy, such as nn.DataParallel's, shares its `forward` with the original."""
    if not torch.compiler.is_compiling():
        forward = vars(module).get("forward")
        if isinstance(forward, Forward) and forward.module() is not module:
            _called.copy = module


class Forward:
    """Runs a module's own `forward`. A subclass does something around it."""

    def __init__(self, module: nn.Module, patched: Callable[..., Any] | None = None) -> None:
        self.module = weakref.ref(module)  # a cycle would keep a deleted model on its device
        self.patched = patched  # what stood in the module's attribute before

    @classmethod
    def install(cls, module: nn.Module) -> None:
        """Puts one in the place of the module's `forward`."""
        vars(module)["forward"] = cls(module, vars(module).get("forward"))
        module.register_forward_pre_hook(_note_copy)

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        """Whether the module's `forward` is one."""
        return isinstance(vars(module).get("forward"), cls)

    @classmethod
    def remove(cls, module: nn.Module) -> None:
        """Gives the module the `forward` that it had."""
        if cls.is_on(module) and (patched := vars(module).pop("forward").patched) is not None:
            vars(module)["forward"] = patched
        if not Forward.is_on(module):
            remove_forward_hook(module, _note_copy)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.run_compiled(self.module(), *args, **kwargs)
        module = vars(_called).pop("copy", None)
        if module is None and (module := self.module()) is None:
            raise ReferenceError("this forward's module has been deleted: keep the module itself")
        return self.run(module, *args, **kwargs)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own `forward`."""
        if self.patched is not None:
            return self.patched(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    run_compiled = run

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `inspect.signature` the module's arguments, which trainers and exporters read."""
        module = self.module()
        return self.patched or type(module).forward.__get__(module)  # type: ignore[union-attr]

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), self.patched)


def _may_record(module: nn.Module) -> bool:
    """Not after `revert`, which other code's wrapper may have hidden this `forward` from.

    Nor around a compiled part, which would then run uncompiled. Its siblings record themselves.
    """
    return has_forward_hook(module, _note_copy) and not any(map(_is_compiled, module.modules()))


def _is_compiled(module: nn.Module) -> bool:
    was_compiled_in_place = vars(module).get("_compiled_call_impl") is not None
    return was_compiled_in_place or type(module).__name__ == "OptimizedModule"


class Converted(Forward):
    """Records the pass at the lean level, unless a block or a module around it does."""

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := current_recorder()) is None:
            if hooks_active() or not (can_record() and _may_record(module)):
                return super().run(module, *args, **kwargs)
            original = self.module()  # whose plan nn.DataParallel's passing copies share
            with recomputing(module if original is None else original, "lean"):
                return self.run(module, *args, **kwargs)
        before, recorder.fuses_norms = recorder.fuses_norms, True
        try:
            return super().run(module, *args, **kwargs)
        finally:
            recorder.fuses_norms = before


class Synchronised(Forward):
    """Takes a batch norm's statistics over all ranks. nn.SyncBatchNorm's own needs a GPU."""

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(super().run, module)
        group = group_to_join(getattr(module, "process_group", None)) if module.training else None
        if group is None:
            return forward(*args, **kwargs)
        if type(module).forward is nn.SyncBatchNorm.forward:
            forward = partial(BatchNorm.forward, module)
        with _AcrossRanks(group):
            return forward(*args, **kwargs)

    run_compiled = outside_graph(run)


class _AcrossRanks(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            norm = norm_arguments(*args, **(kwargs or {}), group=self.group)
            recorder = current_recorder()
            if norm.batch_statistics and recorder and recorder.fuses_norms:
                return activated_norm(args[0], None, norm, "identity", 0.0, False, self.group)
            if norm.batch_statistics:
                return standard_batch_norm(args[0], norm, self.group)
        return func(*args, **(kwargs or {}))
