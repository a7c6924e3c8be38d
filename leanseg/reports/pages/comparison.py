"""The page of `leanseg compare`: the tables of its report.md, with charts that it draws itself."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from leanseg.config.run_folder import REPORT
from leanseg.config.schema import Config
from leanseg.engine.records.curves import Curve
from leanseg.engine.records.scores import BY_CLASS
from leanseg.reports.comparison.figures import Examples
from leanseg.reports.comparison.report import (
    classes_rows,
    method,
    results_rows,
    seeds_rows,
    verdict,
)
from leanseg.reports.comparison.results import ArmResult
from leanseg.reports.pages.charts import line_chart, memory_bars
from leanseg.reports.pages.pictures import Strip, data_url
from leanseg.reports.pages.render import Content, write_page
from leanseg.reports.pages.repeat import repeat_command, typed_settings

AFRESH = "With the same out= it keeps the finished runs. Give another to train them again."


def write_comparison_page(
    folder: Path, arms: Sequence[ArmResult], examples: Examples, failures: list[str], cfg: Config
) -> Path | None:
    def content() -> Content:
        losses = [(arm.name, _mean([run.losses for run in arm.runs])) for arm in arms]
        scores = [(arm.name, _mean([run.validations for run in arm.runs])) for arm in arms]
        charts = line_chart("Training loss", losses), line_chart("Validation mIoU, in %", scores)
        sizes = [(arm.name, arm.peak_bytes, arm.activation_bytes, False) for arm in arms]
        others = ", ".join(arm.name for arm in arms[1:])
        return {
            "name": folder.resolve().name,
            "facts": {"Settings": typed_settings(cfg) or "the defaults"},
            "headline": f"{others} against {arms[0].name}" if others else f"{arms[0].name} alone",
            "details": [
                *(f"Incomplete: {failure}" for failure in failures),
                *(verdict(arm, arms[0], str) for arm in arms[1:]),
            ],
            "results": results_rows(arms),
            "method": method(arms),
            "seeds": seeds_rows(arms),
            "charts": [chart for chart in charts if chart],
            "memory": memory_bars(sizes),
            "classes": {title: classes_rows(arms, key) for key, title in BY_CLASS.items()},
            "examples": [
                Strip(name, "", [(title, data_url(one[row])) for title, one in examples.columns])
                for row, name in enumerate(examples.names)
            ],
            "legend": examples.legend,
            "repeat": repeat_command("compare", cfg, AFRESH),
        }

    return write_page(folder / REPORT, "comparison.html", content)


def _mean(curves: list[Curve]) -> Curve:
    """At each step, of the seeds that got there."""
    steps = {step for curve in curves for step in curve}
    return {step: statistics.fmean(c[step] for c in curves if step in c) for step in steps}
