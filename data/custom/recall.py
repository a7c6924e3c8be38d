"""Opens an export through a run's own tables, so that its splits and classes stay as they were."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from leanseg.data.custom.accounting import rows_of
from leanseg.data.custom.classes.table import read_table
from leanseg.data.custom.files.pair_table import NO_OBJECT, parse_area, row_cells
from leanseg.data.custom.files.tree import File, Row, Tree, rasters
from leanseg.data.custom.layout import read_rows
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found
from leanseg.data.io.text import fold
from leanseg.data.run_tables import CLASSES, PAIRS, Earlier, Entry, checksums
from leanseg.errors import UserError
from leanseg.wording import counted, printable, some

Labels = list[tuple[File | None, str]]  # an image's masks, each with the class that it marks


def entries_of(tree: Tree, rows: Sequence[Row]) -> list[Entry]:
    """The rows of pairs.csv with their files' checksums, as a run stores them."""
    sums = _checksums(tree, (file for row in rows for file in row[:2] if file), "pairs")
    return [Entry(*row_cells(tree, r), sums[r.image], sums[r.mask] if r.mask else "") for r in rows]


def recall(
    tree: Tree, options: Options, earlier: Earlier, detect: Callable[[], Found]
) -> tuple[Found, list[Entry]] | None:
    """Finds the files of a run's stored pairs, and adds any new pairs to them.

    Also gives the run's rows whose files are gone. New pairs may have no split yet.
    `detect` reads the export afresh, which only finds new pairs and the labels of moved ones.
    An export in another folder that lacks most of the run's images is other data, and gives None.
    """
    assert earlier.run is not None
    table = earlier.run / PAIRS
    try:
        present, failure = detect(), None
    except UserError as error:
        present, failure = Found(), error
    tree.notes, tree.problems = [], []
    proposed: dict[File, list[Row]] = defaultdict(list)
    for row in rows_of(present.pairs):
        tree.by_name[_name(tree, row.image)] = row.image  # also one from outside the root
        proposed[row.image].append(row)
    stored = {name for entry in earlier.entries for name in entry[:2]}
    named = [file for name in sorted(stored) if (file := tree.named(name))]
    suffixes = {os.path.splitext(name)[1].lower() for name in stored}
    sums = _checksums(tree, [*named, *proposed, *(f for f in tree.files if f.suffix in suffixes)])
    labels = {row.mask for rows in proposed.values() for row in rows}
    files = [file for file in sums if file in proposed or file not in labels]
    matched = earlier.match([_name(tree, file) for file in files], [sums[file] for file in files])
    images = {file: rows for file, rows in zip(files, matched, strict=True) if rows}
    unchanged = sum(sums[file] == rows[0].image_checksum for file, rows in images.items())
    if earlier.elsewhere and 2 * unchanged < len({entry.image for entry in earlier.entries}):
        return None
    by_content: dict[str, list[File]] = defaultdict(list)
    for file, checksum in sums.items():
        by_content[checksum].append(file)
    places = {entry: at for at, entry in enumerate(earlier.entries)}
    rows: list[Row] = []
    gone = earlier.gone(matched)
    for image, own in sorted(images.items(), key=lambda item: places[item[1][0]]):
        masks = _labels(tree, by_content, image, own, proposed.get(image, []))
        if masks is None:
            fix = "Restore them, or remove this image."
            tree.error(image.path, f"its labels, {own[0].mask}, are gone. {fix}")
            gone += own
            continue
        for split, group, area in dict.fromkeys((e.split, e.group, e.area) for e in own):
            part = parse_area(area, f"{table}: {own[0].image}")
            rows += [Row(image, mask, split, label, group, part) for mask, label in masks]
    if not rows:
        example = earlier.entries[0].image
        fault = f"holds none of the run's images with their labels, such as {example}."
        raise UserError(f"{tree.root} {fault} Name the folder that they are in with data.root.")
    new = [image for image in proposed if image not in images]
    rows += [row for image in new for row in proposed[image]]
    old_labels = {entry.mask_checksum for entry in earlier.entries}
    if changed := [row.mask for row in rows if row.mask and sums.get(row.mask) not in old_labels]:
        _require_same_meaning(present, earlier, changed[0])
    exact = replace(options, classes=str((earlier.run / CLASSES).absolute()), ignore=())
    found = read_rows(tree, rows, table, exact)
    moved = sum(_name(tree, file) != own[0].image for file, own in images.items())
    counts = {"moved": moved, "new": len(new), "gone": len({entry.image for entry in gone})}
    changes = ", ".join(f"{counted(n, 'image')} {what}" for what, n in counts.items() if n)
    tree.notes = [f"The pairs, splits and classes are the run's own{changes and ': '}{changes}."]
    used = {file for row in rows for file in row[:2]}
    strangers = rasters(tree.files) if failure else present.lone_images
    if strangers := [file for file in strangers if file not in used]:
        why = f"no new pair could be looked for: {failure}" if failure else "they have no labels."
        names = some((file.path.name for file in strangers), 3)
        tree.warn(tree.root, f"not used: {names}, since {why}")
    return found, gone


def _labels(
    tree: Tree, by_content: dict[str, list[File]], image: File, stored: list[Entry], rows: list[Row]
) -> Labels | None:
    """Finds an image's labels by their stored paths, its new `rows`, or their content."""
    own = list({(entry.mask, entry.label): entry for entry in stored}.values())
    paired: Labels = list(dict.fromkeys((row.mask, row.label) for row in rows))

    def found_by(find: Callable[[Entry], File | None]) -> Labels | None:
        masks = [(None if e.mask == NO_OBJECT else find(e), e.label) for e in own]
        is_whole = all(m or e.mask == NO_OBJECT for (m, _), e in zip(masks, own, strict=True))
        return masks if is_whole else None

    def by_checksum(entry: Entry) -> File | None:
        name, files = os.path.basename(entry.mask), by_content.get(entry.mask_checksum, [])
        return max(files, key=lambda file: file.path.name == name, default=None)

    in_place = found_by(lambda entry: tree.named(entry.mask))
    if in_place and _name(tree, image) == own[0].image:  # it may have gained a class's mask
        is_kept = {mask for mask, _ in in_place if mask} <= {mask for mask, _ in paired}
        return paired if paired and is_kept else in_place
    return paired or found_by(by_checksum) or in_place


def _require_same_meaning(present: Found, earlier: Earlier, changed: File) -> None:
    """Stops if labels that were exported again give the run's classes other values."""
    assert earlier.run is not None
    stored = read_table(earlier.run / CLASSES)
    was = {entry.source: entry.name for entry in stored.entries}
    for source, label in present.ids.items():
        old, new = was.get(fold(source)), (*present.classes[label : label + 1], "__ignore__")[0]
        if old and old != new and (new in was.values() or old in present.classes):
            raise UserError(
                f"{changed.path} is new or has changed, and the export now reads {source} as "
                f'"{new}", where the run read it as "{old}". If the run is right, correct the '
                f"export's class table. If not, start a new run with init={earlier.run}."
            )


def _name(tree: Tree, file: File) -> str:
    return printable(tree.relative(file.path))


def _checksums(tree: Tree, files: Iterable[File], kind: str = "files") -> dict[File, str]:
    each = list(dict.fromkeys(files))
    return dict(zip(each, checksums([f.path for f in each], f"{kind} {tree.root}"), strict=True))
