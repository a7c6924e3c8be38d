"""Reads the results and times of steps from the device, later and several steps at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from leanseg.engine.training.step import StepResult


class CpuEvent(NamedTuple):
    """A moment on the host's clock, with the interface of torch.cuda.Event."""

    seconds: float

    def elapsed_time(self, end: "CpuEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


def timing_event(device: torch.device) -> Any:
    """Marks the moment at which the device ends the work that it has been given so far."""
    if device.type != "cuda":
        return CpuEvent(time.perf_counter())
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


class LaunchedStep(NamedTuple):
    """A step that has been launched. On a GPU it may not have run yet."""

    known: dict[str, Any]  # the part of its record that the host has already
    indices: list[int]  # of its samples in the source
    result: StepResult
    events: tuple[Any, Any, Any]  # the end of the step before it, its start, and its end


def read_back(pending: Sequence[LaunchedStep]) -> Iterator[dict[str, Any]]:
    """Yields the steps' records for metrics.jsonl. This is the loop's one wait for the device."""
    rows = torch.stack([torch.stack([v.double() for v in p.result]) for p in pending]).tolist()
    for step, (loss, norm, skipped, failed) in zip(pending, rows, strict=True):
        before, start, end = step.events
        idle = before.elapsed_time(start) / 1000  # a wait costs nothing while a GPU still has work
        yield step.known | {
            "data_wait_seconds": min(step.known["data_wait_seconds"], idle),
            "loss": loss if math.isfinite(loss) else None,  # JSON has no NaN
            "gradient_norm": norm if math.isfinite(norm) else None,
            "step_seconds": start.elapsed_time(end) / 1000,
            **({"skipped": "not finite" if failed else "loss scale"} if skipped else {}),
        }
