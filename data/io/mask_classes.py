"""Writes and reads the class names and colours that a mask of `leanseg predict` carries."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL.PngImagePlugin import PngImageFile

from leanseg.data.io.gdal import TIFF, first_bytes, gdal, open_map
from leanseg.data.io.images import reading
from leanseg.data.io.pictures import open_picture
from leanseg.data.io.predicted import signature_of
from leanseg.data.io.text import read_ends
from leanseg.data.io.tiffs import tiff_of
from leanseg.data.source import Colour

_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_MOST_COLOURS = 224  # a longer palette may end in white by its own design, as a grey ramp does


class MaskClasses(NamedTuple):
    """A model's class names and colours, by id. Either is empty if the file has lost it."""

    names: Sequence[str]
    colours: Sequence[Colour]


def png_palette(colours: Sequence[Colour]) -> bytes:
    """Pads the colours to a full palette, or Pillow would pack several pixels into a byte."""
    return bytes(level for colour in colours for level in colour).ljust(768, b"\xff")


def png_text(names: Sequence[str], colours: Sequence[Colour]) -> dict[str, str]:
    """A mask's PNG text. It repeats the colours, since an editor may change the palette."""
    return {"classes": json.dumps(list(names)), "colours": json.dumps(list(colours))}


def mask_classes(path: Path) -> MaskClasses | None:
    """Reads a mask's classes, if its text, palette or signature shows that it was predicted."""
    if path.suffix.lower() == ".npy":
        return None
    with reading(path):
        found, palette = _of_tiff(path) if first_bytes(path) in TIFF else _of_picture(path)
    if found.names or 2 <= len(found.colours) <= _MOST_COLOURS:
        return found
    # A new mask with neither names nor a palette holds Cityscapes' own values.
    signed = signature_of(path)
    return MaskClasses((), ()) if signed and signed.is_mask and (palette or signed.is_old) else None


def _of_picture(path: Path) -> tuple[MaskClasses, bool]:
    """The classes that the file records, and whether it has a palette."""
    with open_picture(path) as picture:
        levels = (picture.getpalette("RGB") or []) if picture.mode == "P" else []
        # Asking for the text decodes the pixels.
        if isinstance(picture, PngImageFile) and b"colours" in read_ends(path, 2**16, 2**16):
            names = _names(picture.text.get("classes", ""))
            with suppress(KeyError, TypeError, ValueError):
                colours = _colours(json.loads(picture.text["colours"]))
                if names and len(names) == len(colours):
                    return MaskClasses(names, colours), bool(levels)
    palette = _colours(zip(levels[::3], levels[1::3], levels[2::3], strict=True))
    return MaskClasses((), _unpadded(palette, _WHITE)), bool(palette)


def _of_tiff(path: Path) -> tuple[MaskClasses, bool]:
    """The classes that the file records, and whether it has a palette."""
    with gdal(), open_map(path, GEOREF_SOURCES="NONE") as file:
        is_indexed = tiff_of(path).colours == "PALETTE"
        palette = _colours(rgba[:3] for rgba in file.colormap(1).values()) if is_indexed else []
        names = _names(file.tags().get("classes", "")) if "CLASS_0" in file.tags(1) else []
    if names:
        return MaskClasses(names, palette[: len(names)]), bool(palette)
    colours = min(_unpadded(palette, _BLACK), _unpadded(palette, _WHITE), key=len)
    return MaskClasses((), colours), bool(palette)


def _unpadded(palette: list[Colour], padding: Colour) -> list[Colour]:
    """Strips a palette's padding. Empty unless it is full and shows 255 as white, as ours do."""
    if palette[255:] != [_WHITE]:
        return []
    return palette[: max((at + 1 for at in range(255) if palette[at] != padding), default=0)]


def _names(text: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(names := json.loads(text), list):
            return list(map(str, names))
    return []


def _colours(rows: Any) -> list[Colour]:
    return [(int(red), int(green), int(blue)) for red, green, blue in rows]
