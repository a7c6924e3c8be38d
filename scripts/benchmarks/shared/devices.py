"""Chooses where tensors live and how they are stored, and times the work of a GPU."""

import argparse
import ctypes
import os
import time
from unittest import mock

import torch

from scripts.benchmarks.shared.timing import Clock, Timer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def add_device(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Adds --device. Without `default`, that is the GPU if there is one."""
    default = default or ("cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--device", type=torch.device, default=default)


def add_tensor_flags(
    parser: argparse.ArgumentParser, dtypes: list[str], layouts: list[str]
) -> None:
    """Adds --dtypes and --layouts with these defaults, and --reuse-memory."""
    parser.add_argument("--dtypes", nargs="+", default=dtypes, choices=DTYPES)
    parser.add_argument("--layouts", nargs="+", default=layouts, choices=LAYOUTS)
    parser.add_argument("--reuse-memory", action="store_true", help="glibc keeps freed blocks")


def reuse_memory() -> None:
    """Makes glibc keep freed blocks, so that new tensors cause no page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def device_clock(device: torch.device) -> Clock:
    """Makes a clock that waits for the device's queued work before each reading."""

    def now() -> float:
        wait_for(device)
        return time.perf_counter()

    return now


def on_torch_backend(timer: Timer) -> Timer:
    """Makes leanseg use plain PyTorch operators, and not its own kernels, while the timer runs."""
    return mock.patch.dict(os.environ, LEANSEG_BACKEND="torch")(timer)
