"""The contact sheet: augmented training samples, each beside itself with its mask drawn on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from leanseg.data.io.text import printable
from leanseg.data.palette import colourise, viewable
from leanseg.data.source import IGNORE, Colour, DataSet, Image, Mask
from leanseg.files import atomic_file

SIDE, GAP, LINE, COLUMNS, LEGEND_COLUMNS = 224, 10, 20, 3, 6
WIDTH = COLUMNS * (2 * SIDE + GAP) + GAP


def draw_sheet(samples: Sequence[tuple[Image, Mask, int]], data_set: DataSet, file: Path) -> None:
    """`samples` are as the training loader gives them: image, mask, index in the source."""
    from matplotlib import get_data_path  # for a font with accents, Greek and Cyrillic

    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 13)
    height, width = samples[0][1].shape
    scale = SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    legend: list[tuple[str, Colour]] = [
        (data_set.classes[label], data_set.colours[label])
        for label in np.unique(np.concatenate([np.unique(mask) for _, mask, _ in samples]))
        if label != IGNORE
    ]
    legend.append(("ignored, or padding", (255, 255, 255)))
    row_height = size[1] + LINE + GAP
    legend_top = GAP + -(-len(samples) // COLUMNS) * row_height
    bottom = legend_top + -(-len(legend) // LEGEND_COLUMNS) * LINE + GAP
    sheet = PIL.Image.new("RGB", (WIDTH, bottom), (235, 235, 235))
    draw = ImageDraw.Draw(sheet)

    def write(left: int, top: int, text: str, room: int) -> None:
        text = printable(text)[:200]
        while draw.textlength(text, font) > room and len(text) > 2:
            text = text[:-2] + "…"
        draw.text((left, top + 2), text, "black", font)

    for place, (image, mask, index) in enumerate(samples):
        left = GAP + place % COLUMNS * (2 * SIDE + GAP)
        top = GAP + place // COLUMNS * row_height
        picture = PIL.Image.fromarray(viewable(image)).resize(size)
        labels = PIL.Image.fromarray(colourise(mask, data_set.colours)).resize(size)
        sheet.paste(picture, (left, top))
        sheet.paste(PIL.Image.blend(picture, labels, 0.6), (left + size[0], top))
        write(left, top + size[1], Path(data_set.train.name(index)).name, 2 * SIDE)
    for place, (name, colour) in enumerate(legend):
        left = GAP + place % LEGEND_COLUMNS * (WIDTH // LEGEND_COLUMNS)
        top = legend_top + place // LEGEND_COLUMNS * LINE
        draw.rectangle((left, top + 2, left + 15, top + 17), tuple(colour), "black")
        write(left + LINE, top, name, WIDTH // LEGEND_COLUMNS - LINE - GAP)
    with atomic_file(file) as stream:
        sheet.save(stream, "PNG")
