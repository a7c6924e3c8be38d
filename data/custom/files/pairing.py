"""Tells images from masks by their names, and finds each mask's image."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanseg.data.check.problems import Unpaired
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Row, Tree, shared_depth
from leanseg.data.io.masks import read_mask
from leanseg.data.io.text import fold
from leanseg.errors import UserError
from leanseg.wording import counted, some

LONGEST = 2048  # pixels a side that are enough to tell labels from a picture
_SEPARATOR = re.compile(r"[_\-. ]+")
_GLUED = re.compile(r"(?<=.)(masks?|labels?|seg|gt)$")
_NUMBER = re.compile(r"[_\-. ]+\d+$")
_JPEG = (".jpg", ".jpeg", ".jfif")

Context = tuple[str, ...]


@dataclass(frozen=True)
class Matches:
    """Which masks may belong to which images."""

    images: list[File]
    candidates: dict[File, list[File]]  # for each mask, the images that it may belong to

    def rows(self) -> list[Row]:
        return [Row(image, mask) for mask, images in self.candidates.items() for image in images]

    def count(self) -> int:
        return len({images[0] for images in self.candidates.values() if images})

    def lone_images(self) -> list[File]:
        matched = {row.image for row in self.rows()}
        return [image for image in self.images if image not in matched]

    def masks_of(self) -> dict[File, list[File]]:
        """Each image's masks, without the instance masks and previews that lie beside others."""
        every: dict[File, list[File]] = defaultdict(list)
        for mask, images in self.candidates.items():
            if len(images) == 1:
                every[images[0]].append(mask)
        return {i: [m for m in own if not is_preview(m, i)] or own for i, own in every.items()}


def is_preview(mask: File, other: File) -> bool:
    """Whether a mask's path has a word such as "instances" or "overlay" that the other lacks."""
    return bool(names.PREVIEW_WORDS & names.path_words(mask.parts) - names.path_words(other.parts))


def one_to_one(
    tree: Tree, matches: Matches, hint: str = "", proposal: Sequence[Sequence[str]] = ()
) -> dict[File, File]:
    """Gives each image its only mask, and reports each file that has several partners.

    If many have, it stops: with `hint` in the message, and `proposal` as a pairs.csv to correct.
    """
    masks_of, pairs = matches.masks_of(), matches.count()
    for partners, kind in ((matches.candidates, "image"), (masks_of, "mask")):
        conflicts = {file: rivals for file, rivals in partners.items() if len(rivals) > 1}
        for file, rivals in conflicts.items():
            listed = some("/".join(rival.parts) for rival in rivals)
            fault = f"has {counted(len(rivals), kind)}: {listed}.{hint}"
            keys = " or ".join(_key_for(file, rival, rivals[:6], kind) for rival in rivals[:6])
            if 2 * len(conflicts) >= pairs:
                raise Unpaired(file.path, f"{fault} Choose with {keys}.", pairs, proposal)
            fix = f"Keep one, pass {keys}, or list the pairs in data.pairs."
            tree.error(file.path, f"{fault} {fix}")
    return {image: masks[0] for image, masks in masks_of.items() if len(masks) == 1}


def _key_for(file: File, rival: File, rivals: list[File], kind: str) -> str:
    """The command-line key that picks one of a file's partners, and those named like it."""
    below = rival.folders[min(shared_depth(rival.folders, other.folders) for other in rivals) :]
    if below and [other.folders for other in rivals].count(rival.folders) == 1:
        parts = ("*" if names.split_of([n]) and len(names.words(n)) == 1 else n for n in below)
        return f"data.{kind}s={shlex.quote('/'.join(parts))}"
    ending = rival.stem[shared_depth(file.stem.lower(), rival.stem.lower()) :]
    if kind == "image":
        return f"data.images={shlex.quote(f'*{ending}{rival.path.suffix}')}"
    if [other.stem for other in rivals].count(rival.stem) > 1:
        ending += rival.path.suffix
    return f"data.mask_suffix={shlex.quote(ending or 'none')}"


