"""The memory of a training step: estimated on meta tensors, or measured on made-up pixels."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanseg.engine.memory.estimate.autocast import AsOnDevice
from leanseg.engine.memory.estimate.shapes import META, ShapeCounter
from leanseg.engine.memory.measure import StepMemory, state_tensors, tensor_bytes
from leanseg.engine.memory.meters import can_measure, require_meter
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.errors import UserError
from leanseg.ops.loss.functions import upsample_argmax

Size = tuple[int, int]  # height, width


class Footprint(NamedTuple):
    """As in summary.json."""

    peak_bytes: int
    activation_bytes: int


def can_estimate() -> bool:
    return can_measure(META)


class CannotEstimate(UserError):
    """The network does not run on shapes alone."""


def cannot_estimate(error: Exception) -> CannotEstimate:
    cause = str(error).partition("\n")[0]
    return CannotEstimate(
        f"This network's memory cannot be estimated from shapes ({cause}). Give data.batch and "
        "data.crop yourself."
    )


def _is_planned(step: TrainStep) -> bool:
    """Whether the engine may run it. That plans each pass from the one before."""
    return bool(step.is_external or step.model.lean or step.model.recompute != "none")


class Estimator:
    """Takes over a step that was built on the meta device.

    `target` is the type of device to estimate for, and `pixels` is the dtype of the loaded images.
    Estimators that share `layouts` speed each other up.
    """

    def __init__(
        self,
        step: TrainStep,
        target: str,
        *,
        pixels: torch.dtype = torch.uint8,
        accumulate: int = 1,
        distributed: bool = False,
        layouts: dict[Hashable, Any] | None = None,
    ) -> None:
        require_meter(META)
        self._step, self._target, self._pixels = step, target, pixels
        self._accumulate, self._distributed = accumulate, distributed
        self._layouts = {} if layouts is None else layouts
        self._footprints: dict[tuple[int, Size], Footprint] = {}
        self._limited: dict[tuple[int, Size], tuple[int, str]] = {}
        self._weights = [weight for weight in step.model.parameters() if weight.requires_grad]
        state = [*state_tensors(step.model, step.optimiser), *step.average_tensors]
        self._state_bytes = tensor_bytes(state)
        # Weights, their average, gradients and optimiser state: no step needs less.
        self.fixed_bytes = self._state_bytes + tensor_bytes(self._weights)
        # Autocast itself passes meta tensors by.
        vars(step)["autocast"] = partial(self._as_on_device, step.dtype)

    def step(self, batch: int, crop: Size) -> Footprint:
        if (batch, crop) not in self._footprints:
            if _is_planned(self._step):
                with self._counter(()), self._refusing_errors():  # the counter knows the layouts
                    self._step.dry_forward(self._batch(batch, crop)[0])
            self._footprints[batch, crop] = self._trace(batch, crop)
        return self._footprints[batch, crop]

    def limited(self, batch: int, crop: Size) -> tuple[int, str]:
        """The elements of the step's largest tensor that CUDA limits, and its operator's name."""
        self.step(batch, crop)
        return self._limited[batch, crop]

    def validation(self, size: Size) -> int:
        """The peak of predicting one image in one piece, beside the state of training."""
        model = self._step.model.eval()
        with (
            self._counter(()) as counter,
            torch.no_grad(),
            self._refusing_errors(),
            self._as_on_device(torch.float32),
        ):
            logits = model(self._step.normalise(self._batch(1, size)[0])).main
            upsample_argmax(logits, size, dtype=torch.uint8)
        model.train()
        held: int = self.fixed_bytes if self._distributed else self._state_bytes
        return held + int(counter.peaks[0])

    def _as_on_device(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        if dtype == torch.float32 and self._target == "cpu" and not self._step.is_external:
            return nullcontext()
        return AsOnDevice(self._target, dtype)

    @contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Other people's code may need values. In leanseg's own networks an error is a bug."""
        try:
            yield
        except (RuntimeError, ValueError, TypeError, UserError) as error:
            if not self._step.is_external:
                raise
            raise cannot_estimate(error) from error

    def _counter(self, held: Iterable[Tensor]) -> ShapeCounter:
        self._latest = ShapeCounter(self._target, held, self._layouts)
        return self._latest

    def _batch(self, batch: int, size: Size) -> Batch:
        bands = len(self._step.normalise.mean)
        images = torch.empty(batch, *size, bands, dtype=self._pixels, device=META)
        return images, torch.empty(batch, *size, dtype=torch.uint8, device=META)

    def _trace(self, batch: int, crop: Size) -> Footprint:
        step = self._step
        if self._accumulate > 1 or self._distributed:  # gradients then exist throughout
            for weight in self._weights:
                weight.grad = torch.empty_like(weight)
        batches = [self._batch(batch, crop) for _ in range(self._accumulate)]
        held = [tensor for pair in batches for tensor in pair]
        with (
            StepMemory(
                step.model, step.optimiser, held, meter=self._counter, average=step.average_tensors
            ) as memory,
            self._refusing_errors(),
        ):
            step.forward_backward(batches[-1:])
        step.optimiser.zero_grad()
        self._limited[batch, crop] = self._latest.limited
        return Footprint(memory.peak_bytes, memory.activation_bytes)


def noise_batch(
    batch: int, crop: Size, classes: int, bands: int = 3, pixels: torch.dtype = torch.uint8
) -> Batch:
    """On the host, as a loader gives it."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (batch, *crop, bands), dtype=torch.uint8, generator=generator)
    masks = torch.randint(classes, (batch, *crop), dtype=torch.uint8, generator=generator)
    return images.to(pixels), masks


def measure_step(step: TrainStep, batches: list[Batch], *, alone: bool = True) -> Footprint:
    """A whole step, whose update is then skipped. `alone` is PeakMemory's."""
    if step.device.type == "cuda":  # cuDNN tunes in the first
        step(batches, dry_run=True)
    elif _is_planned(step):
        step.dry_forward(batches[0][0])
    held = [tensor for batch in batches for tensor in batch]
    average = step.average_tensors
    with StepMemory(step.model, step.optimiser, held, alone=alone, average=average) as memory:
        step(batches, dry_run=True)
    return Footprint(memory.peak_bytes, memory.activation_bytes)
