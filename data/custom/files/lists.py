"""Reads a list of images, such as train.txt: one a line, perhaps among other columns."""

import os
import re
from collections.abc import Callable
from itertools import product
from statistics import mode

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import MARKS, split_cells
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, Tree, shared_depth
from leanseg.data.custom.pairs import Found
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold, read_text

_HEADER = re.compile(
    r"(?i)\W*(sep=|((image|img|file|name|id|path|mask|label|stem)s?)+(?![^\W\d_]))"
)
_IMAGE_TITLES = ("image|img", "file|name|path|stem", r"\bids?\b")  # the likelier first
_PADDING = "\"' \t\xa0\u200b"


def read_list(tree: Tree, file: File, found: Found, strict: bool = True) -> set[File]:
    """The images that the list names. If `strict`, a line that names none is a problem."""
    tree.read[file.path] = None
    paired = {pair.image for pair in found.pairs}
    images = dict.fromkeys([*paired, *found.lone_images])
    depth = max((shared_depth(image.folders, file.folders) for image in images), default=0)
    finder = Finder(image for image in images if image.folders[:depth] == file.folders[:depth])
    lines = list(filter(str.strip, read_text(file.path, encoding=tree.encoding).split("\n")))
    rows = [_cells(line, finder) for line in lines]
    places = _image_columns(rows, finder)
    listed: set[File] = set()
    for line, row in zip(map(str.strip, lines), rows, strict=True):
        cells = row if len(row) == 1 else [row[at] for at in places if at < len(row)]
        fits = [set(own) for cell in cells if (own := finder.find(cell))]
        named = set.intersection(*fits) if fits else set()
        # A row number or a class may pass for a name, also beside a missing image's.
        if (fits and not named) or len(set(filter(str.isdigit, cells))) > 1:
            raise Ambiguous(
                file.path,
                f'the line "{line[:60]}" may name several images. Write one image a line, or add '
                'a header that calls their column "image".',
                len(found.pairs),
            )
        listed |= named & paired or named
        if strict and not named and (problem := _no_image(file, line, at_top=not listed)):
            found.problems.append(problem)
    if strict and not listed:
        message = "lists no image, so it gives no split. Fill it, or remove it."
        found.problems.append(Problem(str(file.path), message, error=False))
    return listed


def _cells(line: str, finder: Finder) -> list[str]:
    """Splits a line in the first way that gives an image. Names may hold spaces and commas."""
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


def _image_columns(rows: list[list[str]], finder: Finder) -> list[int]:
    """The columns that may name the images: by a header, or else by their kind of cell."""
    if not (body := [row for row in rows if any(map(finder.find, row))]):
        return [0]
    width = mode(map(len, reversed(body)))
    columns = list(zip(*(row for row in body if len(row) == width), strict=True))

    def mostly(test: Callable[[str], object]) -> list[int]:
        return [at for at, own in enumerate(columns) if 2 * len([*filter(test, own)]) >= len(own)]

    named, numbers = mostly(finder.find), mostly(str.isdigit)
    files = [at for at in mostly(_is_file) if at in named]
    # Row numbers may stand beside missing images, so only a header tells numbers apart.
    likely = files or [at for at in named if at not in numbers] or numbers or [*range(width)]
    for pattern, row in product(_IMAGE_TITLES, rows[: rows.index(body[0])]):
        header = [" ".join(names.words(cell)) for cell in (row if row[1:] else row[0].split())]
        if len(header) == width and (
            own := [at for at in likely if re.search(pattern, header[at])]
        ):
            return own
    return likely


def _is_file(cell: str) -> bool:
    return os.path.splitext(fold(cell))[1] in IMAGE_SUFFIXES


def _no_image(file: File, line: str, at_top: bool) -> Problem | None:
    """The problem of a line that names no image, unless it is a remark or a header."""
    digits = re.search(r"\d", line)
    header = at_top and _HEADER.match(line) and not digits
    if line.startswith("#") or header or not re.search(r"\w", line):
        return None
    wordy = len(line.split()) > 2 or not digits
    title = at_top and wordy and not re.search(r"[/\\]|\.\w{3}\b", line)
    message = f'lists "{line[:200]}", which is no image here. Restore it or remove the line.'
    return Problem(str(file.path), message, error=not title)
