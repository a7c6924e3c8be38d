"""Divides the pairs into train, val and test: as the options, folders or lists say."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from leanseg.data.check.problems import Ambiguous, Problem, counted, some
from leanseg.data.custom.files import names
from leanseg.data.custom.files.lists import read_list
from leanseg.data.custom.files.tree import File, Tree
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.text import fold, read_ends, read_yaml
from leanseg.data.source import UNUSED
from leanseg.errors import UserError

SPLITS = ("train", "val", "test")
_Splits = dict[str, list[Pair]]
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_LIST_WORDS = {"list", "set", "split", "files", "ids", "names"}
_VOC_OTHER_TASKS = {("imagesets", task) for task in ("main", "action", "layout")}


@dataclass
class Division:
    pairs: _Splits = field(default_factory=lambda: {name: [] for name in (*SPLITS, UNUSED)})
    unlisted: set[File] = field(default_factory=set)  # lone images that no list asks for

    def in_order(self) -> list[Pair]:
        """The pairs with their splits, by path. Those of train have none while val is empty."""
        free = () if self.pairs["val"] else ("train",)
        named = (
            replace(pair, split=None if split in free else split)
            for split, own in self.pairs.items()
            for pair in own
        )
        return sorted(named, key=lambda pair: pair.image.parts)


def divide(tree: Tree, found: Found, options: Options) -> Division:
    """Divides the pairs, adding notes and problems to `found`. Val is empty if nothing names it."""
    division = _by_export(tree, found, options)
    pairs = division.pairs
    _by_options(tree, found, options, pairs)
    if not pairs["train"]:
        name = "val" if pairs["val"] else "test"
        pairs["train"], pairs[name] = pairs[name], []
        found.notes.append(f"There is no training split, so the pairs in {name} are divided.")
    groups = {pair.group for pair in pairs["train"]}
    if not pairs["val"] and len(groups) == 1 and "" not in groups:
        raise UserError(
            "data.pairs has one group to train on, so none is left for validation. Add one."
        )
    _refuse_divided_groups(tree, pairs)
    return division


def _by_export(tree: Tree, found: Found, options: Options) -> Division:
    """Gives each pair the splits that list it, or else that of its folder."""
    folders = {pair.split for pair in found.pairs} - {None}
    overridden = all(key and key not in SPLITS for key in (options.train, options.val))
    lists = {} if found.splits_listed or overridden else _find_lists(tree, found)
    if len(folders) > 1:  # val.txt may lie beside train/ and test/
        wanted = "val" not in folders and options.val is None
        lists = {file: split for file, split in lists.items() if split == "val" and wanted}
    listed = _by_lists(tree, lists, found) if lists else _declared(tree, found, options)
    if lists and len(folders) > 1:  # whose names may repeat
        in_test = {pair.image for pair in found.pairs if pair.split == "test"}
        listed["val"] = listed["val"] - in_test or listed["val"]
    division, rest = Division(unlisted=listed.get("test", set())), []
    for pair in found.pairs:
        own = [split for split, images in listed.items() if pair.image in images]
        if not own and pair.split and (len(folders) > 1 or not lists):
            own = [pair.split]
        for split in own:
            division.pairs[split].append(pair)
        rest += [] if own else [pair]
    if "train" not in listed:
        division.pairs["train"] += rest
        if not lists and 0 < len(rest) < len(found.pairs):
            where = "Without a split" if found.splits_listed else "In no split's folder"
            found.notes.append(f"{where}, so in train: {counted(len(rest), 'pair')}.")
        return division
    division.unlisted = set(found.lone_images) - listed["train"] - listed.get("val", set())
    if rest:
        message = (
            f"{counted(len(rest), 'pair')} in no list, and left out: "
            f"{some(pair.image.path.name for pair in rest)}. Add them to a list to use them."
        )
        found.problems.append(Problem(str(next(iter(lists)).path), message, error=False))
    return division


def _by_options(tree: Tree, found: Found, options: Options, pairs: _Splits) -> None:
    """Replaces the splits that data.train and data.val give, and takes their pairs from others."""
    chosen = {}
    for name, given in (("train", options.train), ("val", options.val)):
        if given is not None:
            texts = [given] if isinstance(given, str) else given
            each = (pairs.get(text) or _chosen(tree, f"data.{name}", text, found) for text in texts)
            chosen[name] = list({id(pair): pair for own in each for pair in own}.values())
    taken = {pair.image for own in chosen.values() for pair in own}
    for name in SPLITS:
        pairs[name] = chosen.get(name) or [p for p in pairs[name] if p.image not in taken]
    if "val" in chosen and not pairs["train"]:
        pairs["train"] = [pair for pair in found.pairs if pair.image not in taken]
        pairs["test"] = []
        if not pairs["train"]:
            raise UserError(f"data.val={options.val} takes every pair. Leave some to train on.")


def family(pair: Pair) -> str:
    """The name that a pair shares with all that must stay in its split."""
    # Roboflow's augmented copies of one picture share what precedes ".rf.".
    return pair.group or fold("/".join((*pair.image.folders, pair.image.stem))).partition(".rf.")[0]


def draw(name: str) -> float:
    """A number from 0 to 1 that neither the machine nor added images change."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6]) / 2**48


