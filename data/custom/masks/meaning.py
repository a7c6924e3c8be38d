"""Gives each value or colour in the mask files its class, and says how far one may be off."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import parse_colour, parse_value
from leanseg.data.custom.classes.numbering import Numbering, is_background, is_void
from leanseg.data.custom.classes.table import DECIDES, OTHER, Table
from leanseg.data.custom.masks.census import MOST_CODES, Census, Seen, shown_colours
from leanseg.data.custom.masks.colours import name_colours
from leanseg.data.custom.masks.declared import black_is_foreground, for_planes, no_data_codes
from leanseg.data.custom.masks.legend import GREY, Legend, distances, pack, unpack
from leanseg.data.custom.masks.values import Named, doubt_of_values, name_values, two_classes
from leanseg.data.custom.masks.view import WHITE, choose_view, shared_palette
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import NOISE
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE, MAX_CLASSES, Colour
from leanseg.errors import UserError

LEAST_PATCH = 16  # flat pixels that make a class, in masks with noise
MOST_IN_MASK = 100  # classes: even ADE20K's pictures show far fewer
_OTHER = 2**36  # stands for every other code
_Masks = Sequence[Census]


@dataclass(frozen=True)
class Meaning:
    legend: Legend
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]
    notes: list[str]
    ignored: Collection[str] = ()  # the folded names of the classes that are left out
    doubts: Sequence[Problem] = ()


def map_values_to_classes(census: _Masks, table: Table | None, options: Options) -> Meaning:
    notes: list[str] = []
    census, lossy = _drop_odd_lossy_files(census)
    options = for_planes(census, table, options, notes)
    exact = _exact_rows(table) if table and table.exact else None
    view = exact[0] if exact else choose_view(census, table, options, notes)
    seen = Seen.of([one for one in census if view != "stored" or one.kind != "colour"], view)
    ignored = _ignored_codes(options, view)
    if view == "colour" and not exact and (void := _void_colour(census, table, options)):
        ignored.add(void)
        notes.append(f"The palettes' entry 255 (#{void:06x}) is not in the table, so is ignored.")
    smoothed = _smoothed(seen, table, options)
    soft = _has_soft_edges(census, lossy, smoothed, options)
    if options.unlabelled == "ignore" and table is None and seen.holders(0):
        ignored.add(0)
        notes.append(f"{'Black' if view == 'colour' else 'The value 0'} is not labelled.")
    tagged = set() if exact else no_data_codes(census, seen, ignored)
    no_data = _without_class(tagged, seen, table, options)
    codes = _class_codes(seen, soft, ignored | no_data)

    binary = options.mask_values == "binary"
    if exact:
        named = exact[1]
        notes.append(f"{table and table.origin} gives each value its class. {DECIDES}")
    elif smoothed or (soft and view != "colour" and set(codes) <= {0, 255}):
        named = two_classes(255, table)  # thin lines leave no flat area to count
        notes.append("Masks are black and white with noise or soft edges: 128 and up is class 1.")
    elif binary:
        named = two_classes(max(codes, default=0) or 255, table)
        notes.append("Masks have two classes: 0, and every other value.")
    elif view == "colour":
        named = name_colours(seen, codes, table, options, soft, notes)
    else:
        shown = shared_palette(census) if view == "stored" else {}
        named = name_values(seen, codes, table, options, shown, notes)
    if table is None:
        _refuse_crowded(seen, named, soft, options)
    for code in sorted(tagged):
        entry = named.get(code) if table or code not in no_data else None
        ignored |= set() if entry else {code}
        fate = f'is the class "{entry.name}" (data.ignore leaves it out)' if entry else "is ignored"
        notes.append(f"The masks' tags call {code} no data. It {fate}.")
    tolerance = _tolerance(named, view, soft, options)
    if soft and len(named) > 2:
        notes.append("Masks have noise or soft edges: blends between classes are ignored.")

    numbering = Numbering(options, table)
    ids = _class_ids(numbering, named, ignored, notes)
    classes, colours = numbering.finish(table.origin if table else census[0].path, len(census))
    rest = ids[list(named)[1]] if binary and not soft and not exact else ids.pop(_OTHER, -1)
    advice = _advice(set(codes) - named.keys(), view, classes[0], table, options)
    legend = Legend(view, ids, tolerance, soft, rest, advice)
    left_out = [name for name, label in numbering.ids.items() if label == IGNORE]
    doubts = list(_idle_keys(seen, {*seen.pixels(), *named}, numbering, table, options))
    if view != "colour" and options.mask_values == "auto":
        guessed = {code: entry for code, entry in named.items() if code not in ignored}
        doubts += doubt_of_values(seen, guessed, table)
    return Meaning(legend, classes, colours, notes, left_out, doubts)


def on_or_off(census: _Masks, options: Options, any_value: bool) -> Legend | None:
    """Reads what a mask marks as 1, and the rest as 0. None if the masks hold more than that.

    With `any_value`, each file may mark with a value or colour of its own.
    """
    ignore = [
        item for item in options.ignore if parse_value(item) is not None or parse_colour(item)
    ]
    options = replace(options, ignore=ignore, first_value=None, unlabelled="background")
    dropped = {0, *_ignored_codes(options, "stored")}
    marks = [{code for code in one.codes if code > 0} - dropped for one in census if not one.lossy]
    plain = max(map(len, marks), default=0) <= 1 if any_value else len(set().union(*marks)) <= 1
    if plain and options.mask_values == "auto" and not any(one.lossy for one in census):
        black_is_foreground([c for c in census if c.kind == "palette"], options, [])  # may stop
        options = replace(options, mask_values="binary")
    try:
        legend = map_values_to_classes(census, None, options).legend
    except Ambiguous:
        return None
    two = set(legend.ids.values()) - {IGNORE} == {0, 1} and legend.ids.get(0) == 0
    return legend if two else None


def _exact_rows(table: Table) -> tuple[str, Named]:
    """Reads the view and the codes of an exact table, as `Legend.sources` wrote them."""
    views: set[str] = set()
    named: Named = {}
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


def _without_class(tagged: set[int], seen: Seen, table: Table | None, options: Options) -> set[int]:
    """The tagged codes that are no class. GIS tools also tag a background, or a mask's white."""
    if len(seen.pixels().keys() - tagged) < 2:
        return tagged - {0, 1, 255}
    if 0 in tagged and table is None and options.unlabelled == "auto":
        raise seen.ambiguous(
            seen.holders(0)[0],
            "tags 0 as no data. If it is not labelled, pass data.unlabelled=ignore. If it is the "
            "background, pass data.unlabelled=background.",
        )
    return tagged - {0}