def match_rasters(
    files: list[File], images: list[File] | None, masks: list[File] | None, suffix: str | None
) -> Matches:
    """Tries each way of telling masks from images, and keeps the one that pairs the most.

    `images` and `masks` are the user's choices, if any, and `suffix` ends the masks' names.
    """
    best, chosen = Matches(images or files, {}), set(masks or ())
    for guess in [*_guesses(files, suffix), *([frozenset()] if images or masks else [])]:
        as_images = [f for f in images or files if f not in chosen and (images or f not in guess)]
        taken = set(as_images)
        as_masks = masks or [f for f in files if f not in taken and (f in guess or not guess)]
        if suffix:
            as_masks = [file for file in as_masks if _without_suffix(file, suffix) is not None]
        if min(len(as_images), len(as_masks)) > best.count():
            best = max(best, match(as_images, as_masks, suffix), key=Matches.count)
    return best


def match(
    images: list[File], masks: Sequence[File], suffix: str | None = None, exact: bool = False
) -> Matches:
    """Finds each mask's image in the matching folder, or in the others if there is none.

    With `exact`, the two must have the same name.
    """
    places: dict[tuple[int, str], dict[Context, list[File]]] = defaultdict(dict)
    folders = {file.folders for file in (*images, *masks)}
    contexts = {own: names.context(own) for own in folders}
    for image, keys in _image_keys(images, exact):
        for key in keys:
            places[key].setdefault(contexts[image.folders], []).append(image)
    with_images = {contexts[image.folders] for image in images}
    with_masks = {contexts[mask.folders] for mask in masks}
    mirrored = bool(with_images & with_masks)

    def look_up(key: tuple[int, str], own: Context) -> list[File]:
        found = places.get(key, {})
        if own in with_images:
            return found.get(own, [])
        for length in range(len(own) - 1, -1, -1):  # "val/v2/masks" goes with "val/images"
            if own[:length] in found:
                return found[own[:length]]
        # Where folders mirror each other, case4's mask must not go to case5's image.
        if mirrored or not key[1]:
            below = [other for other in found if other[: len(own)] == own] if key[1] else []
            return [image for other in below if other not in with_masks for image in found[other]]
        split = names.split_of(own)
        scores = {
            other: len(set(own) & set(other))
            for other in found
            if not split or names.split_of(other) in (None, split)
        }
        top = max(scores.values(), default=0)
        return [image for other, score in scores.items() if score == top for image in found[other]]

    candidates = {}
    for mask in masks:
        tries = [(0, fold(mask.stem))] if exact else _mask_keys(mask, suffix, len(masks) > 1)
        found = (look_up(key, contexts[mask.folders]) for key in tries)
        candidates[mask] = next((images for images in found if images), [])
    if not exact and not any(candidates.values()):  # a_1.png or a/1.png, for the objects in a.jpg
        for mask in masks:
            head = look_up((0, _NUMBER.sub("", fold(mask.stem))), contexts[mask.folders])
            above = names.context(mask.folders[:-1])
            candidates[mask] = head or look_up((0, fold("".join(mask.folders[-1:]))), above)
        # Or a folder for each case, with one image and masks of any name.
        counts = Counter(contexts[image.folders] for image in images)
        if len(counts) == len(images) > 3 and not any(candidates.values()):
            cases = {contexts[image.folders]: [image] for image in images}
            candidates = {mask: cases.get(contexts[mask.folders], []) for mask in masks}
    return Matches(images, candidates)


def _guesses(files: list[File], suffix: str | None) -> Iterator[frozenset[File]]:
    """Yields the sets of files that may be the masks, by their folders or their names."""
    # Folders above all the files, such as "segmentation_export", say nothing about any one.
    top = min((shared_depth(files[0].folders, file.folders) for file in files), default=0)
    roles = {
        folders: [role for folder in folders[top:] if (role := names.role(folder))]
        for folders in {file.folders for file in files}
    }
    by_name = {f for f in files if names.role(f.stem) == "mask" or _ends_as_mask(f.stem)}
    by_partner = _named_after_others(files)
    # A mask whose image is missing has no partner, but its name ends as the others' do.
    endings = {_last_part(file.stem) for file in by_partner}
    guesses = [
        {file for file in files if "mask" in roles[file.folders]},
        {file for file in files if roles[file.folders][-1:] == ["mask"]},
        by_partner | {file for file in by_name if _last_part(file.stem) in endings},
        by_name,
        {file for file in files if suffix and _without_suffix(file, suffix) is not None},
    ]
    return filter(None, dict.fromkeys(map(frozenset, guesses)))


