"""Asks whether the way that an export was read is believable, and raises doubts if not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from leanseg.data.check import judge
from leanseg.data.check.problems import Problem
from leanseg.data.check.report import Report, rotation_warning
from leanseg.data.check.sample import Sample
from leanseg.data.check.tables import CLASS_COLUMNS
from leanseg.data.custom.classes.table import OTHER
from leanseg.data.custom.files.tree import MASK_SUFFIXES, Tree
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.tables import read_csv
from leanseg.data.io.text import read_ends
from leanseg.data.run_tables import Earlier
from leanseg.data.source import IGNORE
from leanseg.errors import UserError

MOST_BLENDED = 0.2  # of the pixels
_Checked = Sequence[tuple[Pair, Sample]]


def judged(tree: Tree, found: Found, report: Report, options: Options, earlier: Earlier) -> Report:
    """Adds the doubts to the report, and drops those that a table of the user's has settled."""
    pair_of = {str(pair.image.path): pair for pair in found.pairs}
    checked = [(pair_of[name], sample) for name, sample in report.samples()]
    problems = list(report.problems)
    if checked:
        problems += _doubts(str(tree.root), found, checked, options)
        problems += _idle_keys(found, checked, options)
        problems += () if options.rotate_masks else _unconfirmed_turns(checked)
    tables = (path for path in tree.read if path.suffix.lower() == ".csv")
    settled = {
        "pairs": options.pairs,
        "classes": any(problem.confirm for problem in problems)
        and any(read_csv(path, CLASS_COLUMNS[:2], tree.encoding) for path in tables),
    }
    left = []
    for problem in problems:
        is_settled = problem.confirm and (earlier.binding or settled[problem.confirm])
        # No table gives a key its effect. An earlier run's keys may be meant for its own data.
        if problem.confirm and problem.file.startswith("data.") and (is_settled or earlier.run):
            left.append(replace(problem, error=False, confirm=""))
        elif not is_settled:
            left.append(problem)
    return replace(report, problems=sorted(left, key=lambda p: (not p.error, bool(p.confirm))))


def _doubts(root: str, found: Found, checked: _Checked, options: Options) -> Iterator[Problem]:
    """Tests the loaded pairs for signs that the masks or the classes were misread."""
    by_image = {str(pair.image.path): sample for pair, sample in checked}
    masks = {str(pair.labels.file): sample for pair, sample in checked if _is_mask(pair)}
    merge = "To merge classes, give them one name in classes.csv."
    # Labels such as cell1 and cell2 may count objects too, unless a table has listed them.
    number = r"\d+|#[0-9a-f]{6}" if masks or options.classes else r"[^#]*\d"
    unnamed = {at: name for at, name in enumerate(found.classes) if re.fullmatch(number, name)}
    if masks and (why := judge.doubt_of_likeness(masks, unnamed)):
        fix = f"If the labels are elsewhere, name them with data.masks. {merge}"
        yield Problem(root, f"the masks resemble their images: {why}. {fix}", confirm="classes")
    elif options.mask_values == "auto" and (why := judge.doubt_of_classes(by_image, unnamed)):
        choice = "colours" if "#" in "".join(unnamed.values()) else "indices"
        fixes = "For objects against a background, pass data.mask_values=binary. "
        fixes += "For smoothed edges, pass data.soft_edges=true. " * ("smoothed" in why)
        fixes += f"If each is a class, pass data.mask_values={choice}. "
        yield Problem(root, f"{why}. {fixes * bool(masks)}{merge}", confirm="classes")
    if (share := _blended_share(checked)) > MOST_BLENDED and IGNORE not in found.ids.values():
        message = f"{share:.0%} of the masks' pixels are taken for blends of classes, and ignored."
        yield Problem(root, f"{message} Export the masks as PNG, unsmoothed.", confirm="classes")
    for problem in judge.sameness(by_image, root):
        yield replace(problem, error=False, confirm="") if options.masks else problem
    for problem in judge.fill_values(by_image):  # whoever lists pairs may never have seen this
        yield replace(problem, error=False, confirm="") if options.pairs else problem
    yield from judge.odd_masks(masks, found.classes) if masks else ()


def _blended_share(checked: _Checked) -> float:
    """The share of the pixels with data that are ignored in masks with noise or soft edges."""
    blended = sum(
        one.pixels[-1] - (one.height * one.width - one.known)
        for pair, one in checked
        if IGNORE in one.labels and getattr(getattr(pair.labels, "legend", None), "soft", False)
    )
    return blended / max(1, sum(one.known for _, one in checked))


def _idle_keys(found: Found, checked: _Checked, options: Options) -> Iterator[Problem]:
    """Doubts each key that the user gave, but that had nothing to act on."""
    files = {pair.labels.file for pair in found.pairs if pair.rows}
    suffixes = {file.suffix.lower() for file in files}
    has_vectors = bool(suffixes - {*MASK_SUFFIXES, ".txt", ".json"}) or any(
        b'"Feature' in read_ends(file, 2**16, 2**16) for file in files if options.label_field
    )
    has_masks = bool(suffixes & MASK_SUFFIXES)
    left_out = {text.rpartition(": ")[2] for text, label in found.ids.items() if label == IGNORE}
    of_masks = has_masks, "the labels are not mask images"
    needs = {  # the reader of masks knows more, and adds its own
        **dict.fromkeys(("mask_values", "soft_edges", "tolerance"), of_masks),
        "mask_suffix": (has_masks or has_vectors, of_masks[1]),
        "first_value": (has_masks or ".txt" in suffixes, "the labels have names, not values"),
        "label_field": (has_vectors, "there are no vector labels"),
        "ignore": (has_masks or bool(left_out - {OTHER}), "no label has that name"),
        "unlabelled": (
            options.unlabelled != "ignore" or bool(left_out & {OTHER, "0", "grey 0", "#000000"}),
            "0 has a class, or no mask holds it. data.ignore leaves a class or a value out",
        ),
        "no_data": (
            # It may also fill gaps in some bands of a deep image.
            any(s.known < s.height * s.width or (s.deep and s.bands > 1) for _, s in checked),
            "no pixel has that value",
        ),
    }
    for key, (is_met, why) in needs.items():
        if not is_met and getattr(options, key) not in (getattr(Options, key), []):
            yield Problem.of_idle_key(key, why)


def _unconfirmed_turns(checked: _Checked) -> Iterator[Problem]:
    """Warns of an EXIF quarter turn that the labels cannot confirm, since they record no size."""
    has_size: dict[object, bool] = {}  # one file speaks for those like it, since drawing is slow
    for pair, sample in checked:
        if sample.rotation > 4 and sample.height != sample.width and pair.rows:
            if (kind := (type(pair.labels), pair.labels.file.parent)) not in has_size:
                has_size[kind] = _is_mask(pair) or _has_size(pair)
            if not has_size[kind]:
                yield rotation_warning(str(pair.image.path), sample.rotation)


def _has_size(pair: Pair) -> bool:
    try:
        return pair.labels.draw(2, 3, pair.image.path).shape != (2, 3)
    except UserError:  # its shapes lie far outside so small a picture
        return False


def _is_mask(pair: Pair) -> bool:
    return bool(pair.rows) and pair.labels.file.suffix.lower() in MASK_SUFFIXES
