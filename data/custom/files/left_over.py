"""Doubts a pairing that leaves files over which could be labels too."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from leanseg.data.check.problems import Problem
from leanseg.data.custom.files import content, names
from leanseg.data.custom.files.competing_masks import is_decoy
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.pairing import match, match_rasters
from leanseg.data.custom.files.tree import File, Tree, rasters, shared_depth
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found
from leanseg.data.io.stored import image_header
from leanseg.errors import UserError

MOST_KINDS = 12  # of unused files, the commonest first, of which a few are opened
LEAST_PAIRS = 3  # in a second set


def doubt_pairing(tree: Tree, found: Found, options: Options) -> Iterator[Problem]:
    """Yields a doubt for other labels of the same images, and one for a second set of pairs."""
    if options.masks or options.mask_suffix or options.layout not in ("auto", "masks"):
        return
    rows = [row for pair in found.pairs for row in pair.rows or [Row(pair.image, None)]]
    images, labels = [row.image for row in rows], [row.mask for row in rows if row.mask]
    homes = {file.folders for file in labels}
    # A mask among the others that lacks its image has an error of its own.
    taken = {*images, *labels, *(file for file in found.lone_labels if file.folders in homes)}
    skipped = {*(Path(p.file) for p in found.problems if p.error), *(p for p, _ in tree.unused)}
    left = [f for f in tree.files if f.suffix in content.MASK_SUFFIXES and f not in taken]
    left = [file for file in left if file.path not in skipped and not is_decoy(file, images[0])]
    if not left or not labels:
        return

    def keys(images: Collection[File], masks: Collection[File]) -> str:
        patterns = (shlex.quote(_pattern(own, [*taken, *left])) for own in (images, masks))
        return "data.images={} data.masks={}".format(*patterns)

    named = _named_after(rows, left)
    second = {
        mask: image
        for mask, image in _second_set(left).items()
        if mask not in named or _nearness(mask, image) > _nearness(mask, named[mask].image)
    }
    others = _other_labels({file: row for file, row in named.items() if file not in second})
    for masks, own, doubt in (
        (others, images, "may be other labels of these images"),
        ([] if options.images else [*second], second.values(), "is part of a second set of pairs"),
    ):
        if masks:
            message = (
                f"To use labels like {tree.relative(labels[0].path)}, pass {keys(images, labels)}. "
                f"To use those like this, pass {keys(own, masks)}."
            )
            if len({file.suffix in content.MASK_SUFFIXES for file in labels}) > 1:
                message = "To use them, list them in pairs.csv."  # no pattern names mixed formats
            message = f"{doubt}, and is not used. {message}"
            yield Problem(str(masks[0].path), message, confirm="pairs")


def _name(stem: str) -> tuple[str, ...]:
    return tuple(names.core(stem).split())


def _nearness(mask: File, image: File) -> tuple[bool, int]:
    return _name(mask.stem) == _name(image.stem), shared_depth(mask.folders, image.folders)


def _named_after(rows: list[Row], left: list[File]) -> dict[File, Row]:
    """The pair that each file is named after, as a_1.png, dog_a.png and a/1.png are after a.jpg."""
    known: dict[tuple[tuple[str, ...], str], Row] = {}  # by name, and any folder or ""
    for row in rows:
        words = _name(row.image.stem)
        # An ending such as _sat need not be in the labels' names.
        for name in {words, words[:-1] if words and words[-1].isalpha() else words}:
            known |= {(name, folder): row for folder in (*row.image.folders, "") if name or folder}
    named = {}
    for file in left:
        words, folder = _name(file.stem), _name("".join(file.folders[-1:]))
        tail = words[1:] if words and words[0].isalpha() else words
        tries = product((words, words[:-1], tail, words[:-2], folder), [*file.folders[::-1], ""])
        own = next(filter(None, map(known.get, tries)), None)
        if own and names.split_of(file.folders) in (None, names.split_of(own.image.folders)):
            named[file] = own
    return named


def _other_labels(named: dict[File, Row]) -> list[File]:
    """The files of the commonest kind that looks like labels, and is no copy of those in use."""
    kinds = defaultdict(list)
    for file, row in named.items():
        own = names.path_words(file.parts) - names.path_words(row.image.parts)
        kinds[frozenset(word for word in own if not word.isdigit()), file.suffix].append(file)
    for files in sorted(kinds.values(), key=len, reverse=True)[:MOST_KINDS]:
        with suppress(UserError):  # fractions, many bands or damage
            for file in content.sample(files):
                levels, (image, mask, *_) = content.grey_levels(file), named[file]
                side = min(max(image_header(image.path)[:2]), content.LONGEST)
                if 2 * max(levels.shape) < side or not content.looks_like_labels(levels):
                    break  # a thumbnail, or a picture
                if np.ptp(levels) and not (mask and content.same_regions(levels, mask)):
                    return files
    return []


def _second_set(left: list[File]) -> dict[File, File]:
    """Each unused mask's image. Where names do not say which are masks, their content does."""
    matches = match_rasters(rasters(left), None, None, None)
    if matches.count() < LEAST_PAIRS:
        folders = defaultdict(list)
        for file in left:
            folders[file.folders, file.suffix].append(file)
        order = sorted(folders, key=lambda key: (-len(folders[key]), key[0][::-1]))[:MOST_KINDS]
        sides: dict[bool, list[File]] = defaultdict(list)
        for key in order:
            sides[content.are_labels(folders[key])] += folders[key]
        matches = match(rasters(sides[False]), sides[True])
    second = {mask: own[0] for mask, own in matches.candidates.items() if own}
    return second if matches.count() >= LEAST_PAIRS and content.are_labels([*second]) else {}


def _pattern(files: Collection[File], every: list[File]) -> str:
    """What selects these files: their folders, and their names too if other files lie there."""
    homes, own = {file.folders for file in files}, set(files)
    shared = set.intersection(*map(set, homes))
    parts = [glob.escape(folder) if folder in shared else "*" for folder in min(homes, key=len)]
    if not shared or any(file.folders in homes and file not in own for file in every):
        stems = [file.stem for file in files]
        start = re.split(r"\d", min(stems)[: shared_depth(min(stems), max(stems))])[0]
        ends = [file.path.name[len(start) :][::-1] for file in files]
        end = min(ends)[: shared_depth(min(ends), max(ends))][::-1]
        parts.append(f"{glob.escape(start)}*{glob.escape(end)}")
    return "/".join(parts)
