"""Gives each value, grey level or colour in the masks its class, from the table if there is one."""

import math
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import or_

import cv2
import numpy as np

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import Entry
from leanseg.data.custom.classes.numbering import check_columns, check_title, is_background, is_void
from leanseg.data.custom.classes.table import Table, class_rows
from leanseg.data.custom.masks.census import MaskSet, shared_palette
from leanseg.data.custom.masks.legend import distances, pack, packed, unpack
from leanseg.data.io.masks import MULTI_LABEL, NOISE, read_mask
from leanseg.errors import UserError
from leanseg.wording import counted, some

Named = dict[int, Entry | None]  # the class of each value or packed colour; None is ignored
WHITES = (255, 65535)


def two_classes(top: int, table: Table | None) -> Named:
    """Names 0 and `top` as the background and the foreground."""
    entries = class_rows(table)
    if table and len(entries) > 2:
        fault = f"{table.origin}: lists {len(entries)} classes, but the masks have two."
        raise UserError(f"{fault} Pass data.classes=[background,object], or data.classes=none.")
    if {entry.value for entry in entries} == {0, top}:  # the background may be the white one
        return {entry.value or 0: entry for entry in sorted(entries, key=lambda e: e.value or 0)}
    entries.sort(key=lambda e: (not is_background(e.name), e.value or 0, max(e.colour or (0,))))
    if not entries or (len(entries) == 1 and is_background(entries[0].name)):
        entries = [Entry("background"), Entry("foreground")]
    return {0: entries[0] if len(entries) == 2 else Entry("background"), top: entries[-1]}


def name_values(masks: MaskSet, values: list[int]) -> Named:
    """Names the values in masks of class ids or grey levels."""
    table, notes = masks.table, masks.notes
    listed = {entry.value for entry in table.entries} if table else set()
    if negative := [value for value in values if value < 0 and value not in listed]:
        notes.append(f"Negative values ({some(negative)}) mark no data, and are ignored.")
    values = [value for value in values if value >= 0]
    white = max(values, default=0)
    black_and_white = white in WHITES and set(values) <= {0, white}
    if black_and_white and white not in listed and masks.options.mask_values != "indices":
        notes.append(f"Masks have two classes: 0 is the background and {white} the foreground.")
        return two_classes(white, table)
    named = _values_by_table(masks, values, table) if table else _values_alone(masks, values)
    if white in WHITES and named.setdefault(white, None) is None:
        notes.append(f"The value {white} is ignored.")
    return named


def _values_alone(masks: MaskSet, values: list[int]) -> Named:
    """Names the values by their own numbers, where there is no class table."""
    # Among values that lie far apart, as 0, 85, 170 and 255 do, white is a class too.
    ids = [value for value in values if value not in WHITES]
    far_apart = max(ids, default=0) >= 50 and all(b - a >= 10 for a, b in pairwise(values))
    are_levels = far_apart and masks.options.mask_values != "indices"
    values = values if are_levels else ids
    run = next((n for n, (a, b) in enumerate(pairwise(values), 1) if b - a > 1), len(values))
    if masks.is_guessed and len(masks.files) >= 4 and run >= max(2, len(values) - 2):
        # A value far above a run of ids, in one file only, is left for the check to report.
        values = [v for v in values if v <= 2 * values[run - 1] + 20 or len(masks.holders(v)) != 1]
    if len(values) > 2 and values[0] == 0 and values[-1] < 32 and math.gcd(*values) == 1:
        values = list(range(values[-1] + 1))  # so that predictions use the masks' own ids
    if values == [0, 1]:
        masks.notes.append("Masks have two classes: 0 is the background and 1 the foreground.")
        return two_classes(1, None)
    masks.notes.append(
        f"No class table was found, so the {'grey levels' if are_levels else 'mask values'} name "
        "the classes (data.classes gives names, and data.ignore leaves values out)."
    )
    shown = shared_palette(masks.census) if masks.view == "stored" else {}
    return {value: Entry(str(value), colour=shown.get(value)) for value in values}


def _values_by_table(masks: MaskSet, values: list[int], table: Table) -> Named:
    """Names the values by the rows of a class table."""
    entries = list(table.entries)
    listed = list(range(len(entries)))
    if table.has_values:
        entries.sort(key=lambda entry: entry.value or 0)
        listed = [entry.value or 0 for entry in entries]
    elif entries[0].name == "__ignore__" and len(entries) > 1:  # LabelMe gives it the value −1
        entries, listed = entries[1:], listed[:-1]
    if len(entries) == len(table.entries):
        check_columns(replace(table, entries=tuple(entries)), listed, set(values) - {*WHITES})
    if masks.options.first_value is None:
        listed = _fit_to_masks(masks, values, table, listed, entries[0].name)
    else:
        listed = [value - listed[0] + masks.options.first_value for value in listed]
    named = _unlisted_zero(masks, table) if 0 in values and 0 not in listed else {}
    for value, entry in zip(listed, entries, strict=True):
        no_label = value < 0 or (value in WHITES and is_void(entry.name) and len(entries) > 2)
        named[value] = None if no_label else entry
    masks.notes.append(f"Masks hold class values, named by {table.origin}.")
    return named


