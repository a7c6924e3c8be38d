"""Measures peak tensor memory: of any block of code, and of a training step.

On CUDA and on the CPU the figures come from PyTorch's allocators, so they include what an
operator allocates and frees inside itself. docs/memory.md explains the method.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch._C._profiler import _EventType
from torch.autograd.profiler import profile, record_function

from leanseg.engine.storages import StorageCounter, distinct_storages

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
        if torch._C._autograd._profiler_enabled():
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
            if event.tag == _EventType.Allocation:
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
        assert self.profile.kineto_results is not None
        pending = list(self.profile.kineto_results.experimental_event_tree())
        while pending:
            event = pending.pop()
            yield event
            pending.extend(event.children)


def _meter_for(device: torch.device, held: list[Tensor]) -> Meter:
    if device.type == "cuda":
        return _CudaMeter(device)
    return _CpuMeter(held) if device.type == "cpu" else StorageCounter(device, held)


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory behind these tensors. Views of one storage count once."""
    return sum(storage.nbytes() for storage in distinct_storages(tensors))


class PeakMemory:
    """Measures a block. Read the results after it has ended.

        with PeakMemory(device, held=[x]) as memory:
            layer(x).sum().backward()
        memory.added_bytes    # the most that the block had in use, above what it found
        memory.peak_bytes     # that, and what it found

    What it found is all that the allocator has handed out on CUDA, and `held` elsewhere.
    `alone=False` takes `held` on CUDA too, for a process that keeps several models.
    Measurements do not nest.
    """

    added_bytes: int
    peak_bytes: int

    def __init__(
        self,
        device: torch.device | str,
        held: Iterable[Tensor] = (),
        *,
        alone: bool = True,
        meter: Callable[[list[Tensor]], Meter] | None = None,
    ) -> None:
        self.device = torch.device(device)
        self._held = [tensor for tensor in held if tensor.device.type == self.device.type]
        self._alone = alone
        self._make_meter = meter or partial(_meter_for, self.device)

    def __enter__(self) -> Self:
        held, self._held = self._held, []  # measuring must keep nothing alive
        if self.device.type == "cuda" and self._alone:
            self._found = torch.cuda.memory_allocated(self.device)
        else:
            self._found = tensor_bytes(held)
        self._meter = self._make_meter(held)
        self._meter.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._peaks = self._meter.stop()
        del self._meter
        self.added_bytes = max(self._peaks)
        self.peak_bytes = self._found + self.added_bytes


def state_tensors(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    """Weights, running statistics and optimiser state."""
    states = optimizer.state.values() if optimizer else ()
    moments = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    return [*model.parameters(), *model.buffers(), *moments]


class StepMemory(PeakMemory):
    """Measures one training step, and tells activations from the model's own state.

    Use it from the second step on, when the optimiser's state exists, around a step that starts
    without gradients. `held` is the batch, if it is on the device already.

    `activation_bytes` is the peak of forward and backward without weights, optimiser state and
    the gradients that exist at that moment. Most gradients do not exist yet when activations
    peak, and taking them all off would flatter every ratio.
    """

    activation_bytes: int

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        held: Iterable[Tensor] = (),
        *,
        alone: bool = True,
        meter: Callable[[list[Tensor]], Meter] | None = None,
    ) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = optimizer
        device = next(model.parameters()).device
        state = [t for t in state_tensors(model, optimizer) if t.device == device]
        self._state_bytes = tensor_bytes(state)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        super().__init__(device, [*state, *gradients, *held], alone=alone, meter=meter)

    def __enter__(self) -> Self:
        self._with_gradient = {id(w) for w in self._weights if w.grad is not None}
        # The gradients' bytes in each stretch of forward and backward.
        self._gradient_bytes = [sum(w.nbytes for w in self._weights if w.grad is not None)]
        self._hooks = ExitStack()
        for weight in self._weights:
            self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._on_gradient))
        if self._optimizer:
            self._hooks.enter_context(self._optimizer.register_step_pre_hook(self._on_update))
        return super().__enter__()

    def _on_gradient(self, weight: Tensor) -> None:
        if id(weight) not in self._with_gradient:
            self._with_gradient.add(id(weight))
            self._gradient_bytes.append(self._gradient_bytes[-1] + weight.nbytes)
            self._meter.mark()

    def _on_update(self, *_: object) -> None:
        self._meter.mark()  # the optimiser's temporaries are no activations

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        super().__exit__(*error)
        stretches = zip(self._peaks, self._gradient_bytes, strict=False)
        highest = max(peak - gradients for peak, gradients in stretches)
        self.activation_bytes = self._found + highest - self._state_bytes
