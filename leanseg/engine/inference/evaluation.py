"""Scores a predictor on a labelled split, and keeps the images that it got most wrong and right."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from leanseg.data.io.images import naming
from leanseg.data.io.rasters import ignoring
from leanseg.data.io.text import fold
from leanseg.data.io.windows import Thinned, is_held, thinned
from leanseg.data.source import EVERYTHING, IGNORE, Mask, Raster, Source
from leanseg.engine.inference.batches import Piece
from leanseg.engine.inference.examples import REPORTED, Example, Extremes, ImageScore, Pictures
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.inference.object_errors import ObjectErrors
from leanseg.engine.inference.predictor import Part, Predictor
from leanseg.engine.records.interval import Overlap
from leanseg.errors import UserError
from leanseg.wording import printable, some

EXAMPLE_SIDE = 1024
Sample = tuple[str, Source, int]  # a name, and where to find it
Opened = tuple[str, Raster, Raster, Raster]  # a name, the image, what the network sees, the mask


@dataclass(frozen=True)
class Evaluation:
    """The scores of a split as a whole and of each image, and pictures of the extremes."""

    confusion: Confusion
    objects: ObjectErrors
    images: list[ImageScore]  # the worst first
    examples: list[Example]  # likewise, and thinned out to at most EXAMPLE_SIDE
    best: list[Example]  # the best first
    overlaps: list[Overlap]
    by_suspicion: bool  # the worst are the most suspect labels


def model_ids(data_classes: Sequence[str], model_classes: Sequence[str], by_name: bool) -> Mask:
    """Maps each mask value of the data to the model's id, since their classes' order may differ."""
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
    predictor: Predictor,
    sources: list[Source],
    ids: Mask,
    worst: int,
    prepare: Callable[[Raster], Raster] = lambda image: image,  # for the network
    predictor_for: Callable[[Source, int], Predictor] | None = None,  # each image's own
    by_suspicion: bool = False,
    guard: Callable[[], AbstractContextManager[None]] = nullcontext,  # around each prediction
) -> Evaluation:
    """Scores all images, and keeps pictures of the `worst` few. `ids` is from `model_ids`."""
    classes = predictor.classes
    total, objects = Confusion(classes), ObjectErrors(classes)
    scores: list[ImageScore] = []
    extremes = Extremes(worst, min(worst, REPORTED), by_suspicion)
    samples: dict[Predictor, list[Sample]] = defaultdict(list)  # those of one can share batches
    for source in sources:
        # An image that two splits list counts once.
        earlier = {name for own in samples.values() for name, *_ in own}
        for index in range(len(source)):
            if (name := source.name(index)) not in earlier:
                by = predictor_for(source, index) if predictor_for else predictor
                samples[by].append((name, source, index))

    def opened(run: Iterable[Sample], by: Predictor) -> Iterator[tuple[Opened, Piece | None]]:
        for name, source, index in run:
            image, mask = source.open(index)
            with naming(printable(name)):
                piece = by.piece(seen := prepare(image))
            yield (name, image, seen, mask), piece

    found = ((by, *each) for by, run in samples.items() for each in by.each(opened(run, by)))
    count = sum(map(len, samples.values()))
    progress = tqdm(found, "Evaluating", count, unit="image", disable=None)
    for by, (name, image, seen, mask), whole in progress:
        with naming(printable(name)), guard(), objects.image(mask.shape) as compare:
            parts = whole or by.strips(seen)
            own, pictures = score_image(parts, image, mask, ids, classes, compare)
        total.counts += own.counts
        scores.append(extremes.add(len(scores), name, own, pictures))
    if not total.counts.any():
        raise UserError("The split has no labelled pixels to score. Choose another.")
    scores.sort(key=lambda score: -extremes.faults[score])
    examples = extremes.worst, extremes.best
    return Evaluation(total, objects, scores, *examples, extremes.overlaps, by_suspicion)


def score_image(
    parts: Iterable[Part],
    image: Raster,
    mask: Raster,
    ids: Mask,
    classes: int,
    compare: Callable[[Mask, Mask], None] | None = None,
) -> tuple[Confusion, Pictures]:
    """Scores a prediction as its parts arrive, so that a map is never held whole.

    `ids` has the model's id for each label. The pictures are thinned to EXAMPLE_SIDE.
    `compare` also gets each part's labels and prediction.
    """
    own, step = Confusion(classes), math.ceil(max(mask.shape) / EXAMPLE_SIDE)
    labels, guesses = Thinned(mask.shape, step), Thinned(mask.shape, step)
    mask = mask[EVERYTHING] if is_held(mask) else mask
    for window, predicted, _ in parts:
        truth = ignoring(ids[mask[window]], predicted == IGNORE)
        own.add(torch.from_numpy(predicted), torch.from_numpy(truth))
        if compare:
            compare(truth, predicted)
        labels.write(window, truth)
        guesses.write(window, predicted)
    return own, lambda: (thinned(image, step).copy(), labels.values, guesses.values)