def _fit_to_masks(
    masks: MaskSet, values: list[int], table: Table, listed: list[int], first: str
) -> list[int]:
    """Works out each row's value in the masks: as `listed`, counted from 1, or a grey level."""
    count, top = len(listed), max(set(values).difference(WHITES), default=-1)
    from_zero = listed == list(range(count))
    # Grey levels are far apart. Class ids with one stray value are not.
    if from_zero and len(values) == count < top and all(np.diff(values) >= 5):
        masks.notes.append(f"The grey levels {some(values)} are the table's classes, in order.")
        return values
    if not table.has_values and top == count and masks.is_usual(count):
        if 0 not in values or count == 1:
            masks.notes.append("The listed classes count from 1, as the masks do.")
            return list(range(1, count + 1))
        if not is_background(first):
            raise Ambiguous(
                table.origin,
                f"lists {count} classes, but the masks hold 0 to {count}. If 0 is a background "
                "that it leaves out, pass data.first_value=1 data.unlabelled=background. "
                f"If {count} is not labelled, pass data.ignore={count}.",
            )
    elif from_zero and is_void(first) and count < 255 and masks.is_usual(255):
        raise Ambiguous(
            table.origin,
            f'gives "{first}" the value 0, but the masks also use 255, so they may count from the '
            "second row, as COCO-Stuff's do. If so, pass data.first_value=-1. "
            "If not, pass data.first_value=0.",
        )
    else:
        masks.notes += check_title(table, [v for v in masks.pixels if v >= 0 and v not in WHITES])
    return listed


def _unlisted_zero(masks: MaskSet, table: Table) -> Named:
    """Decides on a 0 that the table lacks: "background" to some, "not labelled" to others."""
    choice, what = masks.options.unlabelled, "black" if masks.view == "colour" else "the value 0"
    if choice == "auto" and not masks.is_usual(0):
        return {}
    if choice == "auto" and len(table.entries) > 1:
        last = max(entry.value or 0 for entry in table.entries)
        shifted = masks.view != "colour" and last == len(table.entries) and not masks.holders(last)
        hint = f" No mask holds {last}: if the first row is 0, pass data.first_value=0."
        raise Ambiguous(
            table.origin,
            f"does not list {what}, which the masks use. Make it a class with data.unlabelled="
            f"background, or leave it out with data.unlabelled=ignore.{hint if shifted else ''}",
        )
    fate = "ignored" if choice == "ignore" else "the background"
    masks.notes.append(f"Not in the table: {what}, which is {fate}.")
    return {0: None if choice == "ignore" else Entry("background", colour=(0, 0, 0))}


def doubt_values(masks: MaskSet, named: Named) -> None:
    """Doubts an ignored value that may be a class, and two grey levels that may be one class."""
    pixels, table = masks.pixels, masks.table

    def doubt(value: int, message: str) -> None:
        masks.doubts.append(Problem(str(masks.holders(value)[0]), message, confirm="classes"))

    ids = sorted(value for value, entry in named.items() if entry and value and pixels[value])
    are_few = len(ids) <= 8 and max(ids, default=0) >= max(32, 8 * len(ids))
    are_sparse = max(ids, default=0) >= 20 and np.median(np.diff([0, *ids])) >= 10
    are_levels = not table and (are_few or are_sparse)
    white, marked = max(pixels, default=0), sum(pixels[value] for value in ids)
    each = "pass data.mask_values=colours" if white <= 255 else "edit classes.csv"
    if len(pixels) == 2 and (low := min(pixels)) < 0 and not named.get(low):
        fix = f'If it is the background, add the row "{low},background" to classes.csv.'
        doubt(low, f"{low} is taken for not labelled, which leaves one class. {fix}")
    is_listed = table and any(entry.value == white for entry in table.entries)
    is_guessed = white in WHITES and white in named and not (is_listed or named[white])
    if is_guessed and 50 * pixels[white] > marked:
        holders = [set(masks.files[path]) for path in masks.holders(white)]
        plain, among = holders.count({0, white}), sum(not own.isdisjoint(ids) for own in holders)
        if are_levels or 100 * marked < min(pixels[white], pixels[0]) or plain >= max(1, 2 * among):
            greys = f" If each grey is a class, {each}." * (not table)
            share, others = pixels[white] / pixels.total(), some([0] * (0 in pixels) + ids)
            return doubt(
                white,
                f"{white} is taken for not labelled, but it has {share:.1%} of the pixels, and may "
                f"be a class beside {others}.{greys} If all but 0 are the foreground, pass "
                f"data.mask_values=binary. If {white} is not labelled, pass data.ignore={white}.",
            )
    for low, high in pairwise(ids) if are_levels else ():
        if high - low <= 2 and set(masks.holders(low)).isdisjoint(masks.holders(high)):
            fault = f"holds {high} where other masks hold {low}, and each is read as a class."
            doubt(high, f"{fault} If they are one grey, {each}.")


