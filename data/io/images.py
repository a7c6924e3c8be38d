"""Reads image files, for training and for prediction alike.

An image is rotated by its EXIF orientation, as viewers and annotation tools show it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray

from leanseg.data.io import samples
from leanseg.data.io.samples import tiff_palette as tiff_palette
from leanseg.data.source import Image
from leanseg.errors import UserError
from leanseg.files import WriteFailed

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"}
    | {".jp2", ".ppm", ".pgm", ".pbm"}
)
MAX_PIXELS = 500_000_000
MAX_SAMPLES = 4 * MAX_PIXELS  # pixels × bands
MAX_BANDS = 512

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__"})
_WITH_ALPHA = {"P": "RGBA", "PA": "RGBA", "RGBa": "RGBA", "La": "LA"}  # Pillow's modes
_ORIENTATION = 274
_GDAL_NODATA = 42113


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def read_image(path: Path | str, bands: int | None = None) -> Image:
    """Height × width × bands: uint8, or float32 in the file's own units for deeper files.

    8-bit grey, palette, RGBA, CMYK, YCbCr and Lab files become RGB. Pixels without data (NaN, or a
    TIFF's no-data value) take their band's mean. `bands` is what the caller expects, if it knows:
    it settles whether grey is repeated and alpha is kept, and any other number is an error.
    """
    path = Path(path)
    with reading(path):
        return as_image(*_decode(path, bands), bands, path)


def read_bands(path: Path | str, chosen: Sequence[int]) -> Image:
    """As `read_image`, but just these bands, counted from 1. Alpha is a band like any other."""
    path = Path(path)
    with reading(path):
        return with_bands(_decode(path, len(chosen))[0], chosen, path)


def with_bands(
    pixels: NDArray[Any], chosen: Sequence[int], name: Path | str, fill: bool = True
) -> Image:
    """A new image, from decoded pixels."""
    pixels = np.atleast_3d(pixels)
    count = pixels.shape[2]
    if count == 1 and max(chosen) <= 3 and pixels.dtype in (np.uint8, np.bool_):
        chosen = [1] * len(chosen)  # a grey photograph among colour ones
    if max(chosen) > count:
        raise UserError(
            f"{name}: has {count} band{'s' * (count > 1)}, but data.bands={list(chosen)} needs "
            f"band {max(chosen)}. Bands count from 1, and each image needs all those named."
        )
    return as_image(pixels[..., [band - 1 for band in chosen]], False, len(chosen), name, fill)


def _decode(path: Path, bands: int | None) -> tuple[NDArray[Any], bool]:
    """The upright pixels, and whether their last band is alpha."""
    if is_tiff(path):
        pixels, alpha = _read_tiff(path)
    elif header := samples.jpeg2000_header(path):
        refuse_if_huge(path, header.height, header.width, len(header.depths))
        pixels = _read_picture(path)[0] if header.suits_pillow else header.decode(path)
        alpha = pixels.shape[2:] in ((2,), (4,))
    else:
        return _read_picture(path)
    # GDAL and tifffile call any fourth band alpha, near infrared included. So in the formats of
    # satellite images, it counts as alpha only if it is all opaque or clear.
    return pixels, alpha and (bands is not None or is_opaque_or_clear(pixels[..., -1]))


def is_opaque_or_clear(band: NDArray[Any]) -> bool:
    shown = band[band > 0]  # which leaves out the NaN of pixels without data
    opaque = (255,) if band.dtype == np.uint8 else [2**bits - 1 for bits in (1, *range(8, 33))]
    return not shown.size or bool(shown[0] in opaque and (shown == shown[0]).all())


def as_image(
    pixels: NDArray[Any], alpha: bool, bands: int | None, name: Path | str, fill: bool = True
) -> Image:
    """From decoded pixels, which it may write to. `alpha` says what their last band is.

    Without `fill`, NaN stays: a window does not know its image's mean.
    """
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if alpha and pixels.shape[2] != bands:
        pixels = pixels[..., :-1]
    if pixels.dtype == np.bool_:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32, copy=False)
        pixels = fill_gaps(pixels) if fill else pixels
    if pixels.shape[2] == 1 and (bands == 3 or (bands is None and pixels.dtype == np.uint8)):
        pixels = np.repeat(pixels, 3, axis=2)
    if bands is not None and pixels.shape[2] != bands:
        raise UserError(
            f"{name}: has {pixels.shape[2]} bands where {bands} are expected. "
            "Use images with the same bands as the training images."
        )
    return np.ascontiguousarray(pixels)


def image_header(path: Path | str) -> tuple[int, int, int]:
    """Height and width as `read_image` gives them, and the rotation tag (1: none)."""
    path = Path(path)
    with reading(path):
        if is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                (height, width), tag = _tiff_size(tiff), _tiff_tag(tiff.pages.first)
            refuse_if_huge(path, height, width)
        elif header := samples.jpeg2000_header(path):
            height, width, tag = header.height, header.width, 1
            refuse_if_huge(path, height, width)
        else:
            with open_picture(path) as picture:
                (width, height), tag = picture.size, rotation_tag(picture)
    return (width, height, tag) if tag >= 5 else (height, width, tag)


def upright(pixels: NDArray[Any], tag: int) -> NDArray[Any]:
    """A view of stored pixels, turned as an EXIF orientation from 1 to 8 says."""
    if tag >= 5:
        pixels = pixels.swapaxes(0, 1)
    if tag in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if tag in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises into a message that names the file."""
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
        if isinstance(error, NotImplementedError) or "not supported" in str(error):
            raise samples.unreadable(path, str(error)) from None
        raise UserError(
            f"{path}: the file is cut off or damaged ({error}). Copy or export it again."
        ) from None


@contextmanager
def naming(name: Path | str) -> Iterator[None]:
    """Puts the image's name before a refusal that lacks it."""
    try:
        yield
    except UserError as error:
        if not (isinstance(error, WriteFailed) or str(error).startswith(str(name))):
            error.args = (f"{name}: {error}",)
        raise


def refuse_if_huge(path: Path | str, height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        excess = f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels"
    elif bands > MAX_BANDS:
        raise UserError(f"{path}: {bands} bands are over the limit of {MAX_BANDS}. Keep fewer.")
    elif height * width * bands > MAX_SAMPLES:
        excess = f"{width}×{height}×{bands} is over the limit of {MAX_SAMPLES:,} values"
    else:
        return
    raise UserError(f"{path}: {excess}. Cut it into tiles.")


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def open_picture(path: Path) -> Iterator[PIL.Image.Image]:
    """Pillow's view of a file, not yet decoded, under our size limit and not its lower one."""
    PIL.Image.MAX_IMAGE_PIXELS = None
    with PIL.Image.open(path) as picture:
        refuse_if_huge(path, picture.height, picture.width)
        yield picture


def rotation_tag(picture: PIL.Image.Image) -> int:
    # The PNG plugin's own getexif() decodes the whole file, to look behind the pixels.
    try:
        tag = PIL.Image.Image.getexif(picture).get(_ORIENTATION, 1)
    except (SyntaxError, ValueError, OSError):  # viewers ignore a broken EXIF block too
        return 1
    return int(tag) if tag in range(1, 9) else 1


def direct_png(path: Path, picture: PIL.Image.Image) -> NDArray[Any] | None:
    """The pixels of those PNGs that libpng reads better than Pillow does.

    Pillow cuts 16-bit colour to 8 bits, and takes longer over plain RGB.
    """
    if picture.format != "PNG" or picture.mode not in ("RGB", "RGBA", "LA"):
        return None
    raw = path.read_bytes()
    plain = picture.mode == "RGB" and not {"transparency", "interlace"} & picture.info.keys()
    if raw[24] != 16 and not (plain and raw[-8:-4] == b"IEND"):  # 24: the header's bit depth
        return None
    import imagecodecs

    return np.asarray(imagecodecs.png_decode(raw))


def tiff_pixels(path: Path, tiff: tifffile.TiffFile) -> NDArray[Any]:
    """Upright height × width × bands, whether bands are interleaved, planes or pages."""
    series, page = tiff.series[0], tiff.pages.first
    _require_whole(path, tiff)
    pixels, axes = series.asarray(), series.axes
    if "Y" in axes and "X" in axes:
        pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
    if _page_for_each_row(series):
        pixels = np.moveaxis(pixels, 2, 0)
    if sum(size > 1 for size in pixels.shape[2:]) > 1:
        raise UserError(
            f"{path}: is a stack of shape {series.shape} ({axes}), not one image. "
            "Save each slice or frame as a file."
        )
    return upright(pixels.reshape(*pixels.shape[:2], -1), _tiff_tag(page))


def _require_whole(path: Path, tiff: tifffile.TiffFile) -> None:
    height, width = _tiff_size(tiff)
    refuse_if_huge(path, height, width, tiff.series[0].size // max(height * width, 1))
    require_complete(path, tiff.pages.first)


def require_complete(path: Path, page: tifffile.TiffPage) -> None:
    ends = (start + size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends, default=0) > page.parent.filehandle.size:
        raise OSError("it ends before its pixels do")
    if page.dtype is None:  # tifffile would give an empty array
        raise samples.unreadable(path, f"samples of {page.bitspersample} bits")


def _tiff_size(tiff: tifffile.TiffFile) -> tuple[int, ...]:
    series, page = tiff.series[0], tiff.pages.first
    return series.shape[:2] if _page_for_each_row(series) else (page.imagelength, page.imagewidth)


def _page_for_each_row(series: tifffile.TiffPageSeries) -> bool:
    """What tifffile makes of an array of height × width × bands, unless told about its axes."""
    return series.axes == "QYX" and series.shape[2] < min(*series.shape[:2], 33)


def no_data_value(page: tifffile.TiffPage) -> float | None:
    try:
        return float(page.tags.valueof(_GDAL_NODATA))
    except (TypeError, ValueError):
        return None


def _tiff_tag(page: tifffile.TiffPage) -> int:
    tag = page.tags.valueof(_ORIENTATION, 1)
    return int(tag) if tag in range(1, 9) else 1


def _read_picture(path: Path) -> tuple[NDArray[Any], bool]:
    """The pixels, and whether their last band is alpha."""
    with open_picture(path) as picture:
        tag = rotation_tag(picture)
        if (pixels := direct_png(path, picture)) is not None:
            return upright(pixels, tag), pixels.shape[2] in (2, 4)
        if (pixels := samples.deep_netpbm(path, picture)) is not None:
            return pixels, False
        pixels, alpha = picture_pixels(picture)
        return upright(pixels, tag), alpha


def picture_pixels(picture: PIL.Image.Image) -> tuple[NDArray[Any], bool]:
    """Grey or RGB, as they are stored, and whether a last band of alpha follows."""
    if picture.mode not in ("1", "L", "LA", "RGB", "RGBA", "F") and picture.mode[0] != "I":
        picture = picture.convert(_WITH_ALPHA.get(picture.mode, "RGB"))
    return np.array(picture), picture.mode in ("LA", "RGBA")


def _read_tiff(path: Path) -> tuple[NDArray[Any], bool]:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if samples.needs_libtiff(page) and len(tiff.series[0]) == 1:
            _require_whole(path, tiff)
            # libtiff mirrors as the tag says, but takes 5 to 8 for 1 to 4.
            tag = _tiff_tag(page)
            return upright(upright(samples.libtiff_rgb(path, page), (tag - 1) % 4 + 1), tag), False
        return tiff_values(path, page, tiff_pixels(path, tiff), no_data_value(page))


def tiff_values(
    path: Path, page: tifffile.TiffPage, stored: NDArray[Any], no_data: float | None
) -> tuple[NDArray[Any], bool]:
    """From stored pixels, which it may write to. A deep file's no-data value becomes NaN."""
    missing = None
    if stored.dtype not in (np.uint8, np.bool_) and no_data is not None:
        with np.errstate(over="ignore"):
            missing = stored == no_data
    pixels = samples.tiff_colours(path, page, stored)
    if pixels.shape != stored.shape:  # turned into RGB, without any further band
        return pixels, False
    if missing is not None:
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32)
        pixels[missing] = np.nan
    return pixels, pixels.shape[2] in (2, 4) and tuple(page.extrasamples) in ((1,), (2,))


def fill_gaps(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Gives each value that is not finite its band's mean, in place."""
    for band in np.moveaxis(pixels, 2, 0):
        known = np.isfinite(band)
        if not known.all():
            band[~known] = band[known].mean(dtype=np.float64) if known.any() else 0
    return pixels
