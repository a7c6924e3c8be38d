"""Tells images from masks by their names, and finds each mask's image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from leanseg.data.custom.files import names
from leanseg.data.custom.files.content import far_flatter
from leanseg.data.custom.files.pair_table import Row
from leanseg.data.custom.files.tree import File, shared_depth
from leanseg.data.io.text import fold

_SEPARATOR = re.compile(r"[_\-. ]+")
_GLUED = re.compile(r"(?<=.)(masks?|labels?|seg|gt)$")
_NUMBER = re.compile(r"[_\-. ]+\d+$")
_JPEG = (".jpg", ".jpeg", ".jfif")

Context = tuple[str, ...]


@dataclass(frozen=True)
class Matches:
    images: list[File]
    candidates: dict[File, list[File]]  # for each mask, the images that it may belong to
    rows: list[Row] | None = None  # the user's table, which leaves nothing to decide

    @classmethod
    def listed(cls, rows: list[Row]) -> "Matches":
        return cls([r.image for r in rows], {r.mask: [r.image] for r in rows if r.mask}, rows)

    def count(self) -> int:
        return len({images[0] for images in self.candidates.values() if images})

    def lone_images(self) -> list[File]:
        matched = {image for images in self.candidates.values() for image in images}
        return [image for image in self.images if image not in matched]


def match_rasters(
    files: list[File], images: list[File] | None, masks: list[File] | None, suffix: str | None
) -> Matches:
    """Tries each way of telling masks from images, and keeps the one that pairs the most.

    `images` and `masks` are the user's choices, if any, and `suffix` ends the masks' names.
    """
    best = Matches(images or files, {})
    for guess in _guesses(files, suffix, chosen=images is not None or masks is not None):
        taken = set(masks or ())
        as_images = [file for file in images or files if file not in taken]
        if images is None:
            as_images = [file for file in as_images if file not in guess]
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
    """Looks for a mask's image in the matching folder, or in the others if there is none."""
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


def _guesses(files: list[File], suffix: str | None, chosen: bool) -> Iterator[frozenset[File]]:
    """Sets of files that may be the masks."""
    # Folders above all the files, such as "segmentation_export", say nothing about any one.
    top = min((shared_depth(files[0].folders, file.folders) for file in files), default=0)
    roles = {
        folders: [role for folder in folders[top:] if (role := names.role(folder))]
        for folders in {file.folders for file in files}
    }
    by_name = {file for file in files if names.role(file.stem) == "mask" or _glued(file.stem)}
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
    yield from filter(None, dict.fromkeys(map(frozenset, guesses)))
    if chosen:
        yield frozenset()


def _named_after_others(files: list[File]) -> set[File]:
    """The files that are named after another: a_1stHO.png or a.png, beside a.jpg."""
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
            flatter[beside] = far_flatter(stems[file.folders, stem])
        twin = (photo and file.suffix not in _JPEG) or flatter.get(beside) == file.suffix
        if twin or any((file.folders, head) in stems for head, _ in _cuts(stem)):
            found.add(file)
    return found


def _image_keys(images: list[File], exact: bool) -> Iterator[tuple[File, set[tuple[int, str]]]]:
    """Each image's keys: (0, its name), (1, `names.core` of it), (2, it without a shared end)."""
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
    stem = fold(mask.stem)
    bare = (suffix and _without_suffix(mask, suffix)) or stem
    yield from ((0, bare), (0, stem), (0, _GLUED.sub("", stem)))
    yield 1, names.core(mask.stem)
    cuts = list(_cuts(stem))
    yield from ((0, head) for head, _ in cuts)
    yield 2, bare
    yield from ((2, head) for head, tail in cuts if several or _glued(tail) or "label" in tail)


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Head and tail at each of the last separators. A tail that starts with a number is part of
    the name: a_2_mask must never go to the image a."""
    for separator in list(_SEPARATOR.finditer(stem))[:-4:-1]:
        head, tail = stem[: separator.start()], stem[separator.end() :]
        if head and any(letter.isalpha() for letter in _SEPARATOR.split(tail)[0]):
            yield head, tail


def _glued(stem: str) -> bool:
    return bool(_GLUED.search(f" {fold(stem)}"))


def _last_part(stem: str) -> str:
    return _SEPARATOR.split(fold(stem))[-1]


def _without_suffix(file: File, suffix: str) -> str | None:
    for name in (fold(file.stem), fold(file.path.name)):
        if name.endswith(fold(suffix)):
            return name.removesuffix(fold(suffix)).rstrip()
    return None
