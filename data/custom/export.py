"""Opens and checks an export: its layout, its pairs and classes, its splits, and the doubts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from leanseg.choices import FORMATS
from leanseg.data.check.hold_out import held_out_area
from leanseg.data.check.leaks import Plan
from leanseg.data.check.problems import Unpaired
from leanseg.data.check.report import Report, check
from leanseg.data.check.sample import Split
from leanseg.data.check.tables import UNUSED_COLUMNS, Tables
from leanseg.data.custom.accounting import account, class_table, rows_of
from leanseg.data.custom.doubts import judged
from leanseg.data.custom.files.pair_table import as_table, parse_area, read_pairs
from leanseg.data.custom.files.splits import divide, draw, family
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.layout import detect_pairs, read_rows
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair, PairSource
from leanseg.data.custom.recall import entries_of, recall
from leanseg.data.run_tables import NO_RUN, Earlier, RunTables, saved_again, share_of_new, split_in
from leanseg.data.source import UNUSED, DataSet
from leanseg.errors import UserError
from leanseg.wording import counted, some

BETWEEN = "is left out, so that val shows nothing of train"


def check_export(
    root: Path,
    options: Options,
    fresh: bool = False,
    earlier: Earlier = NO_RUN,
    *,
    all_val: bool = False,
) -> Report:
    """Reads an export, loads every pair, and reports its splits, classes and problems.

    `fresh` ignores cached results, `earlier` holds the tables of a run that this one builds on,
    and `all_val` puts every pair in val.
    """
    tree, recalled = Tree(root, options.encoding), None
    if earlier.binding or all_val:  # a run's fold is in its tables, and means nothing elsewhere
        options = replace(options, folds=None)
    if earlier.binding:
        recalled = recall(tree, options, earlier, lambda: open_export(tree, options))
    if recalled is None:
        tree.forget()
        earlier = replace(earlier, binding=False)
    found, gone = recalled or (open_export(tree, options), [])
    pairs = found.pairs
    if all_val:
        pairs = list({(p.image, p.area): replace(p, split="val") for p in pairs}.values())
    options = replace(options, val_share=share_of_new(options.val_share, gone))
    report, pairs = _checked(tree, found, pairs, options, earlier, fresh, all_val)
    if not len(report.data_set.val) and len(report.data_set.train) == 1 and not recalled:
        pairs = _by_area(tree, report, pairs, options, earlier)
        report, pairs = _checked(tree, found, pairs, options, earlier, fresh=False)
    report = judged(tree, found, report, options, earlier)
    sizes = ", ".join(f"{k} {len(s.source):,}" for k, s in report.splits.items() if len(s.source))
    use = " Training does not use test; evaluate.split=test scores it." * ("test" in report.splits)
    between = [(tree.relative(p.image.path), "", BETWEEN) for p in pairs if p.split == UNUSED]
    files = {
        "pairs": as_table(tree, rows_of(pair for pair in pairs if pair.split != UNUSED)),
        "classes": class_table(found),
        "unused": [UNUSED_COLUMNS, *sorted([*found.unused, *between])],
    }
    sketches = (text for p, text in zip(pairs, report.sketches, strict=True) for _ in rows_of([p]))
    stored = zip(entries_of(tree, rows_of(pairs)), sketches, strict=True)
    entries = [entry._replace(sketch=text) for entry, text in stored]
    own = RunTables([*entries, *gone], files["classes"])
    notes = (*report.data_set.notes, f"Splits: {sizes}.{use}")
    data_set = replace(report.data_set, notes=notes, tables=own)
    return replace(report, data_set=data_set, tables=Tables(files, tuple(tree.read)))


def open_export(tree: Tree, options: Options) -> Found:
    """Finds an export's pairs and classes. Pairs that may still be held out have no split."""
    if options.layout not in ("auto", *FORMATS):
        raise UserError(f"data.layout={options.layout} is unknown. Use auto, {', '.join(FORMATS)}.")
    if options.pairs:
        table = tree.select("data.pairs", options.pairs)[0].path
        tree.notes.append(f"The pairs are those of {table}.")
        found = read_rows(tree, read_pairs(tree, table), table, options)
    else:
        found = detect_pairs(tree, options)
    if not found.pairs:
        lone = [f"{file.path}: has no image." for file in found.lone_labels]
        faults = some([f"{one.file}: {one.message}" for one in tree.problems] + lone, 2)
        fix = "Put the images in this folder, or name theirs with data.images."
        raise Unpaired(tree.root, f"no annotation has its image. {fix} {faults}")
    tree.notes.append(f"{counted(len(found.classes), 'class')}: {some(found.classes, 12)}.")
    pairs, spare = divide(tree, found, options)
    account(tree, found, pairs, spare, options)
    found.pairs = pairs
    return found


