"""Reads what the finished runs of a comparison measured, and sums it up for each arm."""

import statistics
from pathlib import Path
from typing import NamedTuple

from leanseg.engine.records.curves import Curves, read_curves
from leanseg.engine.records.final_table import monitor_of
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import Summary, read_summary
from leanseg.errors import UserError


class Run(NamedTuple):
    """The finished run of one arm with one seed."""

    folder: Path
    seed: int
    summary: Summary
    curves: Curves


class ArmResult(NamedTuple):
    """An arm's settings and its finished runs."""

    name: str
    settings: str
    batch: int  # images a step, over all ranks
    crop: tuple[int, int]
    runs: list[Run]

    @property
    def monitor(self) -> Monitor:
        return monitor_of(self.runs[0].summary)

    def each(self, key: str, of_class: str | None = None) -> list[float]:
        """Lists a summary's value, or one class's part of it, for each seed that has one."""
        values = (run.summary[key] for run in self.runs)
        if of_class is not None:
            values = ((by_class or {}).get(of_class) for by_class in values)
        return [value for value in values if value is not None]

    def points(self, score: Monitor) -> list[float]:
        """Lists the seeds' scores, from 0 to 100."""
        key = score.name if score.of_class is None else "class_iou"
        return [100 * share for share in self.each(key, score.of_class)]

    @property
    def costs(self) -> Summary:
        """The seeds' highest memory and their median time, under a summary's keys."""
        memory = {key: max(self.each(key)) for key in ("peak_bytes", "activation_bytes")}
        return memory | {"step_seconds": statistics.median(self.each("step_seconds"))}


def read_run(folder: Path, seed: int) -> Run:
    try:
        return Run(folder, seed, read_summary(folder), read_curves(folder))
    except (UserError, OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"The results in {folder} cannot be read. Delete that folder, and the "
            "comparison trains the run again."
        ) from None
