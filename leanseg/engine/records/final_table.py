"""What a run prints at its end: its scores by class, then its results beside the baseline's."""

import math
from collections.abc import Callable
from typing import Any

from leanseg.data.check.problems import counted, leak_note
from leanseg.engine.records.scores import BY_CLASS, Monitor, short_name
from leanseg.sizes import format_size
from leanseg.tables import text_table

Row = tuple[str, str, Callable[[float], str]]  # a title, a summary's key, and how it is shown
ROWS: tuple[Row, ...] = (
    ("peak memory", "peak_bytes", format_size),
    ("activation memory", "activation_bytes", format_size),
    ("step time", "step_seconds", "{:.3f} s".format),
    ("mIoU", "miou", "{:.4f}".format),
    ("mean Dice", "dice", "{:.4f}".format),
)
MOST_ROWS = 30  # more classes than this go side by side
BLOCKS = 3


def final_table(ours: dict[str, Any], other: dict[str, Any] | None) -> str:
    """Of a summary and its baseline's. The results come last, so that they stay on the screen."""
    parts = [
        _class_lines(ours, other or {}),
        [text_table(result_rows(ours, other), right=(1, 2, 3)), *result_notes(ours, other)],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def monitor_of(summary: dict[str, Any]) -> Monitor:
    """Of a run that has scores."""
    return Monitor.among(summary["class_iou"], summary.get("monitor", Monitor.name))


def why_stopped(label: str, done: int, steps: int, monitor: Monitor, validations: int) -> str:
    return (
        f"{label} stopped early, after step {done:,} of {steps:,}: no gain in {monitor.title} "
        f"for {counted(validations, 'validation')}."
    )


def result_rows(ours: dict[str, Any], other: dict[str, Any] | None) -> list[list[str]]:
    """The first row has the titles."""
    runs = [ours, other] if other else [ours]
    rows = [(title, [run.get(key) for run in runs], show) for title, key, show in ROWS]
    if ours["class_iou"] and (name := (monitor := monitor_of(ours)).of_class) is not None:
        scores = [(run["class_iou"] or {}).get(name) for run in runs]
        rows.append((monitor.title, scores, "{:.4f}".format))
    mark = "~" if other and other.get("estimated") else ""
    lines = [["", ours["bn"], *([other.get("bn", "baseline"), "ratio"] if other else [])]]
    for title, (own, *others), show in rows:
        cells = [title, "-" if own is None else show(own)]
        for theirs in others:
            cells.append("-" if theirs is None else mark + show(theirs))
            cells.append(f"{mark}{own / theirs:.2f}" if theirs and own is not None else "-")
        lines.append(cells)
    if any(run.get("stopped_early") for run in runs):
        for title, key in (("steps trained", "steps"), ("best step", "best_step")):
            # A twin that only measured its step has no scores, and did not train.
            lines.append([title, *("-" if r["miou"] is None else f"{r[key]:,}" for r in runs)])
    return lines


def result_notes(ours: dict[str, Any], other: dict[str, Any] | None) -> list[str]:
    other = other or {}
    notes = [
        why_stopped(label, run["steps"], run["planned_steps"], monitor_of(run), run["without_gain"])
        for label, run in (("The run", ours), ("The baseline", other))
        if run.get("stopped_early")
    ]
    if notes and other.get("miou") is not None and other["steps"] != ours["steps"]:
        notes.append("So these scores come from runs of different lengths.")
    if leaked := ours.get("leaked_images"):
        notes.append(leak_note(leaked, "val"))
    return notes + ([other["note"]] if other.get("note") else [])


def _class_lines(ours: dict[str, Any], other: dict[str, Any]) -> list[str]:
    names = list(ours["class_iou"] or ())
    columns = [(title, ours.get(key) or {}) for key, title in BY_CLASS.items()]
    if not names:
        return []
    if len(names) <= MOST_ROWS:
        columns += [("baseline IoU", other["class_iou"])] if other.get("class_iou") else []
        return _block(names, columns, longest=40, decimals=1)
    columns = [(title if len(title) <= 4 else title[0].upper(), c) for title, c in columns]
    height = math.ceil(len(names) / BLOCKS)
    blocks = [
        _block(names[first : first + height], columns, longest=14, decimals=0)
        for first in range(0, len(names), height)
    ]
    lines = [" | ".join(b[row] for b in blocks if row < len(b)) for row in range(height + 1)]
    return [*lines, "P is precision, and R recall. summary.json has the full names and figures."]


def _block(
    names: list[str], columns: list[tuple[str, dict[str, Any]]], *, longest: int, decimals: int
) -> list[str]:
    """Lays out the scores of some classes, as lines of one length."""
    rows = [["class, in %", *(title for title, _ in columns)]]
    for name in names:
        shares = (scores.get(name) for _, scores in columns)
        cells = ("-" if x is None else f"{100 * x:.{decimals}f}" for x in shares)
        rows.append([short_name(name, longest), *cells])
    return text_table(rows, right=range(1, len(rows[0])), tight=not decimals).split("\n")
