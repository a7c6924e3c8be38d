"""LabelMe's car-1 and car-2, which is how its older versions name two objects of one class."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, some
from leanseg.data.custom.classes.cells import counts_up
from leanseg.data.io.text import fold

_NUMBERED = re.compile(r"(?P<name>.*[^\d\s_-])(?P<mark>[ _-]?)(?P<number>\d{1,9})")
_KINDS = {"class", "label", "category", "type", "grade", "level", "stage", "zone"}  # of class-1


def by_list(labels: Collection[str], listed: Collection[str]) -> dict[str, str]:
    """The class of each numbered label that is `listed` only without its number."""
    known = {fold(name) for name in listed}
    return {
        label: parts["name"]
        for label in labels
        if fold(label) not in known
        and (parts := _NUMBERED.fullmatch(label))
        and fold(parts["name"]) in known
    }


def by_counting(files: Sequence[Collection[str]], root: Path, notes: list[str]) -> dict[str, str]:
    """The class of each numbered label, if the numbers count each file's objects."""
    labels = sorted({label for own in files for label in own})
    numbered = {label: parts for label in labels if (parts := _NUMBERED.fullmatch(label))}
    families = defaultdict(set)
    for label in labels:
        families[fold(numbered[label]["name"] if label in numbered else label)].add(fold(label))
    related = [label for label in numbered if len(families[fold(numbered[label]["name"])]) > 1]
    if others := [label for label in related if numbered[label]["mark"] != "-"]:
        notes.append(
            f"{some(others)} are a class each. If they number the objects of one class, list the "
            "classes without numbers in data.classes."
        )
    if not (dashed := sorted(set(related) - set(others))):
        return {}
    # If no image shows two of a class, its only label is one such as person-1.
    merged = {
        label: parts["name"]
        for label, parts in numbered.items()
        if label in dashed or (parts["mark"] == "-" and int(parts["number"]) <= 1)
    }
    if not _numbers_count_objects(files, merged):
        classes = sorted({merged.get(label, label) for label in labels} - {"__ignore__"})
        listed = json.dumps(classes, ensure_ascii=False, separators=(",", ":"))
        option = shlex.quote(f"data.classes={listed}")
        raise Ambiguous(
            root,
            f"has labels such as {some(dashed, 3)}. If they number the objects of one class, "
            f"pass {option}. If each is a class, list them with their numbers instead.",
            len(files),
        )
    return merged


def _numbers_count_objects(files: Sequence[Collection[str]], merged: dict[str, str]) -> bool:
    """Whether the numbers start again in each file, which a class's, as in grade-2, does not."""
    numbers = defaultdict(set)
    for index, own in enumerate(files):
        for label in merged.keys() & set(own):
            numbers[index, fold(merged[label])].add(int(label.rpartition("-")[2]))
    return all(name not in _KINDS and counts_up([*seen]) for (_, name), seen in numbers.items())