def _refuse_divided_groups(tree: Tree, pairs: _Splits) -> None:
    homes: dict[str, str] = {}
    for split in SPLITS:
        for pair in pairs[split]:
            if pair.group and homes.setdefault(pair.group, split) != split:
                raise Ambiguous(
                    next(iter(tree.read)),
                    f'the group "{pair.group}" is in both {homes[pair.group]} and {split}. Give '
                    "its rows one split. If every row says train, whole groups are held out.",
                    sum(map(len, pairs.values())),
                )


def _find_lists(tree: Tree, found: Found) -> dict[File, str]:
    """Finds the files such as train.txt and val_list.csv, with their splits."""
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
    with_train = {f.folders for f in lists if lists[f] == "train" and not _is_trainval(f)}
    return {f: lists[f] for f in lists if not _is_trainval(f) or f.folders not in with_train}


def _by_lists(tree: Tree, lists: dict[File, str], found: Found) -> dict[str, set[File]]:
    listed: dict[str, set[File]] = {split: set() for split in lists.values()}
    for file, split in lists.items():
        listed[split] |= read_list(tree, file, found, strict=split != "test")
    if any(map(_is_trainval, lists)):
        listed["train"] -= listed.get("val", set())
    found.notes.append(f"Splits are listed in {some('/'.join(file.parts) for file in lists)}.")
    return listed


def _is_trainval(file: File) -> bool:
    return {"train", "val"} <= set(names.context([file.stem]))


def _declared(tree: Tree, found: Found, options: Options) -> dict[str, set[File]]:
    """The images that YOLO's data.yaml gives as `val` and `test`, in any folders or lists."""
    above = {pair.image.folders[:1] for pair in found.pairs}
    in_val = {pair.image for pair in found.pairs if pair.split == "val"}
    if found.splits_listed or (in_val and {p.split for p in found.pairs} <= {"train", "val"}):
        return {}
    for file in tree.files:
        if file.suffix not in (".yaml", ".yml") or (file.folders and {file.folders} != above):
            continue
        if not re.search(rb"(?m)^\W*val\W*:", read_ends(file.path, 2**16)):
            continue
        try:
            document = read_yaml(file.path, tree.encoding)
        except UserError as error:
            if options.val is not None:
                continue
            raise UserError(f"{error} Or name the validation split with data.val.") from None
        if not isinstance(document, dict) or document.get("val") == document.get("train"):
            continue
        train, val, test = (_places(tree, file, document.get(key), found) for key in SPLITS)
        if 0 < len(val) < len(found.pairs):
            tree.read[file.path] = None
            # It may add other folders to val/, but takes nothing out of that.
            return {"val": val, "test": test - train - val} if in_val <= val else {}
        tree.leave(file.path, "names none of the images, or all", '"val"')
    return {}


def _places(tree: Tree, settings: File, given: object, found: Found) -> set[File]:
    """The images at paths from another machine, of which the longest matching end counts."""
    images: set[File] = set()
    texts: Sequence[object] = given if isinstance(given, list) else [given] if given else []
    for text in texts:
        end = tuple(part for part in re.split(r"[\\/]", str(text)) if part.strip("."))
        if lists := [f for f in tree.files if f.suffix == ".txt" and f.parts[-1:] == end[-1:]]:
            nearest = max(lists, key=lambda file: end[-len(file.parts) :] == file.parts)
            images |= read_list(tree, nearest, found)
            continue
        for start in range(max(len(end) - 1, bool(end))):
            inside = f"/{'/'.join(end[start:])}/"
            if own := {p.image for p in found.pairs if inside in f"/{'/'.join(p.image.folders)}/"}:
                images |= own
                break
        else:
            tree.leave(settings.path, "names no labelled image", f'"{text}"')
    return images


def _chosen(tree: Tree, key: str, text: str, found: Found) -> list[Pair]:
    files = tree.select(key, text)
    is_list = len(files) == 1 and files[0].suffix in _LIST_SUFFIXES
    paths = {file.path for file in (*files, *(read_list(tree, files[0], found) if is_list else ()))}
    if chosen := [pair for pair in found.pairs if paths & {pair.image.path, pair.labels.file}]:
        return chosen
    raise UserError(f"{key}={text} names no labelled image. Give a folder or a list of them.")
