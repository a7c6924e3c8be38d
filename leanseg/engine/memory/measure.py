"""Measures peak tensor memory, of any block of code or of a training step."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from leanseg.engine.memory.meters import Meter, meter_for, require_meter
from leanseg.engine.memory.storages import distinct_storages


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    """Adds up the memory behind tensors. Views of one storage count once."""
    return sum(storage.nbytes() for storage in distinct_storages(tensors))


def state_tensors(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    """Lists the weights, the running statistics and the optimiser's state."""
    states = optimizer.state.values() if optimizer else ()
    moments = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    return [*model.parameters(), *model.buffers(), *moments]


class PeakMemory:
    """Measures the peak memory of a `with` block. Measurements do not nest.

    After the block, `added_bytes` is the most that it had in use above what was there before,
    and `peak_bytes` includes what was there. On CUDA that is all that the allocator has handed
    out. Elsewhere, or with `alone=False` in a process that keeps several models, it is `held`.
    """

    def __init__(
        self,
        device: torch.device | str,
        held: Iterable[Tensor] = (),
        *,
        alone: bool = True,
        meter: Callable[[list[Tensor]], Meter] | None = None,
    ) -> None:
        self.device, self._alone, self._make_meter = torch.device(device), alone, meter
        self._held = [tensor for tensor in held if tensor.device.type == self.device.type]

    def __enter__(self) -> Self:
        require_meter(self.device)
        held, self._held = self._held, []  # measuring must keep nothing alive
        is_whole_card = self.device.type == "cuda" and self._alone
        self._before = (
            torch.cuda.memory_allocated(self.device) if is_whole_card else tensor_bytes(held)
        )
        self.meter = self._make_meter(held) if self._make_meter else meter_for(self.device, held)
        self.meter.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.meter.__exit__(*error)
        self.added_bytes = max(self.meter.peaks)
        self.peak_bytes = self._before + self.added_bytes


class StepMemory(PeakMemory):
    """Measures one training step, and tells its activations from the model's own state.

    Use it from the second step on, when the optimiser's state exists. `held` is the batch, if it
    is on the device already. `average` is an average of the weights, which counts as they do.

    `activation_bytes` is the peak of forward and backward without weights, optimiser state and
    the gradients that exist at that moment. Most gradients do not exist yet when activations
    peak, and taking them all off would flatter every ratio.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        held: Iterable[Tensor] = (),
        *,
        average: Iterable[Tensor] = (),
        **options: Any,
    ) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer, device = optimizer, next(model.parameters()).device
        state = [t for t in (*state_tensors(model, optimizer), *average) if t.device == device]
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        # The bytes that are not activations, in each of the meter's periods.
        self._state_bytes = [tensor_bytes(state) + sum(each.nbytes for each in gradients)]
        super().__init__(device, [*state, *gradients, *held], **options)

    def __enter__(self) -> Self:
        self._awaited: set[Tensor] = {weight for weight in self._weights if weight.grad is None}
        self._hooks = hooks = ExitStack()
        for weight in self._awaited:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(self._on_gradient))
        if self._optimizer:  # its temporaries are no activations, so they get a period of their own
            hooks.push(self._optimizer.register_step_pre_hook(lambda *_: self.meter.mark()))
        return super().__enter__()

    def _on_gradient(self, weight: Tensor) -> None:
        if weight in self._awaited:
            self._awaited.remove(weight)
            self._state_bytes.append(self._state_bytes[-1] + weight.nbytes)
            self.meter.mark()

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        super().__exit__(*error)
        periods = zip(self.meter.peaks, self._state_bytes, strict=False)
        self.activation_bytes = self._before + max(peak - state for peak, state in periods)
