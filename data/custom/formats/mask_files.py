"""Reads images with mask images: plain folders, VOC, CVAT, Roboflow and the like."""

from collections import Counter, defaultdict

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.numbering import is_background, number_shapes
from leanseg.data.custom.classes.table import Table, by_value, class_rows, find_table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.pairing import is_preview
from leanseg.data.custom.files.tree import File, Row
from leanseg.data.custom.formats.reading import Detected, Survey
from leanseg.data.custom.masks import predictions
from leanseg.data.custom.masks.census import Census, take_census
from leanseg.data.custom.masks.class_masks import propose_rows, refuse_merged_classes
from leanseg.data.custom.masks.layers import Layers, warn_of_overlaps
from leanseg.data.custom.masks.legend import Legend, MaskFile
from leanseg.data.custom.masks.meaning import Meaning, interpret, on_or_off
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from leanseg.wording import counted, some


def detect(survey: Survey) -> Detected:
    rows = survey.rows_for(survey.masks.candidates, survey.masks.rows)
    return Detected(survey.masks.count(), lambda: _read(survey, rows), lambda: rows)


def _read(survey: Survey, rows: list[Row]) -> Found:
    """Works out what the masks' values mean, and pairs each image with its masks."""
    tree, options, matches, top = survey.tree, survey.options, survey.masks, len(survey.tree.notes)
    paired = [mask for masks in matches.masks_of().values() for mask in masks]
    census = take_census(tree, paired, options.soft_edges)
    try:
        table = find_table(tree, options.classes, paired)
    except Ambiguous:
        if survey.rows is None:  # a choice among the masks comes first, and may settle this too
            propose_rows(survey, census, None)
        raise
    if survey.rows is None:
        rows = propose_rows(survey, census, table)
    labels_of: dict[File, dict[File, str]] = defaultdict(dict)  # by image, then by mask
    for image, mask, _, label, *_ in rows:
        if mask and labels_of[image].setdefault(mask, label) != label:
            raise UserError(f"{mask.path}: has two classes in data.pairs. Keep one row.")
    masks = list(dict.fromkeys(mask for own in labels_of.values() for mask in own))
    census = predictions.with_overlaid(tree, masks, census)
    marking = {row.mask.path for row in rows if row.mask and row.label}
    predicted = {one.path: one for one in census if one.predicted and one.path not in marking}
    own_rows = [row for row in rows if row.mask and row.mask.path not in predicted]
    own_table = predictions.without_predicted(table)
    if marking:
        census = [one for one in census if one.path not in predicted]
        meaning, ids, outside = _by_class(own_rows, census, own_table, options)
    else:
        meaning = Meaning(Legend("stored", {}))  # if none can be read, the check will say why
        if census := predictions.own_masks(census):
            meaning = interpret(census, own_table, options)
        elif predicted:
            meaning = predictions.meaning_of_models(list(predicted.values()), own_table, options)
        ids, codes = meaning.legend.sources(), meaning.legend.ids
        named = (label for label, name in enumerate(meaning.classes) if is_background(name))
        outside = next(named, codes.get(0, IGNORE))
        marks = {colour for one in census for colour in one.colours} - {0}
        are_binary = len(marks) == 1 or (len(codes) == 2 and 0 in codes)
        if survey.rows is None and len(masks) > len(labels_of):
            note = "Where an image has several masks, each is an object of the one class."
            tree.notes.append(note)
        elif survey.rows is None and options.mask_values == "auto" and are_binary:
            refuse_merged_classes({r.image: [r.mask] for r in own_rows if r.mask}, own_table)
    models, own_paths = predictions.Predictions(meaning, ids, table), {one.path for one in census}
    legends = {path: models.legend(one, path in own_paths) for path, one in predicted.items()}
    if count := sum(legend is not meaning.legend for legend in legends.values()):
        note = f"From leanseg predict, and read by its classes: {counted(count, 'mask')}."
        tree.notes.append(note)
    found = Found([], meaning.classes, meaning.colours, ids | models.rows, outside)
    for image, own in labels_of.items():
        mask, label = next(iter(own.items()))
        files = [MaskFile(file.path, legends.get(file.path, meaning.legend)) for file in own]
        parts = tuple(zip(files, (ids.get(fold(name)) for name in own.values()), strict=True))
        drawn = Layers(parts, outside) if label or len(parts) > 1 else files[0]
        folders = [name for name in mask.folders if fold(name) != fold(label)]  # a class "train"
        split = names.split_of([*folders, *image.folders])
        its_rows = tuple(Row(image, file, label=name) for file, name in own.items())
        found.pairs.append(Pair(image, drawn, split, rows=its_rows))
    tree.problems += meaning.doubts
    if len(meaning.classes) > (1 if marking else 2):
        layers = [p.labels for p in found.pairs if isinstance(p.labels, Layers) and p.rows[1:]]
        warn_of_overlaps(tree, layers, meaning.classes)
    image, mask, homes = found.pairs[0].image, masks[0], {image.folders for image in labels_of}
    layout = (
        f"Layout: {counted(len(labels_of), 'image')} in {_folders(list(labels_of))}, with masks in "
        f"{_folders(masks)}. For example, {image.path.name} goes with {mask.path.name}."
    )
    tree.notes[top:] = [layout, *tree.notes[top:], *meaning.notes]
    lone, strays = matches.lone_images(), [m for m, own in matches.candidates.items() if not own]
    found.lone_images = [one for one in lone if one.folders in homes or not is_preview(one, image)]
    found.lone_labels = [one for one in strays if not is_preview(one, mask)]
    return found


def _by_class(
    rows: list[Row], census: list[Census], table: Table | None, options: Options
) -> tuple[Meaning, dict[str, int], int]:
    """Reads masks of one class each. Also returns the ids by label, and the id of the rest."""
    files = {row.label: row.mask.path for row in rows if row.mask}
    legend = on_or_off(census, options, any_value=True) if census else Legend("stored", {})
    if legend is None:
        raise Ambiguous(
            max(census, key=lambda one: len(one.codes)).path,
            "is the mask of one class, but holds several values. If all but 0 mark that class, "
            "pass data.mask_values=binary. If they are classes, leave the class column empty.",
        )
    listed = [entry.name for entry in class_rows(table)]
    order = sorted(filter(None, files), key=lambda label: (parse_value(label) or 0, fold(label)))
    numbering, outside, note = number_shapes(listed or order, options, table)
    values = by_value(class_rows(table)) if table and not table.exact else {}
    for label in (label for label in files if fold(label) not in numbering.ids):
        if fold(label) in numbering.ignored:
            numbering.add(label)
        elif (value := parse_value(label)) in values:
            numbering.ids[fold(label)] = numbering.ids[fold(values[value].name)]
        elif table and label:
            raise Ambiguous(files[label], f'its class "{label}" is not in {table.origin}. Add it.')
        else:
            raise Ambiguous(files[label], "has no class in data.pairs, as other masks do. Add it.")
    classes, colours = numbering.finish(table.origin if table else rows[0].image.path)
    note = f"Each mask marks one class. {note.replace('shape', 'mask')}"
    idle = Problem.of_idle_key("first_value", "each mask marks one class")
    doubts = [] if options.first_value is None else [idle]
    meaning = Meaning(legend, classes, colours, numbering.ignored, [note], doubts)
    return meaning, numbering.ids, outside


def _folders(files: list[File]) -> str:
    counts = Counter(file.folders for file in files)
    return some((f"{'/'.join(folders) or '.'}/" for folders, _ in counts.most_common()), 3)
