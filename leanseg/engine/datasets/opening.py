"""Opens and checks the data set that the `data` config names. It imports no torch."""

import json
from dataclasses import fields, replace
from pathlib import Path

from leanseg.choices import DATA_SETS
from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.given import Given
from leanseg.config.saved import names_test
from leanseg.data.check.problems import Problem, Unpaired
from leanseg.data.check.report import Report, check
from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.demo import open_demo
from leanseg.data.items import check_items
from leanseg.data.official.download import MissingTrain, with_downloads
from leanseg.data.run_tables import NO_RUN, Earlier
from leanseg.data.source import DataSet, Subset
from leanseg.errors import UserError
from leanseg.processes import shell_line
from leanseg.wording import counted, printable

DEMO_SAMPLES = 100
LISTED = 10  # problems of each severity, when training starts


def open_data(data: DataConfig, crop: tuple[int, int], needs_train: bool = True) -> DataSet:
    """Opens a built-in data set. `crop` is the size of the demo's scenes."""
    if data.name == "demo":
        return open_demo(crop)
    entry = DATA_SETS[data.name]
    assert entry, f"data={data.name} is not built in"
    root = Path(data.root or f"datasets/{data.name}").expanduser()
    if data.name == "voc" and data.download and data.sbd is None:
        data = replace(data, sbd=True)

    def open_it() -> DataSet:
        try:
            data_set: DataSet = entry.open(root, *([getattr(data, entry.key)] if entry.key else []))
        except MissingTrain as missing:
            if needs_train:
                raise
            return missing.data_set
        return data_set

    return with_downloads(open_it, root) if data.download else open_it()


def checked_data(
    data: DataConfig,
    crop: tuple[int, int],
    given: Given | None = None,
    needs_train: bool = True,
    earlier: Earlier = NO_RUN,
    all_val: bool = False,
) -> DataSet:
    """Opens a data set, and refuses it if the check fails. `all_val` puts every pair in val."""
    if data.name == "demo":  # generated, so there is nothing to get wrong
        return open_data(data, crop)
    report = check_data(data, crop, False, given, needs_train, earlier, all_val)
    if faults := stopping(report, data):
        lines = [errors_message(faults), *problem_lines(faults)]
        if report.doubts and isinstance(data, CustomDataConfig):
            lines.append("This shows the reading, and writes the table that confirms it:")
            lines.append(f"  {_check_line(data)}")
        raise UserError("\n".join(lines))
    require_pairs(report)
    notes = [printable(note) for note in report.data_set.notes]
    if errors := report.errors:
        notes.append(f"data.skip_bad=true passes over {counted(len(errors), 'fault')} in the data:")
        notes += problem_lines(errors, label="left out")
    notes += problem_lines([problem for problem in report.problems if not problem.error])
    return replace(report.data_set, notes=tuple(notes))


def check_data(
    data: DataConfig,
    crop: tuple[int, int],
    fresh: bool,
    given: Given | None = None,
    needs_train: bool = True,
    earlier: Earlier = NO_RUN,
    all_val: bool = False,
) -> Report:
    """Opens any data set, and reports its problems. `fresh` ignores what earlier checks found."""
    if not isinstance(data, CustomDataConfig):
        data_set = open_data(data, crop, needs_train)
        if data.name == "demo":
            few = Subset(data_set.train, tuple(range(DEMO_SAMPLES)))
            note = f"The demo is generated, so only {DEMO_SAMPLES} training scenes are checked."
            data_set = replace(data_set, train=few, notes=(*data_set.notes, note))
        return check(data_set, data.root or data.name, fresh=fresh)
    if given and given.has_data:
        sets, folds = (given.train_set, given.val_set), (data.folds, data.fold)
        report = check_items(*sets, data.classes, data.val_share, earlier, *folds)
    else:
        report = _check_export(data, fresh, earlier, all_val)
    data_set = report.data_set
    for key, numbers in (("mean", data.mean), ("std", data.std)):
        if numbers is not None and len(numbers) != len(data_set.mean):
            raise UserError(f"data.{key} needs one number a band: {len(data_set.mean)} of them.")
    if data.mean or data.std:
        mean, std = tuple(data.mean or data_set.mean), tuple(data.std or data_set.std)
        note = f"Normalisation is overridden: mean {mean}, deviation {std}."
        data_set = replace(data_set, mean=mean, std=std, notes=(*data_set.notes, note))
    return replace(report, data_set=data_set)


def export_options(data: CustomDataConfig) -> Options:
    """Picks the keys that say how to read an export."""
    return Options(**{field.name: getattr(data, field.name) for field in fields(Options)})


def _check_export(data: CustomDataConfig, fresh: bool, earlier: Earlier, all_val: bool) -> Report:
    if data.root is None:
        raise UserError("data=custom needs the folder of your export: add data.root=my_export.")
    if data.folds and names_test(data.val):
        raise UserError(f"data.folds would train on data.val={data.val}. Leave data.val out.")
    root = Path(data.root).expanduser().absolute()
    try:
        return check_export(root, export_options(data), fresh, earlier, all_val=all_val)
    except UserError as error:
        stop = error.with_way_out() if isinstance(error, Unpaired) else error
        # It may quote names from the export. Its indented lines are a table of ours.
        stop.args = ("\n  ".join(map(printable, str(stop).split("\n  "))),)
        raise stop from None


def require_pairs(report: Report) -> None:
    """Refuses data that has no good pair left to train on, or none to validate on."""
    first = problem_lines(report.errors, 3)
    for name in ("train", "val"):
        if len(report.splits[name].source) and not report.splits[name].good:
            raise UserError("\n".join([f"Every pair in {name} is bad. Fix some:", *first]))
    if not len(report.splits["val"].source):
        fix = "Restore the run's validation images, or add more pairs."
        raise UserError("\n".join([f"No pair is left for val. {fix}", *first]))


def stopping(report: Report, data: DataConfig) -> list[Problem]:
    """The problems that stop a command, doubts first."""
    others = [] if data.skip_bad else [error for error in report.errors if not error.confirm]
    return report.doubts + others


def errors_message(errors: list[Problem]) -> str:
    """Counts the errors and the doubts for the user, and says how to get past them."""
    doubts = sum(bool(error.confirm) for error in errors)
    doubtful = f"The reading of the data has {counted(doubts, 'doubt')}, to settle or confirm."
    bad = (
        f"The data has {counted(len(errors) - doubts, 'error')}. "
        "Fix the files, or leave their pairs out with data.skip_bad=true."
    )
    return " ".join([doubtful] * (doubts > 0) + [bad] * (doubts < len(errors)))


def _check_line(data: CustomDataConfig) -> str:
    """The command that checks an export with the same keys."""
    words = ["data=custom", f"data.root={data.root}"]
    for key, value in vars(export_options(data)).items():
        if value not in (getattr(Options, key), []):
            spelt = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            words.append(f"data.{key}={value if isinstance(value, str) else spelt}")
    return printable(shell_line("leanseg", "check", *words))


def problem_lines(
    problems: list[Problem], most: int = LISTED, where: str = "leanseg check", label: str = "error"
) -> list[str]:
    """Words the first problems, one a line, and says `where` the others are listed."""

    def kind(problem: Problem) -> str:
        return "error (doubt)" if problem.confirm else label if problem.error else "warning"

    lines = [printable(f"{kind(each)}: {each.file}: {each.message}") for each in problems[:most]]
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more, which {where} lists.")
    return lines
