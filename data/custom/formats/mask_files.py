"""The layout of images with mask images: plain folders, VOC, CVAT, Roboflow and the like."""

from collections import Counter, defaultdict

from leanseg.data.check.problems import Ambiguous, Problem, counted, some
from leanseg.data.custom.classes.cells import parse_value
from leanseg.data.custom.classes.finding import find_table
from leanseg.data.custom.classes.numbering import is_background, number_shapes
from leanseg.data.custom.classes.table import Table, by_value, class_rows
from leanseg.data.custom.files import names
from leanseg.data.custom.files.competing_masks import is_decoy, masks_by_image
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.pairing import Matches
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.formats.mask_rows import propose_rows
from leanseg.data.custom.masks.census import Census, take_census
from leanseg.data.custom.masks.class_masks import are_binary, refuse_merged_classes
from leanseg.data.custom.masks.layers import Layers, overlaps
from leanseg.data.custom.masks.legend import Legend, MaskFile
from leanseg.data.custom.masks.meaning import Meaning, map_values_to_classes, on_or_off
from leanseg.data.custom.masks.predictions import (
    Predictions,
    meaning_without_masks,
    own_masks,
    with_overlaid,
    without_predicted,
)
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Detected, Found, Pair, Survey
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold
from leanseg.data.source import IGNORE
from leanseg.errors import UserError

SUFFIXES = {*IMAGE_SUFFIXES, ".npy"}


def detect(survey: Survey) -> Detected:
    masks = survey.masks
    return Detected(masks.count(), lambda: read_mask_files(survey.tree, masks, survey.options))


def read_mask_files(tree: Tree, matches: Matches, options: Options) -> Found:
    problems: list[Problem] = []
    notes: list[str] = []
    paired = [mask for masks in masks_by_image(matches)[0].values() for mask in masks]
    census = take_census([mask.path for mask in paired], tree.root, options.soft_edges)
    try:
        table = find_table(tree, options, paired, problems)
    except Ambiguous:
        if matches.rows is None:  # a choice among the masks comes first, and may settle this too
            propose_rows(tree, matches, census, None, options)
        raise
    if (rows := matches.rows) is None:
        rows, faults, notes = propose_rows(tree, matches, census, table, options)
        problems += faults
    labels_of: dict[File, dict[File, str]] = defaultdict(dict)  # by image, then by mask
    for image, mask, _, label, *_ in rows:
        if mask and labels_of[image].setdefault(mask, label) != label:
            raise UserError(f"{mask.path}: has two classes in data.pairs. Keep one row.")
    masks = list(dict.fromkeys(mask for own in labels_of.values() for mask in own))
    census = with_overlaid(tree, masks, census)
    marking = {row.mask.path for row in rows if row.mask and row.label}
    predicted = {one.path: one for one in census if one.predicted and one.path not in marking}
    own_rows = [row for row in rows if not (row.mask and row.mask.path in predicted)]
    own_table = without_predicted(table)
    if by_class := any(row.label for row in rows):
        census = [one for one in census if one.path not in predicted]
        meaning, ids, outside = _by_class(own_rows, census, own_table, options)
    else:
        census = own_masks(census)
        meaning = Meaning(Legend("stored", {}), (), (), [])  # the check will say why, file by file
        if census:
            meaning = map_values_to_classes(census, own_table, options)
        elif predicted:
            meaning = meaning_without_masks(list(predicted.values()), own_table, options)
        ids = meaning.legend.sources()
        named = (label for label, name in enumerate(meaning.classes) if is_background(name))
        outside = next(named, meaning.legend.ids.get(0, IGNORE))
        is_guessed = matches.rows is None and options.mask_values == "auto"
        if matches.rows is None and len(masks) > len(labels_of):
            notes.append("Where an image has several masks, each is an object of the one class.")
        elif is_guessed and are_binary(census, meaning.legend):
            refuse_merged_classes({r.image: [r.mask] for r in own_rows if r.mask}, own_table)
    problems += meaning.doubts
    models, own_paths = Predictions(meaning, ids, table), {one.path for one in census}
    legends = {path: models.legend(one, path in own_paths) for path, one in predicted.items()}
    if count := sum(legend is not meaning.legend for legend in legends.values()):
        notes.append(f"From leanseg predict, and read by its classes: {counted(count, 'mask')}.")
    pairs = []
    for image, own in labels_of.items():
        mask, label = next(iter(own.items()))
        folders = [folder for folder in mask.folders if fold(folder) != fold(label)]  # a train
        parts = tuple(
            (MaskFile(file.path, legends.get(file.path, meaning.legend)), ids.get(fold(name)))
            for file, name in own.items()
        )
        drawn = Layers(parts, outside) if label or len(parts) > 1 else parts[0][0]
        its_rows = tuple(Row(image, file, label=name) for file, name in own.items())
        split = names.split_of(image.folders) or names.split_of(folders)
        pairs.append(Pair(image, drawn, split, rows=its_rows))
    several = [p.labels for p in pairs if isinstance(p.labels, Layers) and len(p.rows) > 1]
    if several and len(meaning.classes) > (1 if by_class else 2):
        problems += overlaps(several, meaning.classes, tree.root)
    first, its_mask = pairs[0].image, masks[0]
    layout = (
        f"Layout: {counted(len(pairs), 'image')} in {_folders(list(labels_of))}, with masks in "
        f"{_folders(masks)}. For example, {first.path.name} goes with {its_mask.path.name}."
    )
    notes = [layout, *notes, *meaning.notes]
    homes = {image.folders for image in labels_of}
    lone = [i for i in matches.lone_images() if i.folders in homes or not is_decoy(i, first)]
    strays = [m for m, own in matches.candidates.items() if not own and not is_decoy(m, its_mask)]
    ids = ids | models.rows
    return Found(
        pairs, meaning.classes, meaning.colours, notes, problems, lone, strays, ids, outside
    )


