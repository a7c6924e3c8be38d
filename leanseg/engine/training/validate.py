"""Validates a model at full size and in float32, as `leanseg evaluate` scores the saved one."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby, islice, takewhile
from statistics import fmean

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from leanseg.data.palette import colourise, overlay, shrunk
from leanseg.data.sampling.large import is_large
from leanseg.data.sheets import legend_of, titled_sheet
from leanseg.data.source import EVERYTHING, Image, Mask, Source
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
    # Half of a training batch's pixels take no more memory in float32 than all did in 16 bits.
    scale = info.image_scale
    most_pixels = int(loader.batch * info.crop[0] * info.crop[1] / 2 / max(1, scale or 1) ** 2)
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # or it would tune again for every size of image
    try:
        with halting_together(context):
            model = step.model.eval()
            predict = Predictor(model, step.normalise, image_scale=scale, antialias=info.antialias)
            predict.uncertainties = []
            with closing(_scored(predict, val, indices, stop, loader.workers, most_pixels)) as each:
                for index, own, pictures in each:
                    own.counts = own.counts.cpu()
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
    predict: Predictor, val: Source, indices: range, stop: StopRequest, workers: int, pixels: int
) -> Generator[tuple[int, Confusion, Pictures]]:
    """Yields each image's index, counts and pictures. Large maps come last, read by window."""
    maps = [index for index in indices if is_large(val, index)]
    others = sorted(set(indices) - set(maps))
    with closing(load_ahead(val.load, others, workers=workers)) as loaded:
        predicted = _predicted(predict, takewhile(lambda _: not stop, loaded), pixels)
        for index, (image, mask, guess) in zip(others, predicted, strict=False):
            own = Confusion(predict.classes, guess.device)
            own.add(guess, mask.to(guess.device))
            yield index, own, partial(_arrays, image, mask, guess)
    for index in takewhile(lambda _: not stop, maps):
        raster, labels = val.open(index)
        parts = takewhile(lambda _: not stop, predict.parts(raster))
        ids = np.arange(256, dtype=np.uint8)
        yield index, *score_image(parts, raster, labels, ids, predict.classes)


def _predicted(
    predict: Predictor, pairs: Iterator[list[Tensor]], most_pixels: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Adds its prediction to each image and mask. Neighbours of one size share a batch."""
    for size, group in groupby(pairs, lambda pair: pair[1].shape):
        count = max(1, most_pixels // size.numel())
        # Copies, so that the workers' shared memory is free while a batch fills.
        while batch := [(image.clone(), mask.clone()) for image, mask in islice(group, count)]:
            images = [image.numpy() for image, _ in batch]
            seen = [predict.copies(image)[0] for image in images]
            if predict.takes_whole(images[0], seen[0]):
                pixels = torch.from_numpy(np.stack([each[EVERYTHING] for each in seen]))
                guesses = list(predict.whole(pixels, size))
            else:
                guesses = [torch.from_numpy(predict(image)) for image in images]
            yield from ((*pair, guess) for pair, guess in zip(batch, guesses, strict=True))


def _arrays(image: Tensor, mask: Tensor, guess: Tensor) -> tuple[Image, Mask, Mask]:
    return image.numpy(), mask.numpy(), guess.cpu().numpy()


def _small(pictures: Pictures) -> tuple[Image, Mask, Mask]:
    image, truth, guess = shrunk(*pictures())
    return image, truth, guess


def _sheet(samples: list[tuple[Image, Mask, Mask]], info: ModelInfo) -> PIL.Image.Image:
    colours, masks = info.colours, (mask for _, *pair in samples for mask in pair)
    rows = [(x, colourise(truth, colours), overlay(x, y, colours)) for x, truth, y in samples]
    titles = "image", "label", "prediction"
    return titled_sheet(titles, rows, legend_of(masks, info.classes, colours))
