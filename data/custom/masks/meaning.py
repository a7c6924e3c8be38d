"""Works out what an export's mask files mean: their classes, and the legend that reads them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import parse_colour, parse_value
from leanseg.data.custom.classes.numbering import Numbering, is_background, is_void
from leanseg.data.custom.classes.table import DECIDES, OTHER, Table, class_rows
from leanseg.data.custom.masks import naming
from leanseg.data.custom.masks.census import MOST_CODES, Census, MaskSet, shared_palette
from leanseg.data.custom.masks.legend import GREY, WHITE, Legend, distances, pack, unpack
from leanseg.data.custom.masks.view import black_is_foreground, choose_view
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import NOISE
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE, MAX_CLASSES, Colour
from leanseg.errors import UserError

LEAST_PATCH = 16  # flat pixels that make a class, in masks with noise
MOST_IN_MASK = 100  # classes: even ADE20K's pictures show far fewer
_OTHER = 2**36  # stands for every other code


class Meaning(NamedTuple):
    """The classes of a set of masks, and how to read them."""

    legend: Legend
    classes: tuple[str, ...] = ()
    colours: tuple[Colour, ...] = ()
    ignored: Collection[str] = ()  # the folded names of the classes that are left out
    notes: Sequence[str] = ()
    doubts: Sequence[Problem] = ()


def interpret(census: Sequence[Census], table: Table | None, options: Options) -> Meaning:
    """Decides what is read from each pixel, which codes are ignored, and the others' classes."""
    lossless = [one for one in census if not one.lossy]
    black_and_white = {colour for one in lossless for colour in one.colours} <= {0, WHITE}
    if 2 * len(lossless) > len(census) and not black_and_white:
        census = lossless  # or the noise of a few JPEGs would become classes
    masks = MaskSet(census, table, options)
    _number_planes(masks)
    view, exact = _exact_rows(table) if table and table.exact else (choose_view(masks), {})
    masks.count(view)
    ignored = _ignored_codes(masks)
    tagged = set() if exact else _no_data_codes(masks, ignored)
    no_data = _without_class(masks, tagged)
    soft, smoothed = _edges(masks)
    codes = masks.peaks(NOISE, LEAST_PATCH) if soft else sorted(masks.pixels)
    if soft and view != "colour":
        codes = [0 if code <= 16 else 255 if 239 <= code < 255 else code for code in codes]
    codes = [code for code in codes if code not in ignored and code not in no_data]
    if exact:
        masks.notes.append(f"{table and table.origin} gives each value its class. {DECIDES}")
    named = exact or _name(masks, codes, soft, smoothed)
    for code in sorted(tagged):
        entry = named.get(code) if table or code not in no_data else None
        ignored |= set() if entry else {code}
        fate = f'is the class "{entry.name}" (data.ignore leaves it out)' if entry else "is ignored"
        masks.notes.append(f"The masks' tags call {code} no data. It {fate}.")
    if soft and len(named) > 2:
        masks.notes.append("Masks have noise or soft edges: blends between classes are ignored.")

    numbering = Numbering(options, table)
    ids = {
        code: numbering.add(entry.name, entry.colour, code in ignored) if entry else IGNORE
        for code, entry in named.items()
    } | dict.fromkeys(ignored, IGNORE)
    classes, colours = numbering.finish(table.origin if table else census[0].path)
    if void := next(filter(is_void, classes), None):
        masks.notes.append(f'"{void}" is trained as a class. data.ignore={void} leaves it out.')
    binary = masks.options.mask_values == "binary" and not soft and not exact
    rest = ids[list(named)[1]] if binary else ids.pop(_OTHER, -1)
    advice = _advice(masks, set(codes) - named.keys(), classes[0])
    legend = Legend(view, ids, _tolerance(masks, named, soft), soft, rest, advice)
    _doubt_idle_keys(masks, {*masks.pixels, *named}, numbering.ids)
    if view != "colour" and masks.is_guessed:
        naming.doubt_values(masks, {code: named[code] for code in named.keys() - ignored})
    left_out = [name for name, label in numbering.ids.items() if label == IGNORE]
    return Meaning(legend, classes, colours, left_out, masks.notes, masks.doubts)


def on_or_off(census: Sequence[Census], options: Options, any_value: bool) -> Legend | None:
    """A legend that reads what a mask marks as 1, and the rest as 0. None if the masks hold more.

    With `any_value`, each file may mark with a value or colour of its own.
    """
    ignore = [one for one in options.ignore if parse_value(one) is not None or parse_colour(one)]
    options = replace(options, ignore=ignore, first_value=None, unlabelled="background")
    marks = [
        {code for code in one.codes if code > 0} - {*map(parse_value, ignore)} for one in census
    ]
    plain = max(map(len, marks)) <= 1 if any_value else len(set().union(*marks)) <= 1
    if plain and options.mask_values == "auto" and not any(one.lossy for one in census):
        black_is_foreground(MaskSet(census, None, options))  # which stops if that is not clear
        options = replace(options, mask_values="binary")
    try:
        legend = interpret(census, None, options).legend
    except Ambiguous:
        return None
    two = set(legend.ids.values()) - {IGNORE} == {0, 1} and legend.ids.get(0) == 0
    return legend if two else None


