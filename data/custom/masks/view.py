"""Decides whether mask files are read by their stored values, their greys or their colours."""

from collections.abc import Sequence

import numpy as np

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.masks.census import Census, shown_colours
from leanseg.data.custom.masks.declared import black_is_foreground
from leanseg.data.custom.masks.legend import GREY, distances, pack, unpack
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import NOISE
from leanseg.data.source import IGNORE, Colour

WHITE = 255 * GREY
_Masks = Sequence[Census]


def choose_view(census: _Masks, table: Table | None, options: Options, notes: list[str]) -> str:
    """Chooses what is read from each pixel: see `Legend.view`."""
    coloured = sum(one.kind == "colour" for one in census)
    indexed = [one for one in census if one.kind == "palette"]
    grey = [one for one in census if one.kind == "grey" and one.top > 0]
    if options.mask_values == "colours":
        return "colour"
    if options.mask_values == "indices":
        if coloured == len(census):
            message = "holds colours, not indices. Pass data.mask_values=colours."
            raise Ambiguous(census[0].path, message, len(census))
        return "stored"
    binary = options.mask_values == "binary"
    if coloured and coloured >= len(grey):
        return "grey" if binary else "colour"
    if shuffled := _palettes_differ(indexed):
        notes.append("The masks' palettes differ from file to file, so their colours are read.")
    shown = shown_colours([*indexed, *grey])
    all_grey = all(colour == (colour & 255) * GREY for colour in shown)
    if table and table.has_colours:
        may_be_ids = all_grey and not any(one.lossy for one in census)
        if not binary and (shuffled or _shows_table(shown, table, options.tolerance, may_be_ids)):
            return "colour"
    elif not grey and black_is_foreground(indexed, options, notes):
        return "stored"
    black = _misplaced_black(indexed)
    if all_grey and _greys_renumbered(indexed, grey, table):
        return "grey"
    if shuffled or (black and (binary or (table is None and len(shown) == 2))):
        return "grey" if all_grey or binary else "colour"
    if black and table and (len(table.entries) == 1 or is_background(table.entries[0].name)):
        raise Ambiguous(
            indexed[0].path,
            f"has black as index {black} of its palette, where the classes start with the "
            "background. If the indices are the classes, pass data.mask_values=indices. If black "
            "is the background, pass data.mask_values=colours, with each class's colour in the "
            "table.",
            len(census),
        )
    return "stored"


def _greys_renumbered(indexed: _Masks, grey: _Masks, table: Table | None) -> bool:
    """Whether a GIF writer or a PNG optimiser has turned grey levels into indices of its own."""
    levels = {colour & 255 for colour in shown_colours([*indexed, *grey])}
    if not indexed or len(levels) < 2:
        return False
    known = {entry.value for entry in table.entries} if table else set()
    # An optimiser converts only the files that become smaller.
    palette, plain = shared_palette(indexed), {code for one in grey for code in one.codes}
    mixed = not palette.keys() <= plain and any(c[0] in plain - {0} for c in palette.values())
    gifs = all(one.path.suffix.lower() == ".gif" for one in indexed)
    return levels <= {0, 255} or levels <= known or mixed or gifs


def _misplaced_black(indexed: _Masks) -> int | None:
    """Black's index, if 0 is another colour: a program may put the background anywhere."""
    palette = shared_palette(indexed)
    blacks = {index for index, colour in palette.items() if not any(colour)} - {IGNORE}
    return min(blacks, default=None) if 0 in palette.keys() - blacks else None


def _shows_table(shown: set[int], table: Table, tolerance: int, may_be_ids: bool) -> bool:
    """Whether most colours in the masks are the table's."""
    listed = np.array([pack(entry.colour) for entry in table.entries if entry.colour])
    gaps = {colour: distances(listed, colour, colours=True).min() for colour in shown - {0}}
    # Small class ids look almost black, so they need an exact match. 255 may be their "ignore".
    is_class = len(listed) == 2 and gaps.get(WHITE, 255) <= tolerance
    others = gaps.keys() if is_class else gaps.keys() - {WHITE}
    if may_be_ids and others and max(others) <= NOISE * GREY:
        tolerance = 0
    return 2 * sum(gap <= tolerance for gap in gaps.values()) > len(gaps)


def _palettes_differ(census: _Masks) -> bool:
    """Whether an index has several colours, or a colour several indices."""
    if any(len(set(one.colours)) < len(one.colours) for one in census):
        return False  # one colour for two indices: then only the indices tell classes apart
    entries = {entry for one in census for entry in zip(one.codes, one.colours, strict=True)}
    return any(len(set(column)) < len(entries) for column in zip(*entries, strict=True))


def shared_palette(census: _Masks) -> dict[int, Colour]:
    return {
        index: unpack(colour)
        for one in census
        if one.kind == "palette"
        for index, colour in zip(one.codes, one.colours, strict=True)
    }
