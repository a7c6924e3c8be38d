"""The memory of a training step: estimated on meta tensors, or measured on made-up pixels."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanseg.engine.estimate.autocast import AsOnDevice
from leanseg.engine.estimate.shapes import META, ShapeCounter
from leanseg.engine.memory.measure import StepMemory, state_tensors, tensor_bytes
from leanseg.engine.memory.meters import can_measure, require_meter
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.errors import UserError
from leanseg.ops.loss.functions import upsample_argmax
from leanseg.ops.modules import InPlaceABN

Size = tuple[int, int]  # height, width
PROBE_SIDE = 96  # layers keep every channel of maps that are much smaller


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
        f"This network's memory cannot be estimated from shapes ({cause}). Give data.batch, "
        "data.crop and memory.recompute yourself."
    )


def _plans_in_first_pass(step: TrainStep) -> bool:
    return step.is_external or step.model.lean or step.model.recompute != "none"


class Estimator:
    """Takes over a step that was built on the meta device.

    `target` is the type of device to estimate for, `kept` comes from `count_kept`, and `pixels`
    is the dtype of the loaded images. Estimators that share `layouts` speed each other up.
    """

    def __init__(
        self,
        step: TrainStep,
        target: str,
        *,
        kept: Mapping[str, int] | None = None,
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
        for name, layer in step.model.named_modules():
            if kept and isinstance(layer, InPlaceABN):
                layer.budget.capacity = kept[name]

    def step(self, batch: int, crop: Size) -> Footprint:
        if (batch, crop) not in self._footprints:
            if _plans_in_first_pass(self._step):
                self._trace(batch, crop)
            self._footprints[batch, crop] = self._trace(batch, crop)
        return self._footprints[batch, crop]

    def limited(self, batch: int, crop: Size) -> tuple[int, str]:
        """The elements of the step's largest tensor that CUDA limits, and its operator's name."""
        self.step(batch, crop)
        return self._limited[batch, crop]

    def validation(self, size: Size) -> int:
        """The peak of predicting one image in one piece, beside the state of training."""
        model = self._step.model.eval()
        with self._counter(()) as counter, torch.no_grad(), self._as_on_device(torch.float32):
            logits = model(self._step.normalise(self._batch(1, size)[0])).main
            upsample_argmax(logits, size, dtype=torch.uint8)
        model.train()
        held: int = self.fixed_bytes if self._distributed else self._state_bytes
        return held + int(counter.peaks[0])

    @contextmanager
    def _as_on_device(self, dtype: torch.dtype) -> Iterator[None]:
        try:
            with AsOnDevice(self._target, dtype):
                yield
        except (RuntimeError, ValueError, TypeError, UserError) as error:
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
        # The tape reads the CPU's autocast for meta tensors.
        autocast = torch.autocast("cpu", step.dtype, enabled=step.dtype != torch.float32)
        with (
            StepMemory(
                step.model, step.optimiser, held, meter=self._counter, average=step.average_tensors
            ) as memory,
            autocast,
            self._as_on_device(step.dtype),
        ):
            step.forward_backward(batches[-1:])
        step.optimiser.zero_grad()
        self._limited[batch, crop] = self._latest.limited
        return Footprint(memory.peak_bytes, memory.activation_bytes)


def count_kept(model: nn.Module, bands: int, dtype: torch.dtype) -> dict[str, int]:
    """The channels that each in-place layer of a real model keeps, by the layer's name.

    They depend on the weights and the precision, and hardly on the input, so a small patch of
    noise tells. It moves the running statistics: pass a model that will not be trained.
    """
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, PROBE_SIDE, PROBE_SIDE, bands, generator=generator)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        model(noise.to(device).permute(0, 3, 1, 2))
    layers = model.named_modules()
    return {name: layer.budget.capacity for name, layer in layers if isinstance(layer, InPlaceABN)}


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
    if step.device.type == "cuda" or _plans_in_first_pass(step):  # cuDNN tunes in the first too
        step(batches, rehearsal=True)
    held = [tensor for batch in batches for tensor in batch]
    average = step.average_tensors
    with StepMemory(step.model, step.optimiser, held, alone=alone, average=average) as memory:
        step(batches, rehearsal=True)
    return Footprint(memory.peak_bytes, memory.activation_bytes)