def _number_planes(masks: MaskSet) -> None:
    """Changes the options so that the planes 1, 2, ... of one-hot masks get their classes."""
    census, table, options = masks.census, masks.table, masks.options
    first = max(census, key=lambda one: one.planes)
    has_rest, binary = any(0 in one.codes for one in census), options.mask_values == "binary"
    if first.planes and binary and not has_rest:
        message = "its planes mark every pixel, so they are classes. Leave out data.mask_values."
        raise Ambiguous(first.path, message)
    if not (planes := first.planes) or binary:
        return
    if odd := next((one for one in census if one.planes != planes and one.top), None):
        raise Ambiguous(
            first.path,
            f"has {planes} planes, but {odd.path.name} has {odd.planes or 1}. If each is an "
            "object, pass data.mask_values=binary. If each is a class, give every file all planes.",
        )
    masks.notes.append(f"Masks have {planes} planes, read as the values from 1. 0 is in no plane.")
    masks.options = replace(options, mask_values="indices")
    if table is None or table.exact or options.first_value is not None:
        return
    if len(class_rows(table)) == planes:
        unlabelled = "background" if options.unlabelled == "auto" else options.unlabelled
        masks.options = replace(masks.options, first_value=1, unlabelled=unlabelled)
    elif len(class_rows(table)) != planes + 1 or not has_rest:
        raise Ambiguous(
            table.origin,
            f"lists {len(table.entries)} classes for {planes} planes. If its first row is the "
            "first plane, pass data.first_value=1. If it is the rest, pass data.first_value=0.",
        )


def _exact_rows(table: Table) -> tuple[str, naming.Named]:
    """Reads the view and the codes of an exact table, as `Legend.sources` wrote them."""
    views: set[str] = set()
    named: naming.Named = {}
    for entry in table.entries:
        source = entry.source or ""
        value, colour = parse_value(re.sub("^gr[ae]y", "", source)), parse_colour(source)
        if source == OTHER:
            named[_OTHER] = entry
        elif value is not None:
            named[value] = entry
            views.add("grey" if source[0] == "g" else "stored")
        elif colour:
            named[pack(colour)] = entry
            views.add("colour")
        if len(views) > 1 or entry not in named.values():
            raise UserError(
                f'{table.origin}: "{source}" under in_export is repeated, or unlike the others. '
                "Give all rows a value such as 3, a colour such as #804080, or a level: grey 128."
            )
    return min(views, default="stored"), named


def _code_of(item: object, view: str) -> int | None:
    """The value or packed colour that an item of `data.ignore` stands for."""
    value, colour = parse_value(item), parse_colour(item)
    if view != "colour":
        return value
    if colour:
        return pack(colour)
    return value * GREY if value is not None and 0 <= value <= 255 else None


def _ignored_codes(masks: MaskSet) -> set[int]:
    """The codes that the user leaves out, and VOC's colour for "not labelled"."""
    table, options, by_colour = masks.table, masks.options, masks.view == "colour"
    codes = {code for item in options.ignore if (code := _code_of(item, masks.view)) is not None}
    void = pack(shared_palette(masks.census).get(IGNORE, (0, 0, 0)))
    may_lack_void = by_colour and void and table and table.has_colours and not table.exact
    if may_lack_void and masks.gap_to_table(void) > options.tolerance:
        codes.add(void)
        note = f"The palettes' entry 255 (#{void:06x}) is not in the table, so is ignored."
        masks.notes.append(note)
    if options.unlabelled == "ignore" and table is None and masks.holders(0):
        codes.add(0)
        masks.notes.append(f"{'Black' if by_colour else 'The value 0'} is not labelled.")
    return codes


def _no_data_codes(masks: MaskSet, ignored: set[int]) -> set[int]:
    """The codes that the files both hold and tag as no data."""
    tagged = {}
    for one in masks.census:
        code = one.no_data and one.no_data * (GREY if one.kind == "colour" else 1)
        if code is not None and code >= 0 and code in one.codes:
            tagged[one.path] = one.viewed(masks.view)[one.codes.index(code)]
    codes = set(tagged.values()) - ignored
    for code in codes - {0, *naming.WHITES}:  # which mean the same without a tag
        if others := [path for path in masks.holders(code) if tagged.get(path) != code]:
            fix = f"If it is, pass data.ignore={code}. If it is a class, give it another value."
            raise Ambiguous(others[0], f"holds {code}, which other masks tag as no data. {fix}")
    return codes


def _without_class(masks: MaskSet, tagged: set[int]) -> set[int]:
    """Picks the no-data codes that are no class. GIS tools also tag a background, or white."""
    if len(masks.pixels.keys() - tagged) < 2:
        return tagged - {0, 1, 255}
    if 0 in tagged and masks.table is None and masks.options.unlabelled == "auto":
        fault = "tags 0 as no data. If it is not labelled, pass data.unlabelled=ignore."
        raise Ambiguous(masks.holders(0)[0], f"{fault} If not, pass data.unlabelled=background.")
    return tagged - {0}


