"""Reads the folders and endings of two-class masks: as classes, objects, or rival versions."""

import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from leanseg.data.check.problems import Ambiguous, Unpaired
from leanseg.data.custom.classes.cells import counts_up
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import as_table
from leanseg.data.custom.files.pairing import Matches, is_preview, one_to_one
from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.formats.reading import Survey
from leanseg.data.custom.masks.census import Census
from leanseg.data.custom.masks.legend import Legend
from leanseg.data.custom.masks.meaning import on_or_off
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.masks import read_mask
from leanseg.data.io.text import fold
from leanseg.errors import UserError
from leanseg.wording import counted, some

SAMPLE = 20  # images on which the overlap is measured
MOST_OVERLAP = 0.25  # of the marked pixels; masks that share more may be two opinions
Words = tuple[str, ...]
MasksOf = dict[File, list[File]]  # by image

_NOT_CLASSES = {"train", "val", "test", *(suffix.lstrip(".") for suffix in IMAGE_SUFFIXES)}
_OBJECT_WORDS = {"obj", "object", "objects", "inst", "instance", "instances"}


def propose_rows(survey: Survey, census: Sequence[Census], table: Table | None) -> list[Row]:
    """Gives each image its mask, or its masks with the class that each one marks."""
    tree, options, matches = survey.tree, survey.options, survey.masks
    masks_of = matches.masks_of()
    owners = {mask: own[0] for mask, own in matches.candidates.items() if len(own) == 1}
    if previews := [mask for mask, image in owners.items() if mask not in masks_of[image]]:
        tree.unused |= {(mask.path, ""): "is an instance mask or a preview" for mask in previews}
        count = counted(len(previews), "file")
        tree.notes.append(f"Instance masks and previews are passed over: {count}.")
    crowded = {image: masks for image, masks in masks_of.items() if len(masks) > 1}
    # A predicted mask holds all of the classes, so its path names none.
    whole = {one.path for one in census if one.names and crowded}
    parted = {i: own for i, own in masks_of.items() if i in crowded or own[0].path not in whole}
    labels = _named_by_table(parted, table)
    sure = listed = bool(labels)
    if crowded and not listed:
        labels, sure = _named_by_paths(parted, options.mask_values == "binary")
    rows = [Row(image, m, label=labels.get(m, "")) for image, own in masks_of.items() for m in own]
    # With one mask an image, a value of its own may show a dog's mask in the folder "cat".
    any_value = bool(crowded) and any(labels.values())
    marks, hint = [one for one in census if one.path not in whole], ""
    if labels and marks and (legend := on_or_off(marks, options, any_value)):
        if not listed and (overlap := _overlap(crowded, legend)) > MOST_OVERLAP:
            hint = f" They share {overlap:.0%} of what they mark."
            hint += " If they are classes, list those in data.classes."
        elif not sure:
            hint = " If each is an object, pass data.mask_values=binary."
            hint += " If each is a class, fill the class column of data.pairs."
        else:  # all that is left to report is a mask that fits several images
            spare = {mask for masks in crowded.values() for mask in masks[1:]}
            single = {mask: own for mask, own in matches.candidates.items() if mask not in spare}
            one_to_one(tree, Matches(matches.images, single))
            return rows
    mask_of = one_to_one(tree, matches, hint, as_table(tree, rows))
    only_previews = all(is_preview(mask, image) for image, mask in mask_of.items())
    if only_previews and options.mask_values == "auto" and options.masks is None:
        raise Ambiguous(
            next(iter(mask_of.values())).path,
            "is named as an instance mask or a preview, and no class mask was found. To segment "
            "objects against the background, pass data.mask_values=binary. If it holds classes, "
            "pass data.mask_values=indices or data.mask_values=colours.",
        )
    return [Row(*pair) for pair in mask_of.items()]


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


def refuse_merged_classes(masks_of: MasksOf, table: Table | None) -> None:
    """Stops if the folders or endings of masks that would be one foreground may name classes."""
    classes = [e.name for e in table.entries if not is_background(e.name)] if table else []
    own = _own_words(masks_of)
    groups = _groups(list(own.values()))
    # A folder name that the image has too often names a place or a day, unless the table has it.
    shared = _groups([_plain(mask.folders) for mask in own])
    if not groups and {" ".join(names.words(name)) for name in classes}.intersection(shared):
        groups = shared
    if groups and len(classes) != 1:
        listed = shlex.quote(f"data.classes=[background,{','.join(groups[:20])}]")
        raise Unpaired(
            next(iter(own)).path,
            f"the masks are black and white, and their folders or endings ({some(groups)}) may "
            f"name classes. If they do, pass {listed}. To train them all as one foreground, pass "
            f"data.mask_values=binary{' data.classes=none' * bool(classes)}.",
        )


def _named_by_table(masks_of: MasksOf, table: Table | None) -> dict[File, str]:
    """Each mask's class, if every mask's ending or folder is a class of the table."""
    known = {names.words(entry.name): entry.name for entry in table.entries} if table else {}
    known |= {names.words(e.source): e.source for e in table.entries if e.source} if table else {}
    labels = {}
    for image, masks in masks_of.items():
        for mask in masks:
            pieces = map(names.words, (_ending(mask, image), *reversed(mask.folders)))
            tries = (way for words in pieces for way in (words, _bare(words)))
            if not (found := [w for w in tries if w in known and not "".join(w).isdigit()]):
                return {}
            labels[mask] = known[found[0]]
    return labels if len(set(labels.values())) > 1 else {}


