"""`leanseg check`: the report on a data set, and a sheet of its augmented samples."""

import json
import shutil
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from leanseg.cache import cache_folder
from leanseg.config.data import DataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.data.check.problems import Ambiguous, Problem, Unpaired, shown_share
from leanseg.data.check.report import Report
from leanseg.data.check.tables import Tables
from leanseg.data.source import IGNORE, DataSet, Image, Mask
from leanseg.engine.datasets.marks import data_marks
from leanseg.engine.datasets.opening import (
    check_data,
    errors_message,
    problem_lines,
    require_pairs,
    stopping,
)
from leanseg.errors import UserError
from leanseg.outputs import (
    REPORTS,
    Inputs,
    clear_report,
    is_report_of,
    set_aside,
    unrecorded_report,
)
from leanseg.processes import shell_line
from leanseg.startup import import_quickly
from leanseg.tables import text_table
from leanseg.wording import counted, printable

SUMMARY, SHEET = "check.json", "contact_sheet.png"
FILES = (SUMMARY, "check.html", SHEET)
SHEET_SAMPLES = 12
LISTED_BY_CHECK = 200


def run(cfg: Config) -> dict[str, Any]:
    """Checks the data, writes the report, and returns what check.json holds."""
    data = cfg.data
    crop = crop_size(data.crop)
    out = _folder(cfg.out, data.root)
    old = _unrecorded(out)
    REPORTS.claim([out / name for name in FILES if out / name not in old])
    try:
        report = check_data(data, crop, fresh=True, given=cfg.given, needs_train=data.download)
    except UserError as stop:
        _report_stop(out, stop, cfg)
        raise
    _make_room(out, [data_marks(data, report.data_set, out)], report.tables)
    tables = report.tables.write(out)
    paths = dict(zip(report.tables.files, tables, strict=True))
    words = {p.confirm: shell_line(f"data.{p.confirm}={paths[p.confirm]}") for p in report.doubts}
    report = replace(report, problems=[_with_way_out(p, words) for p in report.problems])
    _write(out, report.as_json())
    print("\n".join([*map(printable, report.data_set.notes), "", _shares(report), ""]))
    errors = report.errors
    for problems in (report.problems[len(errors) :], errors):
        label = "left out" if data.skip_bad else "error"
        for line in problem_lines(problems, LISTED_BY_CHECK, SUMMARY, label):
            print(line)
    warnings = len(report.problems) - len(errors)
    print(
        f"\n{counted(report.pairs, 'pair')}, {counted(len(errors), 'error')}, "
        f"{counted(warnings, 'warning')}. Report: {out / SUMMARY}"
    )
    if tables:
        print("To edit and pass back: data.pairs={} data.classes={}\nNot used: {}".format(*tables))
    # From here on torch and albumentations are imported, which takes seconds: findings come first.
    import_quickly("torch")
    from leanseg.reports.pages.check import write_check_page

    samples = []
    try:
        if len(report.data_set.train):
            samples = _draw_samples(cfg, report.data_set, out / SHEET)
    finally:
        _say_page(write_check_page(out, report, samples, cfg))
    if faults := stopping(report, data):
        confirm = f" To confirm, look at the page, and add: {' '.join(words.values())}"
        raise UserError(errors_message(faults) + confirm * bool(words))
    require_pairs(report)
    return report.as_json()


def _with_way_out(problem: Problem, words: dict[str, str]) -> Problem:
    """Ends a doubt with the words that confirm its table."""
    if not problem.confirm:
        return problem
    way_out = (
        f"To confirm the table as it is, or once you have edited it, add {words[problem.confirm]}"
    )
    return replace(problem, message=f"{problem.message} {way_out}")


def _unrecorded(out: Path) -> list[Path]:
    """Lists the files of a report that has no record of being unedited, as an older release's."""
    summary, *others = (out / name for name in FILES)
    return unrecorded_report(summary, ("pairs", "ignored_pixels", "problems"), others)


