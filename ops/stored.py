"""Opens pickles of layers and converted models from format versions 1 and 2.

They name classes that no longer exist, whose state is not needed. This module answers to those
classes' modules.
"""

import sys
from typing import Any

from torch import nn

from leanseg.ops.conversion import report
from leanseg.ops.conversion.model import stored_mark


class _Unneeded:
    """Takes any pickled state, and forgets it."""

    def __new__(cls, *_: object) -> "_Unneeded":
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        pass


class Scope(_Unneeded):
    """Stands in for the class whose two methods were the hooks of a converted module."""

    enter = leave = staticmethod(stored_mark)


def _blank(original: Any) -> nn.Module:
    """An empty norm, which gets its original class back along with its state."""

    def restore(norm: Any, state: dict[str, Any]) -> None:
        norm.__class__ = original
        norm.__setstate__({key: value for key, value in state.items() if key != "_fusion"})

    return object.__new__(type(original.__name__, (original,), {"__setstate__": restore}))


KeptBudget = Fusion = Watch = vars(report)["Pattern"] = _Unneeded
for _name in ("kept", "conversion.layer", "conversion.hooks"):
    sys.modules[f"leanseg.ops.{_name}"] = sys.modules[__name__]
