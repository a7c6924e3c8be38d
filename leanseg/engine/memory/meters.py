"""Meters that follow the bytes of the tensors in use on one device.

A meter is a context manager. Its `mark()` ends one period and begins the next. After the block,
its `peaks` has each period's peak, counted from what was in use at the start. On CUDA and the CPU
the figures come from PyTorch's allocators, so they include an operator's own temporaries.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor
from torch.autograd.profiler import profile, record_function

from leanseg.engine.memory.storages import StorageCounter, distinct_storages
from leanseg.errors import UserError
from leanseg.ops.runtime.lookup import warn_of
from leanseg.ops.runtime.torch_private import (
    ESTIMATING,
    LOST,
    MEASURING,
    ProfilerEvent,
    profiler_is_running,
    profiler_roots,
)

_MARK = "leanseg.memory.mark"
_FREED = "leanseg.memory.freed:"


class CudaMeter:
    """Reads the CUDA allocator's peak counter. That is kept on the host, so nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __enter__(self) -> None:
        self.peaks: list[int] = []
        self.at_start = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)

    def mark(self) -> None:
        self.peaks.append(torch.cuda.max_memory_allocated(self.device) - self.at_start)
        torch.cuda.reset_peak_memory_stats(self.device)

    def __exit__(self, *error: object) -> None:
        self.mark()


class CpuMeter:
    """Adds up what the CPU allocator reports to the profiler, since it keeps no peak itself."""

    def __init__(self, held: list[Tensor]) -> None:
        if profiler_is_running():
            raise RuntimeError("CPU memory cannot be measured while another profiler is running")
        # It cannot report the size of a block that is older than the profile, so watch those.
        self.watchers = [
            weakref.finalize(storage, self.mark, f"{_FREED}{storage.nbytes()}")
            for storage in distinct_storages(held)
        ]
        self.profile = profile(profile_memory=True, use_kineto=True)

    def __enter__(self) -> None:
        older = torch.empty(1)
        with _without_native_logs():
            self.profile.__enter__()
            del older  # uses up the allocator's warning about blocks older than the profile

    def mark(self, name: str = _MARK) -> None:
        with record_function(name):
            pass

    def __exit__(self, *error: object) -> None:
        with _without_native_logs():
            self.profile.__exit__(None, None, None)
        for watcher in self.watchers:
            watcher.detach()
        events = list(profiler_roots(self.profile))
        for event in events:  # the list grows until it has every descendant
            events.extend(event.children)
        del self.profile  # a step's events are large, and the meter may be kept
        blocks: dict[int, int] = {}  # address -> bytes
        used, self.peaks = 0, [0]
        for event in sorted(events, key=lambda event: event.start_time_ns):
            if event.tag != ProfilerEvent.Allocation:
                if event.name == _MARK:
                    self.peaks.append(used)
                elif event.name.startswith(_FREED):
                    used -= int(event.name.removeprefix(_FREED))
            elif (call := event.extra_fields).device.type == "cpu":
                used -= blocks.pop(call.ptr, 0)
                if call.alloc_size > 0:
                    blocks[call.ptr] = call.alloc_size
                    used += call.alloc_size
                    self.peaks[-1] = max(self.peaks[-1], used)


Meter = CudaMeter | CpuMeter | StorageCounter


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """Silences file descriptor 2, where the profiler's C++ announces every start and stop."""
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)


def meter_for(device: torch.device, held: list[Tensor]) -> Meter:
    """Makes the device's meter. `held` are older tensors, whose release it has to notice."""
    if device.type == "cuda":
        return CudaMeter(device)
    return CpuMeter(held) if device.type == "cpu" else StorageCounter(device, held)


def can_measure(device: torch.device) -> bool:
    """Whether the device's meter works with this version of torch. If not, it warns once."""
    return device.type == "cuda" or _reads_known_sizes("cpu" if device.type == "cpu" else "meta")


@cache
def _reads_known_sizes(kind: str) -> bool:
    part, cost = "TorchDispatchMode", ESTIMATING
    if kind == "cpu":
        part, cost = "torch.autograd.profiler's experimental_event_tree", MEASURING
    if cost in LOST:
        return False
    meter = meter_for(torch.device(kind), [])
    with suppress(Exception):  # a private call that has changed fails in many ways
        with meter:
            for size in (4096, 1024):  # each is freed at once
                torch.empty(size, dtype=torch.uint8, device=kind)
                meter.mark()
        if meter.peaks == [4096, 1024, 0]:
            return True
    warn_of([(part, cost)])
    return False


def require_meter(device: torch.device) -> None:
    if not can_measure(device):
        raise UserError(
            f"Memory cannot be measured on {device.type} with torch {torch.__version__}: see the "
            "warning above. Update leanseg, or use an earlier torch. Training works without it."
        )
