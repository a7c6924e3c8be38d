"""Reads PNG, JPEG and the other formats of photographs, with Pillow."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.io.images import Stored, from_array, refuse_if_huge, upright

ORIENTATION = 274  # the number of EXIF's and TIFF's tag
_AS_STORED = ("1", "L", "LA", "P", "RGB", "RGBA", "F")  # Pillow's modes, with those of integers
_WITH_ALPHA = {"PA": "RGBA", "RGBa": "RGBA", "La": "LA"}


@contextmanager
def open_picture(path: Path) -> Iterator[PIL.Image.Image]:
    """Opens a file without decoding it, under leanseg's size limit and not Pillow's lower one."""
    PIL.Image.MAX_IMAGE_PIXELS = None
    with PIL.Image.open(path) as picture:
        refuse_if_huge(path, picture.height, picture.width)
        yield picture


def rotation_tag(picture: PIL.Image.Image) -> int:
    """Reads the EXIF orientation, from 1 (upright) to 8."""
    # The PNG plugin's own getexif() decodes the whole file, to look behind the pixels.
    try:
        tag = PIL.Image.Image.getexif(picture).get(ORIENTATION, 1)
    except (SyntaxError, ValueError, OSError):  # viewers ignore a broken EXIF block too
        return 1
    return int(tag) if tag in range(1, 9) else 1


def read_picture(path: Path, picture: PIL.Image.Image) -> Stored:
    """Decodes the file that `picture` has open."""
    tag, lossy = rotation_tag(picture), picture.format in ("JPEG", "MPO", "AVIF")
    if picture.format == "WEBP":
        lossy = b"VP8L" not in path.read_bytes()[:4096]
    pixels = _deep_netpbm(path, picture) if picture.format == "PPM" else _direct_png(path, picture)
    stored = stored_of(picture) if pixels is None else from_array(pixels, pixels.shape[2] in (2, 4))
    return replace(stored, pixels=upright(np.asarray(stored.pixels), tag), lossy=lossy)


def stored_of(picture: PIL.Image.Image) -> Stored:
    """Takes a PIL image's grey levels, colours or palette indices, without turning it."""
    if picture.mode not in _AS_STORED and picture.mode[0] != "I":
        picture = picture.convert(_WITH_ALPHA.get(picture.mode, "RGB"))
    pixels = np.array(picture)
    if picture.mode != "P":
        return from_array(pixels, picture.mode in ("LA", "RGBA"))
    palette = np.full((256, 4), (0, 0, 0, 255), np.uint8)
    entries = np.array(picture.getpalette("RGB") or [], np.uint8).reshape(-1, 3)
    palette[: len(entries), :3] = entries
    clear = picture.info.get("transparency")  # an index, or each entry's opacity
    if isinstance(clear, bytes):
        palette[: len(clear), 3] = list(clear)
    elif isinstance(clear, int):
        palette[clear, 3] = 0
    return from_array(pixels, palette=palette)


def _direct_png(path: Path, picture: PIL.Image.Image) -> NDArray[Any] | None:
    """Decodes a 16-bit or plain RGB PNG with libpng. None for any other file.

    Pillow cuts 16-bit colour to 8 bits, and takes longer over plain RGB.
    """
    if picture.format != "PNG" or picture.mode not in ("RGB", "RGBA", "LA"):
        return None
    raw = path.read_bytes()
    plain = picture.mode == "RGB" and not {"transparency", "interlace"} & picture.info.keys()
    if raw[24] != 16 and not (plain and raw[-8:-4] == b"IEND"):  # 24: the header's bit depth
        return None
    return np.asarray(imagecodecs.png_decode(raw))


def _deep_netpbm(path: Path, picture: PIL.Image.Image) -> NDArray[Any] | None:
    """Decodes a PGM or PPM of over 8 bits, whose values Pillow would rescale."""
    decoder, _, offset, arguments = getattr(picture, "tile")[0]  # noqa: B009
    if decoder == "raw" or isinstance(arguments, str) or arguments[-1] < 256:
        return None
    shape = picture.height, picture.width, len(picture.getbands())
    raw, count = path.read_bytes()[offset:], int(np.prod(shape))
    if decoder == "ppm_plain":
        return np.array(re.sub(rb"#[^\r\n]*", b"", raw).split()[:count], np.uint16).reshape(shape)
    return np.frombuffer(raw, ">u2", count).astype(np.uint16).reshape(shape)
