"""The contact sheet: augmented training samples, each beside itself with its mask drawn on."""

from collections.abc import Sequence
from pathlib import Path

import PIL.Image

from leanseg.data.palette import colourise, viewable
from leanseg.data.sheets import GAP as GAP
from leanseg.data.sheets import LINE as LINE
from leanseg.data.sheets import legend_of, sheet_with_legend, write
from leanseg.data.source import DataSet, Image, Mask
from leanseg.outputs import REPORTS

SIDE, COLUMNS, LEGEND_COLUMNS = 224, 3, 6
WIDTH = COLUMNS * (2 * SIDE + GAP) + GAP


def draw_sheet(samples: Sequence[tuple[Image, Mask, int]], data_set: DataSet, file: Path) -> None:
    """`samples` are as the training loader gives them: image, mask, index in the source."""
    height, width = samples[0][1].shape
    scale = SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    masks = (mask for _, mask, _ in samples)
    legend = legend_of(masks, data_set.classes, data_set.colours, "ignored, or padding")
    row_height = size[1] + LINE + GAP
    bottom = GAP + LINE + -(-len(samples) // COLUMNS) * row_height
    sheet = sheet_with_legend(WIDTH, bottom, legend, LEGEND_COLUMNS)
    for place, (image, mask, index) in enumerate(samples):
        left = GAP + place % COLUMNS * (2 * SIDE + GAP)
        top = GAP + LINE + place // COLUMNS * row_height
        if place < COLUMNS:
            write(sheet, left, GAP, "augmented image", SIDE)
            write(sheet, left + SIDE, GAP, "with its label", SIDE)
        picture = PIL.Image.fromarray(viewable(image)).resize(size)
        labels = PIL.Image.fromarray(colourise(mask, data_set.colours)).resize(size)
        sheet.paste(picture, (left, top))
        sheet.paste(PIL.Image.blend(picture, labels, 0.6), (left + SIDE, top))
        write(sheet, left, top + size[1], Path(data_set.train.name(index)).name, 2 * SIDE)
    with REPORTS.file(file) as stream:
        sheet.save(stream, "PNG")
