"""`leanseg check`, and the same check for the commands that use the data."""

import json
import shutil
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leanseg.cache import cache_folder
from leanseg.config.custom import CustomDataConfig
from leanseg.config.data import DataConfig, crop_size
from leanseg.data.check.problems import Ambiguous, Problem, counted
from leanseg.data.check.report import Report, check
from leanseg.data.check.split import Subset
from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.io.text import printable
from leanseg.data.source import IGNORE, DataSet
from leanseg.errors import UserError

if TYPE_CHECKING:
    from leanseg.config.schema import Config

SHEET_SAMPLES = 12
DEMO_SAMPLES = 100
SHEET_CROP = (512, 512)  # for data.crop=auto
LISTED = 10  # problems of each severity, when training starts
LISTED_BY_CHECK = 200


def checked_data(data: DataConfig, crop: tuple[int, int]) -> DataSet:
    """The data set without surprises: every pair in it has been loaded once."""
    if data.name == "demo":  # generated, so there is nothing to get wrong
        from leanseg.commands.datasets import open_data

        return open_data(data, crop)
    report = _check(data, crop, fresh=False)
    errors = report.errors
    if errors and not data.skip_bad:
        raise UserError("\n".join([_verdict(errors), *_lines(errors, LISTED, "leanseg check")]))
    _require_pairs(report)
    notes = [printable(note) for note in report.data_set.notes]
    if errors:
        notes.append(f"data.skip_bad=true passes over {counted(len(errors), 'fault')} in the data:")
        notes += _lines(errors, LISTED, "leanseg check", label="left out")
    warnings = [problem for problem in report.problems if not problem.error]
    return replace(report.data_set, notes=(*notes, *_lines(warnings, LISTED, "leanseg check")))


def run(cfg: "Config") -> None:
    data = cfg.data
    crop = SHEET_CROP if data.crop == "auto" else crop_size(data.crop)
    out = _folder(cfg.out, data.root)
    for name in ("check.json", "contact_sheet.png"):  # an earlier check's must not pass for ours
        (out / name).unlink(missing_ok=True)
    try:
        report = _check(data, crop, fresh=True)
    except Ambiguous as stop:
        if stop.pairs:
            nothing = {"classes": [], "ignored_pixels": 0}
            _write(out, {"pairs": stop.pairs, **nothing, "problems": [asdict(stop.problem)]})
        raise
    _write(out, report.as_json())
    print("\n".join([*map(printable, report.data_set.notes), "", *_shares(report), ""]))
    errors = report.errors
    for problems in (report.problems[len(errors) :], errors):
        label = "left out" if data.skip_bad else "error"
        for line in _lines(problems, LISTED_BY_CHECK, "check.json", label):
            print(line)
    warnings = len(report.problems) - len(errors)
    print(
        f"\n{counted(report.pairs, 'pair')}, {counted(len(errors), 'error')}, "
        f"{counted(warnings, 'warning')}. Report: {out / 'check.json'}"
    )
    if len(report.data_set.train):
        # These import torch and albumentations, which take seconds: the findings come first.
        from leanseg.commands.datasets import training_crops
        from leanseg.data.check.sheet import draw_sheet

        crops = training_crops(data, report.data_set, crop, cfg.seed)
        samples = [crops[k] for k in range(SHEET_SAMPLES)]
        draw_sheet(samples, report.data_set, out / "contact_sheet.png")
        print(f"Augmented samples with their masks: {out / 'contact_sheet.png'}", flush=True)
    if errors and not data.skip_bad:
        raise UserError(_verdict(errors))
    _require_pairs(report)


def _check(data: DataConfig, crop: tuple[int, int], fresh: bool) -> Report:
    if not isinstance(data, CustomDataConfig):
        from leanseg.commands.datasets import open_data

        data_set = open_data(data, crop)
        if data.name == "demo":
            few = Subset(data_set.train, tuple(range(DEMO_SAMPLES)))
            note = f"The demo is generated, so only {DEMO_SAMPLES} training scenes are checked."
            data_set = replace(data_set, train=few, notes=(*data_set.notes, note))
        return check(data_set, data.root or data.name, fresh=fresh)
    if data.root is None:
        raise UserError("data=custom needs the folder of your export: add data.root=my_export.")
    root = Path(data.root).expanduser().absolute()
    options = Options(**{field.name: getattr(data, field.name) for field in fields(Options)})
    try:
        report = check_export(root, options, fresh)
    except UserError as error:
        error.args = (printable(str(error)),)  # it may quote names from the export
        raise
    data_set = report.data_set
    for key, given in (("mean", data.mean), ("std", data.std)):
        if given is not None and len(given) != len(data_set.mean):
            raise UserError(f"data.{key} needs one number a band: {len(data_set.mean)} of them.")
    if data.mean or data.std:
        mean, std = tuple(data.mean or data_set.mean), tuple(data.std or data_set.std)
        note = f"Normalisation is overridden: mean {mean}, deviation {std}."
        data_set = replace(data_set, mean=mean, std=std, notes=(*data_set.notes, note))
    return replace(report, data_set=data_set)


def _require_pairs(report: Report) -> None:
    for name in ("train", "val"):
        split = report.splits[name]
        if len(split.source) and not split.good:
            first = _lines(report.errors, 3, "leanseg check")
            raise UserError("\n".join([f"Every pair in {name} is bad. Fix some:", *first]))


def _verdict(errors: list[Problem]) -> str:
    return (
        f"The data has {counted(len(errors), 'error')}. "
        "Fix the files, or leave their pairs out with data.skip_bad=true."
    )


def _lines(problems: list[Problem], most: int, where: str, label: str = "error") -> list[str]:
    lines = [
        printable(f"{label if problem.error else 'warning'}: {problem.file}: {problem.message}")
        for problem in problems[:most]
    ]
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more, which {where} lists.")
    return lines


def _shares(report: Report) -> list[str]:
    """A table of each class's share of each split's pixels, and the images that show it."""
    names = {label: printable(name) for label, name in enumerate(report.data_set.classes)}
    names[IGNORE] = "(ignored)"
    room = max(20, shutil.get_terminal_size().columns - 20 * len(report.splits) - 6)
    width = min(room, max(len(name) for name in names.values()))
    rows = [f"{'id':>3}  {'class':<{width}}"]
    rows += [f"{label:>3}  {name:<{width}}" for label, name in names.items()]
    for title, split in report.splits.items():
        pixels = split.pixels()
        images = split.images()
        rows[0] += f"{title + ' pixels':>14}{'images':>7}"
        for row, label in enumerate(names, 1):
            share = pixels[label] / max(1, pixels.sum())
            shown = "-" if share == 0 else "<0.01%" if share < 5e-5 else f"{share:.2%}"
            rows[row] += f"{shown:>14}{images[label]:>7}"
    return rows


def _folder(out: str | None, root: str | None) -> Path:
    folder = Path(out or "runs/check")
    if out is None and root and folder.resolve().is_relative_to(Path(root).expanduser().resolve()):
        return cache_folder("check")  # nothing is written into the user's data unasked
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out={folder} is a file. Name a folder.")
    return folder


def _write(out: Path, report: dict[str, Any]) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "check.json").write_text(json.dumps(report, indent=1) + "\n", "ascii")
    except OSError as error:
        raise UserError(f"out={out} cannot be written ({error.strerror}). Name another.") from None
