"""Draws the curves of runs as line charts. A run has the same colour in all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from leanseg.engine.records.curves import Curve, Curves, windowed
from leanseg.engine.records.scores import MIOU, Monitor
from leanseg.reports.pages.render import data_url

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Series = Sequence[tuple[str, Sequence[Curve]]]  # for each line, its name and each seed's curve
MOST_POINTS, MOST_DOTS = 150, 25  # on a line


class Chart(NamedTuple):
    title: str
    picture: str  # a data URL
    legend: list[tuple[str, str]]  # names and colours; the browser has fonts for any name


def curve_series(
    runs: Sequence[tuple[str, Sequence[Curves]]], monitor: Monitor = MIOU
) -> dict[str, Series]:
    """Sorts the curves of named runs into charts, and returns these by their titles."""

    def series(kind: str, factor: int = 1) -> Series:
        return [
            (name, [{at: factor * y for at, y in getattr(one, kind).items()} for one in seeds])
            for name, seeds in runs
        ]

    charts = {"Training loss": series("loss"), "Validation mIoU, in %": series("miou", 100)}
    if monitor != MIOU:
        charts[f"Validation {monitor.title}, in %"] = series("monitored", 100)
    return charts | {"Learning rate": series("lr")}


def line_charts(titled_series: dict[str, Series]) -> list[Chart]:
    """Draws the charts for a page, but not those whose curves are all empty."""
    # A run imports this file before it trains, and needs matplotlib only at its end.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure

    charts = []
    for title, series in titled_series.items():
        canvas: Any = FigureCanvasAgg(Figure((4.5, 2.9), dpi=160, layout="constrained"))
        draw_lines(axes := canvas.figure.subplots(), series)
        if legend := [(line.get_label(), to_hex(line.get_color())) for line in axes.lines]:
            canvas.draw()
            charts.append(Chart(title, data_url(np.asarray(canvas.buffer_rgba()), "png"), legend))
    return charts


def draw_lines(axes: "Axes", series: Series) -> None:
    """Draws each line as the mean of the seeds that reached a step, in a band of their range."""
    for row, (name, curves) in enumerate(series):
        steps = sorted({step for curve in curves for step in curve})
        if not steps:
            continue
        if len(steps) > MOST_POINTS:
            curves = [windowed(curve, steps[-1], MOST_POINTS) for curve in curves]
            steps = sorted({step for curve in curves for step in curve})
        values = np.array([[curve.get(step, np.nan) for step in steps] for curve in curves])
        # The first line shows through the dashes of one that has the same values.
        style = ("--" if row else "-") + ("o" if len(steps) <= MOST_DOTS else "")
        colour = f"C{row}"
        axes.plot(steps, np.nanmean(values, 0), style, color=colour, label=name, ms=3 if row else 5)
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="step", xlim=(0, None))
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10], integer=True)
    axes.grid(alpha=0.3)
