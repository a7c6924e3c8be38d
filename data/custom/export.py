"""Opens an export: its layout, then its pairs and classes, then its splits."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from leanseg.choices import FORMATS
from leanseg.data.check.problems import Problem, Unpaired, counted, some
from leanseg.data.check.report import Report, check
from leanseg.data.check.tables import Tables
from leanseg.data.custom.accounting import account
from leanseg.data.custom.files.splits import divide
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.layout import detect_pairs
from leanseg.data.custom.listed import listed_pairs
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import PairSource
from leanseg.data.prepared import prepared
from leanseg.data.source import DataSet, Source
from leanseg.errors import UserError


@dataclass(frozen=True)
class Export:
    data_set: DataSet
    others: dict[str, Source]  # the test split, if there is one
    problems: list[Problem]  # those that show without opening an image
    tables: Tables = field(default_factory=Tables)


def check_export(root: Path, options: Options, fresh: bool = False) -> Report:
    def run(export: Export, fresh: bool) -> Report:
        report = check(
            export.data_set,
            str(root),
            others=export.others,
            found=export.problems,
            rotation_settled=options.rotate_masks,
            fresh=fresh,
        )
        return replace(report, tables=export.tables)

    report = run(open_export(root, options), fresh)
    if bool(report.splits["train"].good) == bool(report.splits["val"].good):
        return report
    # In a small set, a split may get only bad pairs. Divide again, without holding those out.
    bad = {
        split.source.name(index)
        for split in report.splits.values()
        for index in range(len(split.source))
        if index not in split.good
    }
    return run(open_export(root, options, bad), fresh=False)


def open_export(root: Path, options: Options, bad: Collection[str] = ()) -> Export:
    """`bad` names images that must not be held out, if a validation split has to be made."""
    if options.layout not in ("auto", *FORMATS):
        raise UserError(f"data.layout={options.layout} is unknown. Use auto, {', '.join(FORMATS)}.")
    tree = Tree(root, options.encoding)
    given = options.pairs
    found = listed_pairs(tree, given, options) if given else detect_pairs(tree, options)
    if not found.pairs:
        lone = [f"{file.path}: has no image." for file in found.lone_labels]
        faults = [f"{problem.file}: {problem.message}" for problem in found.problems] + lone
        raise Unpaired(
            root,
            "no annotation has its image. Put the images in this folder, or name theirs with "
            f"data.images. {some(faults, 2)}",
        )
    found.notes.append(f"{counted(len(found.classes), 'class')}: {some(found.classes, 12)}.")
    division = divide(tree, found, options, bad)
    for own in division.pairs.values():
        own.sort(key=lambda pair: pair.image.parts)
    tables = account(tree, found, division, options)
    sources = (
        PairSource(tuple(own), options.rotate_masks, options.resize_masks, options.bands)
        for own in division.pairs.values()
    )
    train, val, test = (prepared(each, options.bands, options.longer_side) for each in sources)
    data_set = DataSet(train, val, found.classes, found.colours, notes=tuple(found.notes))
    return Export(data_set, {"test": test} if len(test) else {}, found.problems, tables)
