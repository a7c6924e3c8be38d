"""Finds an export's formats and pairs: from the files' names, or from a table of pairs."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from leanseg.choices import FORMATS
from leanseg.data.check.problems import Ambiguous, Unpaired
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pair_table import as_table, pair_tables
from leanseg.data.custom.files.pairing import Matches, match, match_rasters
from leanseg.data.custom.files.tree import MASK_SUFFIXES, File, Row, Tree, rasters
from leanseg.data.custom.formats.reading import Detected, Survey, json_formats
from leanseg.data.custom.masks.predictions import predicted_folder
from leanseg.data.custom.mixed import read_formats
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, NoObject, Pair
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.predicted import Signed, is_corrected, mask_classes, signature_of
from leanseg.data.io.predicted_shapes import is_untouched, model_classes, stated_digest
from leanseg.data.io.text import MAX_TABLE_BYTES, fold, read_json
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from leanseg.wording import some

_NOT_READ = (
    "VIA, CVAT's XML, Supervisely, MATLAB, .npz and Label Studio's PNGs are not read: export as "
    "COCO, or save each mask as a PNG. Save NIfTI, DICOM and video as slices or frames."
)
_UNACCEPTED = "was written by leanseg predict, and counts once you save it in your tool"


def detect_pairs(tree: Tree, options: Options) -> Found:
    """Reads the format that the user chose, or else all that label images of their own."""
    survey = _survey(tree, options)
    detected = _detect_formats(survey)
    arrays = [file for file in survey.files if file.suffix == ".npy"]
    wanted = {options.layout} & FORMATS.keys() or FORMATS.keys() - {"vector"}
    if arrays and not detected.keys() & wanted:
        # Only as a last resort: beside other labels, arrays are caches, features or copies.
        named = [file for file in arrays if "mask" in map(names.role, file.parts)]
        images = [file for file in survey.images if not survey.masks.candidates.get(file)]
        homes = {image.folders for image in images}
        named = named or [file for file in arrays if options.masks or file.folders in homes]
        survey = survey._replace(masks=match(images, named, options.mask_suffix))
        detected = _detect_formats(survey)
    chosen = {name: one for name, one in detected.items() if options.layout in ("auto", name)}
    if len(chosen) > 1:
        chosen = _together(survey, chosen)
    if not chosen or any(one.estimated for one in chosen.values()):
        _refuse_broken_json(survey)
    if not chosen:
        blank = as_table(tree, (Row(image, None) for image in survey.images), no_mask="")
        fault = _nothing_found(survey, list(detected))
        raise Unpaired(tree.root, fault, 0, blank if survey.images else ())
    found = read_formats(survey, chosen)
    found.lone_images = [i for i in found.lone_images if not survey.masks.candidates.get(i)]
    waiting = {path.stem for (path, _), why in tree.unused.items() if why == _UNACCEPTED}
    for image in (image for image in found.lone_images if image.stem in waiting):
        tree.leave(image.path, "has only a prediction")
    found.lone_images = [image for image in found.lone_images if image.stem not in waiting]
    if options.layout == "auto" and (others := sorted(detected.keys() - chosen.keys())):
        fix = "data.layout chooses one format, and data.pairs may list several."
        tree.notes.append(f"Files in another format are not used: {some(others)}. {fix}")
    return found


def read_rows(tree: Tree, rows: list[Row], table: Path, options: Options) -> Found:
    """Has the formats' readers open the labels of a table's rows."""
    image_of = {row.mask: row.image for row in rows if row.mask}
    if not (files := list(image_of)):
        first = f"{tree.problems[0].message} " if tree.problems else ""
        raise UserError(f"{table}: {first}No row has both an image and its labels.")
    images = [*(row.image for row in rows), *(f for f in rasters(tree.files) if f not in image_of)]
    images = list(dict.fromkeys(images))
    masks = Matches([], {file: [image_of[file]] for file in files if file.suffix in MASK_SUFFIXES})
    survey = Survey(tree, options, files, images, masks, json_formats(files), rows)
    detected = _detect_formats(survey)
    if options.layout in detected:
        detected = {options.layout: detected[options.layout]}
    if not detected:
        message = f"lists {files[0].path.name}, which is no mask or annotation file. {_NOT_READ}"
        raise Ambiguous(table, message, len(rows))
    named = (one for name, one in detected.items() if name not in ("masks", "vector"))
    if any(row.label for one in named for row in one.rows()):
        message = "has classes for annotation files, which name their own. Empty that column."
        raise Ambiguous(table, message, len(rows))
    found = read_formats(survey, detected)
    found.splits_listed = any(row.split for row in rows)
    found.pairs = list(_as_listed(tree, table, rows, found))
    paired = {pair.image for pair in found.pairs}
    found.lone_images, found.lone_labels = [image for image in images if image not in paired], []
    return found


def _as_listed(tree: Tree, table: Path, rows: list[Row], found: Found) -> Iterator[Pair]:
    """Gives each pair its rows' split, group and area, and checks that it has their labels."""
    pair_of = {pair.rows[0].image: pair for pair in found.pairs}
    rows_of: dict[File, list[Row]] = defaultdict(list)
    for row in rows:
        rows_of[row.image].append(row)
    split_of = {row.group: row.split for row in rows if row.group and row.split}
    for image, own in rows_of.items():
        groups, labels = {row.group for row in own} - {""}, {(row.mask, row.label) for row in own}
        places = dict.fromkeys((row.split, row.area) for row in own if row.split or row.area)
        if len(groups) > 1 or (len(places) > 1 and len(own) != len(places) * len(labels)):
            fault = f"the rows of {image.path.name} differ in their split or group. Give them one."
            raise Ambiguous(table, fault, len(rows_of))
        files = {row.mask.path for row in own if row.mask}
        blank = NoObject(image.path, found.outside)
        pair = pair_of.get(image) if files else Pair(image, blank, names.split_of(image.folders))
        if pair is None or files != {row.mask.path for row in pair.rows if row.mask}:
            fault = f"its labels cannot be read from {some(sorted(file.name for file in files))}."
            tree.error(image.path, f"{fault} Correct its rows in {table}.")
            continue
        if not files and found.outside == IGNORE:
            tree.warn(image.path, "shows no object, and is ignored, as no class is the background.")
        group = min(groups, default="")
        for split, area in places or [("", None)]:
            own_split = (split or split_of.get(group)) if found.splits_listed else pair.split
            yield replace(pair, split=own_split, group=group, area=area)


