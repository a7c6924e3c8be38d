"""The figures of a comparison. An arm has the same colour in all of them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from leanseg.comparison.results import ArmResult
from leanseg.files import write_figure
from leanseg.sizes import MIB

Pictures = list[tuple[str, list[NDArray[np.uint8]]]]  # columns: a title, and an RGB picture a row
LOSS_POINTS = 50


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
    for row, arm in enumerate(arms):
        _band(loss, [_windowed(run.losses, arm.steps) for run in arm.runs], row, arm.name, "-")
        _band(miou, [run.validations for run in arm.runs], row, arm.name, "o-")
    loss.set(xlabel="step", ylabel="training loss")
    miou.set(xlabel="step", ylabel="validation mIoU")
    loss.legend()
    write_figure(figure, path)


def draw_examples(columns: Pictures, path: Path) -> None:
    shapes = [picture.shape[0] / picture.shape[1] for picture in columns[0][1]]
    heights = [2.4 * min(shape, 2) for shape in shapes]
    figure = Figure((2.4 * len(columns), sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(heights), len(columns), squeeze=False, height_ratios=heights)
    for cells, (title, pictures) in zip(grid.T, columns, strict=True):
        cells[0].set_title(title)
        for cell, picture in zip(cells, pictures, strict=True):
            step = max(1, picture.shape[1] // 1000)  # matplotlib would resample it all in floats
            cell.imshow(picture[::step, ::step])
            cell.set_axis_off()
    write_figure(figure, path)


def _windowed(values: dict[int, float], steps: int) -> dict[int, float]:
    """Means over equal windows, each at its window's last step."""
    width = math.ceil(steps / LOSS_POINTS)
    windows: dict[int, list[float]] = {}
    for step, value in values.items():
        windows.setdefault(min(steps, math.ceil(step / width) * width), []).append(value)
    return {step: sum(window) / len(window) for step, window in windows.items()}


def _band(axes: Axes, curves: list[dict[int, float]], row: int, name: str, style: str) -> None:
    """At each step, of the seeds that got there."""
    steps = sorted({step for curve in curves for step in curve})
    values = np.array([[curve.get(step, np.nan) for step in steps] for curve in curves])
    axes.plot(steps, np.nanmean(values, 0), style, color=f"C{row}", label=name, markersize=4)
    axes.fill_between(
        steps, np.nanmin(values, 0), np.nanmax(values, 0), color=f"C{row}", alpha=0.15, lw=0
    )
