"""summary.json, and the table that ends a run."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from leanseg.engine.history import History
from leanseg.engine.sizes import format_size
from leanseg.errors import UserError

SUMMARY = "summary.json"
SHARED_KEYS = ("miou", "class_iou", "peak_bytes", "activation_bytes", "step_seconds", "backend")
ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("peak memory", "peak_bytes", format_size),
    ("activation memory", "activation_bytes", format_size),
    ("step time", "step_seconds", "{:.3f} s".format),
    ("mIoU", "miou", "{:.4f}".format),
)

Summary = dict[str, Any]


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
