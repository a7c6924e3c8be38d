"""Imports torch without the garbage collector, which would walk its objects over and over."""

import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """In a new process, what the import makes lives for good, so no later collection visits it."""
    if "torch" in sys.modules or not gc.isenabled():  # a caller's own objects must stay collectable
        return importlib.import_module(name)
    gc.disable()
    try:
        module = importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
    return module
