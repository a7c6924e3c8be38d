"""Prints the table that ends a sweep, and saves it as CSV."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from leanseg.config.sweep.ledger import Outcome
from leanseg.config.words import parsed, texts_of
from leanseg.data.io.tables import write_csv
from leanseg.processes import shell_line
from leanseg.signals import SIGNALS
from leanseg.sizes import format_size
from leanseg.tables import percent, text_table

STOPPED = tuple(128 + number for number in SIGNALS)  # exit statuses
FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "score": ("score", percent),
    "miou": ("mIoU", percent),
    "miou_low": ("90% from", percent),
    "miou_high": ("to", percent),
    "images": ("images", "{:,}".format),
    "peak_bytes": ("peak memory", format_size),
    "step_seconds": ("step time", "{:.3f} s".format),
}


def report(outcomes: Sequence[Outcome], swept: Sequence[str], folder: Path) -> None:
    """Makes a row for each job: the settings that vary, its status and its figures."""
    settings = [texts_of(outcome.overrides) for outcome in outcomes]
    keys = dict.fromkeys(key for one in settings for key in one)
    varied = [k for k in keys if k in swept or len({one.get(k) for one in settings}) > 1]
    header = ["job", *varied, "status", *FIGURES, "folder"]
    rows = [
        [
            outcome.number,
            *(_value(one.get(key)) for key in varied),
            _status(outcome.status),
            *(outcome.figures.get(key) for key in FIGURES),
            outcome.folder,
        ]
        for outcome, one in zip(outcomes, settings, strict=True)
    ]
    rows += (over_folds := _over_folds([dict(zip(header, r, strict=True)) for r in rows], varied))
    print(f"\n{_text(header, rows)}\n")
    names = (f"sweep_{number}.csv" if number > 1 else "sweep.csv" for number in itertools.count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    write_csv(path, [header, *rows])
    print(f"Table: {path}")
    if over_folds and any(outcome.figures.get("step_seconds") for outcome in outcomes):
        print("To score all folds as one:", shell_line("leanseg", "evaluate", f"weights={folder}"))


def _over_folds(jobs: list[dict[str, Any]], varied: list[str]) -> list[list[Any]]:
    """Makes rows with the mean and the standard deviation of jobs that differ only in the fold."""
    others = [key for key in varied if key != "data.fold"]
    alike = defaultdict(list)
    for job in jobs:
        if "data.fold" in job and job["miou"] is not None:
            alike[tuple(job[key] for key in others)].append(job)
    rows = []
    for values, own in alike.items():
        for title, function in (("mean", fmean), ("std", stdev)) if len(own) > 1 else ():
            row = {key: function([job[key] for job in own]) for key in ("score", "miou")}
            row |= dict(zip(others, values, strict=True), job=title, status=f"{len(own)} folds")
            rows.append([row.get(key) for key in own[0]])
    return rows


def _value(text: str | None) -> object:
    """Reads an override's value as a number, or else as text without Hydra's quotes."""
    override = parsed(text) if text else None
    value = override.value() if override else None
    return value if type(value) in (int, float, str) else text


def _status(status: int | None) -> str:
    if status is None or status in STOPPED:
        return "stopped" if status else "unfinished"
    return f"failed ({status})" if status else "done"


def _text(header: list[str], rows: list[list[Any]]) -> str:
    columns = []
    for name, *values in zip(header, *rows, strict=True):
        title, spelt = FIGURES.get(name, (name, _short))
        if any(value is not None for value in values):
            columns.append([title, *("" if value is None else spelt(value) for value in values)])
    return text_table(list(zip(*columns, strict=True)))


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
