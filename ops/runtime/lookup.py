"""Finds private parts of torch, probes them, and says which failed."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from threading import Thread
from typing import Any, NamedTuple

import torch


class Part(NamedTuple):
    path: str  # module:attribute
    cost: str  # what is lost without it
    probe: Callable[[Any], object] | None = None
    stand_in: Any = None  # without one, a gate must keep the part's users away
    getter: Any = None  # for a value that changes, or that only instances have

    @property
    def name(self) -> str:
        return self.path.replace(":", ".").rstrip(".")


def working(parts: Mapping[str, Part]) -> dict[str, Any]:
    """The parts that exist and pass their probes."""
    found = {}

    def try_each() -> None:
        for key, part in parts.items():
            with suppress(Exception):  # a changed call fails in many ways
                value = part.getter or resolve_name(part.path)
                if part.probe is None or part.probe(value):
                    found[key] = value

    # A new thread has none of the importer's modes, hooks, tracers or default device.
    thread = Thread(target=try_each)
    try:
        thread.start()
    except RuntimeError:  # at the limit of threads, or at exit
        try_each()
    else:
        thread.join()
    return found


def warn_of(broken: Iterable[tuple[str, str]]) -> None:
    """Takes each part's name and cost."""
    lines = "".join(f"\n  {name}: {cost}" for name, cost in broken)
    warnings.warn(
        f"leanseg: private parts of torch {torch.__version__} are missing or have changed. Results "
        f"stay right. Update leanseg, or use an earlier torch, to get back what is lost.{lines}",
        RuntimeWarning,
        stacklevel=1,
    )
