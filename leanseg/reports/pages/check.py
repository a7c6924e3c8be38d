"""Writes check.html: the data's problems, its classes' shares and some training samples."""

from collections.abc import Sequence
from pathlib import Path

from leanseg.config.schema import Config
from leanseg.data.check.problems import Ambiguous, Problem, shown_share
from leanseg.data.check.report import Report
from leanseg.data.check.tables import UNUSED_COLUMNS
from leanseg.data.palette import colourise, overlay, shrunk
from leanseg.data.sheets import legend_of
from leanseg.data.source import IGNORE, DataSet, Image, Mask
from leanseg.outputs import REPORTS
from leanseg.reports.pages.render import Content, Strip, data_url, write_page
from leanseg.reports.pages.repeat import repeat_command
from leanseg.reports.pages.scores import ClassTable
from leanseg.wording import counted

PAGE = "check.html"
MOST_ROWS = 200  # check.json has them all
MOST_SAMPLES = 6

Sample = tuple[Image, Mask, int]  # as the training loader gives it


def write_check_page(
    out: Path, report: Report, samples: Sequence[Sample], cfg: Config
) -> Path | None:
    def content() -> Content:
        unused = report.tables.files.get("unused", ())[1:]
        return _findings(report.pairs, report.problems, cfg) | {
            "details": report.data_set.notes,
            "classes": _shares(report),
            "samples": [_strip(sample, report.data_set) for sample in samples[:MOST_SAMPLES]],
            "unused": [UNUSED_COLUMNS, *unused[:MOST_ROWS]],
            "more_unused": len(unused[MOST_ROWS:]),
        }

    return write_page(out / PAGE, "check.html", content, REPORTS)


def write_stopped_page(out: Path, stop: Ambiguous, cfg: Config) -> Path | None:
    """Writes the page of a check that an error stopped before it had read the data."""

    def content() -> Content:
        details = ["The check stopped at this error, and may find more once it is settled."]
        return _findings(stop.pairs, [stop.problem], cfg) | {"details": details}

    return write_page(out / PAGE, "check.html", content, REPORTS)


def _findings(pairs: int, problems: Sequence[Problem], cfg: Config) -> Content:
    errors = sum(problem.error for problem in problems)
    data = "from Python" if cfg.from_python else cfg.data.root or cfg.data.name
    return {
        "name": Path(data).name,
        "facts": {"Data": data},
        "headline": f"{counted(pairs, 'pair')}, {counted(errors, 'error')}, "
        f"{counted(len(problems) - errors, 'warning')}.",
        "problems": problems[:MOST_ROWS],
        "more_problems": len(problems[MOST_ROWS:]),
        "repeat": repeat_command("check", cfg),
    }


def _shares(report: Report) -> ClassTable:
    data_set = report.data_set
    splits = [(split.pixels(), split.images()) for split in report.splits.values()]
    table = ClassTable([f"{s} {what}" for s in report.splits for what in ("pixels", "images")], [])
    classes = [(i, name, data_set.colours[i]) for i, name in enumerate(data_set.classes)]
    for label, name, colour in (*classes, (IGNORE, "(ignored)", (255, 255, 255))):
        shares, cells = [], []
        for pixels, images in splits:
            shares.append(pixels[label] / max(1, pixels.sum()))
            cells += [shown_share(shares[-1]), f"{images[label]:,}"]
        table.rows.append((label, name, colour, shares[0], cells))
    return table


def _strip(sample: Sample, data_set: DataSet) -> Strip:
    picture, mask = shrunk(*sample[:2])
    panels = [
        ("augmented image", data_url(picture)),
        ("label", data_url(colourise(mask, data_set.colours), "png")),
        ("both", data_url(overlay(picture, mask, data_set.colours))),
    ]
    legend = legend_of([mask], data_set.classes, data_set.colours, "ignored, or padding")
    return Strip(data_set.train.name(sample[2]), "", panels, legend)