def _detect_formats(survey: Survey) -> dict[str, Detected]:
    """The formats that label at least one image, by name."""
    return {name: one for name, detect in FORMATS.items() if (one := detect(survey)).images}


def _together(survey: Survey, detected: dict[str, Detected]) -> dict[str, Detected]:
    """Chooses the formats to read together. Stops if two of them label images of one name."""
    rows: dict[str, list[Row]] = {name: [] for name in detected}
    for name, one in detected.items():
        with suppress(UserError):  # once that format is chosen, its reader will say why
            rows[name] = one.rows()
    images = {
        name: {row.image for row in own} or set(survey.images if detected[name].estimated else ())
        for name, own in rows.items()
    }
    # Masks often come with the vectors that they were made from, or with the area's outline.
    vectors = images.pop("vector", set())
    if rows.get("vector") and vectors.isdisjoint(chain(*images.values(), survey.masks.candidates)):
        images["vector"] = vectors
    elif vectors and not rows["vector"] and _are_predicted(chain(*rows.values())):
        images["vector"] = set()  # the older labels, which find their images by extent
    # Names count, and not files, since a converter such as labelme2voc copies the images.
    times = Counter(stem for own in images.values() for stem in {image.stem for image in own})
    shared = {image for image in chain(*images.values()) if times[image.stem] > 1}
    if twice := sorted("/".join(image.parts) for image in shared):
        choices = " or ".join(f"data.layout={name}" for name in images)
        listed = sorted((row for name in images for row in rows[name]), key=lambda r: r.image.parts)
        raise Unpaired(
            survey.tree.root,
            f"holds labels in several formats for {some(twice, 3)}. Choose with {choices}, or pass "
            "pairs.csv with one format's rows for each image.",
            min(detected[name].images for name in images),
            as_table(survey.tree, listed),
        )
    return {name: detected[name] for name in images}


def _are_predicted(rows: Iterable[Row]) -> bool:
    """Whether there are label files, and `leanseg predict` wrote each of them first."""
    paths = dict.fromkeys(row.mask.path for row in rows if row.mask)
    return bool(paths) and all(signature_of(path) or model_classes([path]) for path in paths)


