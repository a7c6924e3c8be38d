"""Measures peak tensor memory: of any block of code, and of a training step.

docs/memory.md explains the method.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from leanseg.engine.memory.meters import Meter, meter_for
from leanseg.engine.memory.storages import distinct_storages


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
        self._make_meter = meter or partial(meter_for, self.device)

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
    without gradients. `held` is the batch, if it is on the device already. `average` is an average
    of the weights, which counts as they do.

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
        average: Iterable[Tensor] = (),
    ) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = optimizer
        device = next(model.parameters()).device
        state = [t for t in (*state_tensors(model, optimizer), *average) if t.device == device]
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