def _by_class(
    rows: list[Row], census: list[Census], table: Table | None, options: Options
) -> tuple[Meaning, dict[str, int], int]:
    """Reads masks of one class each. Also gives the ids by folded label, and that outside all."""
    files = {row.label: row.mask.path for row in rows if row.mask}
    legend = on_or_off(census, options, any_value=True) if census else Legend("stored", {})
    if legend is None:
        raise Ambiguous(
            max(census, key=lambda one: len(one.codes)).path,
            "is the mask of one class, but holds several values. If all but 0 mark that class, "
            "pass data.mask_values=binary. If they are classes, leave the class column empty.",
            len(census),
        )
    listed = [entry.name for entry in class_rows(table)]
    order = sorted(filter(None, files), key=lambda label: (parse_value(label) or 0, fold(label)))
    numbering, outside, note = number_shapes(listed or order, options, table)
    values = by_value(class_rows(table)) if table and not table.exact else {}
    for label, path in files.items():
        if fold(label) in numbering.ignored and fold(label) not in numbering.ids:
            numbering.add(label)
        elif fold(label) not in numbering.ids and (value := parse_value(label)) in values:
            numbering.ids[fold(label)] = numbering.ids[fold(values[value].name)]
        elif fold(label) not in numbering.ids:
            fault = f'its class "{label}" is not in {table.origin}' if table and label else ""
            message = f"{fault or 'has no class in data.pairs, as other masks do'}. Add it."
            raise Ambiguous(path, message, len(census))
    classes, colours = numbering.finish(table.origin if table else rows[0].image.path, len(census))
    notes = [f"Each mask marks one class. {note.replace('shape', 'mask')}"]
    idle = [Problem.of_idle_key("first_value", "each mask marks one class")]
    doubts = [] if options.first_value is None else idle
    meaning = Meaning(legend, classes, colours, notes, numbering.ignored, doubts)
    return meaning, numbering.ids, outside


def _folders(files: list[File]) -> str:
    counts = Counter(file.folders for file in files)
    return some((f"{'/'.join(folders) or '.'}/" for folders, _ in counts.most_common()), 3)