def _survey(tree: Tree, options: Options) -> Survey:
    """Sorts the files into images, masks and others, and sets untouched predictions aside."""
    files = tree.select("data.masks", options.masks) if options.masks else tree.files
    images = rasters(tree.select("data.images", options.images)) if options.images else None
    if images == []:
        raise UserError(f"data.images={options.images} holds no image. Name the images' folder.")
    signable = {f for f in (*tree.files, *files, *(images or ())) if f.suffix in MASK_SUFFIXES}
    predicted = {file: signed for file in signable if (signed := signature_of(file.path))}
    labels = [file for file in files if file in predicted and predicted[file].is_mask]
    if labels and not options.masks:  # only those that somebody has corrected, or damaged
        keys = {file: stamp(file.path) for file in labels}
        seen = tree.ask("Reading predictions", keys, lambda f: {"corrected": is_corrected(f.path)})
        labels = [file for file in labels if file not in seen or seen[file]["corrected"]]
    unused = predicted.keys() - labels
    for file in unused:
        tree.leave(file.path, "was written by leanseg predict")
    shapes = {f: stamp(f.path) for f in files if not options.masks and stated_digest(f.path)}
    seen = tree.ask("Reading polygons", shapes, lambda f: {"untouched": is_untouched(f.path)})
    for file in (file for file in seen if seen[file]["untouched"]):
        tree.leave(file.path, _UNACCEPTED)
        unused.add(file)
    files = [file for file in files if file not in unused]
    every = [file for file in rasters(tree.files) if file not in predicted]
    images = images and [file for file in images if file not in predicted]
    if options.masks:
        masks = _match_masks(every, images, rasters(files), options)
    else:
        masks = _match_masks([*every, *labels], images, None, options)
        if not masks.candidates.keys() >= set(labels):  # their folder's name does not say "mask"
            named = list(dict.fromkeys([*masks.candidates, *labels]))
            masks = _match_masks(every, images, named, options)
        if unsigned := _unsigned([f for f in every if f not in masks.candidates], predicted):
            named = list(dict.fromkeys([*masks.candidates, *labels, *unsigned]))
            # If they are the images after all, fewer pair.
            masks = max(_match_masks(every, images, named, options), masks, key=Matches.count)
    # a_flipped.png beside a.png only looks like a mask, and may have polygons of its own.
    images = images or [
        file
        for file in every
        if not (own := masks.candidates.get(file))
        or (file.folders == own[0].folders and file.stem != own[0].stem)
    ]
    return Survey(tree, options, files, images, masks, json_formats(files))


def _unsigned(files: list[File], predictions: dict[File, Signed]) -> list[File]:
    """Finds the masks of `leanseg predict` whose signature an editor may have dropped."""
    # Their folder has signed masks or overlays, or its first file still has our palette.
    files = [file for file in files if file.suffix in (".png", ".tif")]
    homes = set(map(predicted_folder, predictions))
    for folders, first in {file.folders: file for file in reversed(files)}.items():
        with suppress(UserError):  # the check will say what is wrong with it
            if folders not in homes and mask_classes(first.path):
                homes.add(folders)
    return [file for file in files if file.folders in homes]


def _match_masks(
    files: list[File], images: list[File] | None, masks: list[File] | None, options: Options
) -> Matches:
    """Pairs images with masks. data.mask_suffix=none keeps only masks of their image's name."""
    if masks == []:  # data.masks names files of another format
        return Matches(files, {})
    if options.mask_suffix != "none":
        return match_rasters(files, images, masks, options.mask_suffix)
    matches = match_rasters(files, images, masks, None)
    for mask, own in list(matches.candidates.items()):
        if own and fold(mask.stem) != fold(own[0].stem):
            del matches.candidates[mask]
    return matches


def _refuse_broken_json(survey: Survey) -> None:
    """Stops at damaged JSON, since what is left of it may lack the keys that show its format."""
    for file, name in survey.json.items():
        if name == "empty" or file.path.stat().st_size <= MAX_TABLE_BYTES:
            try:
                read_json(file.path, encoding=survey.tree.encoding)
            except UserError as error:
                way_out = "If it holds no labels, name the files that do with data.masks."
                raise UserError(f"{error} {way_out}") from None


def _nothing_found(survey: Survey, present: list[str]) -> str:
    """Explains why no pair was found, and what to try."""
    tree, options = survey.tree, survey.options
    if present:
        return f"has no {options.layout} labels. Try data.layout={present[0]}."
    if tables := pair_tables(tree):
        given = shlex.quote(tree.relative(tables[0].path))
        return f"no mask has its image's name, but a table lists pairs: pass data.pairs={given}."
    kinds = Counter(("/".join(file.folders) or ".", file.suffix or "other") for file in tree.files)
    held = some(f"{count} {kind} in {folder}/" for (folder, kind), count in kinds.most_common())
    suffix = f" with a mask ending in {options.mask_suffix}" if options.mask_suffix else ""
    predicted = " Files from leanseg predict count once corrected, or if data.masks names them."
    predicted *= bool(tree.unused)
    return (
        f"no labelled image was found{suffix}. It holds {held or 'no files'}.{predicted} data.root "
        "must hold both the images and their masks, or COCO, GeoJSON, Label Studio, LabelMe or "
        "YOLO files, unpacked. If it does, name the folders with data.images and data.masks; a "
        "mask must be named as its image is, with or without an ending (data.mask_suffix). "
        f"{_NOT_READ}"
    )
