"""Pairs images with GeoJSON, GeoPackage or shapefiles, and finds the classes in those."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable

from leanseg.data.check.problems import Ambiguous
from leanseg.data.check.sweep import Answer, sweep
from leanseg.data.custom.classes.cells import as_title, parse_value
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.classes.table import by_value, class_rows
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import Matches, match, one_to_one
from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.formats import vector_files
from leanseg.data.custom.formats.reading import (
    SMALLER_ON_TOP,
    Detected,
    Reading,
    Survey,
    with_predicted,
)
from leanseg.data.custom.formats.vector_files import (
    PREDICTED,
    UNCLASSIFIED,
    Properties,
    read_features,
    stamps,
)
from leanseg.data.custom.formats.vector_shapes import VectorShapes, label_of, place
from leanseg.data.custom.pairs import Found
from leanseg.data.io.cache_files import digest
from leanseg.data.io.gdal import gdal, image_stamp, place_of
from leanseg.data.io.predicted_shapes import model_classes
from leanseg.data.io.stored import image_header
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE, Area
from leanseg.errors import UserError
from leanseg.wording import counted, some

_CLASS_FIELDS = {"class", "classname", "classid", "classification", "classificationname"}
_CLASS_FIELDS |= {"label", "labelname", "category", "categoryname"}
_MOST_VALUES = 1000  # that are kept of a property; far more than there may be classes


def detect(survey: Survey) -> Detected:
    files = survey.json_files("vector")
    if files:  # QuPath writes [] for an image without objects
        files += [row.mask for row in _by_name(survey, survey.json_files("empty")) if row.mask]
    files += [f for f in survey.files if f.suffix in (".geojson", *vector_files.SIGNATURES)]
    rows = survey.rows_for(files, lambda: _by_name(survey, files))
    count = len({row.image for row in rows}) or len(survey.images) * bool(files)
    return Detected(count, lambda: _read(survey, files, rows), lambda: rows, estimated=not rows)


def _by_name(survey: Survey, files: list[File]) -> list[Row]:
    """Pairs the vector files with the images that they are named after."""
    found = match(survey.images, files, survey.options.mask_suffix).candidates if files else {}
    older = _unnamed(files, [file for file, own in found.items() if own])
    if len(older) > 1:  # SpaceNet's names share only their ends
        ending = defaultdict(list)
        for image in survey.images:
            ending[image.stem.rpartition("_")[2]].append(image)
        if 2 * len(ending.keys() & {file.stem.rpartition("_")[2] for file in older}) > len(ending):
            found |= {file: ending[file.stem.rpartition("_")[2]] for file in older}
    found = with_predicted(survey.images, found) if files else found
    return [Row(image, file) for file, images in found.items() for image in images]


def _unnamed(files: list[File], named: Iterable[File]) -> list[File]:
    """The user's own files, if none is `named` after an image. Predictions have no say in that."""
    if all(model_classes([file.path]) for file in named):
        return [file for file in files if not model_classes([file.path])]
    return []


