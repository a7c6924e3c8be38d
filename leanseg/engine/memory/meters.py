"""Meters follow the bytes of tensors that are in use on one device.

On CUDA and on the CPU the figures come from PyTorch's allocators, so they include what an
operator allocates and frees inside itself.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.profiler import profile, record_function

from leanseg.engine.memory.storages import StorageCounter, distinct_storages
from leanseg.ops.runtime.torch_private import ProfilerEvent, profiler_is_running, profiler_roots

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
        if profiler_is_running():
            raise RuntimeError("CPU memory cannot be measured while another profiler is running")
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


def meter_for(device: torch.device, held: list[Tensor]) -> Meter:
    if device.type == "cuda":
        return _CudaMeter(device)
    return _CpuMeter(held) if device.type == "cpu" else StorageCounter(device, held)