def _refuse_crowded(seen: Seen, named: Named, soft: bool, options: Options) -> None:
    """Stops at more codes than classes can be. The judge doubts a smaller crowd."""
    fullest = max(seen.files, key=lambda path: len(seen.files[path]))
    # The census keeps only a picture's commonest colours, and these may merge into few.
    is_picture = len(seen.files[fullest]) >= MOST_CODES and len(named) > 8 and not soft
    is_crowded = is_picture or len(seen.files[fullest].keys() & named.keys()) > MOST_IN_MASK
    if len(named) > MAX_CLASSES or (is_crowded and options.mask_values == "auto"):
        what, view = ("colours", "colours") if seen.view == "colour" else ("values", "indices")
        raise seen.ambiguous(
            fullest,
            f"the masks hold {len(seen.pixels()):,} {what} or more, as pictures, instance ids and "
            "smoothed edges do. If these are not the masks, name those with data.masks. For "
            "objects against a background, pass data.mask_values=binary. For smoothed edges, pass "
            f"data.soft_edges=true. If they are classes ({MAX_CLASSES} at most), pass "
            f"data.mask_values={view}.",
        )


def _idle_keys(
    seen: Seen, known: set[int], numbering: Numbering, table: Table | None, options: Options
) -> Iterator[Problem]:
    """Doubts the keys that these masks give nothing to act on."""
    if options.first_value is not None and table is None:
        yield Problem.of_idle_key("first_value", "there is no class table")
    for item in options.ignore:
        codes = _ignored_codes(replace(options, ignore=[item]), seen.view)
        # Many name 255 out of habit, and it means "ignore" anyway.
        if not (codes & known or fold(str(item)) in numbering.ids or parse_value(item) == IGNORE):
            yield Problem.of_idle_key("ignore", f"no mask is read as holding {item}")


def _drop_odd_lossy_files(census: _Masks) -> tuple[_Masks, bool]:
    """Leaves out a few JPEGs, lest their noise become classes. Says if lossy files remain."""
    exact = [one for one in census if not one.lossy]
    black_and_white = shown_colours(exact) <= {0, WHITE}
    lossy = 2 * len(exact) <= len(census) or (black_and_white and len(exact) < len(census))
    return census if lossy else exact, lossy


