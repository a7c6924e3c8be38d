"""What the folders and endings of two-class masks say: classes, objects, or rival versions."""

import re
import shlex
from collections.abc import Sequence

from leanseg.data.check.problems import Unpaired, some
from leanseg.data.custom.classes.cells import counts_up
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File
from leanseg.data.custom.masks.census import Census, shown_colours
from leanseg.data.custom.masks.legend import Legend
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold

Words = tuple[str, ...]
MasksOf = dict[File, list[File]]  # by image

_NOT_CLASSES = {"train", "val", "test", *(suffix.lstrip(".") for suffix in IMAGE_SUFFIXES)}
_BATCH_WORDS = ("batch", "part", "set", "fold", "job", "task", "export", "day", "round")
_OBJECT_WORDS = {"obj", "object", "objects", "inst", "instance", "instances"}
_CLASS_NUMBER = re.compile(r"(?i)(?<![a-z])(?:class|cls|category)[\W_]*(\d+)")


def are_binary(census: Sequence[Census], legend: Legend) -> bool:
    return len(shown_colours(census) - {0}) == 1 or (len(legend.ids) == 2 and 0 in legend.ids)


def merged_groups(mask_of: dict[File, File], table: Table | None, settled: bool) -> list[str]:
    """A note on the groups that become one foreground. Stops if they are likely to be classes."""
    own = _groups([_own_words(mask, image) for image, mask in mask_of.items()])
    # A folder name that the image has too often names a place or a day, not a class.
    shared = _groups([_plain(names.context(mask.folders)) for mask in mask_of.values()])
    if not (groups := own or shared):
        return []
    classes = [e.name for e in table.entries if not is_background(e.name)] if table else []
    named = {" ".join(names.words(name)) for name in classes}.intersection(groups)
    if not settled and len(classes) != 1 and (named or own):
        without = " data.classes=none" if len(classes) > 1 else ""
        listed = shlex.quote(f"data.classes=[background,{','.join(groups[:20])}]")
        raise Unpaired(
            next(iter(mask_of.values())).path,
            f"the masks are black and white, and their folders or endings ({some(groups)}) may "
            f"name classes. If they do, pass {listed}. To train them all as one foreground, pass "
            f"data.mask_values=binary{without}.",
            len(mask_of),
        )
    return [f"The masks of {some(groups)} share one foreground class: names do not give classes."]


def named_by_table(masks_of: MasksOf, table: Table | None) -> dict[File, str]:
    """Each mask's class, if every mask's ending or folder is a class of the table."""
    known = {names.words(entry.name): entry.name for entry in table.entries} if table else {}
    known |= {names.words(e.source): e.source for e in table.entries if e.source} if table else {}
    labels = {}
    for image, masks in masks_of.items():
        for mask in masks:
            pieces = map(names.words, (_ending(mask, image), *reversed(mask.folders)))
            tries = (way for words in pieces for way in (words, _bare(words)))
            if not (found := [w for w in tries if w in known and not "".join(w).isdigit()]):
                return {}
            labels[mask] = known[found[0]]
    return labels if len(set(labels.values())) > 1 else {}