def _named_after_others(files: list[File]) -> set[File]:
    """Finds the files that are named after another: a_1stHO.png or a.png, beside a.jpg."""
    stems: dict[tuple[tuple[str, ...], str], list[File]] = defaultdict(list)
    for file in files:
        stems[file.folders, fold(file.stem)].append(file)
    flatter: dict[frozenset[str], str | None] = {}  # by the suffixes of one name, the mask's
    found = set()
    for file in files:
        if file.suffix in _JPEG and names.role(_last_part(file.stem)) != "mask":
            continue
        stem = fold(file.stem)
        beside = frozenset(other.suffix for other in stems[file.folders, stem])
        photo = not beside.isdisjoint(_JPEG)
        if len(beside) == 2 and not photo and beside not in flatter:
            flatter[beside] = _flatter_suffix(stems[file.folders, stem])
        twin = (photo and file.suffix not in _JPEG) or flatter.get(beside) == file.suffix
        if twin or any((file.folders, head) in stems for head, _ in _cuts(stem)):
            found.add(file)
    return found


def _flatter_suffix(files: list[File]) -> str | None:
    """The suffix of the file that has far fewer values than the other, as a mask has."""
    counts = {file.suffix: 2**16 for file in files}
    for file in files:
        with suppress(UserError):  # fractions, or many bands
            counts[file.suffix] = len(np.unique(grey_levels(file)))
    least = min(counts, key=counts.__getitem__)
    return least if max(counts.values()) > max(16, 2 * counts[least]) else None


def grey_levels(file: File) -> NDArray[Any]:
    """Reads a file's values, or the brightness of its colours, with at most LONGEST a side."""
    values = read_mask(file.path, longest=LONGEST).values
    return values.astype(np.int64) if values.ndim == 2 else values @ np.array([77, 150, 29]) >> 8


def _image_keys(images: list[File], exact: bool) -> Iterator[tuple[File, set[tuple[int, str]]]]:
    """Yields each image's look-up keys: (0, name), (1, its core), (2, it less a shared ending)."""
    sizes = Counter(image.folders for image in images)
    ends = Counter((image.folders, _last_part(image.stem)) for image in images)
    for image in images:
        stem, end = fold(image.stem), _last_part(image.stem)
        keys = {(0, stem), (0, fold(image.path.name))}
        if not exact:
            keys.add((1, names.core(image.stem)))
            sharing = ends[image.folders, end]
            # The number at the end of a folder's only name is not a shared ending.
            common = 2 * sharing > sizes[image.folders] and (sharing > 1 or not end.isdigit())
            if common and end != stem:
                keys.add((2, stem[: len(stem) - len(end)].rstrip("_-. ")))
        yield image, keys


def _mask_keys(mask: File, suffix: str | None, several: bool) -> Iterator[tuple[int, str]]:
    """The keys under which a mask looks for its image, the surest first."""
    stem = fold(mask.stem)
    bare = (suffix and _without_suffix(mask, suffix)) or stem
    yield from ((0, bare), (0, stem), (0, _GLUED.sub("", stem)))
    yield 1, names.core(mask.stem)
    cuts = list(_cuts(stem))
    yield from ((0, head) for head, _ in cuts)
    yield 2, bare
    yield from ((2, head) for head, end in cuts if several or _ends_as_mask(end) or "label" in end)


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Yields the head and the tail of a name at each of its last three separators."""
    for separator in list(_SEPARATOR.finditer(stem))[:-4:-1]:
        head, tail = stem[: separator.start()], stem[separator.end() :]
        # A tail that starts with a number is part of the name: a_2_mask is not the mask of a.
        if head and any(letter.isalpha() for letter in _SEPARATOR.split(tail)[0]):
            yield head, tail


def _ends_as_mask(stem: str) -> bool:
    return bool(_GLUED.search(f" {fold(stem)}"))


def _last_part(stem: str) -> str:
    return _SEPARATOR.split(fold(stem))[-1]


def _without_suffix(file: File, suffix: str) -> str | None:
    for name in (fold(file.stem), fold(file.path.name)):
        if name.endswith(fold(suffix)):
            return name.removesuffix(fold(suffix)).rstrip()
    return None
