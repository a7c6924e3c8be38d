"""Where the lines, ticks and bars of a chart go. The templates draw them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from leanseg.engine.records.curves import Curve, windowed
from leanseg.sizes import format_size

LEFT, RIGHT, TOP, BOTTOM = 50, 338, 10, 190  # of the plot, in a picture of 360 × 230
MOST_POINTS, MOST_DOTS = 150, 25  # on a line
COLOURS = ("#1f6fb2", "#d9701a", "#2e8b57", "#b23a62", "#7a5cb8", "#8c6239", "#0f9aa8", "#666666")


class Line(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]
    is_dotted: bool


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    across: dict[str, float]  # ticks: the place of each label
    up: dict[str, float]
    box: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


class MemoryBar(NamedTuple):
    name: str
    peak: str
    parts: list[tuple[str, float]]  # activations, then the rest: the size, and its width in %
    is_estimate: bool


def line_chart(title: str, curves: Sequence[tuple[str, Curve]]) -> Chart | None:
    """None if there is nothing to draw. A colour goes by the place in `curves`."""
    if not any(curve for _, curve in curves):
        return None
    steps = max(step for _, curve in curves for step in curve)
    shown = [c if len(c) <= MOST_POINTS else windowed(c, max(c), MOST_POINTS) for _, c in curves]
    values = [value for curve in shown for value in curve.values()]
    ticks = _ticks(min(values), max(values))
    across, up = _scale(0, steps, LEFT, RIGHT), _scale(ticks[0], ticks[-1], BOTTOM, TOP)
    lines = [
        Line(
            curves[number][0],
            COLOURS[number % len(COLOURS)],
            [(across(step), up(value)) for step, value in sorted(curve.items())],
            len(curve) <= MOST_DOTS,
        )
        for number, curve in enumerate(shown)
        if curve
    ]
    whole = [step for step in _ticks(0, steps) if step <= steps and step == int(step)]
    labels = {f"{step:,.0f}": across(step) for step in whole}
    return Chart(title, lines, labels, {f"{tick:.4g}": up(tick) for tick in ticks})


def memory_bars(sizes: Sequence[tuple[str, int, int, bool]]) -> list[MemoryBar]:
    """From each run's name, its peak, its activations, and whether those are estimates."""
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


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= abs(high) / 200:  # a flat line, whose ticks would all read alike
        margin = abs(high) / 20 or 1
        low, high = max(0, low - margin) if low >= 0 else low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(n * power for n in (1, 2, 5, 10, 20) if n * power >= (high - low) / 5)
    return [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _scale(low: float, high: float, start: int, end: int) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)
