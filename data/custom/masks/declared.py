"""What mask files declare beside their values: planes, a no-data tag, and which end is black."""

from collections.abc import Sequence
from dataclasses import replace

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.table import Table, class_rows
from leanseg.data.custom.masks.census import Census, Seen
from leanseg.data.custom.masks.legend import GREY
from leanseg.data.custom.options import Options


def for_planes(
    census: Sequence[Census], table: Table | None, options: Options, notes: list[str]
) -> Options:
    """The options under which plane 1, 2, ... gets its class."""
    first = max(census, key=lambda one: one.planes)
    binary = options.mask_values == "binary"
    if first.planes and binary and not any(0 in one.codes for one in census):
        message = "its planes mark every pixel, so they are classes. Leave out data.mask_values."
        raise Ambiguous(first.path, message, len(census))
    if not first.planes or binary:
        return options
    if odd := next((one for one in census if one.planes != first.planes and one.top), None):
        raise Ambiguous(
            first.path,
            f"has {first.planes} planes, but {odd.path.name} has {odd.planes or 1}. If each is an "
            "object, pass data.mask_values=binary. If each is a class, give every file all planes.",
            len(census),
        )
    notes.append(f"Masks have {first.planes} planes, read as the values from 1. 0 is in no plane.")
    options = replace(options, mask_values="indices")
    if table is None or table.exact or options.first_value is not None:
        return options
    if len(class_rows(table)) == first.planes:
        unlabelled = "background" if options.unlabelled == "auto" else options.unlabelled
        return replace(options, first_value=1, unlabelled=unlabelled)
    if len(class_rows(table)) != first.planes + 1 or not any(0 in one.codes for one in census):
        raise Ambiguous(
            table.origin,
            f"lists {len(table.entries)} classes for {first.planes} planes. If its first row is "
            "the first plane, pass data.first_value=1. If it is what no plane marks, pass "
            "data.first_value=0.",
            len(census),
        )
    return options


def no_data_codes(census: Sequence[Census], seen: Seen, ignored: set[int]) -> set[int]:
    """The codes, as `seen` has them, that the files' tags declare and that the files hold."""
    tagged = {}
    for one in census:
        code = one.no_data and one.no_data * (GREY if one.kind == "colour" else 1)
        if code is not None and code >= 0 and code in one.codes:
            tagged[one.path] = one.viewed(seen.view)[one.codes.index(code)]
    codes = set(tagged.values()) - ignored
    for code in codes - {0, 255, 65535}:  # which mean the same without a tag
        if others := [path for path in seen.holders(code) if tagged.get(path) != code]:
            raise seen.ambiguous(
                others[0],
                f"holds {code}, which other masks tag as no data. If it is, pass "
                f"data.ignore={code}. If it is a class here, give it another value.",
            )
    return codes


def black_is_foreground(indexed: Sequence[Census], options: Options, notes: list[str]) -> bool:
    """Decides on two colours whose second is black, so that each may be the background.

    Optimisers put the background at any index, and tifffile marks all booleans as white-is-zero.
    """
    entries = {entry for one in indexed for entry in zip(one.codes, one.colours, strict=True)}
    suffixes = {one.path.suffix.lower() for one in indexed}
    if sorted((index > 0, colour == 0) for index, colour in entries) != [(0, 0), (1, 1)]:
        return False
    tiff = suffixes <= {".tif", ".tiff"}
    pixels = Seen.of(indexed, "colour").pixels()
    black = pixels[0] / pixels.total()
    if tiff and black < 0.5:
        notes.append("Masks show black on white, and their stored values are read: black is 1.")
        return True
    if black > (0.7 if tiff else 0.5) or ".gif" in suffixes or options.mask_values == "binary":
        notes.append("Masks store black as their second value, and are read as they show.")
        return False
    raise Ambiguous(
        indexed[0].path,
        f"shows {black:.0%} black, but black is not its value 0. If black is the foreground, pass "
        "data.mask_values=indices. If it is the background, pass data.mask_values=colours.",
        len(indexed),
    )
