"""A run's history of scores and costs, and the summary.json that is made from it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from leanseg.config.run_folder import REPORT
from leanseg.config.schema import TrainConfig
from leanseg.engine.migrations.stored import completed
from leanseg.engine.records import interval
from leanseg.engine.records.scores import BY_CLASS, MEANS, Monitor
from leanseg.errors import UserError
from leanseg.files import writing

SUMMARY = "summary.json"
SHARED_KEYS = ("miou", "class_iou", "peak_bytes", "activation_bytes", "step_seconds", "backend")

Summary = dict[str, Any]
Best = tuple[float, int]  # the monitored score of the best weights, and their step
TIMES_KEPT = 1000
SAME_IOU = 5e-5  # other batches, threads or norms round differently, which turns a few pixels


@dataclass
class History:
    """A run's progress, scores and costs. Its fields are part of the checkpoint's format."""

    done: int = 0
    latest: dict[str, Any] | None = None  # the records of two validations
    best: dict[str, Any] | None = None
    skipped: int = 0
    peak_bytes: int | None = None
    activation_bytes: int | None = None
    step_seconds: list[float] = field(default_factory=list)
    wait_seconds: list[float] = field(default_factory=list)
    # Apart from `best`, which a tie replaces, and which a kill can leave ahead of `done`.
    to_beat: float | None = None  # the monitored score of the last gain
    without_gain: int = 0  # validations since then
    init: dict[str, Any] | None = None  # the scores of the model that the run started from

    def add_score(self, score: float) -> None:
        if self.to_beat is None or score > self.to_beat:
            self.to_beat, self.without_gain = score, 0
        else:
            self.without_gain += 1

    def is_validated(self) -> bool:
        return self.latest is not None and self.latest["val_step"] == self.done

    def has_ended(self, train: TrainConfig) -> bool:
        return self.done >= train.steps or self.stops_early(train)

    def stops_early(self, train: TrainConfig) -> bool:
        """Whether train.patience has run out. All ranks agree, since each has every score."""
        has_run_out = 0 < (train.patience or 0) <= self.without_gain
        return has_run_out and self.done < train.steps and self.is_validated()

    def add_memory(self, peak_bytes: int, activation_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)
        self.activation_bytes = max(self.activation_bytes or 0, activation_bytes)

    def add_times(self, step_seconds: float, wait_seconds: float) -> None:
        self.step_seconds.append(step_seconds)
        self.wait_seconds.append(wait_seconds)
        del self.step_seconds[:-TIMES_KEPT], self.wait_seconds[:-TIMES_KEPT]

    def summary(self, monitor: Monitor) -> Summary:
        """The results for summary.json. Its scores are those of the saved, best weights."""
        best, times, waits = self.best or {}, self.step_seconds, self.wait_seconds
        return {
            "monitor": monitor.name,
            "score": monitor.of_record(best) if best else None,
            **{key: best.get(f"val_{key}") for key in (*MEANS, *interval.KEYS, *BY_CLASS)},
            "best_step": best.get("val_step"),
            "final_miou": self.latest and self.latest["val_miou"],
            "peak_bytes": self.peak_bytes,
            "activation_bytes": self.activation_bytes,
            "step_seconds": median(times) if times else None,
            "data_wait_seconds": fmean(waits) if waits else None,  # a median would hide bursts
            "steps": self.done,
            "skipped_steps": self.skipped,
            "without_gain": self.without_gain,
            **({"init": self.init} if self.init else {}),
        }


def same_scores(old: dict[str, float | None], new: dict[str, float | None]) -> bool:
    """Whether two sets of IoU by class agree, but for rounding."""
    pairs = ((iou, new[name]) for name, iou in old.items())
    close = (a is b if a is None or b is None else abs(a - b) <= SAME_IOU for a, b in pairs)
    return old.keys() == new.keys() and all(close)


def say_new_best(
    say: Callable[[str], None], label: str, old: Best, new: Best, monitor: Monitor
) -> None:
    """Says that the best score or its step has changed, if the printed figures differ."""
    was, now = (f"{100 * score:.2f} (step {step})" for score, step in (old, new))
    if was != now:
        say(f"{label}: on the present data, the best {monitor.title} changes from {was} to {now}.")


def read_summary(run: Path) -> Summary:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        summary: Summary = json.loads((run / SUMMARY).read_bytes())
        if isinstance(summary, dict) and all(key in summary for key in SHARED_KEYS):
            return completed(summary)
    raise UserError(
        f"{run} is not the folder of a finished run: it has no whole {SUMMARY}. If the run was "
        f"stopped, finish it with resume={run}."
    )


def remove_summary(run: Path) -> None:
    """Deletes the summary and the report, so that neither outlives the weights it describes."""
    for path in (run / SUMMARY, run / REPORT):
        with writing(path):
            path.unlink(missing_ok=True)


def how_to_go_on(summary: Summary) -> str:
    """Tells the user how to train a finished run further."""
    if summary.get("stopped_early"):
        count = summary["without_gain"]
        return f"It stopped early: to train it further, set train.patience above {count}, or to 0."
    return "To train it for longer, raise train.steps, or train.time if that ended it."
