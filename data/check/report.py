"""Runs the check: reads every pair, divides them, and reports their problems and statistics."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.leaks import Plan, divided, find_leaks, relations_of
from leanseg.data.check.problems import Problem
from leanseg.data.check.sample import (
    Sample,
    Split,
    are_upright,
    class_widths,
    count_pixels,
    inspect,
    pooled,
)
from leanseg.data.check.sweep import sweep
from leanseg.data.check.tables import UNUSED_COLUMNS, Tables
from leanseg.data.source import IGNORE, UNUSED, DataSet, Profile
from leanseg.errors import UserError
from leanseg.wording import counted, some


@dataclass(frozen=True)
class Report:
    """The result of the check."""

    data_set: DataSet  # without the bad pairs, and with normalisation that suits its images
    splits: dict[str, Split]
    problems: list[Problem]  # errors first
    tables: Tables = field(default_factory=Tables)  # of an export
    chosen: Sequence[str] = ()  # the split of each pair, if the check had a plan
    sketches: Sequence[str] = ()  # of the same pairs

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.error]

    @property
    def doubts(self) -> list[Problem]:
        """The errors that no skipping passes."""
        return [problem for problem in self.errors if problem.confirm]

    @property
    def pairs(self) -> int:
        sources = [split.source for split in self.splits.values()]
        names = {source.name(index) for source in sources for index in range(len(source))}
        return len(names) + self.chosen.count(UNUSED)

    def samples(self) -> list[tuple[str, Sample]]:
        """Lists each good pair, with its image's name."""
        return _good_samples(self.splits)

    def pixels(self) -> NDArray[np.int64]:
        """Counts each label's pixels. A pair that two splits list counts once."""
        each = {(name, sample.digest): sample for name, sample in _good_samples(self.splits)}
        return count_pixels(each.values())

    def as_json(self) -> dict[str, Any]:
        pixels = self.pixels().tolist()
        names, unused = self.data_set.classes, self.tables.files.get("unused", ())[1:]
        return {
            "pairs": self.pairs,
            "splits": {name: len(split.source) for name, split in self.splits.items()},
            "classes": [{"name": name, "pixels": pixels[i]} for i, name in enumerate(names)],
            "ignored_pixels": pixels[IGNORE],
            "problems": [asdict(problem) for problem in self.problems],
            "notes": list(self.data_set.notes),
            "unused": [dict(zip(UNUSED_COLUMNS, row, strict=True)) for row in unused],
        }


def check(
    data_set: DataSet,
    root: str,
    *,
    plan: Callable[[Split], Plan] | None = None,
    seen: Callable[[Split], Sequence[bool]] | None = None,
    found: Sequence[Problem] = (),
    rotation_settled: bool = False,
    fresh: bool = False,
    threads: bool = True,
) -> Report:
    """Checks a data set. With a `plan`, its pairs are all in `train`, and are then divided.

    `seen` says which pairs an earlier run has trained on. `found` are problems met while opening.
    """
    # JSON and file names can hold half a character, which no log or terminal takes.
    classes = tuple(name.encode(errors="backslashreplace").decode() for name in data_set.classes)
    sources = {"train": data_set.train, "val": data_set.val, "test": data_set.test}
    splits = {name: Split(one, {}) for name, one in sources.items() if one is not None}
    problems = [*found, *_read(list(splits.values()), root, len(classes), fresh, threads)]
    problems += _drop_odd_images(splits)

    good = [(name, split, index) for name, split in splits.items() for index in split.good]
    marks = {name: seen(split) for name, split in splits.items() if seen}
    earlier = [bool(seen and marks[name][index]) for name, _, index in good]
    whole = splits["train"]
    planned = plan and plan(whole)
    relations = relations_of([entry[1:] for entry in good], planned, root, fresh)
    homes, chosen, notes = [name for name, _, _ in good], [], list(data_set.notes)
    if planned:
        chosen = divided(whole, planned, relations, notes)
        homes = [chosen[index] for index in whole.good]
        parts = {name: [i for i, own in enumerate(chosen) if own == name] for name in sources}
        splits = {name: whole.part(own) for name, own in parts.items() if own or name != "test"}
    names = [split.source.name(index) for _, split, index in good]
    leaking, warnings = find_leaks(relations, names, homes, earlier)
    leaks = Counter(compress(homes, leaking))

    samples = _good_samples(splits)
    for name, one in samples:
        # A quarter turn swaps height and width, so only a square image passes the size check.
        is_unsure = one.rotation in (2, 3, 4) or (one.rotation > 4 and one.height == one.width)
        if is_unsure and not rotation_settled:
            problems.append(rotation_warning(name, one.rotation))
    problems += warnings
    problems += [Problem(name, one.remark, error=False) for name, one in samples if one.remark]
    problems += _missing_classes(splits, classes, root)
    problems = sorted(dict.fromkeys(problems), key=lambda problem: not problem.error)

    every = [split.good[index] for _, split, index in good]
    usable = replace(
        data_set,
        train=splits["train"].without_bad(),
        val=splits["val"].without_bad(),
        test=splits["test"].without_bad() if "test" in splits else None,
        classes=classes,
        notes=tuple(notes),
        leaks={name: leaks[name] for name in ("val", "test")},
        leaking=frozenset(one.source.fingerprint(i) for _, one, i in compress(good, leaking)),
        groups=dict(zip(names, relations.groups().tolist(), strict=True)),
    )
    usable = _with_statistics(usable, list(splits["train"].good.values()) or every, every)
    sketches = list(map(whole.sketch, range(len(chosen))))
    return Report(usable, splits, problems, chosen=chosen, sketches=sketches)


