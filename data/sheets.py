"""Sheets of pictures, with titles over their columns and a legend of the classes."""

import importlib.util
import math
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont

from leanseg.data.io.text import printable
from leanseg.data.source import IGNORE, Colour, Mask

GAP, LINE, LETTERS = 10, 20, 13  # pixels
PAPER = (235, 235, 235)
NARROWEST = 128  # a column, so that its title can be read
LEGEND_WIDTH = 190  # of one entry
LATIN_FONT = "mpl-data/fonts/ttf/DejaVuSans.ttf"  # matplotlib's, with Greek and Cyrillic too
CJK_FONTS = ("NotoSansCJK-Regular.ttc", "msyh.ttc", "Arial Unicode.ttf")  # if the system has one


class Swatch(NamedTuple):
    text: str
    colour: Colour


def legend_of(
    masks: Iterable[Mask],
    classes: Sequence[str],
    colours: Sequence[Colour],
    ignored: str = "ignored",
) -> list[Swatch]:
    """The classes that these masks show. The ids tell apart names that are cut or have no font."""
    labels = sorted({int(label) for mask in masks for label in np.unique(mask)})
    return [
        Swatch(ignored, (255, 255, 255)) if i == IGNORE else Swatch(f"{i} {classes[i]}", colours[i])
        for i in labels
    ]


def titled_sheet(
    titles: Sequence[str], rows: Sequence[Sequence[NDArray[Any]]], legend: Sequence[Swatch]
) -> PIL.Image.Image:
    """Each row has one RGB picture for each title."""
    room = max(NARROWEST, *(picture.shape[1] for row in rows for picture in row))
    lefts = [GAP + column * (room + GAP) for column in range(len(titles))]
    heights = [max(map(len, row)) + GAP for row in rows]
    width, top = lefts[-1] + room + GAP, GAP + LINE
    sheet = sheet_with_legend(width, top + sum(heights), legend, max(1, width // LEGEND_WIDTH))
    for left, title in zip(lefts, titles, strict=True):
        write(sheet, left, GAP, title, room)
    for row, height in zip(rows, heights, strict=True):
        for left, picture in zip(lefts, row, strict=True):
            sheet.paste(PIL.Image.fromarray(picture), (left, top))
        top += height
    return sheet


def sheet_with_legend(
    width: int, height: int, legend: Sequence[Swatch], columns: int
) -> PIL.Image.Image:
    """An empty area of this size, with the legend below it."""
    bottom = height + math.ceil(len(legend) / columns) * LINE + GAP
    sheet = PIL.Image.new("RGB", (width, bottom), PAPER)
    room = (width - GAP) // columns
    for place, (text, colour) in enumerate(legend):
        left, top = GAP + place % columns * room, height + place // columns * LINE
        ImageDraw.Draw(sheet).rectangle(
            (left, top + 2, left + 15, top + 17), tuple(colour), "black"
        )
        write(sheet, left + LINE, top, text, room - LINE - GAP)
    return sheet


def write(sheet: PIL.Image.Image, left: int, top: int, text: str, room: int) -> None:
    """One line, cut to `room` pixels."""
    text = printable(text)[:200]
    font = _font(is_cjk=any(unicodedata.east_asian_width(letter) == "W" for letter in text))
    while (length := font.getlength(text)) > room and len(text) > 2:
        text = text[: min(len(text) - 2, int(len(text) * room / length))] + "…"
    ImageDraw.Draw(sheet).text((left, top + 2), text, "black", font)


@cache
def _font(*, is_cjk: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    package = importlib.util.find_spec("matplotlib")  # to import it would take far longer
    latin = [Path(package.origin).parent / LATIN_FONT] if package and package.origin else []
    for name in (*(CJK_FONTS if is_cjk else ()), *map(str, latin)):
        with suppress(OSError):
            return ImageFont.truetype(name, LETTERS)
    return ImageFont.load_default(LETTERS)
