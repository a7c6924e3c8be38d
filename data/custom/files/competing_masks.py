"""Decides about an image that has several masks, and a mask that fits several images."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from leanseg.data.check.problems import Problem, Unpaired, counted, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, shared_depth


def masks_by_image(matches: Matches) -> tuple[dict[File, list[File]], set[File]]:
    """Each image's masks, and the instance masks and previews beside them."""
    masks_of: dict[File, list[File]] = defaultdict(list)
    for mask, images in matches.candidates.items():
        if len(images) == 1:
            masks_of[images[0]].append(mask)
    decoys: set[File] = set()
    for image, masks in masks_of.items():
        if len(masks) > 1 and (plain := [mask for mask in masks if not is_decoy(mask, image)]):
            decoys |= set(masks).difference(plain)
            masks[:] = plain
    return masks_of, decoys


def one_to_one(
    matches: Matches, doubt: str = "", proposal: Sequence[Sequence[str]] = ()
) -> tuple[dict[File, File], list[Problem], list[str]]:
    """Each image's mask, problems and notes. If conflicts are common, the user must choose."""
    masks_of, decoys = masks_by_image(matches)
    shared = {mask: images for mask, images in matches.candidates.items() if len(images) > 1}
    crowded = {image: masks for image, masks in masks_of.items() if len(masks) > 1}
    problems, pairs = [], matches.count()
    for rivals, kind, key in ((shared, "image", "images"), (crowded, "mask", "masks")):
        for file, others in rivals.items():
            listed = some("/".join(other.parts) for other in others)
            message = f"has {counted(len(others), kind)}: {listed}.{doubt}"
            choice = " or ".join(_choice(file, other, others[:6], key) for other in others[:6])
            if 2 * len(rivals) >= pairs:
                raise Unpaired(file.path, f"{message} Choose with {choice}.", pairs, proposal)
            fix = f"Keep one, pass {choice}, or list the pairs in data.pairs."
            problems.append(Problem(str(file.path), f"{message} {fix}"))
    note = f"Instance masks and previews are passed over: {counted(len(decoys), 'file')}."
    mask_of = {image: masks[0] for image, masks in masks_of.items() if len(masks) == 1}
    return mask_of, problems, [note] if decoys else []


def is_decoy(mask: File, other: File) -> bool:
    """Whether its path has a word such as "instances" that the other file's path lacks."""
    return bool(names.DECOY_WORDS & names.path_words(mask.parts) - names.path_words(other.parts))


def _choice(file: File, rival: File, rivals: list[File], key: str) -> str:
    """An option that picks this rival, and the files that are named like it."""
    depth = min(shared_depth(rival.folders, other.folders) for other in rivals)
    below = rival.folders[depth:]
    if below and [other.folders for other in rivals].count(rival.folders) == 1:
        parts = ("*" if names.split_of([n]) and len(names.words(n)) == 1 else n for n in below)
        return f"data.{key}={shlex.quote('/'.join(parts))}"
    ending = rival.stem[shared_depth(file.stem.lower(), rival.stem.lower()) :]
    if key == "images":
        return f"data.images={shlex.quote(f'*{ending}{rival.path.suffix}')}"
    if [other.stem for other in rivals].count(rival.stem) > 1:
        ending += rival.path.suffix
    return f"data.mask_suffix={shlex.quote(ending or 'none')}"
