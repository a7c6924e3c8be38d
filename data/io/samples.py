"""From the numbers that a file stores to grey or RGB, where the usual decoders get it wrong.

Up to 8 bits become 0 to 255. Deeper samples keep the file's own units.
"""

import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC

from leanseg.errors import UserError

_JP2, _CODESTREAM = b"\0\0\0\x0cjP  \r\n\x87\n", b"\xff\x4f\xff\x51"
_JP2_COLOURS = {12: "CMYK", 14: "Lab", 24: "e-sYCC"}  # those that OpenJPEG leaves as they are
_PHOTOMETRIC, _INK_SET = 262, 332
_AS_STORED = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.LINEAR_RAW


def unreadable(path: Path, kind: str) -> UserError:
    return UserError(
        f"{path}: is stored in a way that leanseg cannot read ({kind}). "
        "Save it as a grey or RGB TIFF or PNG, with 8 or 16 bits."
    )


def stretched(pixels: NDArray[Any], bits: int) -> NDArray[Any]:
    if pixels.dtype != np.uint8 or bits >= 8:
        return pixels
    levels = np.rint(np.arange(2**bits) * (255 / (2**bits - 1))).astype(np.uint8)
    return np.asarray(levels[pixels])


def deep_netpbm(path: Path, picture: PIL.Image.Image) -> NDArray[Any] | None:
    """A PGM or PPM of over 8 bits. Pillow would rescale grey to 16 bits, and colour to 8."""
    if picture.format != "PPM":
        return None
    decoder, _, offset, arguments = getattr(picture, "tile")[0]  # noqa: B009
    if decoder == "raw" or isinstance(arguments, str) or arguments[-1] < 256:
        return None
    shape = picture.height, picture.width, len(picture.getbands())
    raw, count = path.read_bytes()[offset:], int(np.prod(shape))
    if decoder == "ppm_plain":
        return np.array(re.sub(rb"#[^\r\n]*", b"", raw).split()[:count], np.uint16).reshape(shape)
    return np.frombuffer(raw, ">u2", count).astype(np.uint16).reshape(shape)


class Jpeg2000(NamedTuple):
    """Its header. Pillow's tells neither depth nor sign, and refuses over four bands."""

    height: int
    width: int
    depths: bytes  # of each band: the bits less one, plus 128 if signed
    colours: int | None  # the number of its colour space

    @property
    def suits_pillow(self) -> bool:
        return len(self.depths) <= 4 and set(self.depths) == {7}

    def decode(self, path: Path) -> NDArray[Any]:
        import imagecodecs

        if self.colours in _JP2_COLOURS:
            raise unreadable(path, f"{_JP2_COLOURS[self.colours]} in JPEG 2000, not of 8 bits")
        if len(set(self.depths)) > 1:
            raise unreadable(path, "bands of different depths")
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(path.read_bytes(), planar=False))
        has_palette = pixels.shape[2] != len(self.depths)
        return pixels if has_palette else stretched(pixels, self.depths[0] + 1)


def jpeg2000_header(path: Path) -> Jpeg2000 | None:
    """None for a file of another format."""
    with path.open("rb") as file:
        start = file.read(len(_JP2))
        if not start.startswith((_JP2, _CODESTREAM)):
            return None
        file.seek(0)
        colours = _enter_codestream(file) if start == _JP2 else None
        right, bottom, left, top, bands = struct.unpack(">8x4I16xH", file.read(42))
        return Jpeg2000(bottom - top, right - left, file.read(3 * bands)[::3], colours)


def _enter_codestream(file: BinaryIO) -> int | None:
    """Walks the boxes before the pixels, and returns the colour space that they name."""
    colours = None
    while True:
        start = file.tell()
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:
            (size,) = struct.unpack(">Q", file.read(8))
        if kind == b"jp2c":
            return colours
        if size < 8:
            raise OSError("it has no pixels")
        if kind == b"colr" and colours is None:
            method, number = struct.unpack(">B2xI", file.read(7))
            colours = number if method == 1 else None
        if kind != b"jp2h":  # which holds further boxes
            file.seek(start + size)