def _edges(masks: MaskSet) -> tuple[bool, bool]:
    """Says if the masks have noise or blended edges, and if they are black and white but for it."""
    pixels, table, options = masks.pixels, masks.table, masks.options
    smoothed, are_ids = False, options.mask_values == "indices"
    may_be_two = pixels[0] and pixels[255] and not (table and len(table.entries) > 2)
    if may_be_two and masks.view != "colour" and not are_ids:
        near_white = [count for code, count in pixels.items() if 255 - NOISE < code <= 255]
        between = sum(count for code, count in pixels.items() if NOISE <= code <= 255 - NOISE)
        least = min(set(pixels) - {0})
        noisy = len(near_white) > 3 and least < NOISE and between < sum(near_white)
        smoothed = noisy or (least == 254 and not (table and table.has_values))
    lossy = any(one.lossy for one in masks.census)
    soft = options.soft_edges or smoothed or (lossy and not are_ids)
    if lossy and soft and 0 < max(one.top for one in masks.census) < NOISE:
        fault = "holds small class ids in a JPEG, whose noise has changed them."
        fix = "Export the masks as PNG, or pass data.mask_values=indices to take them as they are."
        raise Ambiguous(masks.census[0].path, f"{fault} {fix}")
    return soft, smoothed


def _name(masks: MaskSet, codes: list[int], soft: bool, smoothed: bool) -> naming.Named:
    """Gives the codes their classes. Without a table, stops if they are too many for classes."""
    by_colour = masks.view == "colour"
    if smoothed or (soft and not by_colour and set(codes) <= {0, 255}):
        named = naming.two_classes(255, masks.table)  # thin lines leave no flat area to count
        note = "Masks are black and white with noise or soft edges: 128 and up is class 1."
        masks.notes.append(note)
    elif masks.options.mask_values == "binary":
        named = naming.two_classes(max(codes, default=0) or 255, masks.table)
        masks.notes.append("Masks have two classes: 0, and every other value.")
    elif by_colour:
        named = naming.name_colours(masks, codes, soft)
    else:
        named = naming.name_values(masks, codes)
    path, held = max(masks.files.items(), key=lambda item: len(item[1]))
    # The census keeps only a picture's commonest colours, and these may merge into few.
    is_picture = len(held) >= MOST_CODES and len(named) > 8 and not soft
    is_crowded = masks.is_guessed and (is_picture or len(held.keys() & named) > MOST_IN_MASK)
    if masks.table is None and (is_crowded or len(named) > MAX_CLASSES):
        what, view = ("colours", "colours") if by_colour else ("values", "indices")
        raise Ambiguous(
            path,
            f"the masks hold {len(masks.pixels):,} {what} or more, as pictures, instance ids and "
            "smoothed edges do. If these are not the masks, name those with data.masks. For "
            "objects against a background, pass data.mask_values=binary. For smoothed edges, pass "
            f"data.soft_edges=true. If they are classes ({MAX_CLASSES} at most), pass "
            f"data.mask_values={view}.",
        )
    return named


def _tolerance(masks: MaskSet, named: naming.Named, soft: bool) -> int:
    """How many levels a pixel may be from its class: none, if the classes lie close together."""
    if _OTHER in named or masks.view != "colour":
        return masks.options.tolerance * (soft and _OTHER not in named)
    codes = np.array(list(named))
    apart = soft or all((distances(codes, code, colours=True) <= 1).sum() == 1 for code in named)
    return masks.options.tolerance * (apart and any(max(unpack(code)) >= NOISE for code in named))


def _advice(masks: MaskSet, unknown: set[int], first_class: str) -> str:
    """What to tell the user about a value that has no class."""
    table = masks.table
    source = Path(table.origin).name if table else "the classes (data.classes)"
    advice = f"Correct the mask, add it to {source}, or list it in data.ignore."
    may_shift = masks.view != "colour" and masks.options.first_value is None
    is_one_short = table and not table.has_values and len(table.entries) in unknown
    if may_shift and is_one_short and not is_background(first_class):
        advice += " If the list leaves out a background of 0, every name is off by one: pass "
        advice += "data.first_value=1 data.unlabelled=background."
    return advice


def _doubt_idle_keys(masks: MaskSet, codes: set[int], names: Collection[str]) -> None:
    """Doubts the keys that these masks give nothing to act on."""
    if masks.options.first_value is not None and masks.table is None:
        masks.doubts.append(Problem.of_idle_key("first_value", "there is no class table"))
    for item in masks.options.ignore:
        is_held = _code_of(item, masks.view) in codes or fold(str(item)) in names
        if not is_held and parse_value(item) != IGNORE:  # many name 255 out of habit
            masks.doubts.append(Problem.of_idle_key("ignore", f"no mask is read as holding {item}"))
