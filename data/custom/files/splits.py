"""Divides the pairs into train, val and test, as the user's keys, the folders or the lists say."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from statistics import mode

from leanseg.data.check.problems import Ambiguous
from leanseg.data.custom.classes.cells import MARKS, split_cells
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, Tree, shared_depth
from leanseg.data.custom.options import Options
from leanseg.data.custom.pairs import Found, Pair
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold, read_ends, read_text, read_yaml
from leanseg.data.source import UNUSED
from leanseg.errors import UserError
from leanseg.wording import counted, some

SPLITS = ("train", "val", "test")
_Splits = dict[str, list[Pair]]
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_LIST_WORDS = {"list", "set", "split", "files", "ids", "names"}
_VOC_OTHER_TASKS = {("imagesets", task) for task in ("main", "action", "layout")}
_HEADER = re.compile(r"(?i)\W*(sep=|((image|img|file|name|id|path|mask|label|stem)s?)+(\b|_))")
_IMAGE_TITLES = ("image|img", "file|name|path|stem", r"\bids?\b")  # the likelier first
_PADDING = "\"' \t\xa0\u200b"


def divide(tree: Tree, found: Found, options: Options) -> tuple[list[Pair], set[File]]:
    """Gives the pairs their splits. Also returns the unlabelled images that no list asks for.

    If nothing names val, the pairs of train get no split, so that some can be held out.
    """
    splits, spare = _by_export(tree, found, options)
    _by_options(tree, found, options, splits)
    if not splits["train"]:
        name = "val" if splits["val"] else "test"
        splits["train"], splits[name] = splits[name], []
        tree.notes.append(f"There is no training split, so the pairs in {name} are divided.")
    groups = {pair.group for pair in splits["train"]}
    if not splits["val"] and len(groups) == 1 and "" not in groups:
        raise UserError("data.pairs has one group to train on, so none is left for val. Add one.")
    homes: dict[str, str] = {}
    for split, group in ((name, pair.group) for name in SPLITS for pair in splits[name]):
        if group and homes.setdefault(group, split) != split:
            fault = f'the group "{group}" is in both {homes[group]} and {split}.'
            fix = "Give its rows one split. If every row says train, whole groups are held out."
            raise Ambiguous(next(iter(tree.read)), f"{fault} {fix}", len(found.pairs))
    free = "" if splits["val"] else "train"
    pairs = (replace(p, split=None if s == free else s) for s in splits for p in splits[s])
    return sorted(pairs, key=lambda pair: pair.image.parts), spare


def family(pair: Pair) -> str:
    """The name that keeps a pair in one split with its copies, or with the rest of its group."""
    # Roboflow's augmented copies of one picture share what precedes ".rf.".
    return pair.group or fold("/".join((*pair.image.folders, pair.image.stem))).partition(".rf.")[0]


def draw(name: str) -> float:
    """Hashes a name to a number from 0 to 1, which neither the machine nor added images change."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6]) / 2**48


def _by_export(tree: Tree, found: Found, options: Options) -> tuple[_Splits, set[File]]:
    """Gives each pair the splits that list it, or else that of its folder."""
    folders = {pair.split for pair in found.pairs} - {None}
    overridden = all(key and key not in SPLITS for key in (options.train, options.val))
    lists = {} if found.splits_listed or overridden else _find_lists(tree, found)
    if len(folders) > 1:  # val.txt may lie beside train/ and test/
        wanted = "val" not in folders and options.val is None
        lists = {file: split for file, split in lists.items() if split == "val" and wanted}
    listed = _by_lists(tree, lists, found) if lists else _by_yaml(tree, found, options)
    if lists and len(folders) > 1:  # whose names may repeat
        in_test = {pair.image for pair in found.pairs if pair.split == "test"}
        listed["val"] = listed["val"] - in_test or listed["val"]
    splits: _Splits = {name: [] for name in (*SPLITS, UNUSED)}
    rest: list[Pair] = []
    for pair in found.pairs:
        homes = [splits[name] for name, images in listed.items() if pair.image in images]
        by_folder = splits[pair.split] if pair.split and (len(folders) > 1 or not lists) else rest
        for home in homes or [by_folder]:
            home.append(pair)
    if "train" not in listed:
        splits["train"] += rest
        if not lists and 0 < len(rest) < len(found.pairs):
            where = "Without a split" if found.splits_listed else "In no split's folder"
            tree.notes.append(f"{where}, so in train: {counted(len(rest), 'pair')}.")
        return splits, listed.get("test", set())
    if rest:
        left = some(pair.image.path.name for pair in rest)
        fault = f"{counted(len(rest), 'pair')} in no list, and left out: {left}."
        tree.warn(next(iter(lists)).path, f"{fault} Add them to a list to use them.")
    return splits, set(found.lone_images) - listed["train"] - listed.get("val", set())