def needs_libtiff(page: tifffile.TiffPage) -> bool:
    """YCbCr that no JPEG decoder turns into RGB. tifffile neither converts nor upsamples it."""
    by_jpeg = page.compression in (6, 7, 33007, 34892) and page.planarconfig == 1
    return page.photometric == PHOTOMETRIC.YCBCR and (not by_jpeg or bool(page.extrasamples))


def libtiff_rgb(path: Path, page: tifffile.TiffPage) -> NDArray[Any]:
    import imagecodecs

    if page.dtype != np.uint8 or page.bitspersample != 8 or page.samplesperpixel != 3:
        raise unreadable(path, "YCbCr with other than three bands of 8 bits")
    return np.asarray(imagecodecs.tiff_decode(path.read_bytes(), asrgb=True))[..., :3]


def tiff_colours(path: Path, page: tifffile.TiffPage, pixels: NDArray[Any]) -> NDArray[Any]:
    """`pixels` are height × width × bands as stored, and may be written to."""
    # Without the tag, tifffile says that 0 is white. libtiff, and so most viewers, say black.
    kind = page.photometric if _PHOTOMETRIC in page.tags else PHOTOMETRIC.MINISBLACK
    # Bands of unequal depths, as in RGB 565, come stretched already.
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
    bands, is_unsigned = pixels.shape[2], pixels.dtype.kind in "bu"
    if pixels.dtype.kind == "c":
        raise unreadable(path, "complex numbers")
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        if bands > page.samplesperpixel:
            raise UserError(f"{path}: is a stack of {bands} palette images. Save each as a file.")
        return np.asarray(tiff_palette(page.colormap)[pixels[..., 0].astype(np.intp)])
    pixels = stretched(pixels.view(np.uint8).clip(0, 1) if pixels.dtype == bool else pixels, bits)
    top = 2 ** max(bits, 8) - 1
    if kind == PHOTOMETRIC.MINISWHITE:
        if is_unsigned:  # other numbers have no value that stands for black
            has_alpha = tuple(page.extrasamples) in ((1,), (2,))
            grey = pixels[..., :-1] if has_alpha else pixels
            np.subtract(top, grey, out=grey)
        return pixels
    if kind in (*_AS_STORED, PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR):  # the last is RGB by now
        return pixels
    is_cmyk = kind == PHOTOMETRIC.SEPARATED and page.tags.valueof(_INK_SET, 1) == 1
    if is_cmyk and is_unsigned and page.samplesperpixel >= 4:
        paper = top - pixels[..., :4].astype(np.float32)
        return np.asarray(np.rint(paper[..., :3] * paper[..., 3:] / top), pixels.dtype)
    if kind in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB) and bits == 8 and page.samplesperpixel >= 3:
        lab = pixels[..., :3].view(np.uint8)
        if kind == PHOTOMETRIC.ICCLAB:  # its a and b count from -128, and Pillow takes them signed
            lab = lab ^ np.array([0, 128, 128], np.uint8)
        return _srgb(PIL.Image.frombytes("LAB", (lab.shape[1], lab.shape[0]), lab.tobytes()))
    name = getattr(kind, "name", kind)
    raise unreadable(path, f"the colour space {name}, in {bands} × {bits} bits")


def _srgb(lab: PIL.Image.Image) -> NDArray[np.uint8]:
    from PIL import ImageCms

    profiles = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    exact = ImageCms.Flags.NOOPTIMIZE  # Pillow's own conversion interpolates in a coarse table
    return np.array(ImageCms.buildTransform(*profiles, "LAB", "RGB", flags=exact).apply(lab))


def tiff_palette(colormap: NDArray[Any]) -> NDArray[np.uint8]:
    """Entries × 3. TIFF's entries have 16 bits, but some writers fill only the low 8."""
    return np.asarray(colormap.T >> (8 if colormap.max() > 255 else 0), dtype=np.uint8)
