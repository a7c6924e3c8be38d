"""The contact sheet: augmented training samples, each beside itself with its mask drawn on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from leanseg.data.palette import colourise, viewable
from leanseg.data.sheets import legend_of, titled_sheet
from leanseg.data.source import DataSet, Image, Mask
from leanseg.outputs import REPORTS

SIDE, COLUMNS = 224, 3


def draw_sheet(samples: Sequence[tuple[Image, Mask, int]], data_set: DataSet, file: Path) -> None:
    """Saves a sheet of samples as the training loader gives them: image, mask and index."""
    height, width = samples[0][1].shape
    scale = SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    pairs = []
    for image, mask, _ in samples:
        picture = PIL.Image.fromarray(viewable(image)).resize(size)
        labels = PIL.Image.fromarray(colourise(mask, data_set.colours)).resize(size)
        blend = PIL.Image.blend(picture, labels, 0.6)
        pairs.append(np.hstack([np.asarray(picture), np.asarray(blend)]))
    rows = [pairs[start : start + COLUMNS] for start in range(0, len(pairs), COLUMNS)]
    masks = (mask for _, mask, _ in samples)
    legend = legend_of(masks, data_set.classes, data_set.colours, "ignored, or padding")
    names = [Path(data_set.train.name(index)).name for *_, index in samples]
    sheet = titled_sheet(["augmented image, and with its label"] * COLUMNS, rows, legend, names)
    with REPORTS.file(file) as stream:
        sheet.save(stream, "PNG")
