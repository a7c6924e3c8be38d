"""Finds the images that `leanseg predict` reads, and gives each a name for its results."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from leanseg.data.io.images import IMAGE_SUFFIXES, is_litter
from leanseg.data.io.predicted import is_predicted
from leanseg.errors import UserError


def find_images(source: Path, out: Path) -> tuple[list[Path], list[Path]]:
    """Lists the images under `source`, and then its other files. The folder `out` is skipped."""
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
    """Takes the suffix off each path, except where a.jpg and a.png would then collide."""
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
