"""Names the values in masks of class ids or grey levels. None stands for "ignore"."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from leanseg.data.check.problems import Problem, some
from leanseg.data.custom.classes.entry import Entry
from leanseg.data.custom.classes.numbering import check_columns, check_title, is_background, is_void
from leanseg.data.custom.classes.table import Table, class_rows
from leanseg.data.custom.masks.census import Seen
from leanseg.data.custom.options import Options
from leanseg.data.source import Colour
from leanseg.errors import UserError

Named = dict[int, Entry | None]
WHITES = (255, 65535)


def name_values(
    seen: Seen,
    values: list[int],
    table: Table | None,
    options: Options,
    shown: dict[int, Colour],
    notes: list[str],
) -> Named:
    """Gives each of the masks' `values` its class. `shown` is their palette."""
    listed = {entry.value for entry in table.entries} if table else set()
    if negative := [value for value in values if value < 0 and value not in listed]:
        notes.append(f"Negative values ({some(negative)}) mark no data, and are ignored.")
    values = [value for value in values if value >= 0]
    white = max(values, default=0)
    black_and_white = white in WHITES and set(values) <= {0, white}
    if black_and_white and white not in listed and options.mask_values != "indices":
        notes.append(f"Masks have two classes: 0 is the background and {white} the foreground.")
        return two_classes(white, table)
    if table:
        named = _from_table(seen, values, table, options, notes)
    else:
        named = _from_masks(seen, values, options, shown, notes)
    if white in WHITES and white not in named:
        named[white] = None
    if white in WHITES and named[white] is None:
        notes.append(f"The value {white} is ignored.")
    return named


def two_classes(top: int, table: Table | None) -> Named:
    entries = class_rows(table)
    if table and len(entries) > 2:
        raise UserError(
            f"{table.origin}: lists {len(entries)} classes, but the masks have two. "
            "Name those with data.classes=[background,object], or pass data.classes=none."
        )
    if {entry.value for entry in entries} == {0, top}:  # the background may be the white one
        return {entry.value or 0: entry for entry in sorted(entries, key=lambda e: e.value or 0)}
    entries.sort(key=lambda e: (not is_background(e.name), e.value or 0, max(e.colour or (0,))))
    if not entries or (len(entries) == 1 and is_background(entries[0].name)):
        entries = [Entry("background"), Entry("foreground")]
    return {0: entries[0] if len(entries) == 2 else Entry("background"), top: entries[-1]}


def unlisted_zero(seen: Seen, table: Table, options: Options, notes: list[str]) -> Named:
    """Decides on a 0 that the table lacks: "background" to some, "not labelled" to others."""
    choice = options.unlabelled
    what = "black" if seen.view == "colour" else "the value 0"
    if choice == "auto" and not seen.is_usual(0):
        return {}
    if choice == "auto" and len(table.entries) > 1:
        last = max(entry.value or 0 for entry in table.entries)
        shifted = seen.view != "colour" and last == len(table.entries) and not seen.holders(last)
        hint = f" No mask holds {last}: if the first row is 0, pass data.first_value=0."
        raise seen.ambiguous(
            table.origin,
            f"does not list {what}, which the masks use. Make it a class with data.unlabelled="
            f"background, or leave it out with data.unlabelled=ignore.{hint if shifted else ''}",
        )
    ignore = choice == "ignore"
    notes.append(f"Not in the table: {what}, which is {'ignored' if ignore else 'the background'}.")
    return {0: None if ignore else Entry("background", colour=(0, 0, 0))}


def doubt_of_values(seen: Seen, named: Named, table: Table | None) -> Iterator[Problem]:
    """Doubts that white is "ignore", unless the other values are class ids that it lies among."""
    pixels = seen.pixels()
    ids = sorted(value for value, entry in named.items() if entry and value and pixels[value])
    are_few = len(ids) <= 8 and max(ids, default=0) >= max(32, 8 * len(ids))
    are_sparse = max(ids, default=0) >= 20 and np.median(np.diff([0, *ids])) >= 10
    are_levels = not table and (are_few or are_sparse)
    each = "pass data.mask_values=colours" if max(pixels, default=0) <= 255 else "edit classes.csv"
    if len(pixels) == 2 and min(pixels) < 0 and not named.get(min(pixels)):
        message = (
            f"{min(pixels)} is taken for not labelled, which leaves one class. If it is the "
            f'background, add the row "{min(pixels)},background" to classes.csv.'
        )
        yield Problem(str(seen.holders(min(pixels))[0]), message, confirm="classes")
    white, marked = max(pixels, default=0), sum(pixels[value] for value in ids)
    is_listed = table and any(entry.value == white for entry in table.entries)
    is_guessed = white in WHITES and not (is_listed or named.get(white, True))
    if is_guessed and 50 * pixels[white] > marked:
        holders = seen.holders(white)
        plain = sum(seen.files[path].keys() == {0, white} for path in holders)
        among = sum(not seen.files[path].keys().isdisjoint(ids) for path in holders)
        is_rest = 100 * marked < min(pixels[white], pixels[0]) or plain >= max(1, 2 * among)
        if are_levels or is_rest:
            greys = f" If each grey is a class, {each}." * (not table)
            share, others = pixels[white] / pixels.total(), some([0] * (0 in pixels) + ids)
            message = (
                f"{white} is taken for not labelled, but it has {share:.1%} of the pixels, and may "
                f"be a class beside {others}.{greys} If all but 0 are the foreground, pass "
                f"data.mask_values=binary. If {white} is not labelled, pass data.ignore={white}."
            )
            yield Problem(str(holders[0]), message, confirm="classes")
            return
    for low, high in pairwise(ids) if are_levels else ():
        if high - low <= 2 and set(seen.holders(low)).isdisjoint(seen.holders(high)):
            message = (
                f"holds {high} where other masks hold {low}, and each is read as a class. If they "
                f"are one grey, {each}."
            )
            yield Problem(str(seen.holders(high)[0]), message, confirm="classes")


