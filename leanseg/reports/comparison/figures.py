"""Draws the charts of runs and comparisons. An arm has the same colour in all of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from leanseg.data.palette import shrunk
from leanseg.data.sheets import Swatch, titled_sheet
from leanseg.engine.records.curves import Curve, windowed
from leanseg.files import atomic_file, write_figure
from leanseg.reports.comparison.results import ArmResult
from leanseg.sizes import MIB

Pictures = list[tuple[str, list[NDArray[np.uint8]]]]  # columns: a title, and an RGB picture a row
Series = Sequence[tuple[str, Sequence[Curve]]]  # for each line, its name and each seed's curve
LOSS_POINTS = 50
MOST_DOTS = 25  # on a line


class Examples(NamedTuple):
    names: list[str]  # of the images, one a row
    columns: Pictures
    legend: list[Swatch]


def draw_results(arms: Sequence[ArmResult], path: Path) -> None:
    figure = Figure((11, 1.3 + 0.45 * len(arms)), layout="constrained")
    scores, memory, time = figure.subplots(1, 3, sharey=True)
    for row, arm in enumerate(arms):
        colour = f"C{row}"
        scores.errorbar(arm.mean, row, xerr=arm.spread, fmt="D", color=colour, capsize=4)
        scores.plot([run.miou for run in arm.runs], [row + 0.22] * len(arm.runs), ".", color=colour)
        memory.barh(row, arm.peak_bytes / MIB, 0.6, color=colour, alpha=0.4)
        memory.barh(row, arm.activation_bytes / MIB, 0.6, color=colour)
        time.barh(row, arm.step_seconds, 0.6, color=colour)
    scores.set_yticks(range(len(arms)), [arm.name for arm in arms])
    scores.set(xlabel="mIoU: mean, deviation and seeds", ylim=(len(arms) - 0.5, -0.5))
    memory.set(xlabel="peak memory in MiB; activations dark")
    time.set(xlabel="seconds a step")
    write_figure(figure, path)


def draw_curves(arms: Sequence[ArmResult], path: Path) -> None:
    figure = Figure((11, 4), layout="constrained")
    loss, miou = figure.subplots(1, 2)
    draw_lines(loss, [(arm.name, [run.losses for run in arm.runs]) for arm in arms], LOSS_POINTS)
    draw_lines(miou, [(arm.name, [run.validations for run in arm.runs]) for arm in arms])
    loss.set(ylabel="training loss")
    miou.set(ylabel="validation mIoU")
    loss.legend()
    write_figure(figure, path)


def draw_examples(columns: Pictures, path: Path, legend: Sequence[Swatch] = ()) -> None:
    small = ([shrunk(picture)[0] for picture in pictures] for _, pictures in columns)
    sheet = titled_sheet([title for title, _ in columns], list(zip(*small, strict=True)), legend)
    with atomic_file(path) as file:
        sheet.save(file, PIL.Image.registered_extensions()[path.suffix], quality=90)


def draw_lines(axes: Axes, series: Series, most_points: int = 150) -> None:
    """Draws each line as the mean of the seeds that reached a step, in a band of their range."""
    for row, (name, curves) in enumerate(series):
        steps = sorted({step for curve in curves for step in curve})
        if not steps:
            continue
        if len(steps) > most_points:
            curves = [windowed(curve, steps[-1], most_points) for curve in curves]
            steps = sorted({step for curve in curves for step in curve})
        values = np.array([[curve.get(step, np.nan) for step in steps] for curve in curves])
        # The first line shows through the dashes of one that has the same values.
        style = ("--" if row else "-") + ("o" if len(steps) <= MOST_DOTS else "")
        colour = f"C{row}"
        axes.plot(steps, np.nanmean(values, 0), style, color=colour, label=name, ms=3 if row else 5)
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="step", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.grid(alpha=0.3)
