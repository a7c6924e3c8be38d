"""Stands in for a later torch, in which private parts are gone or behave differently."""

import importlib.util
import sys
import warnings
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from leanseg.ops.runtime import lookup

GONE = object()


def change(patch, path, value=GONE):
    """`path` is module:attribute, and `value` may be a function of the present value."""
    module, _, attributes = path.partition(":")
    if not attributes:
        patch.setitem(sys.modules, module, None)
        return
    parents, _, name = attributes.rpartition(".")
    owner = resolve_name(f"{module}:{parents}")
    if value is not GONE:
        patch.setattr(owner, name, value(getattr(owner, name)))
        return
    if name in vars(owner):
        patch.delattr(owner, name)
    if hasattr(owner, name):  # inherited, perhaps from C, where nothing can be deleted
        patch.setattr(owner, name, None)


def remove(patch, path):
    if path.startswith("torch.nn:Module._") and " " in path:  # of each instance
        name, start = path.split(".")[-1].split()[0].rstrip(","), nn.Module.__init__
        patch.setattr(nn.Module, "__init__", lambda self: (start(self), vars(self).pop(name))[0])
    elif ":Node." in path:  # of classes that are made in C
        patch.setattr(lookup, "_saved_names", lambda _: [])
    else:
        change(patch, path.split()[0])


def import_again(monkeypatch, alter):
    """Probes the torch that `alter(patch)` leaves, and gives every importer the outcome.

    torch needs these parts itself, so it gets them back. Returns the broken parts' paths.
    """
    old = sys.modules["leanseg.ops.runtime.torch_private"]
    new = importlib.util.module_from_spec(old.__spec__)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        alter(patch)
        old.__spec__.loader.exec_module(new)
    (warning,) = caught
    names = [path.replace(":", ".") for path in new.BROKEN]
    assert all(text in str(warning.message) for text in (torch.__version__, *names, *new.LOST))
    before = {name: value for name, value in vars(old).items() if not name.startswith("_")}
    for module in [module for name, module in sys.modules.items() if name.startswith("leanseg.")]:
        for name in before.keys() & vars(module).keys():
            if vars(module)[name] is before[name]:
                monkeypatch.setattr(module, name, getattr(new, name))
    return list(new.BROKEN)
