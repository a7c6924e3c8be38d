"""Raises a doubt if the files that were not paired look like labels too."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import LONGEST, grey_levels, is_preview, match, match_rasters
from leanseg.data.custom.files.tree import MASK_SUFFIXES, File, Row, Tree, rasters, shared_depth
from leanseg.data.io.stored import image_header
from leanseg.errors import UserError

MOST_KINDS = 12  # of unused files, the commonest first, of which a few are opened
LEAST_PAIRS = 3  # in a second set


def doubt_left_over(tree: Tree, rows: list[Row], lone_labels: list[File], any_images: bool) -> None:
    """Looks for other labels of the paired images and, with `any_images`, for more pairs."""
    images, labels = [row.image for row in rows], [row.mask for row in rows if row.mask]
    homes = {file.folders for file in labels}
    # A mask among the others that lacks its image has an error of its own.
    taken = {*images, *labels, *(f for f in lone_labels if f.folders in homes)}
    skipped = {*(Path(p.file) for p in tree.problems if p.error), *(p for p, _ in tree.unused)}
    left = [f for f in tree.files if f.suffix in MASK_SUFFIXES and f not in taken]
    left = [f for f in left if f.path not in skipped and not is_preview(f, images[0])]
    if not left or not labels:
        return
    named = _named_after(rows, left)
    second = {
        mask: image
        for mask, image in _second_set(left).items()
        if mask not in named or _nearness(mask, image) > _nearness(mask, named[mask].image)
    }
    others = _other_labels({file: row for file, row in named.items() if file not in second})

    def keys(*groups: Collection[File]) -> str:
        patterns = (shlex.quote(_pattern(own, [*taken, *left])) for own in groups)
        return "data.images={} data.masks={}".format(*patterns)

    def doubt(own: Collection[File], masks: list[File], fault: str) -> None:
        fix = (
            f"To use labels like {tree.relative(labels[0].path)}, pass {keys(images, labels)}. "
            f"To use those like this, pass {keys(own, masks)}."
        )
        if len({file.suffix in MASK_SUFFIXES for file in labels}) > 1:
            fix = "To use them, list them in pairs.csv."  # no pattern names mixed formats
        tree.error(masks[0].path, f"{fault}, and is not used. {fix}", confirm="pairs")

    if others:
        doubt(images, others, "may be other labels of these images")
    if second and any_images:
        doubt(second.values(), [*second], "is part of a second set of pairs")


def _pattern(files: Collection[File], every: list[File]) -> str:
    """Makes a pattern that selects these files by folder, and by name if others lie there too."""
    homes, own = {file.folders for file in files}, set(files)
    shared = set.intersection(*map(set, homes))
    parts = [glob.escape(folder) if folder in shared else "*" for folder in min(homes, key=len)]
    if not shared or any(file.folders in homes and file not in own for file in every):
        start = re.split(r"\d", _shared_start([file.stem for file in files]))[0]
        end = _shared_start([file.path.name[len(start) :][::-1] for file in files])[::-1]
        parts.append(f"{glob.escape(start)}*{glob.escape(end)}")
    return "/".join(parts)


def _shared_start(texts: list[str]) -> str:
    return min(texts)[: shared_depth(min(texts), max(texts))]


def _core(stem: str) -> tuple[str, ...]:
    return tuple(names.core(stem).split())


def _nearness(mask: File, image: File) -> tuple[bool, int]:
    return _core(mask.stem) == _core(image.stem), shared_depth(mask.folders, image.folders)


def _named_after(rows: list[Row], left: list[File]) -> dict[File, Row]:
    """Finds the pair that each file is named after: a_1.png, dog_a.png or a/1.png, after a.jpg."""
    known: dict[tuple[tuple[str, ...], str], Row] = {}  # by name, and any folder or ""
    for row in rows:
        words = _core(row.image.stem)
        # An ending such as _sat need not be in the labels' names.
        for name in {words, words[:-1] if words and words[-1].isalpha() else words}:
            known |= {(name, folder): row for folder in (*row.image.folders, "") if name or folder}
    named = {}
    for file in left:
        words, folder = _core(file.stem), _core("".join(file.folders[-1:]))
        tail = words[1:] if words and words[0].isalpha() else words
        tries = product((words, words[:-1], tail, words[:-2], folder), [*file.folders[::-1], ""])
        own = next(filter(None, map(known.get, tries)), None)
        if own and names.split_of(file.folders) in (None, names.split_of(own.image.folders)):
            named[file] = own
    return named


def _other_labels(named: dict[File, Row]) -> list[File]:
    """Finds a group of like-named files that look like labels, and copy none of those in use."""
    kinds = defaultdict(list)
    for file, row in named.items():
        own = names.path_words(file.parts) - names.path_words(row.image.parts)
        kinds[frozenset(word for word in own if not word.isdigit()), file.suffix].append(file)
    for files in sorted(kinds.values(), key=len, reverse=True)[:MOST_KINDS]:
        with suppress(UserError):  # fractions, many bands or damage
            for file in _sample(files):
                levels, (image, mask, *_) = grey_levels(file), named[file]
                side = min(max(image_header(image.path)[:2]), LONGEST)
                if 2 * max(levels.shape) < side or not _looks_like_labels(levels):
                    break  # a thumbnail, or a picture
                if np.ptp(levels) and not (mask and _is_copy(levels, mask)):
                    return files
    return []


def _second_set(left: list[File]) -> dict[File, File]:
    """Pairs the unused files with each other, and returns the image of each mask."""
    matches = match_rasters(rasters(left), None, None, None)
    if matches.count() < LEAST_PAIRS:  # names do not say which are masks, but pixels may
        folders = defaultdict(list)
        for file in left:
            folders[file.folders, file.suffix].append(file)
        order = sorted(folders, key=lambda key: (-len(folders[key]), key[0][::-1]))[:MOST_KINDS]
        sides: dict[bool, list[File]] = defaultdict(list)
        for key in order:
            sides[_are_labels(folders[key])] += folders[key]
        matches = match(rasters(sides[False]), sides[True])
    second = {mask: images[0] for mask, images in matches.candidates.items() if images}
    return second if matches.count() >= LEAST_PAIRS and _are_labels([*second]) else {}


def _are_labels(files: list[File]) -> bool:
    with suppress(UserError):  # fractions, many bands or damage
        return all(_looks_like_labels(grey_levels(file)) for file in _sample(files))
    return False


def _sample(files: list[File]) -> list[File]:
    """Picks a few of the larger files, since the masks of a rare class are mostly empty."""
    spread = [file for file in files[:: 1 + len(files) // 200] if file.path.exists()]
    return sorted(spread, key=lambda file: -file.path.stat().st_size)[:3]


def _looks_like_labels(levels: NDArray[Any]) -> bool:
    """Whether the pixels have few values, or flat regions of a few values, as a JPEG mask has."""
    values, counts = np.unique(levels, return_counts=True)
    if np.mean(levels[1:] == levels[:-1]) < 0.5:
        return len(values) <= 8
    # A dark photo or a sparse depth map is flat too, but has many values where it stands out.
    marked = np.sort(counts[8 * abs(values - values[counts.argmax()]) > np.ptp(values)])
    return len(values) <= 32 or bool(3 * marked[-8:].sum() > 2 * marked.sum())


def _is_copy(levels: NDArray[Any], mask: File) -> bool:
    """Whether the pixels show the same regions as the mask, in any values or colours."""
    if mask.suffix not in MASK_SUFFIXES or (own := grey_levels(mask)).shape != levels.shape:
        return False
    return len({len(np.unique(one)) for one in (own, levels, own * 2**32 + levels)}) == 1
