"""Writes a comparison's report twice: as report.md with its pictures, and as report.html."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from leanseg.config.run_folder import REPORT
from leanseg.config.schema import Config
from leanseg.data.sheets import titled_sheet
from leanseg.files import atomic_file, write_figure, write_text
from leanseg.reports.comparison import tables
from leanseg.reports.comparison.examples import Examples
from leanseg.reports.comparison.results import ArmResult
from leanseg.reports.pages.charts import Series, curve_series, draw_lines, line_charts
from leanseg.reports.pages.render import Content, Strip, data_url, write_page
from leanseg.reports.pages.repeat import repeat_command, typed_settings
from leanseg.wording import printable

AFRESH = "With the same out= it keeps the finished runs. Give another to train them again."


def write_comparison_page(
    folder: Path, arms: Sequence[ArmResult], examples: Examples, failures: list[str], cfg: Config
) -> Path | None:
    def content() -> Content:
        others = ", ".join(arm.name for arm in arms[1:])
        return {
            "name": folder.resolve().name,
            "facts": {"Settings": typed_settings(cfg) or "the defaults"},
            "headline": f"{others} against {arms[0].name}" if others else f"{arms[0].name} alone",
            "details": _conclusions(arms, failures),
            "results": tables.results_rows(arms),
            "method": tables.method(arms),
            "seeds": tables.seeds_rows(arms),
            "seeds_caption": tables.seeds_caption(arms),
            "charts": line_charts(_series(arms)),
            "memory": [(arm.name, arm.costs) for arm in arms],
            "classes": tables.class_tables(arms),
            "examples": [
                Strip(name, "", list(zip(examples.titles, map(data_url, row), strict=True)))
                for name, row in zip(examples.names, examples.rows, strict=True)
            ],
            "legend": examples.legend,
            "repeat": repeat_command("compare", cfg, AFRESH),
        }

    return write_page(folder / REPORT, "comparison.html", content)


def write_markdown(
    folder: Path, arms: Sequence[ArmResult], examples: Examples, failures: list[str], shared: str
) -> Path:
    """Writes report.md and its two pictures. `shared` is the settings that all arms have."""
    figure, charts = Figure((13, 3.5), layout="constrained"), _series(arms)
    for place, (title, series) in enumerate(charts.items(), 1):
        draw_lines(figure.add_subplot(1, len(charts), place, title=title), series)
    figure.axes[0].legend()
    write_figure(figure, folder / "curves.png")
    (folder / "results.png").unlink(missing_ok=True)  # an older release's, with outdated figures
    with atomic_file(folder / "examples.jpg") as file:
        titled_sheet(examples.titles, examples.rows, examples.legend).save(file, "JPEG", quality=90)
    parts = [
        "# Comparison",
        f"Every arm: {_escaped(shared) or 'the defaults'}",
        markdown_table(tables.results_rows(arms)),
        _escaped(tables.method(arms)),
        "\n".join(f"- {_escaped(sentence)}" for sentence in _conclusions(arms, failures)),
        "## Arms and seeds",
        tables.seeds_caption(arms),
        markdown_table(tables.seeds_rows(arms)),
        "## Curves",
        "Lines are means over the seeds that reached a step, and bands their range. A long "
        "curve is averaged in windows.",
        "![Training curves](curves.png)",
        "## Example predictions",
        "Evenly spaced validation images, by each arm's first seed.",
        "![Example predictions](examples.jpg)",
    ]
    for title, rows in tables.class_tables(arms).items():
        parts += [f"## Each class's {title}", markdown_table(rows)]
    write_text(folder / "report.md", "\n\n".join(filter(None, parts)) + "\n")
    return folder / "report.md"


def _conclusions(arms: Sequence[ArmResult], failures: list[str]) -> list[str]:
    gaps = [tables.score_gap(arm, arms[0]) for arm in arms[1:]]
    return [f"Incomplete: {failure}" for failure in failures] + gaps


def _series(arms: Sequence[ArmResult]) -> dict[str, Series]:
    return curve_series([(arm.name, [run.curves for run in arm.runs]) for arm in arms])


def markdown_table(rows: tables.Rows) -> str:
    """Lays out rows as a Markdown table, which reads in a terminal too."""
    cells = [list(map(_escaped, row)) for row in rows]
    return tabulate(cells, "firstrow", "github", disable_numparse=True)


def _escaped(name: str) -> str:
    """Escapes a name for Markdown, so that no markup, link or table cell comes of it."""
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", printable(name))
