"""What a converted norm checks on each call: which module calls it, and what changed since."""

import sys
import threading
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from leanseg.ops.conversion.pending import settled
from leanseg.ops.conversion.rebuilt import plain
from leanseg.ops.runtime.torch_private import (
    CAN_CONVERT,
    GLOBAL_HOOK_TABLES,
    HOOK_TABLES,
    remove_forward_hooks,
)

Path = tuple[str, ...]  # the names that lead from a module to one of its parts

_RESYNCHRONISED = (
    "leanseg: convert_sync_batchnorm replaced converted norms with stock ones, so their memory "
    "saving is gone. Call leanseg.ops.convert(model) after it. Under Lightning's "
    "sync_batchnorm=True, call it in on_fit_start."
)


class Scope:
    """Knows whether a module is being called, and whether its norms are still as planned.

    A norm's scope is the smallest module that holds every reader of its output. Called from
    anywhere else, as by `model.features(x)`, the norm has unknown readers and stays a BatchNorm.
    """

    def __init__(
        self,
        module: nn.Module,
        norms: Iterable[nn.Module] = (),  # those whose scope this is
        absorbers: Iterable[nn.Module] = (),  # those at which their tiny negatives end
        is_model: bool = False,  # its callers get plain tensors
    ) -> None:
        paths = {part: tuple(name.split(".")) for name, part in module.named_modules() if name}
        paths[module] = ()
        self.__setstate__({})
        self.norms = [paths[norm] for norm in norms]
        self.absorbers = [paths[norm] for norm in absorbers]
        self.is_model = is_model
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, prepend=True, always_call=True)

    def enter(self, module: nn.Module, args: Any) -> None:
        self.depth = 1
        self.absorbs = all(_absorbs(_part(module, path)) for path in self.absorbers)
        if any(_is_resynchronised(_part(module, path)) for path in self.norms):
            self.norms = []
            warnings.warn(_RESYNCHRONISED, stacklevel=1)
        if not torch.compiler.is_compiling():
            self._callers[threading.get_ident()] = sys._getframe(1)

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        self.depth = 0
        if not torch.compiler.is_compiling():
            self._callers.pop(threading.get_ident(), None)
        return plain(settled(output)) if self.is_model and CAN_CONVERT else settled(output)

    def is_open(self) -> bool:
        """torch skips `leave` after a KeyboardInterrupt, so the call stack has the last word."""
        if torch.compiler.is_compiling():
            return self.depth > 0
        caller = self._callers.get(threading.get_ident())
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not caller:
            frame = frame.f_back
        return frame is not None

    def __getstate__(self) -> dict[str, Any]:
        return {"norms": self.norms, "absorbers": self.absorbers, "is_model": self.is_model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.norms, self.absorbers = state.get("norms", []), state.get("absorbers", [])
        self.is_model = state.get("is_model", False)
        self.depth, self.absorbs = 0, False
        self._callers: dict[int, FrameType] = {}  # by thread


def _part(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name, None)
    return module


def _is_resynchronised(norm: Any) -> bool:
    """timm's convert_sync_batchnorm leaves a subclass in a converted norm's place."""
    return isinstance(norm, nn.SyncBatchNorm) and not hasattr(norm, "_fusion")


def _absorbs(norm: Any) -> bool:
    return bool(hasattr(norm, "_fusion") and norm._fusion.absorbs and norm.training)


class Watch:
    """Notices hooks added to the modules that a fused value passes through, or to all modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # The tables and not the modules, or copying one block would copy the whole model.
        tables = [getattr(module, name) for module in modules for name in HOOK_TABLES]
        self.tables = [(table, len(table)) for table in tables]

    def is_clear(self) -> bool:
        if any(len(table) > 0 for table in GLOBAL_HOOK_TABLES):
            return False
        return all(len(table) <= allowed for table, allowed in self.tables)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOK_TABLES)


def remove_scopes(module: nn.Module) -> None:
    remove_forward_hooks(module, lambda hook: isinstance(getattr(hook, "__self__", None), Scope))
