"""Decides how mask files are to be read: by value or by colour, or as just two classes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.cells import parse_colour, parse_value
from leanseg.data.custom.classes.entry import Entry
from leanseg.data.custom.classes.numbering import Numbering, is_background, is_void
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.masks.census import Census, Seen
from leanseg.data.custom.masks.colours import name_colours
from leanseg.data.custom.masks.legend import GREY, NOISE, Legend, distances, pack, unpack
from leanseg.data.custom.masks.values import name_values, two_classes
from leanseg.data.custom.options import Options
from leanseg.data.source import IGNORE, Colour

LEAST_PATCH = 16  # flat pixels that make a class, in masks with noise
_WHITE = 255 * GREY


@dataclass(frozen=True)
class Meaning:
    legend: Legend
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]
    notes: list[str]


def map_values_to_classes(
    census: Sequence[Census], table: Table | None, options: Options
) -> Meaning:
    notes: list[str] = []
    exact = [one for one in census if not one.lossy]
    black_and_white = all({*one.colours} <= {0, _WHITE} for one in exact)
    lossy = 2 * len(exact) <= len(census) or (black_and_white and len(exact) < len(census))
    if not lossy:  # the noise in the odd JPEG must not become classes
        census = exact
    view = _choose_view(census, table, options, notes)
    seen = Seen.of([one for one in census if view != "stored" or one.kind != "colour"], view)
    ignored = _ignored_codes(options, view)
    if view == "colour" and (border := _void_colour(census, table, options)) is not None:
        ignored.add(border)
        notes.append(f"The palettes' entry 255 (#{border:06x}) is not in the table, so is ignored.")
    smoothed = view != "colour" and options.mask_values != "indices" and _smoothed(seen, table)
    soft = options.soft_edges or smoothed or (lossy and options.mask_values != "indices")
    if lossy and soft and 0 < max(one.top for one in census) < NOISE:
        raise Ambiguous(
            census[0].path,
            "holds small class ids in a JPEG, whose noise has changed them. Export the masks "
            "as PNG, or pass data.mask_values=indices to take the values as they are.",
            len(census),
        )

    rest, tolerance = -1, options.tolerance if view == "colour" or soft else 0
    codes = seen.peaks(NOISE, LEAST_PATCH) if soft else sorted(seen.pixels())
    if soft and view != "colour":
        codes = [0 if code <= 16 else 255 if 239 <= code < 255 else code for code in codes]
    codes = [code for code in codes if code not in ignored]
    if soft and view != "colour" and (smoothed or set(codes) <= {0, 255}):
        named = two_classes(255, table)  # thin lines leave no flat area to count
        notes.append("Masks are black and white with noise or soft edges: 128 and up is class 1.")
    elif options.mask_values == "binary":
        top = max(codes, default=0) or 255
        named, rest = two_classes(top, table), -1 if soft else 1
        notes.append("Masks have two classes: 0, and every other value.")
    elif view == "colour":
        named = name_colours(seen, codes, table, options, soft, notes)
        tolerance = tolerance if soft or _spaced(named, view, 1) else 0
        tolerance = 0 if max(max(unpack(code)) for code in named) < NOISE else tolerance
    else:
        shown = _palette(census) if view == "stored" else {}
        named = name_values(seen, codes, table, options, shown, notes)
        if table and table.has_values and _spaced(named, view, 4 * options.tolerance):
            tolerance = options.tolerance  # grey levels, which tools round differently
    if soft and len(named) > 2:
        notes.append("Masks have noise or soft edges: blends between classes are ignored.")

    numbering = Numbering(options)
    ids = {
        code: numbering.add(entry.name, entry.colour, code in ignored) if entry else IGNORE
        for code, entry in named.items()
    }
    ids |= dict.fromkeys(ignored, IGNORE)
    classes, colours = numbering.finish(table.origin if table else census[0].path, len(census))
    if rest == 1:
        rest = ids[list(named)[1]]
    if len(classes) < sum(label != IGNORE for label in ids.values()):
        notes.append("Rows of the table that have the same name are one class.")
    if void := [name for name in classes if is_void(name)]:
        notes.append(f'"{void[0]}" is trained as a class. data.ignore={void[0]} leaves it out.')
    source = Path(table.origin).name if table else "the classes (data.classes)"
    advice = f"Correct the mask, add it to {source}, or list it in data.ignore."
    bare = table and view != "colour" and not table.has_values and options.first_value is None
    past_the_end = table and len(table.entries) in set(codes) - named.keys()
    if bare and past_the_end and not is_background(classes[0]):
        advice += (
            " If the list leaves out a background of 0, every name is off by one: pass "
            "data.first_value=1 data.unlabelled=background."
        )
    return Meaning(Legend(view, ids, tolerance, soft, rest, advice), classes, colours, notes)


def _choose_view(
    census: Sequence[Census], table: Table | None, options: Options, notes: list[str]
) -> str:
    coloured = [one for one in census if one.kind == "colour"]
    indexed = [one for one in census if one.kind == "palette"]
    grey = [one for one in census if one.kind == "grey" and one.top > 0]
    if options.mask_values == "colours":
        return "colour"
    if options.mask_values == "indices":
        if len(coloured) == len(census):
            message = "holds colours, not indices. Pass data.mask_values=colours."
            raise Ambiguous(census[0].path, message, len(census))
        return "stored"
    if coloured and len(coloured) >= len(grey):
        return "grey" if options.mask_values == "binary" else "colour"

    shown = {colour for one in (*indexed, *grey) for colour in one.colours}
    all_grey = all(colour == (colour & 255) * GREY for colour in shown)
    shuffled = _palettes_differ(indexed)
    if shuffled:
        notes.append("The masks' palettes differ from file to file, so their colours are read.")
    # A program that makes its own palette may put the black background anywhere in it.
    palette = _palette(indexed)
    blacks = {index for index, colour in palette.items() if not any(colour)} - {IGNORE}
    black_moved = bool(blacks) and 0 in palette.keys() - blacks
    if options.mask_values == "binary":
        return "grey" if shuffled or black_moved or (indexed and shown <= {0, _WHITE}) else "stored"
    if table and table.has_colours:
        lossy = any(one.lossy for one in census)
        if shuffled or _shows_table(shown, table, options.tolerance, all_grey and not lossy):
            return "colour"
    if shuffled:
        return "grey" if all_grey else "colour"
    if indexed and all_grey and len(shown) > 1:
        # GIF writers renumber grey levels, and the levels are what the user saved.
        levels = {colour & 255 for colour in shown}
        known = {entry.value for entry in table.entries} if table else set()
        # So do PNG optimisers, in just those files that it makes smaller.
        plain = {code for one in grey for code in one.codes}
        mixed = not palette.keys() <= plain and any(c[0] in plain - {0} for c in palette.values())
        if levels <= {0, 255} or levels <= known or mixed or all(_is_gif(one) for one in indexed):
            return "grey"
    if black_moved and table is None and len(shown) == 2:
        return "colour"
    if black_moved and table and (len(table.entries) == 1 or is_background(table.entries[0].name)):
        raise Ambiguous(
            indexed[0].path,
            f"has black as index {min(blacks)} of its palette, where the classes start with the "
            "background. If the indices are the classes, pass data.mask_values=indices. If black "
            "is the background, pass data.mask_values=colours, with each class's colour in the "
            "table.",
            len(census),
        )
    return "stored"


def _shows_table(shown: set[int], table: Table, tolerance: int, may_be_ids: bool) -> bool:
    """Whether most colours in the masks are the table's."""
    listed = np.array([pack(entry.colour) for entry in table.entries if entry.colour])
    gaps = {colour: distances(listed, colour, colours=True).min() for colour in shown - {0}}
    # Small ids are greys close to black, and must not be taken for it. 255 may be their "ignore".
    is_class = len(listed) == 2 and gaps.get(_WHITE, 255) <= tolerance
    others = gaps.keys() if is_class else gaps.keys() - {_WHITE}
    if may_be_ids and others and max(others) <= NOISE * GREY:
        tolerance = 0
    return 2 * sum(gap <= tolerance for gap in gaps.values()) > len(gaps)