def named_by_paths(masks_of: MasksOf, binary: bool) -> tuple[dict[File, str], bool]:
    """Each mask's class, or "" for an object, and whether the names leave no other reading."""
    # A word of the class may also be in one image's name, so each place takes its fullest words.
    places = {(m, i): (m.folders, _ending(m, i)) for i, masks in masks_of.items() for m in masks}
    found_at = ((place, _own_words(*pair)) for pair, place in places.items())
    fullest = dict(sorted(found_at, key=lambda item: len(item[1])))
    own = {mask: fullest[place] for (mask, _), place in places.items()}
    common = set.intersection(*map(set, own.values()))
    texts = {m: tuple(w for w in own[m] if w not in common and not w.isdigit()) for m in own}
    kinds, objects = set(texts.values()), dict.fromkeys(own, "")
    spelt = {mask: _spelt(mask, tuple(w for w in own[mask] if w not in common)) for mask in own}
    if len(kinds) > 1 and all(kinds) and 2 * len(kinds) <= len(own):
        if binary:
            return objects, True
        if len(set(own.values())) > len(kinds) and not _count_objects(masks_of, own, texts):
            return spelt, False  # L1 and L2 may be two classes
        return {mask: _spelt(mask, texts[mask]) for mask in own}, True
    numbered = {mask: _CLASS_NUMBER.search("/".join(mask.parts)) for mask in own}
    if len(kinds) == 1 and len({found and found[1] for found in numbered.values()}) > 1:
        labels = {mask: str(int(found[1])) for mask, found in numbered.items() if found}
        if len(labels) == len(own):
            return objects if binary else labels, True
    # a_1 and at most an a_2 may as well be a class that is always there, and one that is not.
    plain = len(set(map(len, masks_of.values()))) > 2 or any(not words for words in own.values())
    counting = plain and not common - _OBJECT_WORDS and _count_objects(masks_of, own, texts)
    distinct = all(len({own[m] for m in masks}) == len(masks) for masks in masks_of.values())
    together = all(len({m.folders for m in masks}) == 1 for masks in masks_of.values())
    unique = len(set(own.values())) == len(own) > 3 and all(map(_number, own.values()))
    by_number = len(kinds) == 1 and distinct and (binary or counting or common & _OBJECT_WORDS)
    if (together or binary) and (unique or by_number):
        return objects, True
    return spelt, False


def _count_objects(masks_of: MasksOf, own: dict[File, Words], texts: dict[File, Words]) -> bool:
    """Whether the numbers end the files' names, and count each image's masks or never repeat."""
    for mask, words in own.items():
        if (number := _number(words)) and number not in re.split(r"[_\-. ()]+", mask.stem):
            return False
    if len({frozenset(own[mask] for mask in masks) for masks in masks_of.values()}) == 1:
        return False

    def in_order(masks: list[File]) -> bool:
        numbers = [int(number) for mask in masks if (number := _number(own[mask]))]
        return counts_up(numbers) or counts_up([1, *numbers])

    kinds = set(texts.values())
    return len(set(own.values())) == len(own) or all(
        in_order(masks) or all(in_order([m for m in masks if texts[m] == kind]) for kind in kinds)
        for masks in masks_of.values()
    )


def _number(words: Words) -> str:
    return next((word for word in reversed(words) if word.isdecimal() and len(word) < 20), "")


def _bare(words: Words) -> Words:
    return tuple(word for word in words if word not in names.MASK_WORDS and not word.isdigit())


def _spelt(mask: File, words: Words) -> str:
    """Spells words as the mask's path has them: "Traffic_light" and not "traffic light"."""
    pattern = r"[_\-. ]*".join(map(re.escape, words))
    found = re.findall(pattern, "/".join((*mask.folders, mask.stem)), re.IGNORECASE)
    return str(found[-1]) if words and found else " ".join(words)


def _ending(mask: File, image: File) -> str:
    ending = fold(mask.stem).removeprefix(fold(image.stem))
    if ending == fold(mask.stem):  # the name is somewhere inside
        known = names.context((*image.folders, fold(image.path.name)))
        return " ".join(word for word in names.words(ending) if word not in known)
    return ending


def _own_words(mask: File, image: File) -> Words:
    """The words in the mask's path that are not in its image's path."""
    known = names.context((*image.folders, fold(image.path.name)))
    folders = [word for word in names.context(mask.folders) if word not in known]
    return _plain((*folders, *names.context([_ending(mask, image)])))


def _plain(words: Words) -> Words:
    """Drops the words for splits, batch numbers and the image's extension, as in a.tif.png."""
    batches = {at + 1 for at, word in enumerate(words) if word in _BATCH_WORDS}
    return tuple(
        word
        for at, word in enumerate(words)
        if word not in _NOT_CLASSES and not (at in batches and word.isdigit())
    )


def _groups(labels: list[Words]) -> list[str]:
    """Names the groups, without shared words. Empty for one group, or for one group a file."""
    distinct = set(filter(None, labels))
    if len(distinct) < 2 or len(distinct) == len(labels) > 3:
        return []
    common = set.intersection(*map(set, distinct))
    return sorted(
        " ".join([word for word in words if word not in common] or words) for words in distinct
    )
