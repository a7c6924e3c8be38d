"""Validates a model at full size, as `leanseg evaluate` scores the saved one."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import takewhile
from math import prod
from statistics import fmean
from typing import Any

import numpy as np
import PIL.Image
import torch

from leanseg.data.palette import colourise, overlay, shrunk
from leanseg.data.sampling.large import is_large
from leanseg.data.sheets import legend_of, titled_sheet
from leanseg.data.source import Image, Mask, Source
from leanseg.engine.device import inference_dtype
from leanseg.engine.inference.evaluation import score_image
from leanseg.engine.inference.examples import Extremes, Pictures
from leanseg.engine.inference.findings import Findings
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.loader import Loader, load_ahead
from leanseg.engine.training.step import TrainStep
from leanseg.engine.training.stopping import halting_together
from leanseg.engine.training.world import RunContext
from leanseg.signals import StopRequest

SHOWN = 4  # images on the sheet


def validate(
    step: TrainStep, val: Source, info: ModelInfo, context: RunContext, loader: Loader
) -> tuple[Findings, PIL.Image.Image | None]:
    """Scores the split, each image on one rank. Rank 0 also gets a sheet of a few predictions."""
    _, world, stop = context
    indices = range(world.rank, len(val), world.size)
    shown = indices[:: max(1, len(indices) // SHOWN)][:SHOWN] if world.is_first else range(0)
    confusion, extremes, samples = Confusion(len(info.classes)), Extremes(), {}
    dtype = inference_dtype(step.dtype)
    scaling: dict[str, Any] = {"image_scale": info.image_scale, "antialias": info.antialias}
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # or it would tune again for every size of image
    try:
        with halting_together(context):
            predict = Predictor(step.model.eval(), step.normalise, dtype=dtype, **scaling)
            # Half of a training batch surely fits, beside the next one's pixels.
            predict.batch_pixels = min(predict.batch_pixels, loader.batch * prod(info.crop) // 2)
            predict.uncertainties = []
            with closing(_scored(predict, val, indices, stop, loader.workers)) as each:
                for index, own, pictures in each:
                    confusion.counts += own.counts
                    extremes.add(index, val.name(index), own, partial(_small, pictures))
                    if index in shown:
                        samples[index] = _small(pictures)
    finally:
        step.model.train()
        torch.backends.cudnn.benchmark = tuning
    confusion.counts = torch.stack(world.gather(confusion.counts)).sum(0)
    extremes.merge(gathered := world.gather(extremes))
    examples, overlaps = (extremes.worst, extremes.best), [x for e in gathered for x in e.overlaps]
    doubt = round(fmean([one for own in world.gather(predict.uncertainties) for one in own]), 4)
    findings = Findings(info.classes, info.colours, confusion, *examples, overlaps, doubt)
    return findings, _sheet([samples[index] for index in shown], info) if shown else None


def _scored(
    predict: Predictor, val: Source, indices: range, stop: StopRequest, workers: int
) -> Generator[tuple[int, Confusion, Pictures]]:
    """Yields each image's index, counts and pictures. Large maps come last, read by window."""
    maps = [index for index in indices if is_large(val, index)]
    others = sorted(set(indices) - set(maps))
    ids = np.arange(256, dtype=np.uint8)
    with closing(load_ahead(val.load, others, workers=workers)) as loaded:
        # Copies, so that the workers' shared memory is free while a batch fills.
        pairs = ([x.numpy().copy() for x in pair] for pair in takewhile(lambda _: not stop, loaded))
        predicted = predict.each((pair, predict.piece(pair[0])) for pair in pairs)
        for index, ((image, mask), whole) in zip(others, predicted, strict=False):
            found = whole or predict.strips(image)
            yield index, *score_image(found, image, mask, ids, predict.classes)
    for index in takewhile(lambda _: not stop, maps):
        raster, labels = val.open(index)
        parts = takewhile(lambda _: not stop, predict.parts(raster))
        yield index, *score_image(parts, raster, labels, ids, predict.classes)


def _small(pictures: Pictures) -> tuple[Image, Mask, Mask]:
    image, truth, guess = shrunk(*pictures())
    return image, truth, guess


def _sheet(samples: list[tuple[Image, Mask, Mask]], info: ModelInfo) -> PIL.Image.Image:
    colours, masks = info.colours, (mask for _, *pair in samples for mask in pair)
    rows = [(x, colourise(truth, colours), overlay(x, y, colours)) for x, truth, y in samples]
    titles = "image", "label", "prediction"
    return titled_sheet(titles, rows, legend_of(masks, info.classes, colours))
