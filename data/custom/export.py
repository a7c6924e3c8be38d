"""Opens an export: its layout, then its pairs and classes, then its splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from leanseg.choices import FORMATS
from leanseg.data.check.problems import Ambiguous, Problem, counted, some
from leanseg.data.check.report import Report, check
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches, match_rasters
from leanseg.data.custom.files.splits import divide
from leanseg.data.custom.files.tree import File, Tree, rasters
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Detected, Found, PairSource, Survey
from leanseg.data.io.text import fold, read_ends
from leanseg.data.prepared import prepared
from leanseg.data.source import DataSet, Source
from leanseg.errors import UserError

SNIFF = 2**16  # bytes from each end of a JSON file


@dataclass(frozen=True)
class Export:
    data_set: DataSet
    others: dict[str, Source]  # the test split, if there is one
    problems: list[Problem]  # those that show without opening an image


def check_export(root: Path, options: Options, fresh: bool = False) -> Report:
    run = partial(check, root=str(root), rotation_settled=options.rotate_masks)
    export = open_export(root, options)
    report = run(export.data_set, others=export.others, found=export.problems, fresh=fresh)
    if bool(report.splits["train"].good) == bool(report.splits["val"].good):
        return report
    # In a small set, a split may get only bad pairs. Divide again, without holding those out.
    bad = {
        split.source.name(index)
        for split in report.splits.values()
        for index in range(len(split.source))
        if index not in split.good
    }
    export = open_export(root, options, bad)
    return run(export.data_set, others=export.others, found=export.problems)


def open_export(root: Path, options: Options, bad: Collection[str] = ()) -> Export:
    """`bad` names images that must not be held out, if a validation split has to be made."""
    if options.layout not in ("auto", *FORMATS):
        raise UserError(f"data.layout={options.layout} is unknown. Use auto, {', '.join(FORMATS)}.")
    tree = Tree(root)
    found = _read_layout(tree, options)
    if not found.pairs:
        lone = [f"{file.path}: has no image." for file in found.lone_labels]
        faults = [f"{problem.file}: {problem.message}" for problem in found.problems] + lone
        raise UserError(
            f"{root}: no annotation has its image. Put the images in this folder, or name theirs "
            f"with data.images. {some(faults, 2)}"
        )
    found.notes.append(f"{counted(len(found.classes), 'class')}: {some(found.classes, 12)}.")
    division = divide(tree, found, options, bad)
    problems = found.problems + list(_without_partner(found, division.unlisted))
    sources = (
        PairSource(tuple(sorted(own, key=lambda pair: pair.image.parts)), options.rotate_masks)
        for own in division.pairs.values()
    )
    train, val, test = (prepared(each, options.bands, options.longer_side) for each in sources)
    data_set = DataSet(train, val, found.classes, found.colours, notes=tuple(found.notes))
    return Export(data_set, {"test": test} if len(test) else {}, problems)


def _read_layout(tree: Tree, options: Options) -> Found:
    """Reads the format that the user chose, or else the one that labels far more than the rest."""
    survey = _survey(tree, options)
    detected: dict[str, Detected] = {name: detect(survey) for name, detect in FORMATS.items()}
    sizes = {name: one.images for name, one in detected.items() if one.images}
    likely = [name for name, size in sizes.items() if 4 * size >= max(sizes.values())]
    if options.layout != "auto":
        likely = [options.layout] if options.layout in sizes else []
    if not likely:
        raise UserError(_nothing_found(tree, options, list(sizes)))
    if len(likely) > 1:
        choices = " or ".join(f"data.layout={name}" for name in likely)
        message = f"holds labels in several formats. Choose with {choices}."
        raise Ambiguous(tree.root, message, min(sizes[name] for name in likely))
    chosen = detected[likely[0]]
    try:
        found = chosen.read()
    except UserError as error:
        if isinstance(error, Ambiguous) or chosen.estimated:
            raise
        problem = Problem.from_error(error, str(tree.root))
        raise Ambiguous(problem.file, problem.message, chosen.images) from None
    found.lone_images = [i for i in found.lone_images if not survey.masks.candidates.get(i)]
    if options.layout == "auto" and (others := sizes.keys() - likely):
        found.notes.append(f"A few labels in another format are not used: {some(sorted(others))}.")
    return found


def _survey(tree: Tree, options: Options) -> Survey:
    files = tree.select("data.masks", options.masks) if options.masks else tree.files
    images = rasters(tree.select("data.images", options.images)) if options.images else None
    if images == []:
        raise UserError(f"data.images={options.images} holds no image. Name the images' folder.")
    every = rasters(tree.files)
    masks = _match_masks(every, images, rasters(files) if options.masks else None, options)
    # a_flipped.png beside a.png only looks like a mask, and may have polygons of its own.
    images = images or [
        file
        for file in every
        if not (own := masks.candidates.get(file))
        or (file.folders == own[0].folders and file.stem != own[0].stem)
    ]
    keys = {  # from the two ends only, so that no large file is parsed twice
        file: set(re.findall(rb'"(\w+)"\s*:', read_ends(file.path, SNIFF, SNIFF)))
        for file in files
        if file.suffix == ".json"
    }
    return Survey(tree, options, files, images, masks, keys)


def _match_masks(
    files: list[File], images: list[File] | None, masks: list[File] | None, options: Options
) -> Matches:
    if masks == []:  # data.masks names files of another format
        return Matches(files, {})
    if options.mask_suffix != "none":
        return match_rasters(files, images, masks, options.mask_suffix)
    matches = match_rasters(files, images, masks, None)
    for mask, own in list(matches.candidates.items()):
        if own and fold(mask.stem) != fold(own[0].stem):
            del matches.candidates[mask]
    return matches


def _nothing_found(tree: Tree, options: Options, present: list[str]) -> str:
    if present:
        return f"{tree.root}: has no {options.layout} labels. Try data.layout={present[0]}."
    kinds = Counter(("/".join(file.folders) or ".", file.suffix or "other") for file in tree.files)
    held = some(f"{count} {kind} in {folder}/" for (folder, kind), count in kinds.most_common())
    suffix = f" with a mask ending in {options.mask_suffix}" if options.mask_suffix else ""
    return (
        f"{tree.root}: no labelled image was found{suffix}. It holds {held or 'no files'}. "
        "data.root must hold both the images and their masks, COCO JSON, LabelMe or YOLO files, "
        "unpacked. If it does, name the folders with data.images and data.masks; a mask must be "
        "named as its image is, with or without an ending (data.mask_suffix)."
    )


def _without_partner(found: Found, unlisted: set[File]) -> Iterator[Problem]:
    """An unpaired file among pairs is an error. A whole folder of them is only a warning."""
    homes = {pair.image.path.parent for pair in found.pairs}
    one_each = 2 * len(homes) > len(found.pairs) >= 3  # a folder for each case
    homes |= {pair.labels.file.parent for pair in found.pairs}
    lone_images = [image for image in found.lone_images if image not in unlisted]
    for files, partner in ((lone_images, "mask or annotation"), (found.lone_labels, "image")):
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.path.parent].append(file)
        for folder, own in by_folder.items():
            if folder in homes or (one_each and len(own) == 1 and own[0].folders):
                message = f"has no {partner} to go with it. Add one, or remove this file."
                yield from (Problem(str(file.path), message) for file in own)
            elif names.split_of(own[0].folders) == "test" and partner != "image":
                found.notes.append(f"Not labelled: {counted(len(own), 'image')} in {folder}.")
            else:
                message = (
                    f"no file here has its {partner} ({some((f.path.name for f in own), 3)}), so "
                    "the folder is left out. If it belongs to the data, add what is missing."
                )
                yield Problem(str(folder), message, error=False)
