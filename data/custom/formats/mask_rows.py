"""Proposes the table of pairs for mask files, of which an image may have several."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files.competing_masks import is_decoy, masks_by_image, one_to_one
from leanseg.data.custom.files.pair_table import Row, as_table
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.masks.census import take_census
from leanseg.data.custom.masks.class_masks import MasksOf, named_by_paths, named_by_table
from leanseg.data.custom.masks.meaning import on_or_off
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import read_mask
from leanseg.errors import UserError

SAMPLE = 20  # images on which it is decided
MOST_OVERLAP = 0.25  # of the marked pixels; masks that share more may be two opinions


def propose_rows(
    tree: Tree, matches: Matches, table: Table | None, options: Options
) -> tuple[list[Row], list[Problem], list[str]]:
    masks_of, decoys = masks_by_image(matches)
    if decoys and _mark_more(tree, decoys, literal := replace(matches, decoys=False), options):
        matches = literal
        masks_of, decoys = masks_by_image(matches)
    for file in decoys:
        tree.leave(file.path, "is an instance mask or a preview")
    crowded = {image: masks for image, masks in masks_of.items() if len(masks) > 1}
    parted = _without_predictions(tree, masks_of, options) if crowded else masks_of
    labels = named_by_table(parted, table)
    sure = listed = bool(labels)
    if crowded and not listed:
        labels, sure = named_by_paths(parted, options.mask_values == "binary")
    rows = [Row(image, m, label=labels.get(m, "")) for image, own in masks_of.items() for m in own]
    if crowded:
        overlap = _overlap(tree, crowded, options, any(labels.values()))
    else:
        overlap = 0.0 if labels and _share_one_mark(tree, masks_of, options) else None
    if overlap is not None and (listed or (sure and overlap <= MOST_OVERLAP)):
        single = {m: own for m, own in matches.candidates.items() if len(own) != 1 or m in decoys}
        single |= {own[0]: [image] for image, own in masks_of.items()}
        return rows, *one_to_one(replace(matches, candidates=single))[1:]
    doubt = ""
    if overlap is not None and overlap > MOST_OVERLAP:
        doubt = f" They share {overlap:.0%} of what they mark. If they are classes, list those in "
        doubt += "data.classes."
    elif overlap is not None:
        doubt = " If each is an object, pass data.mask_values=binary. If each is a class, fill the "
        doubt += "class column of data.pairs."
    mask_of, problems, notes = one_to_one(matches, doubt, as_table(tree, rows))
    only_decoys = all(is_decoy(mask, image) for image, mask in mask_of.items())
    if only_decoys and options.mask_values == "auto" and options.masks is None:
        raise Ambiguous(
            next(iter(mask_of.values())).path,
            "is named as an instance mask or a preview, and no class mask was found. To segment "
            "objects against the background, pass data.mask_values=binary. If it holds classes, "
            "pass data.mask_values=indices or data.mask_values=colours.",
            len(mask_of),
        )
    return [Row(*pair) for pair in mask_of.items()], problems, notes


def _without_predictions(tree: Tree, masks_of: MasksOf, options: Options) -> MasksOf:
    """Leaves out each image whose only mask is predicted: that holds all of the classes."""
    paths = [mask.path for masks in masks_of.values() for mask in masks]
    census = take_census(paths, tree.root, options.soft_edges)
    whole = {one.path for one in census if one.names}
    return {i: own for i, own in masks_of.items() if len(own) > 1 or own[0].path not in whole}


def _share_one_mark(tree: Tree, masks_of: MasksOf, options: Options) -> bool:
    """Whether all masks mark with one value. If not, a folder "cat" may hold a dog's mask."""
    paths = [mask.path for masks in masks_of.values() for mask in masks]
    census = take_census(paths, tree.root, options.soft_edges)
    return bool(census and on_or_off(census, options, any_value=False))


def _mark_more(tree: Tree, decoys: set[File], matches: Matches, options: Options) -> bool:
    """Whether seeming instance masks mark new ground, as a class "foreign_object" does."""
    masks_of = {i: own for i, own in masks_by_image(matches)[0].items() if decoys & set(own)}
    new = marked = 0
    for marks in _marks(tree, masks_of, options, classes=True) or ():
        theirs = np.any([marks[mask] for mask in marks if mask in decoys], axis=0)
        others = np.any([marks[mask] for mask in marks if mask not in decoys], axis=0)
        new, marked = new + int(np.sum(theirs & ~others)), marked + int(np.sum(theirs))
    return 2 * new > marked


def _overlap(tree: Tree, masks_of: MasksOf, options: Options, classes: bool) -> float | None:
    """The share of marked pixels that are marked twice. None if the masks are not on or off."""
    if (sample := _marks(tree, masks_of, options, classes)) is None:
        return None
    once = twice = 0
    for marks in sample:
        covers = sum(marks.values(), np.uint16(0))
        once, twice = once + int(np.sum(covers > 0)), twice + int(np.sum(covers > 1))
    return twice / max(1, once)


def _marks(
    tree: Tree, masks_of: MasksOf, options: Options, classes: bool
) -> Iterator[dict[File, NDArray[np.bool_]]] | None:
    """What each mask marks, for a sample of the images. None if the masks are not on or off."""
    sample = list(masks_of.values())[:: max(1, len(masks_of) // SAMPLE)]
    paths = [mask.path for masks in sample for mask in masks]
    census = take_census(paths, tree.root / "sample", options.soft_edges)
    if not census or not (legend := on_or_off(census, options, any_value=classes)):
        return None

    def read() -> Iterator[dict[File, NDArray[np.bool_]]]:
        for masks in sample:
            with suppress(UserError):  # damaged, or of two sizes: the check will say so
                marks = {m: legend.apply(read_mask(m.path, 2048), m.path) == 1 for m in masks}
                if len({one.shape for one in marks.values()}) == 1:
                    yield marks

    return read()
