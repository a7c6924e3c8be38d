"""Real training steps on made-up pixels, to measure what an estimate claims."""

import torch

from leanseg.engine.estimate import Footprint, Size
from leanseg.engine.memory import StepMemory
from leanseg.engine.step import Batch, TrainStep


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
    if step.device.type == "cuda":  # cuDNN tries out its algorithms in the first step
        step(batches, rehearsal=True)
    held = [tensor for batch in batches for tensor in batch]
    with StepMemory(step.model, step.optimiser, held, alone=alone) as memory:
        step(batches, rehearsal=True)
    return Footprint(memory.peak_bytes, memory.activation_bytes)
