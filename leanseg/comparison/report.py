"""A comparison's report.md."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from leanseg.comparison.figures import Pictures, draw_curves, draw_examples, draw_results
from leanseg.comparison.results import ArmResult
from leanseg.data.io.text import printable
from leanseg.files import write_text
from leanseg.sizes import format_size


def write_report(
    folder: Path, arms: Sequence[ArmResult], shared: str, examples: Pictures, failures: list[str]
) -> Path:
    """The other arms are held against the first. `shared` is the settings of them all."""
    draw_results(arms, folder / "results.png")
    draw_curves(arms, folder / "curves.png")
    draw_examples(examples, folder / "examples.jpg")
    parts = [
        "# Comparison",
        f"Every arm: {_text(shared) or 'the defaults'}",
        *(f"**Incomplete:** {_text(failure)}" for failure in failures),
        results_table(arms),
        "mIoU is the mean ± the standard deviation over the seeds, of each run's best validation. "
        "Memory is measured, for one process, and is the highest of the seeds. Time is the median.",
        "\n".join(f"- {verdict(arm, arms[0])}" for arm in arms[1:]),
        "![mIoU, memory and time](results.png)",
        "## Arms and seeds",
        _seeds_table(arms),
        "## Curves",
        "Lines are means over the seeds, and bands their range. The loss is averaged in windows.",
        "![Training loss and validation mIoU](curves.png)",
        "## Example predictions",
        "Evenly spaced validation images, by each arm's first seed.",
        "![Example predictions](examples.jpg)",
        "## IoU by class",
        _classes_table(arms),
    ]
    path = folder / "report.md"
    write_text(path, "\n\n".join(filter(None, parts)) + "\n")
    return path


def results_table(arms: Sequence[ArmResult]) -> str:
    def ratio(value: float, first: float) -> str:
        return f" ({value / first:.2f})" if first else ""

    first = arms[0]
    rows = [["Arm", "Batch", "Crop", "Steps", "mIoU", "Peak memory", "Activations", "Step time"]]
    rows += [
        [
            arm.name,
            str(arm.batch),
            f"{arm.crop[0]}×{arm.crop[1]}",
            str(arm.steps),
            f"{arm.mean:.1f}" + ("" if arm.spread is None else f" ± {arm.spread:.1f}"),
            format_size(arm.peak_bytes) + ratio(arm.peak_bytes, first.peak_bytes),
            format_size(arm.activation_bytes) + ratio(arm.activation_bytes, first.activation_bytes),
            f"{arm.step_seconds:.3f} s" + ratio(arm.step_seconds, first.step_seconds),
        ]
        for arm in arms
    ]
    return _table(rows)


def verdict(arm: ArmResult, first: ArmResult) -> str:
    """The spread is the root mean square of the two arms' standard deviations."""
    gap = arm.mean - first.mean
    text = f"{arm.name} is {gap:+.1f} points from {first.name}"
    if arm.spread is None or first.spread is None:
        text += ". One seed gives no spread to hold that against."
    else:
        spread = math.hypot(arm.spread, first.spread) / math.sqrt(2)
        text += f", {'within' if abs(gap) <= spread else 'beyond'} their spread of {spread:.1f}."
    share = _pixels(arm) / _pixels(first)
    return text if abs(share - 1) < 0.005 else f"{text} It trained on {share:.2f} times the pixels."


def _pixels(arm: ArmResult) -> int:
    return arm.steps * arm.batch * arm.crop[0] * arm.crop[1]


def _seeds_table(arms: Sequence[ArmResult]) -> str:
    seeds = sorted({run.seed for arm in arms for run in arm.runs})
    rows = [["Arm", "Settings", *(f"Seed {seed}" for seed in seeds)]]
    for arm in arms:
        scores = {run.seed: f"{run.miou:.1f}" for run in arm.runs}
        rows.append([arm.name, _text(arm.settings), *(scores.get(seed, "-") for seed in seeds)])
    return _table(rows)


def _classes_table(arms: Sequence[ArmResult]) -> str:
    def mean(arm: ArmResult, name: str) -> str:
        scores = [iou for run in arm.runs if (iou := run.class_iou.get(name)) is not None]
        return f"{100 * statistics.mean(scores):.1f}" if scores else "-"

    names = dict.fromkeys(name for arm in arms for name in arm.runs[0].class_iou)
    rows = [[_text(name), *(mean(arm, name) for arm in arms)] for name in names]
    return _table([["Class", *(arm.name for arm in arms)], *rows])


def _table(rows: list[list[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _text(name: str) -> str:
    """A name stays text: no markup, link or table cell comes of it."""
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", printable(name))
