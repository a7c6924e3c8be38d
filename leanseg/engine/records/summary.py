"""What a run has measured so far, summary.json, and the table that ends a run."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leanseg.errors import UserError
from leanseg.files import writing
from leanseg.sizes import format_size

SUMMARY = "summary.json"
SHARED_KEYS = ("miou", "class_iou", "peak_bytes", "activation_bytes", "step_seconds", "backend")
ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("peak memory", "peak_bytes", format_size),
    ("activation memory", "activation_bytes", format_size),
    ("step time", "step_seconds", "{:.3f} s".format),
    ("mIoU", "miou", "{:.4f}".format),
)

Summary = dict[str, Any]
TIMES_KEPT = 1000
SAME_IOU = 5e-5  # other batches, threads or norms round differently, which turns a few pixels


@dataclass
class History:
    """Its fields are part of the checkpoint's format."""

    done: int = 0
    latest: dict[str, Any] | None = None  # the records of two validations
    best: dict[str, Any] | None = None
    skipped: int = 0
    peak_bytes: int | None = None
    activation_bytes: int | None = None
    step_seconds: list[float] = field(default_factory=list)
    wait_seconds: list[float] = field(default_factory=list)

    def add_memory(self, peak_bytes: int, activation_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)
        self.activation_bytes = max(self.activation_bytes or 0, activation_bytes)

    def add_times(self, step_seconds: float, wait_seconds: float) -> None:
        self.step_seconds.append(step_seconds)
        self.wait_seconds.append(wait_seconds)
        del self.step_seconds[:-TIMES_KEPT], self.wait_seconds[:-TIMES_KEPT]

    def forget_costs(self) -> None:
        self.peak_bytes = self.activation_bytes = None
        self.step_seconds, self.wait_seconds = [], []


def summarise(history: History, **setting: Any) -> Summary:
    """The scores are those of the best validation, whose weights are the ones that were saved."""
    best, latest = history.best or {}, history.latest or {}
    waits = history.wait_seconds  # they come in bursts, which a median would hide
    return {
        "miou": best.get("val_miou"),
        "class_iou": best.get("val_class_iou"),
        "best_step": best.get("val_step"),
        "final_miou": latest.get("val_miou"),
        "peak_bytes": history.peak_bytes,
        "activation_bytes": history.activation_bytes,
        "step_seconds": _median(history.step_seconds),
        "data_wait_seconds": statistics.fmean(waits) if waits else None,
        "steps": history.done,
        "skipped_steps": history.skipped,
        **setting,
    }


def same_scores(old: dict[str, float | None], new: dict[str, float | None]) -> bool:
    """Whether two sets of IoU by class agree, but for rounding."""
    pairs = ((iou, new[name]) for name, iou in old.items())
    return old.keys() == new.keys() and all(
        a is b if a is None or b is None else abs(a - b) <= SAME_IOU for a, b in pairs
    )


def say_new_best(
    say: Callable[[str], None], label: str, old: tuple[float, int], new: tuple[float, int]
) -> None:
    """From one mIoU and its step to another, if they read differently."""
    was, now = (f"{miou:.4f} (step {step})" for miou, step in (old, new))
    if was != now:
        say(f"{label}: on the present data, the best mIoU changes from {was} to {now}.")


def read_summary(run: Path) -> Summary:
    try:
        summary: Summary = json.loads((run / SUMMARY).read_bytes())
        if isinstance(summary, dict) and all(key in summary for key in SHARED_KEYS):
            return summary
    except (OSError, ValueError):
        pass
    raise UserError(
        f"{run} is not the folder of a finished run: it has no whole {SUMMARY}. If the run was "
        f"stopped, finish it with resume={run}."
    )


def remove_summary(run: Path) -> None:
    """Before a run goes on, so that no summary outlives the weights that it describes."""
    with writing(run / SUMMARY):
        (run / SUMMARY).unlink(missing_ok=True)


def report(summary: Summary) -> str:
    other = summary.get("baseline")
    lines = [["", summary["bn"], *([other.get("bn", "baseline"), "ratio"] if other else [])]]
    for title, key, show in ROWS:
        ours = summary[key]
        cells = [title, "-" if ours is None else show(ours)]
        if other:
            theirs, mark = other[key], "~" if other.get("estimated") else ""
            cells.append("-" if theirs is None else mark + show(theirs))
            cells.append(f"{mark}{ours / theirs:.2f}" if theirs and ours is not None else "-")
        lines.append(cells)
    text = [
        (f"{title:<17}" + "".join(f"{cell:>15}" for cell in cells)).rstrip()
        for title, *cells in lines
    ]
    if other and other.get("note"):
        text.append(other["note"])
    return "\n".join(text)


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
