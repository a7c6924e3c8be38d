"""Names the colours in colour masks."""

from functools import reduce
from operator import or_
from pathlib import Path

import cv2
import numpy as np

from leanseg.data.check.problems import counted, some
from leanseg.data.custom.classes.entry import Entry
from leanseg.data.custom.classes.table import Table, class_rows
from leanseg.data.custom.masks.census import Seen
from leanseg.data.custom.masks.legend import distances, pack, packed, unpack
from leanseg.data.custom.masks.values import Named, two_classes, unlisted_zero
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import MULTI_LABEL, NOISE, read_mask


def name_colours(
    seen: Seen,
    codes: list[int],
    table: Table | None,
    options: Options,
    soft: bool,
    notes: list[str],
) -> Named:
    """Gives each of the masks' packed colours, `codes`, its class."""
    if table and table.has_colours:
        return _from_table(seen, codes, table, options, soft, notes)
    if options.mask_values == "auto" and (path := _overlapping_channels(seen, codes)):
        choice = "If each mixed colour is a class of its own, pass data.mask_values=colours."
        raise seen.ambiguous(path, f"{MULTI_LABEL} {choice}")
    if not soft and max((max(unpack(code)) for code in codes), default=0) >= NOISE:
        peaks = sorted(set(seen.peaks(options.tolerance)) & set(codes))
        if merged := len(codes) - len(peaks):
            notes.append(
                f"{counted(merged, 'colour')} within {options.tolerance} levels of a commoner "
                "one took its class (data.tolerance=0 keeps them apart)."
            )
        codes = peaks
    if table is None:
        notes.append(
            "No class table was found, so the masks' colours name the classes "
            "(data.classes gives names)."
        )
        return {code: Entry(f"#{code:06x}", colour=unpack(code)) for code in codes}

    entries = class_rows(table)
    if len(entries) <= 2 and len(codes) == 2 and max(unpack(codes[0])) <= options.tolerance:
        notes.append(f"Masks have two classes: black, and #{codes[1]:06x}.")
        return two_classes(codes[1], table)
    raise seen.ambiguous(
        table.origin,
        f"has no colours, but the masks do: {some(f'#{code:06x}' for code in codes)}. Add r, g "
        "and b columns, or pass data.classes=none to name the classes by their colours.",
    )


def _from_table(
    seen: Seen, codes: list[int], table: Table, options: Options, soft: bool, notes: list[str]
) -> Named:
    named: Named = {}
    for entry in sorted(table.entries, key=lambda entry: entry.value or 0):
        if entry.colour is None:
            continue
        other = named.setdefault(pack(entry.colour), entry)
        if other and other.name != entry.name and pack(entry.colour) in codes:
            raise seen.ambiguous(
                table.origin,
                f'gives "{other.name}" and "{entry.name}" the same colour {entry.colour}. '
                "Keep one, or name another table with data.classes.",
            )
    listed = np.array(list(named))
    gaps = {code: distances(listed, code, colours=True).min() for code in codes[:5000]}
    far = [
        code for code, gap in gaps.items() if code and gap > max(NOISE * soft, options.tolerance)
    ]
    pixels = seen.pixels()
    if 2 * sum(pixels[code] for code in far) > sum(pixels[code] for code in gaps if code):
        raise seen.ambiguous(
            table.origin,
            f"its colours are not the masks', which are {some(map(unpack, far))}. Correct them, "
            "name another table with data.classes, or pass data.classes=none.",
        )
    if gaps.get(0, 0) > (NOISE if soft else options.tolerance):
        named = unlisted_zero(seen, table, options, notes) | named
    notes.append(f"Masks hold colours, named by {table.origin}.")
    return named


def _overlapping_channels(seen: Seen, codes: list[int]) -> Path | None:
    """A mask whose channels are on or off, and where two that are on continue on their own."""
    levels = {level for code in codes for level in unpack(code)}
    mixed = [code for code in codes if sum(map(bool, unpack(code))) > 1]
    for code in mixed if levels in ({0, 1}, {0, 255}) else ():
        path = max(seen.holders(code), key=lambda path: len(seen.files[path]))
        if (values := read_mask(path, longest=2048).values).ndim == 3 and 0 in codes:
            shown = packed(values)
            beside = cv2.dilate(np.uint8(1) * (shown == code), np.ones((3, 3), np.uint8))
            parts = set(np.unique(shown[beside > 0]).tolist()) - {0, code}
            if 1 in levels or (len(parts) > 1 and reduce(or_, parts) == code):
                return path
    return None