def _read(
    splits: list[Split], root: str, classes: int, fresh: bool, threads: bool
) -> Iterator[Problem]:
    """Fills each `split.good`, and yields a problem for each other pair."""
    pairs = [(split, index) for split in splits for index in range(len(split.source))]
    keys = [f"{classes} {split.source.fingerprint(index)}" for split, index in pairs]
    jobs = [(split.source, index, classes) for split, index in pairs]
    answers = sweep("Checking", root, keys, lambda at: inspect(*jobs[at]), fresh, threads)
    for (split, index), answer in zip(pairs, answers, strict=True):
        if isinstance(answer, UserError):
            yield Problem.from_error(answer, split.source.name(index))
        else:
            split.good[index] = answer


def _good_samples(splits: dict[str, Split]) -> list[tuple[str, Sample]]:
    return [(split.source.name(i), split.good[i]) for split in splits.values() for i in split.good]


def _drop_odd_images(splits: dict[str, Split]) -> Iterator[Problem]:
    """Keeps only the commonest kind of image, since a model takes one kind."""

    def kind(sample: Sample) -> str:
        return f"{counted(sample.bands, 'band')} of {'more than ' if sample.deep else ''}8 bits"

    kinds = Counter(kind(sample) for _, sample in _good_samples(splits))
    usual = max(kinds, key=lambda one: kinds[one], default=None)
    for split in splits.values():
        for index in [index for index, sample in split.good.items() if kind(sample) != usual]:
            message = f"has {kind(split.good.pop(index))}, where most images have {usual}."
            yield Problem(split.source.name(index), f"{message} Save it as the others are.")


def rotation_warning(image: str, tag: int) -> Problem:
    """Warns of an EXIF orientation that the sizes of an image and its mask cannot confirm."""
    message = (
        f"has an EXIF rotation tag ({tag}), and its size cannot show whether the labels were drawn "
        "on the upright picture, as is assumed. If they lie wrongly in the contact sheet, "
        "data=custom takes data.rotate_masks=true."
    )
    return Problem(image, message, error=False)


def _missing_classes(
    splits: dict[str, Split], classes: Sequence[str], root: str
) -> Iterator[Problem]:
    train, val = (splits[name].pixels()[: len(classes)] > 0 for name in ("train", "val"))
    if not splits["train"].good or not splits["val"].good:
        return
    cases = (
        (~train & val, "missing from train", "The model cannot learn them: add training images"),
        (train & ~val, "missing from val", "They get no IoU: move an image of each to val"),
        (~train & ~val, "in neither train nor val", "Label some, or drop them from the classes"),
    )
    for absent, where, advice in cases:
        if names := [f'"{classes[label]}"' for label in np.flatnonzero(absent).tolist()]:
            yield Problem(root, f"classes {where}: {some(names, 20)}. {advice}.", error=False)
    pixels = splits["train"].pixels()
    if (share := pixels[IGNORE] / pixels.sum()) > 0.9:
        message = f"{share:.0%} of the training pixels are ignored. Check that this is meant."
        yield Problem(root, message, error=False)
    if train.sum() < 2:
        message = "the training masks hold fewer than two classes. Check the masks and classes."
        yield Problem(root, message, error=False)


def _with_statistics(data_set: DataSet, trained: list[Sample], every: list[Sample]) -> DataSet:
    """Adds what a recipe and a model must know: the images' sizes, units and normalisation."""
    count, marks = len(data_set.classes), {sample.no_data for sample in every}
    data_set = replace(data_set, no_data=marks.pop() if len(marks) == 1 else None)
    if (pixels := count_pixels(trained)[:count]).any():
        height, width = np.quantile([(one.height, one.width) for one in trained], 0.25, axis=0)
        shares, widths = (pixels / pixels.sum()).tolist(), class_widths(trained)[:count].tolist()
        size = int(height), int(width)
        profile = Profile(size, tuple(shares), tuple(widths), are_upright(trained))
        data_set = replace(data_set, profile=profile)
    if levels := [sample.levels for sample in every if sample.levels]:
        brightest, means = zip(*levels, strict=True)
        data_set = replace(data_set, levels=(min(brightest), max(means)), deep=every[0].deep)
    if not (moments := [(one.known, one.mean, one.variance) for one in trained if one.mean]):
        return data_set
    mean, variances = pooled(moments)
    std = [math.sqrt(variance) or 1.0 for variance in variances]  # 1 for a constant band
    note = (
        f"Images have {counted(len(mean), 'band')}. Normalisation is from the training images: "
        f"mean {some(f'{x:.4g}' for x in mean)}; deviation {some(f'{x:.4g}' for x in std)}."
    )
    return replace(data_set, mean=tuple(mean), std=tuple(std), notes=(*data_set.notes, note))
