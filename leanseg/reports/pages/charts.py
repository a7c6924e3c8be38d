"""The line charts and the memory bars of a page."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leanseg.engine.records.curves import Curve
from leanseg.reports.pages.pictures import data_url
from leanseg.sizes import format_size


class Chart(NamedTuple):
    title: str
    picture: str  # a data URL
    legend: list[tuple[str, str]]  # names and colours; the browser has fonts for any name


class MemoryBar(NamedTuple):
    name: str
    peak: str
    parts: list[tuple[str, float]]  # activations, then the rest: the size, and its width in %
    is_estimate: bool


def line_chart(title: str, series: Sequence[tuple[str, Sequence[Curve]]]) -> Chart | None:
    """Draws a line for each name, from the curves of its seeds. None if all are empty."""
    # A run imports this file before it trains, and needs matplotlib only at its end.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure

    from leanseg.reports.comparison.figures import draw_lines

    figure = Figure((4.5, 2.9), dpi=160, layout="constrained")
    axes = figure.subplots()
    draw_lines(axes, series)
    if not axes.lines:
        return None
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    legend = [(str(line.get_label()), to_hex(line.get_color())) for line in axes.lines]
    return Chart(title, data_url(np.asarray(canvas.buffer_rgba()), "png"), legend)


def memory_bars(sizes: Sequence[tuple[str, int, int, bool]]) -> list[MemoryBar]:
    """Scales a bar for each run: a name, its peak, its activations, and whether by estimate."""
    highest = max((peak for _, peak, _, _ in sizes), default=0)
    bars = []
    for name, peak, activations, is_estimate in sizes:
        mark = "~" if is_estimate else ""
        parts = [
            (mark + format_size(size), round(100 * size / highest, 2))
            for size in (activations, peak - activations)
        ]
        bars.append(MemoryBar(name, mark + format_size(peak), parts, is_estimate))
    return bars


def in_percent(curve: Mapping[int, float]) -> Curve:
    return {step: 100 * value for step, value in curve.items()}
