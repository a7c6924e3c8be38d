"""Restores the process-wide settings that a command changes, after a call from a user's program."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from leanseg.errors import lasting_output, quiet_readers


@contextmanager
def as_it_was() -> Iterator[None]:
    """Restores the environment, random generators and library settings after this block."""
    with ExitStack() as stack:
        # First, since imports change these too.
        stack.callback(_restore, dict(os.environ), list(sys.path))
        stack.enter_context(lasting_output())
        stack.enter_context(quiet_readers())  # it also restores the filters, which imports change
        # A loader's first worker fixes the start method, and sets a handler that loaders can lack.
        method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, method, force=True)
        may_set = os.name != "nt" and threading.current_thread() is threading.main_thread()
        if may_set and (handler := signal.getsignal(signal.SIGCHLD)) is not None:
            stack.callback(signal.signal, signal.SIGCHLD, handler)
        import cv2
        import numpy as np
        import torch

        stack.enter_context(inference_settings())
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        yield


@contextmanager
def inference_settings() -> Iterator[None]:
    """Makes float32 the default for this block, and restores the settings that predicting sets."""
    import PIL.Image
    import torch

    from leanseg.engine.gpu import precision_restored

    with precision_restored(), ExitStack() as stack:
        for owner, name in ((torch.backends.cudnn, "benchmark"), (PIL.Image, "MAX_IMAGE_PIXELS")):
            stack.callback(setattr, owner, name, getattr(owner, name))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _restore(environment: dict[str, str], path: list[str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    sys.path[:] = path
