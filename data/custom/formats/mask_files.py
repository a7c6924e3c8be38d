"""The layout of images with mask images: plain folders, VOC, CVAT, Roboflow and the like."""

from collections import Counter

from leanseg.data.check.problems import Ambiguous, counted, some
from leanseg.data.custom.classes.numbering import find_table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.competing_masks import is_decoy, one_to_one
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.masks.census import take_census
from leanseg.data.custom.masks.class_masks import are_binary, merged_groups
from leanseg.data.custom.masks.legend import Legend, MaskFile
from leanseg.data.custom.masks.meaning import Meaning, map_values_to_classes
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Detected, Found, Pair, Survey


def detect(survey: Survey) -> Detected:
    masks = survey.masks
    return Detected(masks.count(), lambda: read_mask_files(survey.tree, masks, survey.options))


def read_mask_files(tree: Tree, matches: Matches, options: Options) -> Found:
    mask_of, problems, notes = one_to_one(matches)
    masks = list(mask_of.values())
    only_decoys = all(is_decoy(mask, image) for image, mask in mask_of.items())
    if only_decoys and options.mask_values == "auto" and options.masks is None:
        raise Ambiguous(
            masks[0].path,
            "is named as an instance mask or a preview, and no class mask was found. To segment "
            "objects against the background, pass data.mask_values=binary. If it holds classes, "
            "pass data.mask_values=indices or data.mask_values=colours.",
            len(masks),
        )
    table = find_table(tree, options, masks, problems)
    census = take_census([mask.path for mask in masks], tree.root, options.soft_edges)
    unread = Meaning(Legend("stored", {}), (), (), [])  # the check will say why, file by file
    meaning = map_values_to_classes(census, table, options) if census else unread
    if are_binary(census, meaning.legend):
        notes += merged_groups(mask_of, table, settled=options.mask_values != "auto")
    pairs = []
    for image, mask in mask_of.items():
        split = names.split_of(image.folders) or names.split_of(mask.folders)
        pairs.append(Pair(image, MaskFile(mask.path, meaning.legend), split))
    first, its_mask = next(iter(mask_of.items()))
    layout = (
        f"Layout: {counted(len(pairs), 'image')} in {_folders(list(mask_of))}, with masks in "
        f"{_folders(masks)}. For example, {first.path.name} goes with {its_mask.path.name}."
    )
    notes = [layout, *notes, *meaning.notes]
    homes = {image.folders for image in mask_of}
    lone = [i for i in matches.lone_images() if i.folders in homes or not is_decoy(i, first)]
    strays = [m for m, own in matches.candidates.items() if not own and not is_decoy(m, its_mask)]
    return Found(pairs, meaning.classes, meaning.colours, notes, problems, lone, strays)


def _folders(files: list[File]) -> str:
    counts = Counter(file.folders for file in files)
    return some((f"{'/'.join(folders) or '.'}/" for folders, _ in counts.most_common()), 3)
