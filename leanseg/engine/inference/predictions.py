"""The files of `leanseg predict`: which images it reads, and the pictures that it writes."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import PIL.Image
from PIL.PngImagePlugin import PngInfo

from leanseg.data.io.images import IMAGE_SUFFIXES, is_litter, open_picture
from leanseg.data.io.masks import SIGNATURE
from leanseg.data.palette import overlay
from leanseg.data.source import Colour, Image, Mask
from leanseg.errors import UserError
from leanseg.files import atomic_file

OVERLAY_PIXELS = 25_000_000
JPEG_SIDE = 65_500


def find_images(source: Path, out: Path) -> tuple[list[Path], list[Path]]:
    """The images under `source`, and the other files. Litter and `out` itself are left out."""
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
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES] + closed
    if not images:
        kinds = " ".join(sorted(IMAGE_SUFFIXES))
        raise UserError(f"input={source} holds no images. Name a folder with any of {kinds}.")
    return images, [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]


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


def is_prediction(path: Path) -> bool:
    try:
        with open_picture(path) as picture:
            marks = picture.info.get("Software"), picture.info.get("comment")
    except (OSError, ValueError, SyntaxError, UserError):
        return False
    return SIGNATURE in marks or SIGNATURE.encode() in marks


def write_mask(path: Path, mask: Mask, colours: Sequence[Colour] | None) -> None:
    """A palette PNG, or without `colours` a grey one. Either way the pixel values are the ids."""
    picture = PIL.Image.fromarray(mask)
    if colours is not None:
        # A full palette, or Pillow would pack several pixels into a byte.
        picture.putpalette(bytes(v for colour in colours for v in colour).ljust(768, b"\xff"))
    text = PngInfo()
    text.add_text("Software", SIGNATURE)
    with atomic_file(path) as file:
        picture.save(file, "PNG", pnginfo=text)


def write_overlay(path: Path, image: Image, mask: Mask, colours: Sequence[Colour]) -> None:
    """A JPEG for looking at, so a huge image is thinned out."""
    step = math.ceil(max(math.sqrt(mask.size / OVERLAY_PIXELS), max(mask.shape) / JPEG_SIDE))
    picture = PIL.Image.fromarray(overlay(image[::step, ::step], mask[::step, ::step], colours))
    with atomic_file(path) as file:
        picture.save(file, "JPEG", quality=90, comment=SIGNATURE)
