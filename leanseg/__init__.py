"""DeepLab training with in-place activated batch norm. Importing this loads no library."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from leanseg.version import __version__ as __version__

if TYPE_CHECKING:
    from leanseg.api.functions import check, evaluate, train
    from leanseg.api.masks import measure, polygons
    from leanseg.api.model import TrainedModel, load
    from leanseg.commands.train import Run
    from leanseg.errors import Stopped, UserError

__all__ = ["Run", "Stopped", "TrainedModel", "UserError", "check", "evaluate", "load", "train"]
__all__ += ["measure", "polygons"]

_HOMES = {
    **dict.fromkeys(("check", "evaluate", "train"), "api.functions"),
    **dict.fromkeys(("measure", "polygons"), "api.masks"),
    **dict.fromkeys(("TrainedModel", "load"), "api.model"),
    **dict.fromkeys(("Stopped", "UserError"), "errors"),
    "Run": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'leanseg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"leanseg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# ops/, models/, data/ and configs/ are symlinked into this folder. A checkout without symlinks
# (Git on Windows) has small text files in their place, so look beside the package instead.
_here = os.path.dirname(__file__)
if not os.path.isdir(os.path.join(_here, "ops")):
    __path__.append(os.path.dirname(_here))
