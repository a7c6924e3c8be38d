"""The tables and sentences of a comparison, which report.md and report.html both show."""

import math
import statistics
from collections.abc import Sequence

from leanseg.engine.records.scores import BY_CLASS, MIOU, Monitor
from leanseg.reports.comparison.results import ArmResult
from leanseg.sizes import format_size
from leanseg.tables import percent

Rows = list[list[str]]  # the first has the titles


def results_rows(arms: Sequence[ArmResult]) -> Rows:
    """Tabulates each arm's size, scores, memory and time, with the ratios to the first arm's."""
    wanted = dict.fromkeys((MIOU, Monitor("dice"), *(arm.monitor for arm in arms)))
    scores = [score for score in wanted if any(arm.points(score) for arm in arms)]
    titles = [score.title for score in scores]
    rows = [["Arm", "Batch", "Crop", "Steps", *titles, "Peak memory", "Activations", "Step time"]]
    for arm in arms:
        steps = "–".join(map(str, sorted({min(arm.each("steps")), max(arm.each("steps"))})))
        row = [arm.name, str(arm.batch), f"{arm.crop[0]}×{arm.crop[1]}", steps]
        row += [_mean_and_spread(arm.points(score)) for score in scores]
        for key, cost in arm.costs.items():
            text = f"{cost:.3f} s" if key == "step_seconds" else format_size(cost)
            row.append(f"{text} ({cost / first:.2f})" if (first := arms[0].costs[key]) else text)
        rows.append(row)
    return rows


def _mean_and_spread(points: list[float]) -> str:
    spread = f" ± {statistics.stdev(points):.1f}" if len(points) > 1 else ""
    return f"{statistics.mean(points):.1f}{spread}" if points else "-"


def method(arms: Sequence[ArmResult]) -> str:
    """Explains how the figures of `results_rows` were taken."""
    monitors = ", ".join(f"{arm.monitor.title} for {arm.name}" for arm in arms)
    if len({arm.monitor for arm in arms}) == 1:
        monitors = arms[0].monitor.title
    return (
        "A score is the mean ± the standard deviation over the seeds, of each run's best "
        f"validation by {monitors}. "
        "Memory is measured, for one process, and is the highest of the seeds. Time is the median."
    )


def score_gap(arm: ArmResult, first: ArmResult) -> str:
    """Says how far an arm's score is from the first arm's, and whether the seeds explain that.

    The score is the one that both monitor, or else mIoU. The spread is the root mean square of the
    two arms' standard deviations.
    """
    score = arm.monitor
    if score != first.monitor or not (arm.points(score) and first.points(score)):
        score = MIOU
    ours, theirs = arm.points(score), first.points(score)
    gap = statistics.mean(ours) - statistics.mean(theirs)
    text = f"{arm.name} is {gap:+.1f} points from {first.name}"
    if not arm.monitor == first.monitor == MIOU:
        text += f" in {score.title}"
    if min(len(ours), len(theirs)) < 2:
        text += ". One seed gives no spread to hold that against."
    else:
        spread = math.hypot(statistics.stdev(ours), statistics.stdev(theirs)) / math.sqrt(2)
        text += f", {'within' if abs(gap) <= spread else 'beyond'} their spread of {spread:.1f}."
    share = _pixels(arm) / _pixels(first)
    return text if abs(share - 1) < 0.005 else f"{text} It trained on {share:.2f} times the pixels."


def _pixels(arm: ArmResult) -> float:
    return statistics.fmean(arm.each("steps")) * arm.batch * math.prod(arm.crop)


def seeds_rows(arms: Sequence[ArmResult]) -> Rows:
    """Tabulates each arm's settings and the mIoU of each of its seeds, with its interval."""
    seeds = sorted({run.seed for arm in arms for run in arm.runs})
    rows = [["Arm", "Settings", *(f"Seed {seed}" for seed in seeds)]]
    for arm in arms:
        cells = dict.fromkeys(seeds, "-")
        for _, seed, summary, _ in arm.runs:
            stop = f", stopped at step {summary['steps']}" if summary["stopped_early"] else ""
            ends = " to ".join(map(percent, summary.get("miou_interval") or ()))
            cells[seed] = percent(summary["miou"]) + f" ({ends})" * bool(ends) + stop
        rows.append([arm.name, arm.settings, *cells.values()])
    return rows


def seeds_caption(arms: Sequence[ArmResult]) -> str:
    """Explains `seeds_rows`. Runs of an older release have no interval."""
    counts = {run.summary.get("images") for arm in arms for run in arm.runs}
    if not (images := " or ".join(f"{count:,}" for count in sorted(filter(None, counts)))):
        return "Each seed's mIoU."
    return (
        "Each seed's mIoU, and in brackets its 90% interval over other images like those of val, "
        f"which has {images}. Arms that share val tend to rise and fall together within theirs."
    )


def class_tables(arms: Sequence[ArmResult]) -> dict[str, Rows]:
    """Tabulates each class's mean over the seeds, with a table for each kind of score."""
    names = dict.fromkeys(name for arm in arms for name in arm.runs[0].summary["class_iou"])
    tables = {title: [["Class", *(arm.name for arm in arms)]] for title in BY_CLASS.values()}
    for key, title in BY_CLASS.items():
        for name in names:
            means = (statistics.mean(x) if (x := arm.each(key, name)) else None for arm in arms)
            tables[title].append([name, *map(percent, means)])
    return tables
