"""Recognises the files of `leanseg predict`, and the masks among them that somebody has corrected.

Each file is signed in its own metadata, which copies and many editors keep. A mask's signature
ends with the digest of its pixels, so saving it again in another way corrects nothing.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Sequence
from io import RawIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanseg.data.io.gdal import TIFF
from leanseg.data.io.images import reading
from leanseg.data.io.masks import MaskReader
from leanseg.data.io.text import read_ends
from leanseg.data.io.tiffs import tiff_of
from leanseg.data.source import Mask, Window
from leanseg.errors import UserError
from leanseg.outputs import TAIL

_WORDS = "leanseg predict"  # all that older releases signed with
SIGNATURE = f"{_WORDS} {'0' * 32}"  # a mask has its digest in place of the zeros
_SIGNED = re.compile(_WORDS.encode() + rb"(?: [0-9a-f]{32})?")
# In a TIFF's directory: the tag, its type and its length. The text itself may lie anywhere.
_SOFTWARE_ENTRIES = [struct.pack("<HHH", 305, 2, len(s) + 1) for s in (SIGNATURE, _WORDS)]
_ROWS = 256


class Signed(NamedTuple):
    """The signature that a file of `leanseg predict` carries."""

    text: str
    is_mask: bool  # and not an overlay or probabilities

    @property
    def is_old(self) -> bool:
        return self.text == _WORDS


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


def holds(path: Path, size: Sequence[int], parts: Iterable[tuple[Window, Mask]]) -> bool:
    """Whether a mask file has this size, and these ids in each of these windows."""
    reader = MaskReader(path)
    same = (np.array_equal(reader.read(at).values, ids) for at, ids in parts)
    return reader.shape == size and all(same)


def _may_be_signed(file: RawIOBase, head: bytes) -> bool:
    """Looks into a TIFF's first directory, which an edit may have moved to the file's end."""
    is_big = head[2] == 43
    file.seek(int.from_bytes(head[8:16] if is_big else head[4:8], "little"))
    directory = file.read(1024) or b""
    return any(entry in directory for entry in _SOFTWARE_ENTRIES)
