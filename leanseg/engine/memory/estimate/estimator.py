"""Finds a training step's memory: by estimate on meta tensors, or by measuring it on noise."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from leanseg.engine.device import inference_dtype
from leanseg.engine.memory.estimate.autocast import AsOnDevice
from leanseg.engine.memory.estimate.shapes import META, ShapeCounter
from leanseg.engine.memory.measure import StepMemory, state_tensors, tensor_bytes
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.errors import UserError
from leanseg.models.folding import folded
from leanseg.ops.loss.functions import upsample_argmax

Size = tuple[int, int]  # height, width


class Footprint(NamedTuple):
    """A step's memory, under the keys of summary.json."""

    peak_bytes: int
    activation_bytes: int


class CannotEstimate(UserError):
    """The network, or this version of torch, does not run on shapes alone."""


def cannot_estimate(cause: object) -> CannotEstimate:
    line = str(cause).partition("\n")[0]
    return CannotEstimate(
        f"This network's memory cannot be estimated from shapes ({line}). Give data.batch and "
        "data.crop yourself."
    )


class Estimator:
    """Estimates memory on a `target` type of device, by running a step on the meta device.

    `pixels` is the dtype of the loaded images. Estimators that share `layouts` speed each other up.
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
        if not can_measure(META):
            raise cannot_estimate(f"see the warning about torch {torch.__version__}")
        self._step, self._target, self._pixels = step, target, pixels
        self._accumulate, self._distributed = accumulate, distributed
        self._counter = partial(ShapeCounter, target, known={} if layouts is None else layouts)
        self._weights = [weight for weight in step.model.parameters() if weight.requires_grad]
        state = [*state_tensors(step.model, step.optimiser), *step.average_tensors]
        self._state_bytes = tensor_bytes(state)
        # Weights, their average, gradients and optimiser state: no step needs less.
        self.fixed_bytes = self._state_bytes + tensor_bytes(self._weights)
        # For each batch and crop that has been estimated, ShapeCounter's `limited`.
        self.limited: dict[tuple[int, Size], tuple[int, str]] = {}
        self.step, self.validation = cache(self._trace_step), cache(self._trace_validation)
        vars(step)["autocast"] = partial(AsOnDevice, target, step.dtype)

    def _trace_step(self, batch: int, crop: Size) -> Footprint:
        step, batches = self._step, [self._batch(batch, crop) for _ in range(self._accumulate)]
        if _may_recompute(step):
            with self._counter(()), self._refusing_errors():  # the counter knows the layouts
                step.dry_forward(batches[0][0])
        if self._accumulate > 1 or self._distributed:  # gradients then exist throughout
            for weight in self._weights:
                weight.grad = torch.empty_like(weight)
        held = [tensor for pair in batches for tensor in pair]
        memory = StepMemory(
            step.model, step.optimiser, held, meter=self._counter, average=step.average_tensors
        )
        with memory, self._refusing_errors():
            step.forward_backward(batches[-1:])
        step.optimiser.zero_grad()
        assert isinstance(memory.meter, ShapeCounter)
        self.limited[batch, crop] = memory.meter.limited
        return Footprint(memory.peak_bytes, memory.activation_bytes)

    def _trace_validation(self, size: Size) -> int:
        """Estimates the peak of predicting one image in one piece, beside the training state."""
        model, counter = self._step.model.eval(), self._counter(())
        dtype = inference_dtype(self._step.dtype)
        with counter, torch.no_grad(), self._refusing_errors(), AsOnDevice(self._target, dtype):
            prepared = folded(model, dtype)
            logits = prepared(self._step.normalise(self._batch(1, size)[0])).main
            upsample_argmax(logits, size, dtype=torch.uint8)
        model.train()
        return (self.fixed_bytes if self._distributed else self._state_bytes) + counter.peaks[0]

    @contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Raises CannotEstimate for other people's code. In leanseg's own, an error is a bug."""
        try:
            yield
        except (RuntimeError, ValueError, TypeError, UserError) as error:
            if not self._step.is_external:
                raise
            raise cannot_estimate(error) from error

    def _batch(self, batch: int, size: Size) -> Batch:
        bands = len(self._step.normalise.mean)
        images = torch.empty(batch, *size, bands, dtype=self._pixels, device=META)
        return images, torch.empty(batch, *size, dtype=torch.uint8, device=META)


def _may_recompute(step: TrainStep) -> bool:
    """Whether the recomputation engine may run, which plans each pass from the one before."""
    return bool(step.is_external or step.model.lean or step.model.recompute != "none")


def noise_batch(
    batch: int, crop: Size, classes: int, bands: int = 3, pixels: torch.dtype = torch.uint8
) -> Batch:
    """Makes random images and masks on the host, in the form that a loader gives."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (batch, *crop, bands), dtype=torch.uint8, generator=generator)
    masks = torch.randint(classes, (batch, *crop), dtype=torch.uint8, generator=generator)
    return images.to(pixels), masks


def measure_step(step: TrainStep, batches: list[Batch], *, alone: bool = True) -> Footprint:
    """Measures a real step, and skips its update. `alone` is as in PeakMemory."""
    if step.device.type == "cuda":  # cuDNN tunes in the first
        step(batches, dry_run=True)
    elif _may_recompute(step):
        step.dry_forward(batches[0][0])
    held, average = [tensor for batch in batches for tensor in batch], step.average_tensors
    with StepMemory(step.model, step.optimiser, held, alone=alone, average=average) as memory:
        step(batches, dry_run=True)
    return Footprint(memory.peak_bytes, memory.activation_bytes)
