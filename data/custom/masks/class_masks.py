"""Notices two-class masks whose folders or endings, such as cat/ and dog/, may name classes."""

from collections.abc import Sequence

from leanseg.data.check.problems import Ambiguous, some
from leanseg.data.custom.classes.numbering import is_background
from leanseg.data.custom.classes.table import Table
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File
from leanseg.data.custom.masks.census import Census, shown_colours
from leanseg.data.custom.masks.legend import Legend
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold

Words = tuple[str, ...]

_NOT_CLASSES = {"train", "val", "test", *(suffix.lstrip(".") for suffix in IMAGE_SUFFIXES)}
_BATCH_WORDS = ("batch", "part", "set", "fold", "job", "task", "export", "day", "round")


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
        raise Ambiguous(
            next(iter(mask_of.values())).path,
            f"the masks are black and white, and their folders or endings ({some(groups)}) may "
            "name classes, which are not read from file names. Export one mask for each image, "
            "with a value for each class. To train them all as one foreground, pass "
            f"data.mask_values=binary{without}.",
            len(mask_of),
        )
    return [f"The masks of {some(groups)} share one foreground class: names do not give classes."]


def _own_words(mask: File, image: File) -> Words:
    """The words in the mask's path that are not in its image's path."""
    known = names.context((*image.folders, fold(image.path.name)))
    ending = fold(mask.stem).removeprefix(fold(image.stem))
    if ending == fold(mask.stem):  # the name is somewhere inside
        ending = " ".join(word for word in names.words(ending) if word not in known)
    folders = [word for word in names.context(mask.folders) if word not in known]
    return _plain((*folders, *names.context([ending])))


def _plain(words: Words) -> Words:
    """Without splits, batch numbers and the image's own extension, as in a.tif.png."""
    batches = {at + 1 for at, word in enumerate(words) if word in _BATCH_WORDS}
    return tuple(
        word
        for at, word in enumerate(words)
        if word not in _NOT_CLASSES and not (at in batches and word.isdigit())
    )


def _groups(labels: list[Words]) -> list[str]:
    """Their names, without shared words. Empty for one group, or for one group a file."""
    distinct = set(filter(None, labels))
    if len(distinct) < 2 or len(distinct) == len(labels) > 3:
        return []
    common = set.intersection(*map(set, distinct))
    return sorted(
        " ".join([word for word in words if word not in common] or words) for words in distinct
    )