def _checked(
    tree: Tree,
    found: Found,
    pairs: Sequence[Pair],
    options: Options,
    earlier: Earlier,
    fresh: bool,
    all_val: bool = False,
) -> tuple[Report, list[Pair]]:
    """Loads every pair and holds out val. Returns the report, and the pairs with their splits."""
    sums = preferred = [""] * len(pairs)
    if earlier.entries or earlier.behind_weights:
        stored = entries_of(tree, [rows_of([pair])[0] for pair in pairs])
        sums = [entry.image_checksum for entry in stored]
        if not earlier.binding:
            preferred = list(map(split_in, earlier.match([e.image for e in stored], sums)))
    # Two splits may hold images of one name. Only a group or a mark of Roboflow's relates them.
    families = [family(pair) if pair.group or ".rf." in pair.image.stem else "" for pair in pairs]

    def plan(whole: Split) -> Plan:
        splits = [pair.split or "" for pair in pairs]
        former = saved_again(earlier.entries, sums, whole)
        if earlier.binding and not all_val:
            splits = [was or split for was, split in zip(former, splits, strict=True)]
        liked = [own or was for own, was in zip(preferred, former, strict=True)]
        draws = [draw(family(pair)) for pair in pairs]
        return Plan(splits, draws, options.val_share, families, liked, options.folds, options.fold)

    def seen(whole: Split) -> list[bool]:
        areas = [str(pair.area or "") for pair in pairs]
        return earlier.seen(sums, areas, whole) if whole.good else []

    source, nothing = PairSource(tuple(pairs), options), PairSource((), options)
    report = check(
        DataSet(source, nothing, found.classes, found.colours, notes=tuple(tree.notes)),
        str(tree.root),
        plan=plan,
        seen=seen,
        found=tree.problems,
        rotation_settled=options.rotate_masks,
        fresh=fresh,
    )
    return report, [replace(p, split=own) for p, own in zip(pairs, report.chosen, strict=True)]


def _by_area(
    tree: Tree, report: Report, pairs: list[Pair], options: Options, earlier: Earlier
) -> list[Pair]:
    """Divides the only good image into an area for train and an area for val."""
    name = report.data_set.train.name(0)
    pair = next(pair for pair in pairs if str(pair.image.path) == name and pair.split == "train")
    mask = PairSource((pair,), replace(options, longer_side=None)).load_mask(0)
    checksum = entries_of(tree, rows_of([pair]))[0].image_checksum
    former = {e.split: e.area for e in earlier.entries if e.image_checksum == checksum}
    train, val = (parse_area(former.get(split, ""), name) for split in ("train", "val"))
    areas = (train, val) if train and val else held_out_area(mask, options.val_share)
    if pair.area or not areas:
        fault = f"{name} is the only image, and cannot be divided between train and val."
        raise UserError(f"{fault} Label more of it, or add another image.")
    strip = f"a strip with {options.val_share:.0%} of its labels"
    tree.notes.append(f"There is one image, so {strip} is held out (data.val_share): {areas[1]}.")
    parts = [replace(pair, area=areas[0]), replace(pair, area=areas[1], split="val")]
    return [part for each in pairs for part in (parts if each is pair else [each])]
