"""Sheets of pictures, with titles over their columns and a legend of the classes."""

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

from leanseg.data.io.scaling import fitted_size
from leanseg.data.palette import colourise, viewable
from leanseg.data.source import IGNORE, Colour, DataSet, Image, Mask
from leanseg.wording import printable

GAP, LINE_HEIGHT, FONT_SIZE = 10, 20, 13  # pixels
PAPER = (235, 235, 235)
SAMPLE_SIDE, SAMPLE_COLUMNS = 224, 3  # in the check's contact sheet
NARROWEST = 128  # a column, so that its title can be read
LEGEND_WIDTH = 190  # of one entry
LATIN_FONT = "fonts/ttf/DejaVuSans.ttf"  # matplotlib's, with Greek and Cyrillic too
CJK_FONTS = ("NotoSansCJK-Regular.ttc", "msyh.ttc", "Arial Unicode.ttf")  # if the system has one


class Swatch(NamedTuple):
    """One entry of a legend."""

    text: str
    colour: Colour


def legend_of(
    masks: Iterable[Mask],
    classes: Sequence[str],
    colours: Sequence[Colour],
    ignored: str = "ignored",
) -> list[Swatch]:
    """Lists the classes that the masks show. Their ids tell apart names that are cut short."""
    labels = sorted({int(label) for mask in masks for label in np.unique(mask)})
    return [
        Swatch(ignored, (255, 255, 255)) if i == IGNORE else Swatch(f"{i} {classes[i]}", colours[i])
        for i in labels
    ]


def titled_sheet(
    titles: Sequence[str],
    rows: Sequence[Sequence[NDArray[Any]]],
    legend: Sequence[Swatch],
    captions: Sequence[str] = (),
) -> PIL.Image.Image:
    """Lays out rows of RGB pictures, a column for each title. `captions` go below them in turn."""
    room = max(NARROWEST, *(picture.shape[1] for row in rows for picture in row))
    lefts = [GAP + column * (room + GAP) for column in range(len(titles))]
    heights = [max(map(len, row)) + LINE_HEIGHT * bool(captions) + GAP for row in rows]
    width, top, texts = lefts[-1] + room + GAP, GAP + LINE_HEIGHT, iter(captions)
    columns = max(1, width // LEGEND_WIDTH)
    bottom = top + sum(heights) + math.ceil(len(legend) / columns) * LINE_HEIGHT + GAP
    sheet = PIL.Image.new("RGB", (width, bottom), PAPER)
    pen = ImageDraw.Draw(sheet)
    for left, title in zip(lefts, titles, strict=True):
        _write(pen, left, GAP, title, room)
    for row, height in zip(rows, heights, strict=True):
        for left, picture in zip(lefts, row, strict=False):  # the last row may be short
            sheet.paste(PIL.Image.fromarray(picture), (left, top))
            _write(pen, left, top + len(picture), next(texts, ""), room)
        top += height
    room = (width - GAP) // columns
    for place, (text, colour) in enumerate(legend):
        left, line = GAP + place % columns * room, top + place // columns * LINE_HEIGHT
        pen.rectangle((left, line + 2, left + 15, line + 17), tuple(colour), "black")
        _write(pen, left + LINE_HEIGHT, line, text, room - LINE_HEIGHT - GAP)
    return sheet


def contact_sheet(samples: Sequence[tuple[Image, Mask, int]], data_set: DataSet) -> PIL.Image.Image:
    """Shows training samples (image, mask and index), each beside itself with its mask drawn on."""
    _, masks, indices = zip(*samples, strict=True)
    size = fitted_size(masks[0].shape[0], masks[0].shape[1], SAMPLE_SIDE)[::-1]
    pairs = []
    for image, mask, _ in samples:
        pixels = viewable(image), colourise(mask, data_set.colours)
        picture, labels = (PIL.Image.fromarray(each).resize(size) for each in pixels)
        blend = PIL.Image.blend(picture, labels, 0.6)
        pairs.append(np.hstack([np.asarray(picture), np.asarray(blend)]))
    rows = [pairs[at : at + SAMPLE_COLUMNS] for at in range(0, len(pairs), SAMPLE_COLUMNS)]
    legend = legend_of(masks, data_set.classes, data_set.colours, "ignored, or padding")
    names = [Path(data_set.train.name(index)).name for index in indices]
    titles = ["augmented image, and with its label"] * SAMPLE_COLUMNS
    return titled_sheet(titles, rows, legend, names)


def _write(pen: ImageDraw.ImageDraw, left: int, top: int, text: str, room: int) -> None:
    """Writes one line, cut to `room` pixels."""
    text = printable(text)[:200]
    font = _font(is_cjk=any(unicodedata.east_asian_width(letter) == "W" for letter in text))
    while (length := font.getlength(text)) > room and len(text) > 2:
        text = text[: min(len(text) - 2, int(len(text) * room / length))] + "…"
    pen.text((left, top + 2), text, "black", font)


@cache
def _font(*, is_cjk: bool) -> ImageFont.FreeTypeFont:
    import matplotlib

    for name in CJK_FONTS if is_cjk else ():
        with suppress(OSError):
            return ImageFont.truetype(name, FONT_SIZE)
    return ImageFont.truetype(Path(matplotlib.get_data_path(), LATIN_FONT), FONT_SIZE)
