"""Meters follow the bytes of tensors that are in use on one device.

On CUDA and on the CPU the figures come from PyTorch's allocators, so they include what an
operator allocates and frees inside itself.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Protocol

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


class Meter(Protocol):
    """Follows the bytes in use, counted from what was in use at `start`."""

    def start(self) -> None: ...

    def mark(self) -> None:
        """Ends one stretch of time and begins the next."""

    def stop(self) -> list[int]:
        """The peak of each stretch."""


class _CudaMeter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peaks: list[int] = []

    def start(self) -> None:
        self.at_start = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)

    def mark(self) -> None:
        # The allocator keeps its books on the host, so there is nothing to synchronise.
        self.peaks.append(torch.cuda.max_memory_allocated(self.device) - self.at_start)
        torch.cuda.reset_peak_memory_stats(self.device)

    def stop(self) -> list[int]:
        self.mark()
        return self.peaks


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """The profiler's C++ announces every start and stop on file descriptor 2."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _require_idle_profiler() -> None:
    if profiler_is_running():
        raise RuntimeError("CPU memory cannot be measured while another profiler is running")


class _CpuMeter:
    """The CPU allocator keeps no peak, but it reports every call to the profiler."""

    def __init__(self, held: list[Tensor]) -> None:
        # It cannot report the size of a block that is older than the profile, so watch those.
        self.watchers = [
            weakref.finalize(storage, self._note, f"{_FREED}{storage.nbytes()}")
            for storage in distinct_storages(held)
        ]
        self.profile = profile(profile_memory=True, use_kineto=True)

    @staticmethod
    def _note(name: str) -> None:
        with record_function(name):
            pass

    def start(self) -> None:
        _require_idle_profiler()
        older = torch.empty(1)
        with _without_native_logs():
            self.profile.__enter__()
            del older  # uses up the allocator's warning about blocks older than the profile

    def mark(self) -> None:
        self._note(_MARK)

    def stop(self) -> list[int]:
        with _without_native_logs():
            self.profile.__exit__(None, None, None)
        for watcher in self.watchers:
            watcher.detach()
        blocks: dict[int, int] = {}  # address -> bytes
        used, peaks = 0, [0]
        for event in sorted(self._events(), key=lambda event: event.start_time_ns):
            if event.tag == ProfilerEvent.Allocation:
                call = event.extra_fields
                if call.device.type != "cpu":
                    continue
                used -= blocks.pop(call.ptr, 0)
                if call.alloc_size > 0:
                    blocks[call.ptr] = call.alloc_size
                    used += call.alloc_size
                    peaks[-1] = max(peaks[-1], used)
            elif event.name == _MARK:
                peaks.append(used)
            elif event.name.startswith(_FREED):
                used -= int(event.name.removeprefix(_FREED))
        return peaks

    def _events(self) -> Iterator[Any]:
        pending = list(profiler_roots(self.profile))
        while pending:
            event = pending.pop()
            yield event
            pending.extend(event.children)


def can_measure(device: torch.device) -> bool:
    """False, after one warning, if the device's meter does not suit this version of torch."""
    return device.type == "cuda" or _meter_works("cpu" if device.type == "cpu" else "meta")


@cache
def _meter_works(kind: str) -> bool:
    part, cost = "TorchDispatchMode", ESTIMATING
    if kind == "cpu":
        part, cost = "torch.autograd.profiler's experimental_event_tree", MEASURING
    if cost in LOST:
        return False
    with suppress(Exception):  # a changed call fails in many ways
        if _reads_known_sizes(torch.device(kind)):
            return True
    if kind == "cpu":
        _require_idle_profiler()
    warn_of([(part, cost)])
    return False


def _reads_known_sizes(device: torch.device) -> bool:
    meter = _unchecked_meter(device, [])
    meter.start()
    try:
        for size in (4096, 1024):  # each is freed at once
            torch.empty(size, dtype=torch.uint8, device=device)
            meter.mark()
    finally:
        peaks = meter.stop()
    return peaks == [4096, 1024, 0]


def require_meter(device: torch.device) -> None:
    if not can_measure(device):
        verb = "estimated" if device.type == "meta" else f"measured on {device.type}"
        raise UserError(
            f"Memory cannot be {verb} with torch {torch.__version__}: see the warning above. "
            "Update leanseg, or use an earlier torch. Training works without it, if data.batch "
            "and data.crop are not auto."
        )


def meter_for(device: torch.device, held: list[Tensor]) -> Meter:
    require_meter(device)
    return _unchecked_meter(device, held)


def _unchecked_meter(device: torch.device, held: list[Tensor]) -> Meter:
    if device.type == "cuda":
        return _CudaMeter(device)
    return _CpuMeter(held) if device.type == "cpu" else StorageCounter(device, held)