def _grey_levels(values: list[int]) -> bool:
    """Whether values lie far apart, as 0, 85, 170 and 255 do. Then white is a class too."""
    below = [value for value in values if value not in WHITES]
    return max(below, default=0) >= 50 and all(b - a >= 10 for a, b in pairwise(values))


def _from_table(
    seen: Seen, values: list[int], table: Table, options: Options, notes: list[str]
) -> Named:
    entries = list(table.entries)
    listed = list(range(len(entries)))
    if table.has_values:
        entries.sort(key=lambda entry: entry.value or 0)
        listed = [entry.value or 0 for entry in entries]
    elif entries[0].name == "__ignore__" and len(entries) > 1:  # LabelMe gives it the value −1
        entries, listed = entries[1:], listed[:-1]
    if len(entries) == len(table.entries):
        used = [value for value in values if value not in WHITES]
        check_columns(replace(table, entries=tuple(entries)), listed, used, len(seen.files))
    if options.first_value is None:
        listed = _fit_to_masks(seen, values, table, listed, entries[0].name, notes)
    else:
        listed = [value - listed[0] + options.first_value for value in listed]
    named = unlisted_zero(seen, table, options, notes) if 0 in values and 0 not in listed else {}
    for value, entry in zip(listed, entries, strict=True):
        no_label = value < 0 or (value in WHITES and is_void(entry.name) and len(entries) > 2)
        named[value] = None if no_label else entry
    notes.append(f"Masks hold class values, named by {table.origin}.")
    return named


def _fit_to_masks(
    seen: Seen, values: list[int], table: Table, listed: list[int], first: str, notes: list[str]
) -> list[int]:
    """The mask value of each row: as `listed`, from 1, or a grey level. `first` names row 0."""
    count, top = len(listed), max(set(values).difference(WHITES), default=-1)
    from_zero = listed == list(range(count))
    # Grey levels are far apart. Class ids with one stray value are not.
    if from_zero and len(values) == count < top and all(np.diff(values) >= 5):
        notes.append(f"The grey levels {some(values)} are the table's classes, in order.")
        return values
    if not table.has_values and top == count and seen.is_usual(count):
        if 0 not in values or count == 1:
            notes.append("The listed classes count from 1, as the masks do.")
            return list(range(1, count + 1))
        if not is_background(first):
            raise seen.ambiguous(
                table.origin,
                f"lists {count} classes, but the masks hold 0 to {count}. If 0 is a background "
                "that it leaves out, pass data.first_value=1 data.unlabelled=background. "
                f"If {count} is not labelled, pass data.ignore={count}.",
            )
    elif from_zero and is_void(first) and count < 255 and seen.is_usual(255):
        raise seen.ambiguous(
            table.origin,
            f'gives "{first}" the value 0, but the masks also use 255, so they may count from the '
            "second row, as COCO-Stuff's do. If so, pass data.first_value=-1. "
            "If not, pass data.first_value=0.",
        )
    else:
        used = [value for value in seen.pixels() if value >= 0 and value not in WHITES]
        notes += check_title(table, used, len(seen.files))
    return listed


def _from_masks(
    seen: Seen, values: list[int], options: Options, shown: dict[int, Colour], notes: list[str]
) -> Named:
    levels = _grey_levels(values) and options.mask_values != "indices"
    if not levels:
        values = [value for value in values if value not in WHITES]
    if options.mask_values == "auto" and len(seen.files) >= 4:
        values = _without_strays(seen, values)
    if len(values) > 2 and values[0] == 0 and values[-1] < 32 and math.gcd(*values) == 1:
        values = list(range(values[-1] + 1))  # so that predictions use the masks' own ids
    if values == [0, 1]:
        notes.append("Masks have two classes: 0 is the background and 1 the foreground.")
        return two_classes(1, None)
    notes.append(
        f"No class table was found, so the {'grey levels' if levels else 'mask values'} name the "
        "classes (data.classes gives names, and data.ignore leaves values out)."
    )
    return {value: Entry(str(value), colour=shown.get(value)) for value in values}


def _without_strays(seen: Seen, values: list[int]) -> list[int]:
    """Drops a value that is in one file, far above a run of ids. The check will report it."""
    run = next((n for n, (a, b) in enumerate(pairwise(values), 1) if b - a > 1), len(values))
    if run < 2 or len(values) > run + 2:
        return values
    return [v for v in values if v <= 2 * values[run - 1] + 20 or len(seen.holders(v)) != 1]
