"""Scores a predictor on a labelled split, and keeps the images that it got most wrong."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from leanseg.data.check.problems import some
from leanseg.data.io.text import fold, printable
from leanseg.data.source import IGNORE, Image, Mask, Source
from leanseg.engine.inference.metrics import Confusion
from leanseg.errors import UserError

EXAMPLE_SIDE = 1024


class ImageScore(NamedTuple):
    name: str
    pixels: int  # that are labelled
    wrong: float  # the share of those
    miou: float


class Example(NamedTuple):
    score: ImageScore
    image: Image  # all three thinned out to at most EXAMPLE_SIDE
    truth: Mask
    predicted: Mask


@dataclass(frozen=True)
class Evaluation:
    confusion: Confusion
    images: list[ImageScore]  # the worst first
    examples: list[Example]  # likewise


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
    scores = []
    kept: list[tuple[float, int, Example]] = []  # a heap, with the least wrong on top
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
        pixels = int(own.counts.sum())
        wrong = 1 - own.pixel_accuracy() if pixels else 0.0
        score = ImageScore(name, pixels, wrong, own.miou())
        scores.append(score)
        if wrong:
            step = math.ceil(max(mask.shape) / EXAMPLE_SIDE)
            small = (array[::step, ::step].copy() for array in (image, truth, predicted))
            heapq.heappush(kept, (wrong, -len(scores), Example(score, *small)))
            if len(kept) > worst:
                heapq.heappop(kept)
    if not total.counts.any():
        raise UserError("The split has no labelled pixels to score. Choose another.")
    scores.sort(key=lambda score: -score.wrong)
    return Evaluation(total, scores, [example for *_, example in sorted(kept, reverse=True)])
