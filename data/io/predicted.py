"""Recognises the files of `leanseg predict`, and the masks among them that somebody has corrected.

Each file is signed in its own metadata, which copies and many editors keep. A mask's signature
ends with the digest of its pixels, so saving it again in another way corrects nothing. A mask also
carries its model's class names and colours, so that it can be read back as a label.
"""

import hashlib
import json
import re
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import RawIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngImageFile

from leanseg.data.io.gdal import TIFF, first_bytes, gdal, open_map
from leanseg.data.io.images import reading
from leanseg.data.io.masks import MaskReader
from leanseg.data.io.pictures import open_picture
from leanseg.data.io.text import read_ends
from leanseg.data.io.tiffs import tiff_of
from leanseg.data.source import Colour
from leanseg.errors import UserError
from leanseg.outputs import TAIL

_WORDS = "leanseg predict"  # all that older releases signed with
SIGNATURE = f"{_WORDS} {'0' * 32}"  # a mask has its digest in place of the zeros
_SIGNED = re.compile(_WORDS.encode() + rb"(?: [0-9a-f]{32})?")
# In a TIFF's directory: the tag, its type and its length. The text itself may lie anywhere.
_SOFTWARE_ENTRIES = [struct.pack("<HHH", 305, 2, len(s) + 1) for s in (SIGNATURE, _WORDS)]
_ROWS = 256  # of a mask, that are read at a time
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_MOST_COLOURS = 224  # a longer palette may end in white by its own design, as a grey ramp does


class Signed(NamedTuple):
    """The signature that a file of `leanseg predict` carries."""

    text: str
    is_mask: bool  # and not an overlay or probabilities

    @property
    def is_old(self) -> bool:
        return self.text == _WORDS


class MaskClasses(NamedTuple):
    """A model's class names and colours, by id. Either is empty if the file has lost it."""

    names: Sequence[str]
    colours: Sequence[Colour]


def signature_of(path: Path) -> Signed | None:
    """Reads a file's signature, if it has one. It is quick enough to ask of every file."""
    try:
        if path.suffix.lower() == ".npy":
            found, is_mask = _SIGNED.search(read_ends(path, 0, TAIL)), False
        else:
            with open(path, "rb", buffering=0) as file:
                head = file.read(512)
                found, is_mask = _SIGNED.search(head), head.startswith(b"\x89PNG")
                if head.startswith(TIFF) and (found or _may_be_signed(file, head)):
                    tiff = tiff_of(path)
                    found, is_mask = _SIGNED.match(tiff.software), not tiff.is_float
    except (OSError, OverflowError, UserError):
        return None
    if not found:
        return None
    text = found[0].decode()
    return Signed(text, is_mask if text == _WORDS else text != SIGNATURE)


def is_predicted(path: Path) -> bool:
    """Whether `leanseg predict` wrote the file. It may have been edited since."""
    return signature_of(path) is not None


def is_corrected(path: Path) -> bool:
    """Whether a predicted mask is known to have changed. An older release's cannot tell."""
    with reading(path):
        signed = signature_of(path)
        return not signed or not (signed.is_old or stored_signature(path) == signed.text)


def mask_signature(shape: Sequence[int], rows: Iterable[NDArray[Any]]) -> str:
    """Computes the signature of a mask, whose rows come from the top, in any grouping."""
    state = hashlib.sha256(f"{shape[0]} {shape[1]}".encode())
    for part in rows:
        state.update(np.ascontiguousarray(part).data)
    return f"{_WORDS} {state.hexdigest()[:32]}"


def stored_signature(path: Path) -> str:
    """Computes the signature of the pixels that a file holds now."""
    reader = MaskReader(path)
    strips = ((slice(top, top + _ROWS), slice(None)) for top in range(0, reader.shape[0], _ROWS))
    return mask_signature(reader.shape, (reader.read(strip).values for strip in strips))


def _may_be_signed(file: RawIOBase, head: bytes) -> bool:
    """Looks into a TIFF's first directory, which an edit may have moved to the file's end."""
    is_big = head[2] == 43
    file.seek(int.from_bytes(head[8:16] if is_big else head[4:8], "little"))
    directory = file.read(1024) or b""
    return any(entry in directory for entry in _SOFTWARE_ENTRIES)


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
