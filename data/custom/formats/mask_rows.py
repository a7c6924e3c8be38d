"""Proposes the table of pairs for mask files, of which an image may have several."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files.competing_masks import is_decoy, masks_by_image, one_to_one
from leanseg.data.custom.files.pair_table import Row, as_table
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.masks.census import Census
from leanseg.data.custom.masks.class_masks import MasksOf, named_by_paths, named_by_table
from leanseg.data.custom.masks.legend import Legend
from leanseg.data.custom.masks.meaning import on_or_off
from leanseg.data.custom.options import Options
from leanseg.data.io.masks import read_mask
from leanseg.errors import UserError

SAMPLE = 20  # images on which the overlap is measured
MOST_OVERLAP = 0.25  # of the marked pixels; masks that share more may be two opinions


def propose_rows(
    tree: Tree, matches: Matches, census: Sequence[Census], table: Table | None, options: Options
) -> tuple[list[Row], list[Problem], list[str]]:
    masks_of, decoys = masks_by_image(matches)
    for file in decoys:
        tree.leave(file.path, "is an instance mask or a preview")
    crowded = {image: masks for image, masks in masks_of.items() if len(masks) > 1}
    # A predicted mask holds all of the classes, so its path names none.
    whole = {one.path for one in census if one.names and crowded}
    parted = {i: own for i, own in masks_of.items() if i in crowded or own[0].path not in whole}
    labels = named_by_table(parted, table)
    sure = listed = bool(labels)
    if crowded and not listed:
        labels, sure = named_by_paths(parted, options.mask_values == "binary")
    rows = [Row(image, m, label=labels.get(m, "")) for image, own in masks_of.items() for m in own]
    # With one mask an image, a value of its own may show a dog's mask in the folder "cat".
    any_value = bool(crowded) and any(labels.values())
    marks = [one for one in census if one.path not in whole]
    doubt = ""
    if labels and marks and (legend := on_or_off(marks, options, any_value)):
        if not listed and (overlap := _overlap(crowded, legend)) > MOST_OVERLAP:
            doubt = f" They share {overlap:.0%} of what they mark. If they are classes, list those"
            doubt += " in data.classes."
        elif not sure:
            doubt = " If each is an object, pass data.mask_values=binary. If each is a class, fill"
            doubt += " the class column of data.pairs."
        else:
            spare = {mask for masks in crowded.values() for mask in masks[1:]}
            single = {m: own for m, own in matches.candidates.items() if m not in spare}
            return rows, *one_to_one(replace(matches, candidates=single))[1:]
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


def _overlap(masks_of: MasksOf, legend: Legend) -> float:
    """The share of the marked pixels that are marked twice, in a sample of the images."""
    once = twice = 0
    for masks in list(masks_of.values())[:: max(1, len(masks_of) // SAMPLE)]:
        with suppress(UserError):  # damaged, or of two sizes: the check will say so
            marks = [legend.apply(read_mask(m.path, 2048), m.path) == 1 for m in masks]
            if len({one.shape for one in marks}) == 1:
                covers = sum(marks, np.uint16(0))
                once, twice = once + int(np.sum(covers > 0)), twice + int(np.sum(covers > 1))
    return twice / max(1, once)
