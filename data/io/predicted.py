"""Recognises the files of `leanseg predict`, and the masks among them that somebody has corrected.

Each file is signed in its own metadata, which copies and many editors keep. A mask's signature
ends with the digest of its pixels, so saving it again in another way corrects nothing.
"""

import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from io import RawIOBase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanseg.data.io.gdal import TIFF, first_bytes
from leanseg.data.io.images import reading
from leanseg.data.io.masks import MaskReader
from leanseg.data.io.text import read_ends
from leanseg.data.io.tiffs import tiff_of
from leanseg.errors import UserError
from leanseg.outputs import TAIL

_WORDS = "leanseg predict"  # all that older releases signed with
SIGNATURE = f"{_WORDS} {'0' * 32}"  # a mask has its digest in place of the zeros
_SIGNED = re.compile(_WORDS.encode() + rb"(?: [0-9a-f]{32})?")
# In a TIFF's directory: the tag, its type and its length. The text itself may lie anywhere.
_SOFTWARE_ENTRIES = [struct.pack("<HHH", 305, 2, len(s) + 1) for s in (SIGNATURE, _WORDS)]
_SEALED = 0x2144DF1C  # the CRC-32 of anything that ends with its own CRC-32
_ROWS = 256


class Signed(NamedTuple):
    text: str
    is_mask: bool  # and not an overlay or probabilities

    @property
    def is_old(self) -> bool:
        return self.text == _WORDS


def signature_of(path: Path) -> Signed | None:
    """The signature of `leanseg predict`, if the file has it. Quick enough to ask of every file."""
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
    """Whether a predicted mask is known to have changed. An older release's PNG cannot tell."""
    with reading(path):
        if not (signed := signature_of(path)):
            return True
        if signed.is_old:
            return first_bytes(path) in TIFF and _checksum(path) != _SEALED
        return stored_signature(path) != signed.text


def mask_signature(shape: Sequence[int], rows: Iterable[NDArray[Any]]) -> str:
    """The signature for a mask, whose rows come from the top, in any grouping."""
    state = hashlib.sha256(f"{shape[0]} {shape[1]}".encode())
    for part in rows:
        state.update(np.ascontiguousarray(part).data)
    return f"{_WORDS} {state.hexdigest()[:32]}"


def stored_signature(path: Path) -> str:
    """The signature for the pixels that a file holds now."""
    reader = MaskReader(path)
    strips = ((slice(top, top + _ROWS), slice(None)) for top in range(0, reader.shape[0], _ROWS))
    return mask_signature(reader.shape, (reader.read(strip).values for strip in strips))


def _may_be_signed(file: RawIOBase, head: bytes) -> bool:
    """Looks into a TIFF's first directory, which an edit may have moved to the file's end."""
    is_big = head[2] == 43
    file.seek(int.from_bytes(head[8:16] if is_big else head[4:8], "little"))
    directory = file.read(1024) or b""
    return any(entry in directory for entry in _SOFTWARE_ENTRIES)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
