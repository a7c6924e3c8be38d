"""A comparison's tables and sentences, and its report.md."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from leanseg.data.io.text import printable
from leanseg.data.sheets import Swatch
from leanseg.engine.records.scores import BY_CLASS, MIOU, Monitor
from leanseg.files import write_text
from leanseg.reports.comparison.figures import Pictures, draw_curves, draw_examples, draw_results
from leanseg.reports.comparison.results import ArmResult, Run
from leanseg.sizes import format_size


def write_report(
    folder: Path,
    arms: Sequence[ArmResult],
    shared: str,
    examples: Pictures,
    failures: list[str],
    legend: Sequence[Swatch] = (),
) -> Path:
    """Writes report.md and its figures. `shared` is the settings that all arms have."""
    draw_results(arms, folder / "results.png")
    draw_curves(arms, folder / "curves.png")
    draw_examples(examples, folder / "examples.jpg", legend)
    parts = [
        "# Comparison",
        f"Every arm: {_text(shared) or 'the defaults'}",
        *(f"**Incomplete:** {_text(failure)}" for failure in failures),
        results_table(arms),
        _text(method(arms)),
        "\n".join(f"- {_text(score_gap(arm, arms[0]))}" for arm in arms[1:]),
        "![mIoU, memory and time](results.png)",
        "## Arms and seeds",
        "Each seed's mIoU.",
        _table(seeds_rows(arms)),
        "## Curves",
        "Lines are means over the seeds that reached a step, and bands their range. A long "
        "curve is averaged in windows.",
        "![Training loss and validation mIoU](curves.png)",
        "## Example predictions",
        "Evenly spaced validation images, by each arm's first seed.",
        "![Example predictions](examples.jpg)",
    ]
    for key, title in BY_CLASS.items():
        parts += [f"## {title[0].upper()}{title[1:]} by class", _table(classes_rows(arms, key))]
    path = folder / "report.md"
    write_text(path, "\n\n".join(filter(None, parts)) + "\n")
    return path


def results_table(arms: Sequence[ArmResult]) -> str:
    return _table(results_rows(arms))


def results_rows(arms: Sequence[ArmResult]) -> list[list[str]]:
    def ratio(value: float, first: float) -> str:
        return f" ({value / first:.2f})" if first else ""

    first = arms[0]
    wanted = dict.fromkeys((MIOU, Monitor("dice"), *(arm.monitor for arm in arms)))
    scores = [score for score in wanted if any(arm.points(score) for arm in arms)]
    titles = [score.title for score in scores]
    rows = [["Arm", "Batch", "Crop", "Steps", *titles, "Peak memory", "Activations", "Step time"]]
    rows += [
        [
            arm.name,
            str(arm.batch),
            f"{arm.crop[0]}×{arm.crop[1]}",
            "–".join(map(str, sorted({min(run.steps for run in arm.runs), arm.steps}))),
            *(_mean_and_spread(arm.points(score)) for score in scores),
            format_size(arm.peak_bytes) + ratio(arm.peak_bytes, first.peak_bytes),
            format_size(arm.activation_bytes) + ratio(arm.activation_bytes, first.activation_bytes),
            f"{arm.step_seconds:.3f} s" + ratio(arm.step_seconds, first.step_seconds),
        ]
        for arm in arms
    ]
    return rows


def method(arms: Sequence[ArmResult]) -> str:
    return (
        "A score is the mean ± the standard deviation over the seeds, of each run's best "
        f"validation by {_monitors(arms)}. "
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
    return statistics.fmean(run.steps for run in arm.runs) * arm.batch * arm.crop[0] * arm.crop[1]


def _mean_and_spread(points: list[float]) -> str:
    spread = f" ± {statistics.stdev(points):.1f}" if len(points) > 1 else ""
    return f"{statistics.mean(points):.1f}{spread}" if points else "-"


def _monitors(arms: Sequence[ArmResult]) -> str:
    if len({arm.monitor for arm in arms}) == 1:
        return arms[0].monitor.title
    return ", ".join(f"{arm.monitor.title} for {arm.name}" for arm in arms)


def seeds_rows(arms: Sequence[ArmResult]) -> list[list[str]]:
    def cell(run: Run) -> str:
        return f"{run.miou:.1f}" + (f", stopped at step {run.steps}" if run.stopped_early else "")

    seeds = sorted({run.seed for arm in arms for run in arm.runs})
    rows = [["Arm", "Settings", *(f"Seed {seed}" for seed in seeds)]]
    for arm in arms:
        scores = {run.seed: cell(run) for run in arm.runs}
        rows.append([arm.name, arm.settings, *(scores.get(seed, "-") for seed in seeds)])
    return rows


def classes_rows(arms: Sequence[ArmResult], key: str) -> list[list[str]]:
    def mean(arm: ArmResult, name: str) -> str:
        scores = [x for run in arm.runs if (x := getattr(run, key).get(name)) is not None]
        return f"{100 * statistics.mean(scores):.1f}" if scores else "-"

    names = dict.fromkeys(name for arm in arms for name in arm.runs[0].class_iou)
    rows = [[name, *(mean(arm, name) for arm in arms)] for name in names]
    return [["Class", *(arm.name for arm in arms)], *rows]


def _table(rows: list[list[str]]) -> str:
    """Lays out rows as a Markdown table, which reads in a terminal too."""
    cells = [list(map(_text, row)) for row in rows]
    return tabulate(cells, "firstrow", "github", disable_numparse=True)


def _text(name: str) -> str:
    """Escapes a name for Markdown, so that no markup, link or table cell comes of it."""
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", printable(name))
