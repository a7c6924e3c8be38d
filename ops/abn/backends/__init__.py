"""Chooses the back end for a device, and says so once when it has to fall back."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

import torch

from leanseg.ops.abn.backends.interface import Backend

BACKENDS = ("triton", "cpu", "torch")
_TUNED = {"cuda": "triton", "cpu": "cpu"}


def backend_name(device: torch.device | str) -> str:
    """Names the back end that tensors on `device` get. LEANSEG_BACKEND forces one."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _choose(device, os.environ.get("LEANSEG_BACKEND"))


def backend_for(device: torch.device) -> Backend:
    """The back end for a tensor's own device, which has its index."""
    return _backend_for(device, os.environ.get("LEANSEG_BACKEND"))


@cache
def _backend_for(device: torch.device, forced: str | None) -> Backend:
    return _module("shapes" if device.type == "meta" else _choose(device, forced))


def _module(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"leanseg.ops.abn.backends.{name}_backend"))


def _start(name: str, device: torch.device) -> None:
    """Raises if the back end cannot serve the device."""
    if name == "cpu":
        if device.type != "cpu":
            raise RuntimeError("it takes CPU tensors only")
        importlib.import_module("leanseg.ops.abn.backends.cpu_backend").library()
    elif name == "triton":
        if device.type == "cuda":
            from leanseg.ops.abn.backends.self_check import self_check

            self_check(_module(name), device)
        elif device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            _module(name)
        else:
            raise RuntimeError("it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1")


@cache
def _choose(device: torch.device, forced: str | None) -> str:
    if forced and forced not in BACKENDS:
        raise ValueError(f"LEANSEG_BACKEND={forced}: choose one of {', '.join(BACKENDS)}")
    if device.type == "meta":
        return "torch"
    name = forced or _TUNED.get(device.type, "torch")
    with falling_back(f"the {name} back end cannot run on {device}", forced):
        _start(name, device)
        return name
    return "torch"


@contextmanager
def falling_back(failure: str, forced: str | None) -> Iterator[None]:
    """Turns an error in the block into a warning, unless LEANSEG_BACKEND forced the back end."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # says nothing about the back end
    except Exception as error:  # compilers and drivers fail in many ways
        reason = f"{failure} ({type(error).__name__}: {error})"
        if forced:
            raise RuntimeError(f"{reason}. Unset LEANSEG_BACKEND to fall back.") from error
        warnings.warn(
            f"leanseg: {reason}. Using the torch back end, which is slower but as lean.",
            RuntimeWarning,
            stacklevel=1,
        )
