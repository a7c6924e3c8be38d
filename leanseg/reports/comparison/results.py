"""What the finished runs of a comparison measured, read from their folders."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from leanseg.engine.records.final_table import monitor_of
from leanseg.engine.records.log import read_records
from leanseg.engine.records.scores import MIOU, ByClass, Monitor
from leanseg.engine.records.summary import read_summary
from leanseg.errors import UserError


@dataclass(frozen=True)
class Run:
    folder: Path
    seed: int
    miou: float  # in points, from 0 to 100
    class_iou: dict[str, float | None]  # from 0 to 1
    peak_bytes: int
    activation_bytes: int
    step_seconds: float
    losses: dict[int, float]  # by step; skipped steps have none
    validations: dict[int, float]  # mIoU in points, by step
    dice: float | None = None  # in points
    class_dice: ByClass = field(default_factory=dict)  # from 0 to 1, and empty if not recorded
    class_precision: ByClass = field(default_factory=dict)
    class_recall: ByClass = field(default_factory=dict)
    monitor: Monitor = MIOU
    stopped_early: bool = False

    @property
    def steps(self) -> int:
        return max(self.validations)

    def points(self, score: Monitor) -> float | None:
        if score.of_class is None:
            return self.miou if score == MIOU else self.dice
        iou = self.class_iou.get(score.of_class)
        return None if iou is None else 100 * iou


@dataclass(frozen=True)
class ArmResult:
    name: str
    settings: str
    batch: int  # images a step, over all ranks
    crop: tuple[int, int]
    runs: list[Run]

    @property
    def steps(self) -> int:
        """Of the longest run: seeds may stop early, each at its own step."""
        return max(run.steps for run in self.runs)

    @property
    def monitor(self) -> Monitor:
        return self.runs[0].monitor

    def points(self, score: Monitor) -> list[float]:
        """Of the seeds that have this score."""
        return [points for run in self.runs if (points := run.points(score)) is not None]

    @property
    def mean(self) -> float:
        return statistics.mean(run.miou for run in self.runs)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the seeds' mIoU. One seed has none."""
        return statistics.stdev(run.miou for run in self.runs) if len(self.runs) > 1 else None

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)

    @property
    def activation_bytes(self) -> int:
        return max(run.activation_bytes for run in self.runs)

    @property
    def step_seconds(self) -> float:
        return statistics.median(run.step_seconds for run in self.runs)


def read_run(folder: Path, seed: int) -> Run:
    try:
        summary = read_summary(folder)
        records = read_records(folder)
        return Run(
            folder,
            seed,
            100 * summary["miou"],
            summary["class_iou"],
            summary["peak_bytes"],
            summary["activation_bytes"],
            summary["step_seconds"],
            losses={r["step"]: r["loss"] for r in records if r.get("loss") is not None},
            validations={r["val_step"]: 100 * r["val_miou"] for r in records if "val_step" in r},
            dice=100 * summary["dice"],
            class_dice=summary["class_dice"],
            class_precision=summary["class_precision"] or {},
            class_recall=summary["class_recall"] or {},
            monitor=monitor_of(summary),
            stopped_early=summary["stopped_early"],
        )
    except (UserError, OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"The results in {folder} cannot be read. Delete that folder, and the "
            "comparison trains the run again."
        ) from None
