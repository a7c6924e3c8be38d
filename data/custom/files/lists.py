"""Reads a list of images, such as train.txt: one a line, perhaps among other columns."""

import csv
import os
import re
from collections import Counter

from leanseg.data.check.problems import Ambiguous, Problem
from leanseg.data.custom.classes.cells import counts_up, parse_value
from leanseg.data.custom.files import names
from leanseg.data.custom.files.tree import File, Finder, shared_depth
from leanseg.data.custom.pairs import Found
from leanseg.data.io.images import IMAGE_SUFFIXES
from leanseg.data.io.text import fold, read_text

_HEADER = re.compile(
    r"(?i)\W*(sep=|((image|img|file|name|id|path|mask|label|stem)s?)+(?![^\W\d_]))"
)
_IMAGE_TITLES = ("image|img", "file|name|path|stem", r"\bids?\b")  # the likelier first
_MARKS = "\t;,|"
_PADDING = "\"' \t\xa0\u200b"

Columns = dict[int, list[str]]  # cells by the column's place


def read_list(file: File, found: Found, strict: bool, encoding: str | None = None) -> set[File]:
    """The images that the list names. If `strict`, a line that names none is a problem."""
    finder = Finder(dict.fromkeys(_nearest_images(file, found)))
    paired = {pair.image for pair in found.pairs}
    lines = list(filter(str.strip, read_text(file.path, encoding=encoding).split("\n")))
    rows = [_cells(line, finder) for line in lines]
    places = _image_columns(rows, finder)
    listed: set[File] = set()
    for line, row in zip(map(str.strip, lines), rows, strict=True):
        cells = row if len(row) == 1 else [row[at] for at in places if at < len(row)]
        fits = [set(own) for cell in cells if (own := finder.find(cell))]
        named = set.intersection(*fits) if fits else set()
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


def _nearest_images(file: File, found: Found) -> list[File]:
    images = [pair.image for pair in found.pairs] + found.lone_images
    depth = max((shared_depth(image.folders, file.folders) for image in images), default=0)
    return [image for image in images if image.folders[:depth] == file.folders[:depth]]


def _cells(line: str, finder: Finder) -> list[str]:
    """Splits a line in the first way that gives an image. Names may hold spaces and commas."""
    whole = line.strip().strip(_PADDING)
    marks = [mark for mark in _MARKS if mark in line]
    paths = ["/".join(image.parts) for image in finder.find(whole)]
    if whole.startswith("# "):
        return [whole]
    marks = [mark for mark in marks if not any(mark in path for path in paths)]
    ways = [next(csv.reader([line[:9999]], delimiter=m, skipinitialspace=True)) for m in marks]
    ways.sort(key=len, reverse=True)  # a mark left inside a cell would hide the start of a path
    if head := re.match(r"(?i)(.+?\.(?:jpe?g|png|tiff?|bmp))\s(.*)", whole):
        ways.insert(len(ways) if set(marks) & set(head[1]) else 0, [head[1], *head[2].split()])
    ways += [[whole], re.split(rf"[\s{_MARKS}]+", whole)]
    ways = [[cell.strip(_PADDING) for cell in way] for way in ways]
    return next((way for way in ways if any(map(finder.find, way))), ways[0])


def _image_columns(rows: list[list[str]], finder: Finder) -> list[int]:
    """Judged over the whole list: in one row, a row number or a class may pass for a name."""
    naming = [n for n, row in enumerate(rows) if any(map(finder.find, row))]
    if not naming:
        return [0]
    width = Counter(len(rows[n]) for n in reversed(naming)).most_common(1)[0][0]
    body = [rows[n] for n in naming if len(rows[n]) == width]
    columns = {at: [row[at] for row in body] for at in range(width)}
    likely = _likely_names(columns, finder)
    for header in (row for row in rows[: naming[0]] if len(row) == width):
        titles = {at: " ".join(names.words(header[at])) for at in likely}
        for pattern in _IMAGE_TITLES:
            if titled := [at for at in likely if re.search(pattern, titles[at])]:
                return titled
    return likely


def _likely_names(columns: Columns, finder: Finder) -> list[int]:
    hits = {at: len(list(filter(finder.find, own))) for at, own in columns.items()}
    if files := [at for at, own in columns.items() if hits[at] and all(map(_is_file, own))]:
        return files
    likely = [at for at in columns if 2 * hits[at] >= max(hits.values())]
    numbers = [at for at, own in columns.items() if 2 * sum(map(str.isdigit, own)) >= len(own)]
    if words := [at for at in likely if at not in numbers]:
        return words
    distinct = [at for at in numbers if len(set(columns[at])) == len(columns[at])]
    likely = [at for at in likely if at in distinct] or likely  # classes repeat, and names do not
    if any(counts_up(list(map(parse_value, columns[at]))) for at in likely):
        return sorted({*likely, *distinct})  # perhaps row numbers, beside missing images
    return likely


def _is_file(cell: str) -> bool:
    return os.path.splitext(fold(cell))[1] in IMAGE_SUFFIXES


def _no_image(file: File, line: str, at_top: bool) -> Problem | None:
    """None for a remark or a header. Other words above the first entry may be a title."""
    digits = re.search(r"\d", line)
    header = at_top and _HEADER.match(line) and not digits
    if line.startswith("#") or header or not re.search(r"\w", line):
        return None
    wordy = len(line.split()) > 2 or not digits
    title = at_top and wordy and not re.search(r"[/\\]|\.\w{3}\b", line)
    message = f'lists "{line[:200]}", which is no image here. Restore it or remove the line.'
    return Problem(str(file.path), message, error=not title)