def name_colours(masks: MaskSet, codes: list[int], soft: bool) -> Named:
    """Names the packed colours in colour masks. `soft` says that their edges are blends."""
    table, tolerance = masks.table, masks.options.tolerance
    if table and table.has_colours:
        return _colours_by_table(masks, codes, table, max(NOISE * soft, tolerance))
    if masks.is_guessed:
        _refuse_overlapping_channels(masks, codes)
    if not soft and max((max(unpack(code)) for code in codes), default=0) >= NOISE:
        peaks = sorted(set(masks.peaks(tolerance)) & set(codes))
        if merged := len(codes) - len(peaks):
            near = f"{counted(merged, 'colour')} within {tolerance} levels of a commoner one"
            masks.notes.append(f"{near} took its class (data.tolerance=0 keeps them apart).")
        codes = peaks
    if table is None:
        note = "No class table was found, so the masks' colours name the classes"
        masks.notes.append(f"{note} (data.classes gives names).")
        return {code: Entry(f"#{code:06x}", colour=unpack(code)) for code in codes}
    if len(class_rows(table)) <= 2 and len(codes) == 2 and max(unpack(codes[0])) <= tolerance:
        masks.notes.append(f"Masks have two classes: black, and #{codes[1]:06x}.")
        return two_classes(codes[1], table)
    fault = f"has no colours, but the masks do: {some(f'#{code:06x}' for code in codes)}."
    raise Ambiguous(table.origin, f"{fault} Add r, g and b columns, or pass data.classes=none.")


def _colours_by_table(masks: MaskSet, codes: list[int], table: Table, reach: int) -> Named:
    """Names the colours by a class table. A mask's colour may be `reach` levels off."""
    named: Named = {}
    for entry in sorted(table.entries, key=lambda entry: entry.value or 0):
        other = entry.colour and named.setdefault(pack(entry.colour), entry)
        if entry.colour and other and other.name != entry.name and pack(entry.colour) in codes:
            fault = f'gives "{other.name}" and "{entry.name}" the same colour {entry.colour}.'
            raise Ambiguous(table.origin, f"{fault} Keep one, or name another in data.classes.")
    listed, pixels = np.array(list(named)), masks.pixels
    gaps = {code: distances(listed, code, colours=True).min() for code in codes[:5000]}
    far = [code for code, gap in gaps.items() if code and gap > reach]
    if 2 * sum(pixels[code] for code in far) > sum(pixels[code] for code in gaps if code):
        fault = f"its colours are not the masks', which are {some(map(unpack, far))}."
        fix = "Correct them, name another table with data.classes, or pass data.classes=none."
        raise Ambiguous(table.origin, f"{fault} {fix}")
    if gaps.get(0, 0) > reach:
        named = _unlisted_zero(masks, table) | named
    masks.notes.append(f"Masks hold colours, named by {table.origin}.")
    return named


def _refuse_overlapping_channels(masks: MaskSet, codes: list[int]) -> None:
    """Stops if each channel is on or off, and two that are on together continue on their own."""
    levels = {level for code in codes for level in unpack(code)}
    mixed = [code for code in codes if sum(map(bool, unpack(code))) > 1]
    for code in mixed if levels in ({0, 1}, {0, 255}) and 0 in codes else ():
        path = max(masks.holders(code), key=lambda path: len(masks.files[path]))
        if (values := read_mask(path, longest=2048).values).ndim == 3:
            shown = packed(values)
            beside = cv2.dilate(np.uint8(1) * (shown == code), np.ones((3, 3), np.uint8))
            parts = set(np.unique(shown[beside > 0]).tolist()) - {0, code}
            if 1 in levels or (len(parts) > 1 and reduce(or_, parts) == code):
                choice = "If each mixed colour is a class, pass data.mask_values=colours."
                raise Ambiguous(path, f"{MULTI_LABEL} {choice}")