def _has_soft_edges(census: _Masks, lossy: bool, smoothed: bool, options: Options) -> bool:
    soft = options.soft_edges or smoothed or (lossy and options.mask_values != "indices")
    if lossy and soft and 0 < max(one.top for one in census) < NOISE:
        raise Ambiguous(
            census[0].path,
            "holds small class ids in a JPEG, whose noise has changed them. Export the masks "
            "as PNG, or pass data.mask_values=indices to take the values as they are.",
            len(census),
        )
    return soft


def _class_codes(seen: Seen, soft: bool, ignored: set[int]) -> list[int]:
    """The values or packed colours that stand for classes, and not for noise."""
    codes = seen.peaks(NOISE, LEAST_PATCH) if soft else sorted(seen.pixels())
    if soft and seen.view != "colour":
        codes = [0 if code <= 16 else 255 if 239 <= code < 255 else code for code in codes]
    return [code for code in codes if code not in ignored]


def _tolerance(named: Named, view: str, soft: bool, options: Options) -> int:
    """How many levels a pixel may be from its class: none, if the classes lie close together."""
    if _OTHER in named:
        return 0
    if view != "colour":
        return options.tolerance if soft else 0
    codes = np.array(list(named))
    apart = soft or all((distances(codes, code, colours=True) <= 1).sum() == 1 for code in named)
    return options.tolerance if apart and any(max(unpack(code)) >= NOISE for code in named) else 0


def _class_ids(
    numbering: Numbering, named: Named, ignored: set[int], notes: list[str]
) -> dict[int, int]:
    ids = {
        code: numbering.add(entry.name, entry.colour, code in ignored) if entry else IGNORE
        for code, entry in named.items()
    }
    ids |= dict.fromkeys(ignored, IGNORE)
    if void := next(filter(is_void, numbering.names), None):
        notes.append(f'"{void}" is trained as a class. data.ignore={void} leaves it out.')
    return ids


def _advice(unknown: set[int], view: str, first: str, table: Table | None, options: Options) -> str:
    """What to tell the user about a value that has no class. `first` names class 0."""
    source = Path(table.origin).name if table else "the classes (data.classes)"
    advice = f"Correct the mask, add it to {source}, or list it in data.ignore."
    by_row = table and view != "colour" and not table.has_values and options.first_value is None
    if table and by_row and len(table.entries) in unknown and not is_background(first):
        advice += (
            " If the list leaves out a background of 0, every name is off by one: pass "
            "data.first_value=1 data.unlabelled=background."
        )
    return advice


def _void_colour(census: _Masks, table: Table | None, options: Options) -> int | None:
    """The colour of a palette's 255, "not labelled" in VOC, if the table leaves it out."""
    code = pack(shared_palette(census).get(IGNORE, (0, 0, 0)))
    if not (code and table and table.has_colours):
        return None
    listed = np.array([pack(entry.colour) for entry in table.entries if entry.colour])
    return code if distances(listed, code, colours=True).min() > options.tolerance else None


def _smoothed(seen: Seen, table: Table | None, options: Options) -> bool:
    """Whether masks are black and white, apart from smoothed edges, noise, or 254 for 255."""
    if seen.view == "colour" or options.mask_values == "indices":
        return False
    pixels = seen.pixels()
    if not pixels[0] or not pixels[255] or (table and len(table.entries) > 2):
        return False
    near_white = [code for code in pixels if 255 - NOISE < code <= 255]
    between = sum(count for code, count in pixels.items() if NOISE <= code <= 255 - NOISE)
    noisy = len(near_white) > 3 and min(set(pixels) - {0}) < NOISE
    rounded = pixels[254] > 0 and min(set(pixels) - {0}) == 254 and not (table and table.has_values)
    return rounded or (noisy and between < sum(pixels[code] for code in near_white))


def _ignored_codes(options: Options, view: str) -> set[int]:
    codes = set()
    for item in options.ignore:
        value, colour = parse_value(item), parse_colour(item)
        if view != "colour" and value is not None:
            codes.add(value)
        elif view == "colour" and colour:
            codes.add(pack(colour))
        elif view == "colour" and value is not None and 0 <= value <= 255:
            codes.add(value * GREY)
    return codes
