"""What a run has measured so far, and summary.json."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leanseg.config.run_folder import REPORT
from leanseg.engine.records.final_table import ROWS as ROWS
from leanseg.engine.records.final_table import final_table
from leanseg.engine.records.scores import BY_CLASS, MEANS, MIOU, Monitor, dice_of, mean_of
from leanseg.errors import UserError
from leanseg.files import writing

SUMMARY = "summary.json"
SHARED_KEYS = ("miou", "class_iou", "peak_bytes", "activation_bytes", "step_seconds", "backend")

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
    # Apart from `best`, which a tie replaces, and which a kill can leave ahead of `done`.
    to_beat: float | None = None  # the monitored score of the last gain
    without_gain: int = 0  # validations since then

    def add_score(self, score: float) -> None:
        if self.to_beat is None or score > self.to_beat:
            self.to_beat, self.without_gain = score, 0
        else:
            self.without_gain += 1

    def is_validated(self) -> bool:
        return self.latest is not None and self.latest["val_step"] == self.done

    def stops_early(self, patience: int, steps: int) -> bool:
        return 0 < patience <= self.without_gain and self.done < steps and self.is_validated()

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


def summarise(history: History, monitor: Monitor = MIOU, **setting: Any) -> Summary:
    """The scores are those of the best validation, whose weights are the ones that were saved."""
    best, latest = history.best or {}, history.latest or {}
    waits = history.wait_seconds  # they come in bursts, which a median would hide
    return {
        "monitor": monitor.name,
        "score": monitor.of_record(best) if best else None,
        **{key: best.get(f"val_{key}") for key in (*MEANS, *BY_CLASS)},
        "best_step": best.get("val_step"),
        "final_miou": latest.get("val_miou"),
        "peak_bytes": history.peak_bytes,
        "activation_bytes": history.activation_bytes,
        "step_seconds": _median(history.step_seconds),
        "data_wait_seconds": statistics.fmean(waits) if waits else None,
        "steps": history.done,
        "skipped_steps": history.skipped,
        "without_gain": history.without_gain,
        **setting,
    }


def completed(summary: Summary) -> Summary:
    """With the keys that an older summary lacks. Dice follows from IoU; the other two do not."""
    by_class = summary["class_iou"]
    dice = by_class and {name: dice_of(iou) for name, iou in by_class.items()}
    derived = {
        "monitor": MIOU.name,
        "score": summary["miou"],
        "dice": mean_of(dice.values()) if dice else None,
        "class_dice": dice,
        "class_precision": None,
        "class_recall": None,
        "stopped_early": False,
    }
    whole = summary | {key: value for key, value in derived.items() if key not in summary}
    return whole | {"baseline": completed(other)} if (other := whole.get("baseline")) else whole


def same_scores(old: dict[str, float | None], new: dict[str, float | None]) -> bool:
    """Whether two sets of IoU by class agree, but for rounding."""
    pairs = ((iou, new[name]) for name, iou in old.items())
    return old.keys() == new.keys() and all(
        a is b if a is None or b is None else abs(a - b) <= SAME_IOU for a, b in pairs
    )


def say_new_best(
    say: Callable[[str], None],
    label: str,
    old: tuple[float, int],
    new: tuple[float, int],
    monitor: Monitor = MIOU,
) -> None:
    """From one score and its step to another, if they read differently."""
    was, now = (f"{score:.4f} (step {step})" for score, step in (old, new))
    if was != now:
        say(f"{label}: on the present data, the best {monitor.title} changes from {was} to {now}.")


def read_summary(run: Path) -> Summary:
    try:
        summary: Summary = json.loads((run / SUMMARY).read_bytes())
        if isinstance(summary, dict) and all(key in summary for key in SHARED_KEYS):
            return completed(summary)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(
        f"{run} is not the folder of a finished run: it has no whole {SUMMARY}. If the run was "
        f"stopped, finish it with resume={run}."
    )


def remove_summary(run: Path) -> None:
    """Before a run goes on, so that no summary or report outlives the weights it describes."""
    for path in (run / SUMMARY, run / REPORT):
        with writing(path):
            path.unlink(missing_ok=True)


def report(summary: Summary) -> str:
    summary = completed(summary)
    return final_table(summary, summary.get("baseline"))


def how_to_go_on(summary: Summary) -> str:
    """For a resume that finds its run finished."""
    if summary.get("stopped_early"):
        return (
            f"It stopped early: to train it further, set train.patience above "
            f"{summary['without_gain']}, or to 0."
        )
    return "To train it for longer, raise train.steps."


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
