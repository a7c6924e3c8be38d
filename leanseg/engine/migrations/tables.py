"""Gives a run from before the tables were stored its tables, by the rules that it was made with."""

import encodings.aliases
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath

from leanseg.config.data import CustomDataConfig
from leanseg.config.run_file import CONFIG_FILE, read_config
from leanseg.config.schema import Config
from leanseg.data.custom.accounting import class_table, rows_of
from leanseg.data.custom.export import open_export
from leanseg.data.custom.files.splits import draw, family
from leanseg.data.custom.files.tree import Tree
from leanseg.data.custom.pairs import Pair
from leanseg.data.custom.recall import entries_of
from leanseg.data.io.text import MAX_TABLE_BYTES
from leanseg.data.items import item_draws
from leanseg.data.run_tables import Entry, RunTables
from leanseg.engine.datasets.opening import export_options
from leanseg.engine.inference.findings import read_findings
from leanseg.engine.records.checkpoints import checkpoint_files, newest_checkpoint
from leanseg.engine.records.summary import read_summary
from leanseg.engine.records.weights import FILE_NAME, read_info
from leanseg.errors import UserError

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".labels")


def migrated_tables(run: Path, cfg: Config) -> RunTables | None:
    """Works out an older run's tables. None if it trained on nothing, or the classes differ."""
    data, saved = cfg.data, [*checkpoint_files(run).values(), *run.glob(FILE_NAME)]
    if not (saved and isinstance(data, CustomDataConfig)):
        return None
    if "train_set" in cfg.from_python:
        if not cfg.given or cfg.given.train_set is None or cfg.given.val_set is not None:
            return None
        draws = enumerate(item_draws(len(cfg.given.train_set), data.val_share))
        splits = {f"train_set[{i}]": "val" if x < data.val_share else "train" for i, x in draws}
        return RunTables([Entry(name, "", split) for name, split in splits.items()])
    checkpoint = None if (run / FILE_NAME).exists() else newest_checkpoint(run, print)
    classes = tuple(checkpoint["setting"]["classes"]) if checkpoint else read_info(run).classes
    tree = Tree(Path(str(data.root)).expanduser().absolute(), data.encoding)
    tree.encoding = tree.encoding or _encoding_of(classes, tree)
    found = open_export(tree, export_options(data))
    if found.classes != classes:
        return None  # its classes are matched by name, or refused, as for any other data
    pairs = found.pairs
    if any(pair.split is None for pair in pairs):
        pairs = _with_old_splits(pairs, run, data.val_share, max(map(_time_of, saved)))
    print(f"{run} is from an older leanseg, so its tables are worked out from the files' names.")
    return RunTables(entries_of(tree, rows_of(pairs)), class_table(found))


def _with_old_splits(pairs: list[Pair], run: Path, share: float, ended: float) -> list[Pair]:
    """Splits as older runs did, by a hash of each path, and refuses if the files have moved.

    The images of val that the run's report shows are the evidence of where the files were.
    """
    free, shown = [pair for pair in pairs if pair.split is None], _shown_of_val(run)
    namings: list[Callable[[Pair], str]] = [family]
    root = read_config(run / CONFIG_FILE).data.root or ""
    if len(homes := {path.parent for path in shown}) == 1 and min(homes).is_relative_to(root):
        folders = min(homes).relative_to(root).parts  # all may have been in this one folder
        namings.append(lambda p: family(replace(p, image=replace(p.image, folders=folders))))
    older = [pair for pair in free if _time_of(pair.image.path) <= ended] or free
    for naming in reversed(namings) if _have_moved(shown, free, root) else [family]:
        # Images that are newer than the run may have been added, or only edited.
        limit = min(_limit({draw(naming(p)) for p in own}, share) for own in (free, older))
        val = [pair for pair in free if draw(naming(pair)) < limit]
        names, held = {pair.image.path.name for pair in free}, {p.image.path.name for p in val}
        left = {path.name for path in shown} & names
        if (left and left <= held) if shown else not _is_rearranged(free, ended):
            break
    else:
        raise UserError(
            f"{run} is from an older leanseg, which chose val by the images' paths, and these "
            "have changed. Put the files back for this one command, which stores the split. Or "
            "name val yourself, with evaluate's data.val."
            + f" If no image has moved, run: touch {run / FILE_NAME}"
            * (not shown)
        )
    chosen = set(map(id, val))
    splits = [pair.split or ("val" if id(pair) in chosen else "train") for pair in pairs]
    both = [replace(pair, split="train") for pair in val if len(val) == len(free)]  # one image
    return [*both, *(replace(p, split=split) for p, split in zip(pairs, splits, strict=True))]


def _have_moved(shown: Sequence[PurePath], pairs: list[Pair], root: str) -> bool:
    present = {PurePath(root, *pair.image.parts) for pair in pairs}
    return bool(shown) and present.isdisjoint(shown)


def _is_rearranged(pairs: list[Pair], ended: float) -> bool:
    """Whether a folder of images has changed since the run, though nothing in it is new."""
    folders = {up for p in pairs for up in p.image.path.parents[: len(p.image.folders)]}
    changed = (folder for folder in folders if _time_of(folder) > ended)
    return any(all(entry.lstat().st_mtime <= ended for entry in one.iterdir()) for one in changed)


def _limit(draws: set[float], share: float) -> float:
    """Finds the draw below which images were held out: `share`, or a rank in a small set."""
    order = sorted(draws)
    count, wanted = sum(number < share for number in order), share * len(order)
    if not wanted / 2 <= count <= wanted * 1.5:
        count = round(wanted)
    return order[min(max(count, 1), len(order) - 1)] if len(order) > 1 else 1.0


def _shown_of_val(run: Path) -> list[PurePath]:
    with suppress(UserError):
        if findings := read_findings(run, read_summary(run)):
            return [PurePath(example.score.name) for example in findings.worst + findings.best]
    return []


def _encoding_of(classes: Sequence[str], tree: Tree) -> str | None:
    """Finds the encoding in which the data's files spell the run's class names."""
    names = [name for name in classes if not name.isascii()]
    paths = [file.path for file in tree.files if names and file.suffix in TEXT_SUFFIXES]
    small = (path.read_bytes() for path in paths if path.stat().st_size <= MAX_TABLE_BYTES)
    texts = b"\n".join(text for text in small if not text.isascii())
    for encoding in ["utf-8", "cp1252", *sorted(set(encodings.aliases.aliases.values()))]:
        with suppress(LookupError, UnicodeError):
            if all(name.encode(encoding) in texts for name in names):
                return None if encoding == "utf-8" else encoding
    return None


def _time_of(path: Path) -> float:
    return path.stat().st_mtime
