"""What a run prints at its end: its scores by class, then its results beside the baseline's."""

from collections.abc import Callable

from leanseg.engine.migrations.stored import completed
from leanseg.engine.records.interval import trust_notes
from leanseg.engine.records.scores import BY_CLASS, Monitor, short_name
from leanseg.engine.records.summary import Summary
from leanseg.sizes import format_size
from leanseg.tables import percent, text_table
from leanseg.wording import counted

Row = tuple[str, str, Callable[[float], str]]  # a title, a summary's key, and how it is shown
ROWS: tuple[Row, ...] = (
    ("peak memory", "peak_bytes", format_size),
    ("activation memory", "activation_bytes", format_size),
    ("step time", "step_seconds", "{:.3f} s".format),
    ("mIoU", "miou", percent),
    ("mean Dice", "dice", percent),
)


def final_table(summary: Summary) -> str:
    """Lays out a run's summary beside its baseline's. The results come last, to stay in sight."""
    ours = completed(summary)
    other = ours.get("baseline")
    columns = {title: ours.get(key) or {} for key, title in BY_CLASS.items()}
    if other and other.get("class_iou"):
        columns["baseline IoU"] = other["class_iou"]
    if "init" in ours:
        columns["starting IoU"] = ours["init"]["class_iou"]
    rows = [["class, in %", *columns]]
    for name in ours["class_iou"] or ():
        shares = (scores.get(name) for scores in columns.values())
        rows.append([short_name(name), *map(percent, shares)])
    tables = (text_table(t, right=range(1, len(t[0]))) for t in (rows, result_rows(ours, other)))
    return "\n".join(["\n\n".join(tables), *trust_notes(ours), *result_notes(ours, other)])


def monitor_of(summary: Summary) -> Monitor:
    """The score that chose a run's best weights. The run must have been validated."""
    return Monitor.among(summary["class_iou"], summary.get("monitor", Monitor.name))


def why_stopped(label: str, done: int, steps: int, monitor: Monitor, validations: int) -> str:
    return (
        f"{label} stopped early, after step {done:,} of {steps:,}: no gain in {monitor.title} "
        f"for {counted(validations, 'validation')}."
    )


def result_rows(ours: Summary, other: Summary | None) -> list[list[str]]:
    """The table of memory, time and scores, as rows of text below a row of titles."""
    runs = [ours, other] if other else [ours]
    rows = [(title, [run.get(key) for run in runs], show) for title, key, show in ROWS]
    if ours["class_iou"] and (name := (monitor := monitor_of(ours)).of_class) is not None:
        scores = [(run["class_iou"] or {}).get(name) for run in runs]
        rows.append((monitor.title, scores, percent))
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


def result_notes(ours: Summary, other: Summary | None) -> list[str]:
    """The sentences that a reader needs to judge the table of results."""
    other = other or {}
    notes = [
        why_stopped(label, run["steps"], run["planned_steps"], monitor_of(run), run["without_gain"])
        for label, run in (("The run", ours), ("The baseline", other))
        if run.get("stopped_early")
    ]
    if notes and other.get("miou") is not None and other["steps"] != ours["steps"]:
        notes.append("So these scores come from runs of different lengths.")
    notes += _starting_notes(ours)
    return notes + ([other["note"]] if other.get("note") else [])


def _starting_notes(ours: Summary) -> list[str]:
    """Says whether the run improved on the model of `init=`, and what may flatter that model."""
    if not (first := ours.get("init")):
        return []
    monitor = monitor_of(ours)
    was, now = monitor.of(first), monitor.of(ours)
    change = f"{'gained' if now >= was else 'lost'} {percent(abs(now - was))} points"
    notes = {
        f"The starting model's {monitor.title} is {percent(was)}%, so this run {change}.": True,
        "That is as recorded: its weights could not be scored again.": first["stale"],
        "It may have trained on images of val: no record says.": not first["leaks_checked"],
        "Images of val that it trained on flatter it too.": ours.get("leaked_images"),
    }
    return [note for note, holds in notes.items() if holds]