def _read(survey: Survey, files: list[File], rows: list[Row]) -> Found:
    """Pairs the images with their vector files: as `rows` say, or else by their extents."""
    tree, reading = survey.tree, Reading(survey, files)
    times = Counter(row.mask for row in rows)
    if survey.rows is None and (shared := next((f for f in files if times[f] > 1), None)):
        rivals = [row.image for row in rows if row.mask is shared]
        one_to_one(tree, Matches([], {shared: rivals}))  # which stops, and offers each
    wide = _unnamed(files, filter(None, times)) if survey.rows is None else []
    if wide := wide if rows else files:
        rows = [*rows, *_by_extent(survey, wide, {row.image for row in rows})]
    rows_of: dict[File, list[Row]] = defaultdict(list)
    for row in rows:
        rows_of[row.image].append(Row(row.image, row.mask, label=row.label))
    field = _number(reading, [(row.mask, row.label) for row in rows if row.mask])
    for image, own in rows_of.items():
        parts = tuple((row.mask.path, row.label) for row in own if row.mask)
        shapes = VectorShapes(parts, field, reading.found.ids, reading.found.outside, tree.encoding)
        masks = [row.mask for row in own if row.mask]
        splits = {names.split_of((*file.folders, file.stem * (file in wide))) for file in masks}
        reading.pair(image, shapes, own, names.split_of(image.folders) or min(splits, key=str))
    crowded = next((own for own in rows_of.values() if len(own) > 1), None)
    fix = "If each is a class, fill in the class column of pairs.csv."
    one_a_split = len(wide) == len({names.split_of(file.parts) for file in wide})
    if not (crowded or field or one_a_split):
        listed = some(file.path.name for file in wide)
        tree.error(tree.root, f"{listed} name no classes, and are read as one. {fix}", "pairs")
    if crowded and survey.rows is None:
        listed = some(row.mask.path.name for row in crowded if row.mask)
        fault = f"is labelled by {listed}, which are painted together."
        fix = f"If one is a copy or no labels, name the others with data.masks. {fix}"
        tree.error(crowded[0].image.path, f"{fault} {fix}", confirm="pairs")
    used = {row.mask for row in rows}
    return reading.finish("vector labels", (file for file in files if file not in used))


def _by_extent(survey: Survey, files: list[File], named: set[File]) -> list[Row]:
    """Gives each image the files that have a polygon on it, or else one whose extent it meets.

    The `named` images have a file of their own, and take no other.
    """
    images = [i for i in survey.images if not (i in named or survey.masks.candidates.get(i))]
    splits = [names.split_of((*file.folders, file.stem)) for file in files]
    advice = "If a file labels one image, give it that image's name, or list them in data.pairs."
    if len(files) > vector_files.HELD_FILES:
        fault = f"is one of {len(files):,} vector files that are named after no image"
        raise Ambiguous(files[0].path, f"{fault}. {advice} If not, merge them into one.")

    def files_of(index: int) -> Answer:
        image = images[index]
        try:
            where, whole = place_of(image.path), Area(0, 0, *image_header(image.path)[:2])
        except UserError:  # the check will say what is wrong with it
            return {"files": [0]}
        home, counts = names.split_of(image.folders), {}
        for at, file in enumerate(files):
            features = read_features(file.path, survey.tree.encoding)
            placed = place(features, where, whole, own=len(images) == 1)
            # The extents of two splits' files overlap, if their tiles were drawn at random.
            if placed and (splits[at] in (None, home) or home not in {*splits} - {None}):
                inner = Area(1, 1, whole.bottom - 1, whole.right - 1)  # a neighbour's may touch it
                with gdal():
                    counts[at] = len(features.within(placed.box(inner)))
        marked = [at for at, count in counts.items() if count]
        return {"files": marked or list(counts)[:1], "empty": bool(counts and not marked)}

    version = digest([str(len(images) == 1), *(stamps(file.path) for file in files)])
    keys = [f"{version} {image_stamp(image.path)}" for image in images]
    rows, answers = [], sweep("Placing labels", str(survey.tree.root), keys, files_of)
    for image, answer in zip(images, answers, strict=True):
        if isinstance(answer, UserError):
            raise answer
        rows += [Row(image, files[at]) for at in answer["files"]]
    if not ((labelled := len({row.image for row in rows})) or named):
        advice += " If it labels many, they need coordinates, and it needs its true CRS."
        raise Ambiguous(files[0].path, f"is named after no image, and overlaps none. {advice}")
    if labelled and named:
        note = f"Labelled by their own files, and not by {some(file.path.name for file in files)}"
        survey.tree.notes.append(f"{note}: {counted(len(named), 'image')}.")
    empty = sum(answer.get("empty", 0) for answer in answers if isinstance(answer, dict))
    if 2 * empty > labelled:
        fault = f"has no polygon on {empty:,} of the images in its extent, which become background."
        fix = "Remove from pairs.csv those that nobody has labelled."
        survey.tree.error(files[0].path, f"{fault} {fix}", confirm="pairs")
    if count := len(images) - labelled:
        note = f"Outside the labels' extent, and so not labelled: {counted(count, 'image')}."
        fix = "If one shows no object, give it the mask none in pairs.csv."
        survey.tree.notes.append(f"{note} {fix}")
    return rows


