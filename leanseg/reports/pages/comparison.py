"""The page of `leanseg compare`: the tables and charts of its report.md, in one file."""

from collections.abc import Sequence
from pathlib import Path

from leanseg.config.run_folder import REPORT
from leanseg.config.schema import Config
from leanseg.engine.records.scores import BY_CLASS
from leanseg.reports.comparison.figures import Examples
from leanseg.reports.comparison.report import (
    classes_rows,
    method,
    results_rows,
    score_gap,
    seeds_rows,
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
        losses = [(arm.name, [run.losses for run in arm.runs]) for arm in arms]
        scores = [(arm.name, [run.validations for run in arm.runs]) for arm in arms]
        charts = line_chart("Training loss", losses), line_chart("Validation mIoU, in %", scores)
        sizes = [(arm.name, arm.peak_bytes, arm.activation_bytes, False) for arm in arms]
        others = ", ".join(arm.name for arm in arms[1:])
        return {
            "name": folder.resolve().name,
            "facts": {"Settings": typed_settings(cfg) or "the defaults"},
            "headline": f"{others} against {arms[0].name}" if others else f"{arms[0].name} alone",
            "details": [
                *(f"Incomplete: {failure}" for failure in failures),
                *(score_gap(arm, arms[0]) for arm in arms[1:]),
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
