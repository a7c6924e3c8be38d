"""What every reader of image files shares: the stored pixels, the limits and the errors."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from leanseg.data.source import Raster
from leanseg.errors import UserError
from leanseg.files import WriteFailed

T = TypeVar("T")

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"}
    | {".jp2", ".ppm", ".pgm", ".pbm"}
)
MAX_PIXELS = 500_000_000  # of what is held in memory at once
MAX_SAMPLES = 4 * MAX_PIXELS  # pixels × bands
MAX_BANDS = 512

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__"})
_FACTS: dict[object, object] = {}
_is_reading = ContextVar("is_reading", default=False)

# These libraries log each oddity of each file. What makes a file unreadable, they also raise.
for _name in ("tifffile", "imagecodecs", "rasterio._env", "rasterio._err"):
    logging.getLogger(_name).addFilter(lambda _: not _is_reading.get())


@dataclass(frozen=True)
class Stored:
    """A file's pixels as it stores them, turned upright, and what it says about them."""

    pixels: Raster  # height × width × bands
    alpha: bool = False  # the last band is marked as alpha
    palette: NDArray[np.uint8] | None = None  # entries × RGBA, if the first band indexes one
    colours: str = "rgb"  # or "unmarked", "inverted" (0 is white) or "cmyk"
    bits: int = 8
    lossy: bool = False
    is_map: bool = False  # so alpha hides pixels, unless it is near infrared
    no_data: float | None = None
    valid: Raster | None = None  # GDAL's mask, for all bands or for each: 0 where there is no data
    has_mask: bool = False  # `valid` is a mask of its own, which outranks the no-data value
    stamp: str = ""  # of a large map, which training opens again for each crop

    def once(self, question: object, answer: Callable[[], T]) -> T:
        """Returns `answer()`. For a large map, where that reads every pixel, it is cached."""
        if not self.stamp:
            return answer()
        if (self.stamp, question) not in _FACTS:
            _FACTS[self.stamp, question] = answer()
        return cast(T, _FACTS[self.stamp, question])


def from_array(pixels: NDArray[Any], alpha: bool = False, **facts: Any) -> Stored:
    """Wraps an array of height × width, with or without bands, as a `Stored`."""
    bits = depth_of(pixels.dtype)
    pixels = (pixels.view(np.uint8) != 0).view(np.uint8) if bits == 1 else pixels  # Pillow's is 255
    return Stored(np.atleast_3d(pixels), alpha, bits=bits, **facts)


def depth_of(dtype: np.dtype[Any]) -> int:
    """The bits of a sample. Signed bytes count as deep, since they are not levels up to 255."""
    return 1 if dtype == np.bool_ else 8 if dtype == np.uint8 else max(16, 8 * dtype.itemsize)


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def upright(pixels: NDArray[Any], tag: int) -> NDArray[Any]:
    """Applies an EXIF orientation, from 1 to 8, to pixels. The result is a view."""
    if tag >= 5:
        pixels = pixels.swapaxes(0, 1)
    if tag in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if tag in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a decoder raises into a message that names the file, and drops what it logs."""
    token = _is_reading.set(True)
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise UserError(f"{path}: the file is missing. Restore it, or correct the path.") from None
    except PermissionError:
        raise UserError(f"{path}: permission denied. Make the file readable.") from None
    except PIL.UnidentifiedImageError:
        raise UserError(
            f"{path}: the file is empty, cut off or not an image, or is of a rare kind such as "
            "12-bit JPEG. Copy it again, or save it as PNG or TIFF."
        ) from None
    except Exception as error:  # each codec has error classes of its own
        cause = str(error.__cause__ or error)
        if any(words in cause for words in ("not supported", "missing codec", "not configured")):
            raise unreadable(path, cause) from None
        raise UserError(
            f"{path}: the file is cut off or damaged ({cause}). Copy or export it again."
        ) from None
    finally:
        _is_reading.reset(token)


def unreadable(path: Path, kind: str) -> UserError:
    return UserError(
        f"{path}: is stored in a way that leanseg cannot read ({kind}). "
        "Save it as a grey or RGB TIFF or PNG, with 8 or 16 bits."
    )


@contextmanager
def naming(name: Path | str) -> Iterator[None]:
    """Puts a file's name before the message of any UserError that lacks it."""
    try:
        yield
    except UserError as error:
        if not (isinstance(error, WriteFailed) or str(error).startswith(str(name))):
            error.args = (f"{name}: {error}",)
        raise


def refuse_if_huge(path: Path | str, height: int, width: int, bands: int = 1) -> None:
    """Raises a UserError if an image of this size is too large to hold in memory."""
    if height * width > MAX_PIXELS:
        excess = f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels"
    elif bands > MAX_BANDS:
        raise UserError(f"{path}: {bands} bands are over the limit of {MAX_BANDS}. Keep fewer.")
    elif height * width * bands > MAX_SAMPLES:
        excess = f"{width}×{height}×{bands} is over the limit of {MAX_SAMPLES:,} values"
    else:
        return
    raise UserError(f"{path}: {excess}. Cut it into tiles.")