def _number(reading: Reading, files: list[tuple[File, str]]) -> str | None:
    """Numbers the classes, and returns the property that holds them.

    Each file comes with the class that pairs.csv gives all its features, if it gives one.
    """
    tree, table = reading.tree, reading.table

    def summary(part: tuple[File, str]) -> Answer:
        features = read_features(part[0].path, tree.encoding)
        areas = _values([own for _, own in features.polygons])
        return {"areas": areas, "flat": _values(features.flat)}

    keys = {part: f"{stamps(part[0].path)} {tree.encoding}" for part in files}
    readable = [(*part, one) for part, one in tree.ask("Reading features", keys, summary).items()]
    unsettled = [one["areas"] or one["flat"] for _, given, one in readable if not given]
    field = _class_field(reading, [own for own in unsettled if PREDICTED not in own])

    def labels(kind: str) -> dict[str, File]:
        return {
            label: file
            for file, given, one in readable
            if one[kind]
            for own in [one[kind].get(PREDICTED) or one[kind].get(field, [label_of({}, field)])]
            for label in ([given] if given else own)
        }

    areas, flat = labels("areas"), labels("flat")
    # QuPath leaves out the classes that end in a star, such as Ignore* and Region*.
    spare = [label for label in areas if label == UNCLASSIFIED or label.endswith("*")]
    own = sorted(areas.keys() - spare, key=lambda text: (parse_value(text) or 0, fold(text), text))
    ids = reading.number(reading.listed or own, [*areas, *flat])
    if table and not table.exact and (table.has_values or is_background(reading.listed[0])):
        for value, entry in by_value(class_rows(table)).items():
            if str(value) in areas:
                ids.setdefault(str(value), ids[fold(entry.name)])
    for label in spare:
        if fold(label) not in ids:
            ids[fold(label)] = IGNORE
            message = f"its {label} areas are ignored. classes.csv can give them a class."
            tree.warn(areas[label].path, message)
    for label, file in flat.items():
        message = f'the points or lines of "{label}" cover no area'
        if not areas or (label not in (*areas, UNCLASSIFIED) and ids.get(fold(label)) != IGNORE):
            way_out = f", or pass {shlex.quote(f'data.ignore=[{label!r}]')}" * bool(areas)
            raise Ambiguous(file.path, f"{message}. Buffer them into polygons{way_out}.")
        tree.warn(file.path, f"{message}, and are left out.")
    source = f'The property "{field}" gives the classes. ' if field else ""
    tree.notes.append(source + SMALLER_ON_TOP)
    return field


def _values(features: list[Properties]) -> dict[str, list[str]]:
    """The values of each property. The key "" shows that there are features, even without one."""
    keys = dict.fromkeys(key for own in features for key in own)
    values = {key: sorted({label_of(own, key) for own in features})[:_MOST_VALUES] for key in keys}
    return values | {"": []} if features else {}


def _class_field(reading: Reading, files: list[dict[str, list[str]]]) -> str | None:
    """The property that holds the class, or None if all features are of one."""
    examples: dict[str, set[str]] = defaultdict(set)
    for own in files:
        for key in filter(None, own):
            examples[key].update(own[key])
    given = reading.survey.options.label_field
    if fold(given or "") == "none" or not (examples or (given and any(files))):
        return None
    wanted = {as_title(given), as_title(f"{given}.name")} if given else _CLASS_FIELDS
    fits = [given] if given in examples else [key for key in examples if as_title(key) in wanted]
    if len(fits) == 1:
        return fits[0]
    listed = "; ".join(
        f"{key} ({some(sorted(examples[key] - {UNCLASSIFIED}), 3)})"
        for key in [*dict.fromkeys([*fits, *examples])][:30]
    )
    fault = f'has no property "{given}"' if given else "does not show which property is the class"
    raise Ambiguous(
        reading.files[0].path,
        f"{fault}. Name one with data.label_field=NAME, or pass data.label_field=none if all "
        f"features are of one class. The properties are: {listed or 'none'}.",
    )
