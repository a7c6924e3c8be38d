"""Decides whether mask files are read by their stored values, their greys or their colours."""

from collections.abc import Sequence

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.masks.census import Census, MaskSet, shared_palette
from leanseg.data.custom.masks.legend import GREY, WHITE
from leanseg.data.io.masks import NOISE
from leanseg.data.source import IGNORE


def choose_view(masks: MaskSet) -> str:
    """Chooses what is read from a pixel: its "stored" value, its "grey" level or its "colour"."""
    table, chosen = masks.table, masks.options.mask_values
    coloured, indexed = masks.of_kind("colour"), masks.of_kind("palette")
    grey, binary = [one for one in masks.of_kind("grey") if one.top > 0], chosen == "binary"
    if chosen == "indices" and len(coloured) == len(masks.census):
        fault = "holds colours, not indices. Pass data.mask_values=colours."
        raise Ambiguous(coloured[0].path, fault)
    if chosen in ("colours", "indices"):
        return "colour" if chosen == "colours" else "stored"
    if coloured and len(coloured) >= len(grey):
        return "grey" if binary else "colour"
    if shuffled := _palettes_differ(indexed):
        note = "The masks' palettes differ from file to file, so their colours are read."
        masks.notes.append(note)
    shown = {colour for one in (*indexed, *grey) for colour in one.colours}
    all_grey = all(colour == (colour & 255) * GREY for colour in shown)
    if table and table.has_colours:
        if not binary and (shuffled or _shows_table(masks, shown, all_grey)):
            return "colour"
    elif not grey and black_is_foreground(masks):
        return "stored"
    if all_grey and _greys_renumbered(masks, {colour & 255 for colour in shown}, grey):
        return "grey"
    # A program may put the black background at any index of its palette.
    palette = shared_palette(indexed)
    blacks = {index for index, colour in palette.items() if not any(colour)} - {IGNORE}
    black = min(blacks, default=0) if 0 in palette else 0
    if shuffled or (black and (binary or (table is None and len(shown) == 2))):
        return "grey" if all_grey or binary else "colour"
    if black and table and (len(table.entries) == 1 or is_background(table.entries[0].name)):
        raise Ambiguous(
            indexed[0].path,
            f"has black as index {black}, but the classes start with the background. If the "
            "indices are the classes, pass data.mask_values=indices. If black is the background, "
            "pass data.mask_values=colours, with each class's colour in the table.",
        )
    return "stored"


def black_is_foreground(masks: MaskSet) -> bool:
    """Whether black is the foreground in masks of two colours that store it as 1. May stop."""
    # Optimisers put the background at any index, and tifffile marks booleans as white-is-zero.
    indexed = masks.of_kind("palette")
    entries = {entry for one in indexed for entry in zip(one.codes, one.colours, strict=True)}
    if sorted((index > 0, colour == 0) for index, colour in entries) != [(0, 0), (1, 1)]:
        return False
    suffixes = {one.path.suffix.lower() for one in indexed}
    tiff = suffixes <= {".tif", ".tiff"}
    black = sum(one.counts[-1] for one in indexed if not one.colours[-1])
    share = black / sum(sum(one.counts) for one in indexed)
    if tiff and share < 0.5:
        note = "Masks show black on white, and their stored values are read: black is 1."
        masks.notes.append(note)
        return True
    if share > (0.7 if tiff else 0.5) or ".gif" in suffixes or not masks.is_guessed:
        masks.notes.append("Masks store black as their second value, and are read as they show.")
        return False
    raise Ambiguous(
        indexed[0].path,
        f"shows {share:.0%} black, but black is not its value 0. If black is the foreground, pass "
        "data.mask_values=indices. If it is the background, pass data.mask_values=colours.",
    )


def _greys_renumbered(masks: MaskSet, levels: set[int], grey: Sequence[Census]) -> bool:
    """Whether a GIF writer or a PNG optimiser has turned grey levels into indices of its own."""
    if not (indexed := masks.of_kind("palette")) or len(levels) < 2:
        return False
    known = {entry.value for entry in masks.table.entries} if masks.table else set()
    # An optimiser converts only the files that become smaller.
    palette, plain = shared_palette(indexed), {code for one in grey for code in one.codes}
    mixed = not palette.keys() <= plain and any(c[0] in plain - {0} for c in palette.values())
    gifs = all(one.path.suffix.lower() == ".gif" for one in indexed)
    return levels <= {0, 255} or levels <= known or mixed or gifs


def _shows_table(masks: MaskSet, shown: set[int], all_grey: bool) -> bool:
    """Whether most colours in the masks are the table's."""
    gaps = {colour: masks.gap_to_table(colour) for colour in shown - {0}}
    tolerance = masks.options.tolerance
    # Small class ids look almost black, so they need an exact match. 255 may be their "ignore".
    white_is_class = len(masks.table_colours) == 2 and gaps.get(WHITE, 255) <= tolerance
    highest = max(gaps.keys() if white_is_class else gaps.keys() - {WHITE}, default=WHITE)
    if all_grey and highest <= NOISE * GREY and not any(one.lossy for one in masks.census):
        tolerance = 0
    return 2 * sum(gap <= tolerance for gap in gaps.values()) > len(gaps)


def _palettes_differ(indexed: Sequence[Census]) -> bool:
    """Whether an index has several colours, or a colour several indices."""
    if any(len(set(one.colours)) < len(one.colours) for one in indexed):
        return False  # one colour for two indices: then only the indices tell classes apart
    entries = {entry for one in indexed for entry in zip(one.codes, one.colours, strict=True)}
    return any(len(set(column)) < len(entries) for column in zip(*entries, strict=True))
