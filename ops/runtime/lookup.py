"""Finds private parts of torch, probes them, and says which failed."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from threading import Thread
from typing import Any

import torch


def find(
    costs: dict[str, str | None],  # gets the cost by its path, or None if the part works
    path: str,  # module:attribute
    cost: str,  # what is lost without it
    probe: Callable[[Any], object] | None = None,
    stand_in: Any = None,  # without one, a gate must keep the part's users away
    getter: Any = None,  # for a value that changes, or that only instances have
) -> Any:
    """Returns the part if it exists and passes its probe, and otherwise its stand-in."""
    found = []

    def attempt() -> None:
        with suppress(Exception):  # a changed call fails in many ways
            value = getter or resolve_name(path)
            if probe is None or probe(value):
                found.append(value)

    # A new thread has none of the importer's modes, hooks, tracers or default device.
    thread = Thread(target=attempt)
    try:
        thread.start()
    except RuntimeError:  # at the limit of threads, or at exit
        attempt()
    else:
        thread.join()
    costs[path] = None if found else cost
    return found[0] if found else stand_in


def warn_of(broken: Iterable[tuple[str, str]]) -> None:
    """Warns that parts are broken, given the path and the cost of each."""
    lines = "".join(f"\n  {path.replace(':', '.')}: {cost}" for path, cost in broken)
    warnings.warn(
        f"leanseg: private parts of torch {torch.__version__} are missing or have changed. Results "
        f"stay right. Update leanseg, or use an earlier torch, to get back what is lost.{lines}",
        RuntimeWarning,
        stacklevel=1,
    )


def common_base(one: type, other: type) -> Any:
    """Finds a private base class through two public classes that derive from it."""
    return next(base for base in one.__mro__ if issubclass(other, base))


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors_of(node: Any) -> list[Any]:
    """The handles of the tensors that a node of autograd's graph has saved."""
    found = [getattr(node, name) for name in _saved_names(node.__class__)]
    return [one for each in found for one in (each if isinstance(each, tuple) else (each,))]
