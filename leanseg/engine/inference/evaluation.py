"""Scores a predictor on a labelled split, and keeps the images that it got most wrong and right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from leanseg.data.check.problems import some
from leanseg.data.io.text import fold, printable
from leanseg.data.source import IGNORE, Image, Mask, Source
from leanseg.engine.inference.examples import REPORTED, Extremes
from leanseg.engine.inference.examples import Example as Example
from leanseg.engine.inference.examples import ImageScore as ImageScore
from leanseg.engine.inference.metrics import Confusion
from leanseg.errors import UserError

EXAMPLE_SIDE = 1024


@dataclass(frozen=True)
class Evaluation:
    confusion: Confusion
    images: list[ImageScore]  # the worst first
    examples: list[Example]  # likewise, and thinned out to at most EXAMPLE_SIDE
    best: list[Example] = field(default_factory=list)  # the best first


def model_ids(data_classes: Sequence[str], model_classes: Sequence[str], by_name: bool) -> Mask:
    """The model's id for each mask value of the data. Exports may order classes differently."""
    table = np.full(256, IGNORE, np.uint8)
    if not by_name or tuple(data_classes) == tuple(model_classes):
        if len(data_classes) > len(model_classes):
            raise UserError(
                f"The data has {len(data_classes)} classes, and the model {len(model_classes)}. "
                "Evaluate on data with the classes that the model was trained on."
            )
        table[: len(data_classes)] = range(len(data_classes))
        return table
    known = [fold(name) for name in model_classes]
    if unknown := [name for name in data_classes if known.count(fold(name)) != 1]:
        raise UserError(
            printable(
                f"The data's classes {some(unknown)} are not among the model's "
                f"({some(model_classes)}). Name the right data with data= and data.root=. If only "
                "the names differ and the ids agree, add evaluate.match=ids."
            )
        )
    table[: len(data_classes)] = [known.index(fold(name)) for name in data_classes]
    return table


def evaluate(
    predict: Callable[[Image], Mask], sources: list[Source], ids: Mask, classes: int, worst: int
) -> Evaluation:
    total = Confusion(classes)
    scores: list[ImageScore] = []
    extremes = Extremes(worst, min(worst, REPORTED))
    samples: list[tuple[str, Source, int]] = []
    for source in sources:
        earlier = {name for name, *_ in samples}  # an image that two splits list counts once
        named = ((source.name(index), source, index) for index in range(len(source)))
        samples += [sample for sample in named if sample[0] not in earlier]
    for name, source, index in tqdm(samples, "Evaluating", unit="image", disable=None):
        image, mask = source.load(index)
        try:
            truth, predicted = ids[mask], predict(image)
        except UserError as error:
            raise UserError(printable(f"{name}: {error}")) from None
        own = Confusion(classes)
        own.add(torch.from_numpy(predicted), torch.from_numpy(truth))
        total.counts += own.counts
        scores.append(
            extremes.add(len(scores), name, own, partial(_thinned, image, truth, predicted))
        )
    if not total.counts.any():
        raise UserError("The split has no labelled pixels to score. Choose another.")
    scores.sort(key=lambda score: -score.wrong)
    return Evaluation(total, scores, extremes.worst, extremes.best)


def _thinned(image: Image, truth: Mask, predicted: Mask) -> tuple[Image, Mask, Mask]:
    kept = (slice(None, None, math.ceil(max(truth.shape) / EXAMPLE_SIDE)),) * 2
    return image[kept].copy(), truth[kept].copy(), predicted[kept].copy()
