"""What a converted norm checks on each call: which module calls it, and whether hooks are new."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from leanseg.ops.conversion.pending import settled
from leanseg.ops.runtime.torch_private import HOOK_TABLES, remove_forward_hooks


class Scope:
    """Knows whether a module is being called.

    A norm's scope is the smallest module that holds every reader of its output. Called from
    anywhere else, as by `model.features(x)`, the norm has unknown readers and stays a BatchNorm.
    """

    def __init__(self, module: nn.Module) -> None:
        self.depth = 0
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, prepend=True, always_call=True)

    def enter(self, module: nn.Module, args: Any) -> None:
        self.depth += 1

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        self.depth = max(self.depth - 1, 0)  # an earlier pre-hook may have raised
        return settled(output)


class Watch:
    """Notices hooks added to the modules that a fused value passes through."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # The tables and not the modules, or copying one block would copy the whole model.
        tables = [getattr(module, name) for module in modules for name in HOOK_TABLES]
        self.tables = [(table, len(table)) for table in tables]

    def is_clear(self) -> bool:
        return all(len(table) <= allowed for table, allowed in self.tables)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOK_TABLES)


def remove_scopes(module: nn.Module) -> None:
    remove_forward_hooks(module, lambda hook: isinstance(getattr(hook, "__self__", None), Scope))
