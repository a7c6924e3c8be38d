"""Predicts a few validation images with each arm of a comparison, to show side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanseg.config.commands import ViewsConfig
from leanseg.config.load import load_config
from leanseg.data.palette import overlay, shrunk
from leanseg.data.sheets import Swatch, legend_of
from leanseg.engine.datasets.earlier_runs import training_data
from leanseg.engine.inference.evaluation import score_image
from leanseg.engine.inference.trained import load_predictor
from leanseg.reports.comparison.arms import Arm
from leanseg.reports.comparison.results import ArmResult

EXAMPLES = 4


class Examples(NamedTuple):
    """A grid of RGB pictures, with a row for each image."""

    names: list[str]  # of the rows
    titles: list[str]  # of the columns
    rows: list[list[NDArray[np.uint8]]]
    legend: list[Swatch]


def predict_examples(arms: Sequence[Arm], results: Sequence[ArmResult]) -> Examples:
    """Uses each arm's first seed, on evenly spaced images, so that none is picked for its looks."""
    overrides, first = {arm.name: arm.overrides for arm in arms}, results[0]
    data_set = training_data(load_config(overrides[first.name]), first.crop, first.runs[0].folder)
    val, count = data_set.val, min(EXAMPLES, len(data_set.val))
    indices = [i * len(val) // count for i in range(count)]
    rows: list[list[NDArray[np.uint8]]] = [[] for _ in indices]
    masks, same_ids = [], np.arange(256, dtype=np.uint8)
    for result in results:
        cfg = load_config([*overrides[result.name], f"weights={result.runs[0].folder}"])
        predictor, info = load_predictor(cfg, ViewsConfig())
        for row, (image, mask) in zip(rows, map(val.open, indices), strict=True):
            _, pictures = score_image(predictor.parts(image), image, mask, same_ids, len(same_ids))
            picture, label, guess = shrunk(*pictures())
            if not row:
                row += [picture, overlay(picture, label, data_set.colours)]
            row.append(overlay(picture, guess, info.colours))
            # An arm may have other data, whose classes are not the legend's.
            is_alike = (info.classes, info.colours) == (data_set.classes, data_set.colours)
            masks += [label, guess] if is_alike else [label]
    titles = ["image", "label", *(result.name for result in results)]
    legend = legend_of(masks, data_set.classes, data_set.colours)
    return Examples([val.name(index) for index in indices], titles, rows, legend)
