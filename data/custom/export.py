"""Opens an export: its layout, then its pairs and classes, then its splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from leanseg.data.check.problems import Ambiguous, Problem, counted, some
from leanseg.data.check.report import Report, check
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches, match, match_rasters
from leanseg.data.custom.files.splits import divide
from leanseg.data.custom.files.tree import File, Tree, rasters
from leanseg.data.custom.formats.coco import read_coco
from leanseg.data.custom.formats.labelme import read_labelme
from leanseg.data.custom.formats.mask_files import read_mask_files
from leanseg.data.custom.formats.yolo import looks_like_yolo, read_yolo
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, PairSource
from leanseg.data.io.text import fold
from leanseg.data.source import DataSet, Source
from leanseg.errors import UserError

SNIFF = 2**16  # bytes from each end of a JSON file


@dataclass(frozen=True)
class Export:
    data_set: DataSet
    others: dict[str, Source]  # the test split, if there is one
    problems: list[Problem]  # those that show without opening an image


def check_export(root: Path, options: Options, fresh: bool = False) -> Report:
    def checked(export: Export, fresh: bool) -> Report:
        return check(
            export.data_set,
            str(root),
            others=export.others,
            found=export.problems,
            rotation_settled=options.rotate_masks,
            fresh=fresh,
        )

    report = checked(open_export(root, options), fresh)
    if bool(report.splits["train"].good) == bool(report.splits["val"].good):
        return report
    # In a small set, all that was held out may be bad, or all that was not.
    bad = {
        split.source.name(index)
        for split in report.splits.values()
        for index in range(len(split.source))
        if index not in split.good
    }
    return checked(open_export(root, options, bad), fresh=False)


def open_export(root: Path, options: Options, bad: Collection[str] = ()) -> Export:
    """`bad` names images that a validation split, if one has to be made, should not count on."""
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
    train, val, test = (
        PairSource(tuple(sorted(own, key=lambda pair: pair.image.parts)), options.rotate_masks)
        for own in division.pairs.values()
    )
    data_set = DataSet(train, val, found.classes, found.colours, notes=tuple(found.notes))
    return Export(data_set, {"test": test} if len(test) else {}, problems)


def _read_layout(tree: Tree, options: Options) -> Found:
    chosen = options.masks and tree.select("data.masks", options.masks)
    own_images = rasters(tree.select("data.images", options.images)) if options.images else None
    if own_images == []:
        raise UserError(f"data.images={options.images} holds no image. Name the images' folder.")
    files = chosen or tree.files
    every = rasters(tree.files)
    matches = Matches(every, {})
    if not chosen or rasters(chosen):
        matches = _match_masks(every, own_images, rasters(chosen or ()) or None, options)
    # a_flipped.png beside a.png only looks like a mask, and may have polygons of its own.
    masks = {mask: own[0] for mask, own in matches.candidates.items() if own}
    images = own_images or [
        file
        for file in every
        if file not in masks
        or (file.folders == masks[file].folders and file.stem != masks[file].stem)
    ]
    kinds = {file: _json_kind(file.path) for file in files if file.suffix == ".json"}
    coco, labelme = ([f for f in kinds if kinds[f] == kind] for kind in ("coco", "labelme"))
    if labelme:  # an empty file among them is a damaged one of them
        stems = {(image.folders, image.stem) for image in images}
        labelme += [f for f in kinds if kinds[f] is None and (f.folders, f.stem) in stems]
    texts = match(images, [file for file in files if file.suffix == ".txt"], exact=True)
    yolo = looks_like_yolo([file for file, own in texts.candidates.items() if own])

    layouts: dict[str, tuple[int, Callable[[], Found]]] = {  # with the images that each labels
        "masks": (matches.count(), lambda: read_mask_files(tree, matches, options)),
        "coco": (bool(coco) * max(1, len(images)), lambda: read_coco(tree, coco, images, options)),
        "labelme": (len(labelme), lambda: read_labelme(tree, labelme, images, options)),
        "yolo": (yolo * texts.count(), lambda: read_yolo(tree, texts, options)),
    }
    sizes = {name: size for name, (size, _) in layouts.items() if size}
    likely = [name for name, size in sizes.items() if 4 * size >= max(sizes.values())]
    if options.layout != "auto":
        likely = [options.layout] if options.layout in sizes else []
    if not likely:
        raise UserError(_nothing_found(tree, options, list(sizes)))
    if len(likely) > 1:
        choices = " or ".join(f"data.layout={name}" for name in likely)
        message = f"holds labels in several formats. Choose with {choices}."
        raise Ambiguous(tree.root, message, min(sizes[name] for name in likely))
    size, read = layouts[likely[0]]
    try:
        found = read()
    except UserError as error:
        if isinstance(error, Ambiguous) or likely == ["coco"]:
            raise
        problem = Problem.from_error(error, str(tree.root))
        raise Ambiguous(problem.file, problem.message, size) from None
    found.lone_images = [image for image in found.lone_images if image not in masks]
    if options.layout == "auto" and (others := sizes.keys() - likely):
        found.notes.append(f"A few labels in another format are not used: {some(sorted(others))}.")
    return found


def _match_masks(
    files: list[File], images: list[File] | None, masks: list[File] | None, options: Options
) -> Matches:
    if options.mask_suffix != "none":
        return match_rasters(files, images, masks, options.mask_suffix)
    matches = match_rasters(files, images, masks, None)
    plain = {
        mask: own
        for mask, own in matches.candidates.items()
        if not own or fold(mask.stem) == fold(own[0].stem)
    }
    return Matches(matches.images, plain)


def _json_kind(path: Path) -> str | None:
    """From the keys at both ends, so that no large file is parsed twice."""
    try:
        with path.open("rb") as file:
            ends = file.read(SNIFF)
            file.seek(max(len(ends), path.stat().st_size - SNIFF))
            ends = (ends + file.read()).replace(b"\0", b"")  # UTF-16
    except OSError:
        return None
    keys = set(re.findall(rb'"(\w{6,13})"\s*:', ends))
    if keys & {b"shapes", b"imagePath", b"imageData"}:
        return "labelme"
    if keys & {b"segments_info", b"caption"}:
        return None
    coco = keys & {b"images", b"annotations", b"categories", b"file_name", b"category_id"}
    return "coco" if len(coco) >= 2 else None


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
    """A gap among pairs is an error. A whole folder without partners is likely something else."""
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
