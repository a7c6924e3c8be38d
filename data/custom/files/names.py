"""Reads from the names of folders and files whether they are images or masks, and their split."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

MASK_WORDS = {
    *("mask", "masks", "label", "labels", "lbl", "lab", "annotation", "annotations", "annot"),
    *("anno", "annos", "ann", "anns", "gt", "gts", "groundtruth", "truth", "seg", "segs", "segm"),
    *("segmap", "segmaps", "segmentation", "segmentations", "semantic", "trimap", "trimaps"),
    *("target", "targets", "manual"),
}
WEAK_MASK_WORDS = {"labeled", "labelled", "segmented"}  # "labelled images" are images
IMAGE_WORDS = {
    *("image", "images", "img", "imgs", "im", "photo", "photos", "picture", "pictures", "frames"),
    *("stills", "rgb", "raw", "original", "originals", "input", "inputs"),
}
# Tools write instance masks and previews beside the class masks.
PREVIEW_WORDS = {
    *("instance", "instances", "inst", "panoptic", "visualization", "visualisation", "vis", "viz"),
    *("overlay", "overlays", "preview", "previews"),
}
_FILLERS = {"class", "jpeg", "jpg", "png", "fine", "ground", "dir"}
_ROLES = MASK_WORDS | WEAK_MASK_WORDS | IMAGE_WORDS
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_KNOWN = _ROLES | PREVIEW_WORDS | _FILLERS | _SPLITS.keys()
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """A name's words, in lower case. "JPEGImages", "val2017" and "trainannot" have two each."""
    name = re.sub(r"(?i)leftimg8bit", " images ", unicodedata.normalize("NFC", name))
    name = re.sub(r"(?i)segmentation_?object", " instance masks ", name)  # "object" may be a class
    found = re.findall(r"[^\W\d_]+|\d+", _HUMP.sub(" ", name).casefold())
    return tuple(part for word in found for part in _parts(word))


@lru_cache(maxsize=4096)
def _parts(word: str) -> tuple[str, ...]:
    if word not in _KNOWN:
        for at in range(2, len(word) - 1):
            if word[:at] in _KNOWN and word[at:] in _KNOWN:
                return word[:at], word[at:]
    return (word,)


def path_words(parts: Iterable[str]) -> set[str]:
    return {word for part in parts for word in words(part)}


def role(name: str) -> str | None:
    """Returns "mask", "image" or None, by the name's words. "mask" wins if it has both."""
    found = set(words(name))
    if found & MASK_WORDS:
        return "mask"
    if found & IMAGE_WORDS:
        return "image"
    return "mask" if found & WEAK_MASK_WORDS else None


def context(folders: Iterable[str]) -> tuple[str, ...]:
    """Keeps the words that name no role and are no filler: "valid/masks" gives ("val",)."""
    found = (word for folder in folders for word in words(folder))
    return tuple(_SPLITS.get(w, w) for w in found if w not in _ROLES and w not in _FILLERS)


def core(stem: str) -> str:
    """A name without the words for image and mask: what "img_07" and "mask07" have in common."""
    return " ".join(word for word in words(stem) if word not in _ROLES)


def split_of(names: Iterable[str]) -> str | None:
    """The split ("train", "val" or "test") that the last name with such a word stands for."""
    for name in reversed(list(names)):
        found = {_SPLITS[word] for word in words(name) if word in _SPLITS}
        if len(found) == 1:
            return found.pop()
        if found == {"train", "val"}:
            return "train"
    return None
