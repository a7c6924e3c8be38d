"""Prints the table that ends a sweep, and saves it as CSV."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from leanseg.config.sweep.ledger import Outcome
from leanseg.config.words import parsed, texts_of
from leanseg.data.io.tables import write_csv
from leanseg.signals import SIGNALS
from leanseg.sizes import format_size
from leanseg.tables import text_table

STOPPED = tuple(128 + number for number in SIGNALS)  # exit statuses
FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "score": ("score", "{:.4f}".format),
    "miou": ("mIoU", "{:.4f}".format),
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
    print(f"\n{_text(header, rows)}\n")
    names = (f"sweep_{number}.csv" if number > 1 else "sweep.csv" for number in itertools.count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    write_csv(path, [header, *rows])
    print(f"Table: {path}")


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
