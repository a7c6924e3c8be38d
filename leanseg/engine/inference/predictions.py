"""The files of `leanseg predict`: which images it reads, and the pictures that it writes."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngInfo

from leanseg.data.io.images import IMAGE_SUFFIXES, is_litter
from leanseg.data.io.predicted import SIGNATURE, is_predicted, mask_signature, png_palette, png_text
from leanseg.data.palette import overlay
from leanseg.data.source import Colour, Image, Mask, Window
from leanseg.errors import UserError
from leanseg.outputs import Outputs

OVERLAY_PIXELS = 25_000_000
JPEG_SIDE = 65_500
_BY_NAME = Outputs()
Write = Callable[[Window, NDArray[Any]], None]


def find_images(source: Path, out: Path) -> tuple[list[Path], list[Path]]:
    """The images under `source`, and the other files, such as earlier predictions.

    Litter and `out` itself are left out.
    """
    if source.is_file():
        return [source], []
    if not source.is_dir():
        raise UserError(f"input={source} does not exist. Name an image or a folder of them.")
    if source.resolve() == out.resolve():
        raise UserError(
            f"out={out} is the input folder. Name another, such as out={out / 'masks'}."
        )
    files: list[Path] = []
    seen = {out.resolve(), source.resolve()}  # links may form a loop
    # A folder that cannot be listed is passed on as if it were an image, and is reported there.
    closed: list[Path] = []
    walk = os.walk(source, onerror=lambda e: closed.append(Path(e.filename)), followlinks=True)
    for folder, folders, names in walk:
        fresh = []
        for name in sorted(folders):
            if not is_litter(name) and (real := Path(folder, name).resolve()) not in seen:
                seen.add(real)
                fresh.append(name)
        folders[:] = fresh
        files += [Path(folder, name) for name in sorted(names) if not is_litter(name)]
    images = [f for f in files if f.suffix.lower() in IMAGE_SUFFIXES and not is_predicted(f)]
    others = sorted(set(files).difference(images))
    images += closed
    if not images:
        kinds = " ".join(sorted(IMAGE_SUFFIXES))
        raise UserError(f"input={source} holds no images. Name a folder with any of {kinds}.")
    return images, others


def output_stems(images: Sequence[Path]) -> list[str]:
    """Each path without its suffix. Where a.jpg and a.png would collide, the suffix stays."""
    shared = Counter(str(image.with_suffix("")).casefold() for image in images)
    stems, taken = [], set()
    for image in images:
        stem = str(image.with_suffix(""))
        stem = str(image) if shared[stem.casefold()] > 1 else stem
        while stem.casefold() in taken:  # A.jpg and a.jpg are one name on some disks
            stem += "_"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


def write_mask(
    path: Path,
    mask: Mask,
    colours: Sequence[Colour],
    classes: Sequence[str] = (),
    outputs: Outputs = _BY_NAME,
) -> None:
    """A palette PNG, or without `colours` a grey one. Either way the pixel values are the ids."""
    picture, text = PIL.Image.fromarray(mask), PngInfo()
    text.add_text("Software", mask_signature(mask.shape, [mask]))
    if colours:
        picture.putpalette(png_palette(colours))
    if classes:
        for key, value in png_text(classes, colours).items():
            text.add_text(key, value)
    with outputs.file(path) as file:
        picture.save(file, "PNG", pnginfo=text)


def write_overlay(
    path: Path, image: Image, mask: Mask, colours: Sequence[Colour], outputs: Outputs = _BY_NAME
) -> None:
    """A JPEG for looking at, so a huge image is thinned out."""
    step = overlay_step(mask.shape)
    picture = PIL.Image.fromarray(overlay(image[::step, ::step], mask[::step, ::step], colours))
    with outputs.file(path) as file:
        picture.save(file, "JPEG", quality=90, comment=SIGNATURE)


def overlay_step(shape: Sequence[int]) -> int:
    height, width = shape[:2]
    return math.ceil(
        max(math.sqrt(height * width / OVERLAY_PIXELS), max(height, width) / JPEG_SIDE)
    )


@contextmanager
def png_file(
    path: Path,
    size: Sequence[int],
    classes: Sequence[str],
    colours: Sequence[Colour],
    outputs: Outputs,
) -> Iterator[Write]:
    mask = np.empty(size[:2], np.uint8)
    yield mask.__setitem__
    write_mask(path, mask, colours, classes, outputs)


@contextmanager
def array_file(path: Path, classes: int, size: Sequence[int], outputs: Outputs) -> Iterator[Write]:
    """Classes × height × width float32, as .npy. NumPy ignores the signature after the values."""
    height, width = size[:2]
    with outputs.file(path) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (classes, height, width)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()

        def write(window: Window, values: NDArray[Any]) -> None:
            for label, row in np.ndindex(values.shape[:2]):
                place = (label * height + window[0].start + row) * width + window[1].start
                file.seek(start + 4 * place)
                file.write(values[label, row].astype("<f4").tobytes())

        yield write
        file.seek(start + 4 * classes * height * width)
        file.write(SIGNATURE.encode())
