"""Measures the norms' running statistics again, on images as prediction will see them.

Training leaves those of its last few batches: small, rescaled, padded and aimed at rare classes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from leanseg.engine.training.step import TrainStep


@contextmanager
def recalibrated(step: TrainStep, batches: Iterable[torch.Tensor]) -> Iterator[None]:
    """In this block each norm that learns has the mean statistics of `batches`.

    Afterwards it has its own again, so training goes on as if nothing had happened.
    """
    norms: list[Any] = [module for module in step.model.modules() if _learns_statistics(module)]
    own = [(each, each.clone()) for norm in norms for each in (norm.running_mean, norm.running_var)]
    try:
        if norms:
            _measure(step, norms, batches)
            is_finite = torch.cat([new for new, _ in own]).isfinite().all()  # float16 can overflow
            for new, old in own:
                new.copy_(torch.where(is_finite, new, old))
            step.share_statistics()
        yield
    finally:
        for buffer, values in own:
            buffer.copy_(values)


def _learns_statistics(module: torch.nn.Module) -> bool:
    has_them = getattr(module, "running_var", None) is not None
    return module.training and has_them and getattr(module, "track_running_stats", False)


@torch.no_grad()
def _measure(step: TrainStep, norms: list[Any], batches: Iterable[torch.Tensor]) -> None:
    momenta, counts = [norm.momentum for norm in norms], [each.clone() for each in step.counters]
    step.model.eval()  # no dropout
    try:
        for number, images in enumerate(batches, 1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / number
            with step.autocast():
                step.model(step.normalise(images.to(step.device, non_blocking=True)))
    finally:
        step.model.train()
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for counter, count in zip(step.counters, counts, strict=True):
            counter.copy_(count)