def _make_room(out: Path, inputs: Inputs, tables: Tables) -> None:
    """Removes the last report if it was of the same data, and otherwise moves it to earlier/."""
    set_aside(out, _unrecorded(out))
    clear_report(out / SUMMARY, inputs, [out / name for name in FILES], tables.earlier(out))


def _report_stop(out: Path, stop: UserError, cfg: Config) -> None:
    """Writes what a check found before it stopped. If that is nothing, other reports stay."""
    data, inputs = cfg.data, [data_marks(cfg.data, None, out)]
    proposal = {"pairs": stop.proposal} if isinstance(stop, Unpaired) and stop.proposal else {}
    found = stop if isinstance(stop, Ambiguous) and stop.pairs else None
    exists = data.root and Path(data.root).expanduser().is_dir()
    is_outdated = exists and is_report_of(out / SUMMARY, inputs)  # it would pass for this check's
    if not (found or proposal or is_outdated):
        return
    tables = Tables(proposal, _passed_back(data, out))
    _make_room(out, inputs, tables)
    if found:
        nothing = {"classes": [], "ignored_pixels": 0}
        _write(out, {"pairs": found.pairs, **nothing, "problems": [asdict(found.problem)]})
        from leanseg.reports.pages.check import write_stopped_page

        _say_page(write_stopped_page(out, found, cfg))
    for path in tables.write(out) if isinstance(stop, Ambiguous) else ():
        print(f"A table to start from: {path}")


def _passed_back(data: DataConfig, out: Path) -> list[Path]:
    """Lists the tables in `out` that a key may name: a stopped check cannot say which it read."""
    named = [Path(value).name for value in vars(data).values() if isinstance(value, str)]
    return [path for path in out.glob("*.csv") if any(fnmatch(path.name, name) for name in named)]


def _draw_samples(cfg: Config, data_set: DataSet, file: Path) -> list[tuple[Image, Mask, int]]:
    from leanseg.data.sheets import contact_sheet
    from leanseg.engine.memory.planning.recipe import decide, say_decisions
    from leanseg.engine.training.loader_settings import training_crops

    planned = replace(cfg, data=replace(cfg.data))
    say_decisions(decide(planned, data_set, "data.crop", "data.image_scale", "data.augment"))
    crops = training_crops(planned.data, data_set, crop_size(planned.data.crop), cfg.seed)
    with np.errstate(over="ignore", invalid="ignore"):  # the check has reported a fill of -3.4e38
        samples = [crops[k] for k in range(SHEET_SAMPLES)]
        sheet = contact_sheet(samples, data_set)
    with REPORTS.file(file) as stream:
        sheet.save(stream, "PNG")
    print(f"Augmented samples with their masks: {file}", flush=True)
    return samples


def _say_page(page: Path | None) -> None:
    if page:
        print(f"Page: {page}", flush=True)


def _shares(report: Report) -> str:
    """Tabulates each class's share of each split's pixels, and the images that show it."""
    names = {label: printable(name) for label, name in enumerate(report.data_set.classes)}
    names[IGNORE] = "(ignored)"
    # One long name must not make every row wrap.
    room = max(20, shutil.get_terminal_size().columns - 22 * len(report.splits) - 6)
    rows = [["id", "class"], *([str(label), name] for label, name in names.items())]
    for title, split in report.splits.items():
        pixels, images = split.pixels(), split.images()
        rows[0] += [f"{title} pixels", "images"]
        for row, label in zip(rows[1:], names, strict=True):
            row += [shown_share(pixels[label] / max(1, pixels.sum())), str(images[label])]
    return text_table(rows, right=[0, *range(2, len(rows[0]))], widest=room)


def _folder(out: str | None, root: str | None) -> Path:
    folder = Path(out or "runs/check")
    if out is None and root and folder.resolve().is_relative_to(Path(root).expanduser().resolve()):
        return cache_folder("check")  # nothing is written into the user's data unasked
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out={folder} is a file. Name a folder.")
    return folder


def _write(out: Path, report: dict[str, Any]) -> None:
    REPORTS.write(out / SUMMARY, f"{json.dumps(report, indent=1)}\n".encode())
