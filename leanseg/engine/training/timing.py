"""What a step did and what it cost, read from the device later and several steps at a time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from leanseg.engine.training.step import StepResult


class _CpuEvent:
    """Stands in for torch.cuda.Event."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "_CpuEvent") -> float:
        return 1000 * (end.time - self.time)


def timing_event(device: torch.device) -> Any:
    return torch.cuda.Event(enable_timing=True) if device.type == "cuda" else _CpuEvent()


@dataclass
class LaunchedStep:
    """A step that has been launched. On a GPU it may not have run yet."""

    known: dict[str, Any]  # the part of its record that the host has already
    indices: list[int]  # of its samples in the source
    asked: float  # perf_counter() when they were asked for
    result: StepResult
    events: tuple[Any, Any]


def read_back(pending: Sequence[LaunchedStep], last_end: Any = None) -> list[dict[str, Any]]:
    """The steps' records for metrics.jsonl. This is the loop's one wait for the device.

    `last_end` is the event that ended the step before them.
    """
    rows = torch.stack([torch.stack([v.double() for v in p.result]) for p in pending]).tolist()
    records = []
    for entry, (loss, norm, skipped, failed) in zip(pending, rows, strict=True):
        start, end = entry.events
        record = {
            **entry.known,
            "loss": loss if math.isfinite(loss) else None,  # JSON has no NaN
            "gradient_norm": norm if math.isfinite(norm) else None,
            "step_seconds": start.elapsed_time(end) / 1000,
        }
        if last_end is not None:  # a wait for data costs nothing while a GPU still has work
            idle = last_end.elapsed_time(start) / 1000
            record["data_wait_seconds"] = min(record["data_wait_seconds"], idle)
        last_end = end
        if skipped:
            record["skipped"] = "not finite" if failed else "loss scale"
        records.append(record)
    return records
