"""Divides the pairs into train, val and test: by options, folders, lists, or else by a hash."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from leanseg.data.check.problems import Problem, counted, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.lists import read_list
from leanseg.data.custom.files.tree import File, Tree, rasters
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.text import fold, read_yaml
from leanseg.errors import UserError

SPLITS = ("train", "val", "test")
_Splits = dict[str, list[Pair]]
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_LIST_WORDS = {"list", "set", "split", "files", "ids", "names"}
_VOC_OTHER_TASKS = {("imagesets", task) for task in ("main", "action", "layout")}


@dataclass
class Division:
    pairs: _Splits = field(default_factory=lambda: {name: [] for name in SPLITS})
    unlisted: set[File] = field(default_factory=set)  # lone images that no list asks for


def divide(tree: Tree, found: Found, options: Options, bad: Collection[str] = ()) -> Division:
    """Adds its notes and problems to `found`. The `bad` images are not held out."""
    division = Division()
    pairs = division.pairs
    by_folder = {pair.split for pair in found.pairs} - {None}
    lists = {} if by_folder >= {"train", "val"} else _find_lists(tree, found)
    overridden = all(key and key not in SPLITS for key in (options.train, options.val))
    if lists and not overridden and len(by_folder) < 2:
        _by_lists(lists, found, division)
    else:
        _by_folders(tree, lists if options.val is None else {}, found, pairs)
    _by_options(tree, found, options, pairs)
    if not pairs["train"]:
        name = "val" if pairs["val"] else "test"
        pairs["train"], pairs[name] = pairs[name], []
        found.notes.append(f"There is no training split, so the pairs in {name} are divided.")
    if not pairs["val"]:
        _hold_out(pairs, found, options.val_share, bad)
    sizes = ", ".join(f"{name} {len(own):,}" for name, own in pairs.items() if own)
    unused = " Training does not use test; data.val=test validates on it." if pairs["test"] else ""
    found.notes.append(f"Splits: {sizes}.{unused}")
    return division


def _by_folders(tree: Tree, lists: dict[File, str], found: Found, pairs: _Splits) -> None:
    val: set[File] = set()
    if all(pair.split != "val" for pair in found.pairs):  # val.txt may lie beside train/ and test/
        own = [read_list(file, found, strict=True) for file in lists if lists[file] == "val"]
        listed, in_test = set().union(*own), {p.image for p in found.pairs if p.split == "test"}
        val = _declared_val(tree, found) | (listed - in_test or listed)
    for pair in found.pairs:
        pairs["val" if pair.image in val else pair.split or "train"].append(pair)
    if 0 < (loose := sum(pair.split is None for pair in found.pairs)) < len(found.pairs):
        found.notes.append(f"In no split's folder, so in train: {counted(loose, 'pair')}.")


def _by_options(tree: Tree, found: Found, options: Options, pairs: _Splits) -> None:
    """data.train and data.val replace those splits, and take their pairs out of the others."""
    chosen = {
        name: pairs.get(text) or _chosen(tree, f"data.{name}", text, found)
        for name, text in (("train", options.train), ("val", options.val))
        if text is not None
    }
    taken = {pair.image for own in chosen.values() for pair in own}
    for name in SPLITS:
        pairs[name] = chosen.get(name) or [p for p in pairs[name] if p.image not in taken]
    if "val" in chosen and not pairs["train"]:
        pairs["train"] = [pair for pair in found.pairs if pair.image not in taken]
        pairs["test"] = []
        if not pairs["train"]:
            raise UserError(f"data.val={options.val} takes every pair. Leave some to train on.")


def _hold_out(pairs: _Splits, found: Found, share: float, bad: Collection[str]) -> None:
    """By a hash of each name, so that neither the machine nor added images move a pair."""

    def draw(pair: Pair) -> float:
        # Roboflow's augmented copies of one picture share what precedes ".rf.".
        name = fold("/".join((*pair.image.folders, pair.image.stem))).partition(".rf.")[0]
        return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6]) / 2**48

    unusable = [pair for pair in pairs["train"] if str(pair.image.path) in bad]
    drawn = [(draw(pair), pair) for pair in pairs["train"] if str(pair.image.path) not in bad]
    if not (order := sorted({number for number, _ in drawn})):
        return
    if len(order) == 1:
        pairs["val"] = [pair for _, pair in drawn]
        pairs["train"] = pairs["val"] + unusable
        found.notes.append("One image cannot be divided, so it serves for validation too.")
        return
    count, wanted = sum(number < share for number in order), share * len(order)
    if not wanted / 2 <= count <= wanted * 1.5:  # in a small set, chance may be far off
        count = round(wanted)
    limit = order[min(max(count, 1), len(order) - 1)]
    pairs["val"] = [pair for number, pair in drawn if number < limit]
    pairs["train"] = [pair for number, pair in drawn if number >= limit] + unusable
    found.notes.append(
        f"There is no validation split, so about {share:.0%} of the training pairs are held out, "
        "chosen by their names (data.val_share, or data.val to name your own)."
    )


def _find_lists(tree: Tree, found: Found) -> dict[File, str]:
    """Files such as train.txt and val_list.csv, with their splits."""
    lists, ranks = {}, {}
    # YOLO's train_07.txt holds the polygons of train_07.jpg.
    labels = {pair.labels.file for pair in found.pairs} | {file.path for file in found.lone_labels}
    for file in tree.files:
        may_be_list = file.suffix in _LIST_SUFFIXES and file.path not in labels
        if may_be_list and (split := names.split_of([file.stem])):
            rest = set(names.context([file.stem])) - {*SPLITS, *_LIST_WORDS}
            other_task = tuple(map(fold, file.folders[-2:])) in _VOC_OTHER_TASKS
            if all(word.isdigit() for word in rest) and not file.path.with_suffix(".jpg").exists():
                lists[file], ranks[file] = split, (other_task, bool(rest))
    best = min(ranks.values(), default=None)  # train.txt wins over train_1.txt and VOC's Main/
    lists = {file: split for file, split in lists.items() if ranks[file] == best}
    trainval = {file for file in lists if {"train", "val"} <= set(names.context([file.stem]))}
    with_train = {file.folders for file in lists.keys() - trainval if lists[file] == "train"}
    return {f: lists[f] for f in lists if f not in trainval or f.folders not in with_train}


def _by_lists(lists: dict[File, str], found: Found, division: Division) -> None:
    listed: dict[str, set[File]] = defaultdict(set)
    for file, split in lists.items():
        listed[split] |= read_list(file, found, strict=split != "test")
    if any({"train", "val"} <= set(names.context([file.stem])) for file in lists):
        listed["train"] -= listed["val"]
    everywhere = set().union(*listed.values())
    rest = [pair for pair in found.pairs if pair.image not in everywhere]
    for split in SPLITS:
        division.pairs[split] = [pair for pair in found.pairs if pair.image in listed[split]]
    found.notes.append(f"Splits are listed in {some('/'.join(file.parts) for file in lists)}.")
    if "train" not in lists.values():
        division.pairs["train"] = rest
        division.unlisted = listed["test"]
        return
    division.unlisted = set(found.lone_images) - listed["train"] - listed["val"]
    if rest:
        message = (
            f"{counted(len(rest), 'pair')} in no list, and left out: "
            f"{some(pair.image.path.name for pair in rest)}. Add them to a list to use them."
        )
        found.problems.append(Problem(str(next(iter(lists)).path), message, error=False))


def _declared_val(tree: Tree, found: Found) -> set[File]:
    """A YOLO data.yaml may give any folder as `val`."""
    for file in tree.files:
        if not file.folders and file.suffix in (".yaml", ".yml"):
            try:
                document = read_yaml(file.path)
            except UserError:  # if it matters, reading the classes has said so
                continue
            val = document.get("val") if isinstance(document, dict) else None
            if isinstance(val, str) and val != document.get("train"):
                end = tuple(part for part in re.split(r"[\\/]", val) if part.strip("."))[-2:]
                own = {p.image for p in found.pairs if end and p.image.folders[-len(end) :] == end}
                return own if len(own) < len(found.pairs) else set()
    return set()


def _chosen(tree: Tree, key: str, text: str, found: Found) -> list[Pair]:
    files = tree.select(key, text)
    images = set(rasters(files))
    paths = {file.path for file in files}
    if len(files) == 1 and files[0].suffix in _LIST_SUFFIXES:
        images = read_list(files[0], found, strict=True)
    chosen = [pair for pair in found.pairs if pair.image in images or pair.labels.file in paths]
    if not chosen:
        raise UserError(f"{key}={text} names no labelled image. Give a folder or a list of them.")
    return chosen
