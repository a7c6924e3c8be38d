"""Gives the process back as it was. A command owns its process, but a function is a guest."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from leanseg.errors import lasting_output, quiet_readers

if TYPE_CHECKING:
    import torch


@contextmanager
def as_it_was() -> Iterator[Callable[["torch.device"], None]]:
    """Yields a function to call with the device whose random generator the work will seed."""
    environment, path = dict(os.environ), list(sys.path)
    with ExitStack() as stack:
        stack.callback(_restore, environment, path)  # first, since imports change these too
        stack.enter_context(lasting_output())
        stack.enter_context(quiet_readers())  # it also restores the filters, which imports change
        stack.enter_context(_loader_settings())
        import cv2
        import numpy as np
        import torch

        stack.enter_context(inference_settings())
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())

        def use_device(device: torch.device) -> None:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.random.fork_rng([device]))

        yield use_device


@contextmanager
def inference_settings() -> Iterator[None]:
    """The few that a prediction touches, or that would change its result."""
    import PIL.Image
    import torch

    from leanseg.engine.gpu import precision_restored

    with ExitStack() as stack:
        stack.enter_context(precision_restored())
        for owner, name in ((torch.backends.cudnn, "benchmark"), (PIL.Image, "MAX_IMAGE_PIXELS")):
            stack.callback(setattr, owner, name, getattr(owner, name))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def _loader_settings() -> Iterator[None]:
    """A first worker fixes the start method, and sets a handler. Loaders poll without it."""
    method = multiprocessing.get_start_method(allow_none=True)
    may_set = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if may_set else None
    try:
        yield
    finally:
        multiprocessing.set_start_method(method, force=True)
        if handler is not None:
            signal.signal(signal.SIGCHLD, handler)


def _restore(environment: dict[str, str], path: list[str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in environment.items() if os.environ.get(k) != v})
    sys.path[:] = path