def _by_options(tree: Tree, found: Found, options: Options, splits: _Splits) -> None:
    """Replaces the splits that data.train and data.val give, and takes their pairs from others."""

    def named(key: str, text: str) -> list[Pair]:
        files = tree.select(key, text)
        if len(files) == 1 and files[0].suffix in _LIST_SUFFIXES:
            files += _read_list(tree, files[0], found)
        paths = {file.path for file in files}
        if pairs := [pair for pair in found.pairs if paths & {pair.image.path, pair.labels.file}]:
            return pairs
        raise UserError(f"{key}={text} names no labelled image. Give a folder or a list of them.")

    chosen = {}
    for name, given in (("train", options.train), ("val", options.val)):
        if given is not None:
            texts = [given] if isinstance(given, str) else given
            each = (splits.get(text) or named(f"data.{name}", text) for text in texts)
            chosen[name] = list({id(pair): pair for own in each for pair in own}.values())
    taken = {pair.image for own in chosen.values() for pair in own}
    for name in SPLITS:
        splits[name] = chosen.get(name) or [p for p in splits[name] if p.image not in taken]
    if "val" in chosen and not splits["train"]:
        splits["train"], splits["test"] = [p for p in found.pairs if p.image not in taken], []
        if not splits["train"]:
            raise UserError(f"data.val={options.val} takes every pair. Leave some to train on.")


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


def _is_trainval(file: File) -> bool:
    return {"train", "val"} <= set(names.context([file.stem]))


def _by_lists(tree: Tree, lists: dict[File, str], found: Found) -> dict[str, set[File]]:
    listed: dict[str, set[File]] = {split: set() for split in lists.values()}
    for file, split in lists.items():
        listed[split] |= _read_list(tree, file, found, strict=split != "test")
    if any(map(_is_trainval, lists)):
        listed["train"] -= listed.get("val", set())
    tree.notes.append(f"Splits are listed in {some('/'.join(file.parts) for file in lists)}.")
    return listed


def _read_list(tree: Tree, file: File, found: Found, strict: bool = True) -> set[File]:
    """Finds the images that a list names. If `strict`, a line that names none is a problem."""
    tree.read[file.path] = None
    paired = {pair.image for pair in found.pairs}
    images = dict.fromkeys([*paired, *found.lone_images])
    depth = max(shared_depth(image.folders, file.folders) for image in images)
    finder = Finder(image for image in images if image.folders[:depth] == file.folders[:depth])
    lines = list(filter(str.strip, read_text(file.path, encoding=tree.encoding).split("\n")))
    rows = [_cells(line, finder) for line in lines]
    columns = _image_columns(rows, finder)
    listed: set[File] = set()
    for line, row in zip(map(str.strip, lines), rows, strict=True):
        cells = row if len(row) == 1 else [row[at] for at in columns if at < len(row)]
        fits = [set(own) for cell in cells if (own := finder.find(cell))]
        named = set.intersection(*fits) if fits else set()
        # A row number or a class may pass for a name, also beside a missing image's.
        if (fits and not named) or len(set(filter(str.isdigit, cells))) > 1:
            fault = f'the line "{line[:60]}" may name several images.'
            fix = 'Write one image a line, or add a header that calls their column "image".'
            raise Ambiguous(file.path, f"{fault} {fix}", len(found.pairs))
        listed |= named & paired or named
        is_header = not listed and _HEADER.match(line) and not re.search(r"\d", line)
        if named or not strict or is_header or line.startswith("#") or not re.search(r"\w", line):
            continue
        fault = f'lists "{line[:200]}", which is no image here. Restore it or remove the line.'
        is_prose = len(line.split()) > 2 or not re.search(r"\d", line)
        if listed or not is_prose or re.search(r"[/\\]|\.\w{3}\b", line):
            tree.error(file.path, fault)
        else:  # it may be a title
            tree.warn(file.path, fault)
    if strict and not listed:
        tree.warn(file.path, "lists no image, so it gives no split. Fill it, or remove it.")
    return listed


