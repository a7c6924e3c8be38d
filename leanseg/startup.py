"""Imports torch without the garbage collector, which would walk its objects over and over."""

import atexit
import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """Imports a module. In a new process, it also hides what that makes from later collections."""
    if "torch" in sys.modules or not gc.isenabled():  # a caller's own objects must stay collectable
        return importlib.import_module(name)
    atexit.register(gc.freeze)  # or the exit would walk all that later imports made
    gc.disable()
    try:
        module = importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
    return module
