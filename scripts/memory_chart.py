"""Draws memory against step time, both as ratios to stock.

    python -m scripts.memory_chart --memory memory.json --steps steps/*.json --out memory.png

The files come from memory_table and benchmark_step. A point needs its setting and arm in both.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scripts.step_arms import Setting

ARMS = {  # a label, and a colour that people with colour blindness can tell from the others
    "stock": ("stock PyTorch", "#000000"),
    "checkpoint": ("stock + torch.utils.checkpoint", "#999999"),
    "twin": ("standard BN twin", "#E69F00"),
    "inplace": ("leanseg, default", "#0072B2"),
    "light": ("memory.recompute=light", "#009E73"),
    "max": ("memory.recompute=max", "#D55E00"),
}
MARKERS = "osD^vPX"


class Point(NamedTuple):
    setting: str
    arm: str
    time: float
    memory: float


def points(memory: Sequence[dict[str, Any]], steps: Sequence[dict[str, Any]]) -> list[Point]:
    timings = {Setting.of(result): result["arms"] for result in steps}
    found = []
    for result in memory:
        setting, sizes = Setting.of(result), result["arms"]
        times = {name: arm.get("step_seconds") for name, arm in timings.get(setting, {}).items()}
        arms = [name for name in ARMS if name in sizes and times.get(name)]
        for name in arms if "stock" in arms else ():
            share = sizes[name]["image_bytes"] / sizes["stock"]["image_bytes"]
            found.append(Point(setting.title, name, times[name] / times["stock"], share))
    return found


def draw(found: Sequence[Point], caption: str) -> Figure:
    figure = Figure(figsize=(8.4, 4.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    markers = dict(zip(dict.fromkeys(point.setting for point in found), MARKERS, strict=False))
    for setting, marker in markers.items():
        own = [point for point in found if point.setting == setting]
        ours = [point for point in own if point.arm in ("inplace", "light", "max")]
        axes.plot([p.time for p in ours], [p.memory for p in ours], color="#dddddd", zorder=1)
        for point in own:
            colour = ARMS[point.arm][1]
            axes.scatter(point.time, point.memory, 48, colour, marker=marker, edgecolors="white")
    axes.axvline(1, color="#bbbbbb", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlabel="step time, stock = 1", ylim=(0, 1.06))
    axes.set_ylabel("activation memory per added image, stock = 1")
    axes.set_title(caption, fontsize=8, loc="left", color="#555555")
    axes.spines[["top", "right"]].set_visible(False)

    def key(label: str, colour: str, marker: str) -> Line2D:
        return Line2D([], [], color=colour, marker=marker, linestyle="", label=label)

    drawn = {point.arm for point in found}
    keys = [key(*ARMS[name], "o") for name in ARMS if name in drawn]
    keys += [key("", "none", "o"), *(key(name, "#555555", m) for name, m in markers.items())]
    figure.legend(handles=keys, loc="outside right center", frameon=False, fontsize=8.5)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--memory", type=Path, nargs="+", required=True)
    parser.add_argument("--steps", type=Path, nargs="+", required=True)
    parser.add_argument("--out", type=Path, default=Path("memory.png"))
    flags = parser.parse_args(arguments)
    memory = [result for path in flags.memory for result in json.loads(path.read_text())]
    steps = [json.loads(path.read_text()) for path in flags.steps]
    found = points(memory, steps)
    if not found:
        parser.error("no setting has stock's memory and stock's step time")
    how = "measured" if all(result["measured"] for result in memory) else "counted from shapes"
    caption = (
        "DeepLabV3, stride 8 and float32 unless named. Memory is {how}.\n"
        "Steps of {batch}×{crop}×{crop} on {device}, {threads} threads."
    )
    draw(found, caption.format(how=how, **steps[0])).savefig(flags.out)


if __name__ == "__main__":
    main()