def _named_by_paths(masks_of: MasksOf, binary: bool) -> tuple[dict[File, str], bool]:
    """Each mask's class by its path, or "" for an object. Also says if that reading is sure."""
    own = _own_words(masks_of)
    common = set.intersection(*map(set, own.values()))
    texts = {m: tuple(w for w in own[m] if w not in common and not w.isdigit()) for m in own}
    kinds, in_order = set(texts.values()), _count_objects(masks_of, own, texts)
    are_classes = len(kinds) > 1 and all(kinds) and 2 * len(kinds) <= len(own)
    # Unless their numbers count objects, L1 and L2 may be two classes.
    if are_classes and not binary and (in_order or len(set(own.values())) == len(kinds)):
        return {mask: _spelt(mask, texts[mask]) for mask in own}, True
    # a_1 and at most an a_2 may as well be a class that is always there, and one that is not.
    plain = len(set(map(len, masks_of.values()))) > 2 or not all(own.values())
    are_objects = common & _OBJECT_WORDS or (plain and in_order and not common)
    unique = len(set(own.values())) == len(own) > 3 and all(map(_number, own.values()))
    together = all(len({m.folders for m in masks}) == 1 for masks in masks_of.values())
    if binary or (together and not are_classes and (unique or (are_objects and len(kinds) == 1))):
        return dict.fromkeys(own, ""), True
    return {m: _spelt(m, tuple(w for w in own[m] if w not in common)) for m in own}, False


def _count_objects(masks_of: MasksOf, own: dict[File, Words], texts: dict[File, Words]) -> bool:
    """Whether the numbers that end the masks' names count objects, and do not name classes."""
    for mask, words in own.items():
        if (number := _number(words)) and number not in re.split(r"[_\-. ()]+", mask.stem):
            return False
    if len({frozenset(own[mask] for mask in masks) for masks in masks_of.values()}) == 1:
        return False

    def count_up(masks: list[File]) -> bool:
        numbers = [int(number) for mask in masks if (number := _number(own[mask]))]
        return counts_up(numbers) or counts_up([1, *numbers])

    kinds = set(texts.values())
    return len(set(own.values())) == len(own) or all(
        count_up(masks) or all(count_up([m for m in masks if texts[m] == kind]) for kind in kinds)
        for masks in masks_of.values()
    )


def _number(words: Words) -> str:
    return next((word for word in reversed(words) if word.isdecimal() and len(word) < 20), "")


def _bare(words: Words) -> Words:
    return tuple(word for word in words if word not in names.MASK_WORDS and not word.isdigit())


def _spelt(mask: File, words: Words) -> str:
    """Spells words as the mask's path has them: "Traffic_light" and not "traffic light"."""
    pattern = r"[_\-. ]*".join(map(re.escape, words))
    found = re.findall(pattern, "/".join((*mask.folders, mask.stem)), re.IGNORECASE)
    return str(found[-1]) if words and found else " ".join(words)


def _ending(mask: File, image: File) -> str:
    """What the mask's name adds to its image's. In a folder of that name, a/0.png, it is all."""
    stem, name = fold(mask.stem), fold(image.stem)
    if stem.startswith(name) or name in map(fold, mask.folders):
        return stem.removeprefix(name)
    known = names.context((*image.folders, name))
    return " ".join(word for word in names.words(stem) if word not in known)


def _own_words(masks_of: MasksOf) -> dict[File, Words]:
    """The words of each mask's ending, and those of its folders that are not its image's."""
    pairs = [(mask, image) for image, masks in masks_of.items() for mask in masks]
    # Unless every image has a folder, masks/2/2.png is in that of a class.
    nested = all(fold(image.stem) in map(fold, mask.folders) for mask, image in pairs)
    own = {}
    for mask, image in pairs:
        known = _plain((*image.folders, image.stem) if nested else image.folders)
        folders = (word for word in _plain(mask.folders) if word not in known)
        own[mask] = *folders, *_plain([_ending(mask, image)])
    return own


def _plain(parts: Iterable[str]) -> Words:
    """A path's words, without those for image, mask, a split, or a format as in a.tif.png."""
    words = (word for part in parts for word in names.words(part))
    # Pairing passes over "class", but a_class_1.png is no object.
    return tuple(w for w in words if w == "class" or set(names.context([w])) - _NOT_CLASSES)


def _groups(labels: list[Words]) -> list[str]:
    """Lists the distinct labels as class names. Empty if there is one, or one for each file."""
    distinct = set(filter(None, labels))
    if len(distinct) < 2 or len(distinct) == len(labels) > 3:
        return []
    common = set.intersection(*map(set, distinct))
    rest = {words: " ".join(word for word in words if word not in common) for words in distinct}
    # A table's class must be more than a number to name masks.
    return sorted(text if text.strip("0123456789") else " ".join(w) for w, text in rest.items())