def _image_columns(rows: list[list[str]], finder: Finder) -> list[int]:
    """Finds the columns of a list that may name its images, by their cells and their titles."""
    if not (body := [row for row in rows if any(map(finder.find, row))]):
        return [0]
    width = mode(map(len, reversed(body)))
    columns = list(zip(*(row for row in body if len(row) == width), strict=True))

    def mostly(test: Callable[[str], object]) -> list[int]:
        return [at for at, own in enumerate(columns) if 2 * len([*filter(test, own)]) >= len(own)]

    named, numbers = mostly(finder.find), mostly(str.isdigit)
    files = mostly(lambda cell: os.path.splitext(fold(cell))[1] in IMAGE_SUFFIXES)
    # Row numbers may stand beside missing images, so only a header tells numbers apart.
    likely = sorted({*named} & {*files} or {*named} - {*numbers} or numbers or range(width))
    for pattern, row in product(_IMAGE_TITLES, rows[: rows.index(body[0])]):
        header = [" ".join(names.words(cell)) for cell in (row if row[1:] else row[0].split())]
        titled = [at for at in likely if len(header) == width and re.search(pattern, header[at])]
        if titled:
            return titled
    return likely


def _cells(line: str, finder: Finder) -> list[str]:
    """Splits a list's line in the first way that gives an image. Names may hold any separator."""
    whole = line.strip().strip(_PADDING)
    if whole.startswith("# "):
        return [whole]
    paths = "".join("/".join(image.parts) for image in finder.find(whole))
    marks = [mark for mark in MARKS if mark in line and mark not in paths]
    # A mark left inside a cell would hide the start of a path.
    ways = sorted((split_cells(line[:9999], mark) for mark in marks), key=len, reverse=True)
    if head := re.match(r"(?i)(.+?\.(?:jpe?g|png|tiff?|bmp))\s(.*)", whole):
        ways.insert(len(ways) if set(marks) & set(head[1]) else 0, [head[1], *head[2].split()])
    ways += [[whole], re.split(rf"[\s{MARKS}]+", whole)]
    ways = [[cell.strip(_PADDING) for cell in way] for way in ways]
    return next((way for way in ways if any(map(finder.find, way))), ways[0])


def _by_yaml(tree: Tree, found: Found, options: Options) -> dict[str, set[File]]:
    """Finds the images that YOLO's data.yaml gives as `val` and `test`, in folders or lists."""
    above = {pair.image.folders[:1] for pair in found.pairs}
    in_val = {pair.image for pair in found.pairs if pair.split == "val"}
    if found.splits_listed or (in_val and {p.split for p in found.pairs} <= {"train", "val"}):
        return {}
    for file in tree.files:
        is_near = file.suffix in (".yaml", ".yml") and (not file.folders or {file.folders} == above)
        if not (is_near and re.search(rb"(?m)^\W*val\W*:", read_ends(file.path, 2**16))):
            continue
        try:
            document = read_yaml(file.path, tree.encoding)
        except UserError as error:
            if options.val is not None:
                continue
            raise UserError(f"{error} Or name the validation split with data.val.") from None
        if isinstance(document, dict) and document.get("val") != document.get("train"):
            train, val, test = (_images_at(tree, file, document.get(key), found) for key in SPLITS)
            if 0 < len(val) < len(found.pairs):
                tree.read[file.path] = None
                # It may add other folders to val/, but takes nothing out of that.
                return {"val": val, "test": test - train - val} if in_val <= val else {}
            tree.leave(file.path, "names none of the images, or all", '"val"')
    return {}


def _images_at(tree: Tree, settings: File, given: object, found: Found) -> set[File]:
    """Finds the images at data.yaml's paths. Those are another machine's, so only ends match."""
    images: set[File] = set()
    for text in given if isinstance(given, list) else [given] if given else []:
        end = tuple(part for part in re.split(r"[\\/]", str(text)) if part.strip("."))
        if lists := [f for f in tree.files if f.suffix == ".txt" and f.parts[-1:] == end[-1:]]:
            nearest = max(lists, key=lambda file: end[-len(file.parts) :] == file.parts)
            images |= _read_list(tree, nearest, found)
            continue
        for start in range(max(len(end) - 1, bool(end))):
            inside = f"/{'/'.join(end[start:])}/"
            if own := {p.image for p in found.pairs if inside in f"/{'/'.join(p.image.folders)}/"}:
                images |= own
                break
        else:
            tree.leave(settings.path, "names no labelled image", f'"{text}"')
    return images