def _void_colour(census: Sequence[Census], table: Table | None, options: Options) -> int | None:
    """VOC's masks show 255, "not labelled", in a colour that tables of the classes leave out."""
    colour = _palette(census).get(IGNORE)
    if not (colour and any(colour) and table and table.has_colours):
        return None
    listed = np.array([pack(entry.colour) for entry in table.entries if entry.colour])
    known = distances(listed, pack(colour), colours=True).min() <= options.tolerance
    return None if known else pack(colour)


def _is_gif(one: Census) -> bool:
    return one.path.suffix.lower() == ".gif"


def _palettes_differ(census: Sequence[Census]) -> bool:
    colours_of, indices_of = defaultdict(set), defaultdict(set)
    for one in census:
        if len(set(one.colours)) < len(one.colours):
            return False  # one colour for two indices: then only the indices tell classes apart
        for index, colour in zip(one.codes, one.colours, strict=True):
            colours_of[index].add(colour)
            indices_of[colour].add(index)
    return any(len(group) > 1 for group in (*colours_of.values(), *indices_of.values()))


def _palette(census: Sequence[Census]) -> dict[int, Colour]:
    return {
        index: unpack(colour)
        for one in census
        if one.kind == "palette"
        for index, colour in zip(one.codes, one.colours, strict=True)
    }


def _smoothed(seen: Seen, table: Table | None) -> bool:
    """Black and white with a thin ramp of greys between, a past JPEG's noise, or 254 for 255."""
    pixels = seen.pixels()
    if not pixels[0] or not pixels[255] or (table and len(table.entries) > 2):
        return False
    near_white = [code for code in pixels if 255 - NOISE < code <= 255]
    between = sum(count for code, count in pixels.items() if NOISE <= code <= 255 - NOISE)
    noisy = len(near_white) > 3 and min(set(pixels) - {0}) < NOISE
    rounded = pixels[254] > 0 and min(set(pixels) - {0}) == 254 and not (table and table.has_values)
    return rounded or (noisy and between < sum(pixels[code] for code in near_white))


def _spaced(named: dict[int, Entry | None], view: str, gap: int) -> bool:
    codes = np.array(list(named))
    return all((distances(codes, code, view == "colour") <= gap).sum() == 1 for code in named)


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
