"""Validation at full size. Each image is counted once, by one rank."""

import io
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanseg.data.palette import colourise, overlay, shrunk
from leanseg.data.sampling.large import is_large
from leanseg.data.sheets import legend_of, titled_sheet
from leanseg.data.source import EVERYTHING, Image, Mask, Source
from leanseg.engine.inference.evaluation import score_image
from leanseg.engine.inference.examples import Extremes, Pictures
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.memory.measure import PeakMemory
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.loader import load_ahead
from leanseg.engine.training.step import TrainStep
from leanseg.engine.training.world import World
from leanseg.signals import StopRequest

Picture = tuple[bytes, int, int]  # a JPEG, its height and its width

SHOWN = 4  # images in the picture
MOST_IMAGES = 32  # in a batch
FILL = 0.85  # of the room; the rest is for the images that wait, and for cuDNN's whims


class _Sample(NamedTuple):
    number: int  # in the split
    image: Tensor
    mask: Tensor


def validate(
    step: TrainStep,
    val: Source,
    info: ModelInfo,
    world: World,
    stop: StopRequest,
    *,
    workers: int,
    room: int = 0,
    extremes: Extremes | None = None,
) -> tuple[Confusion, Picture | None]:
    """Scores this rank's share of the images, in float32 as the saved model would be scored."""
    indices = range(world.rank, len(val), world.size)
    shown = indices[:: max(1, len(indices) // SHOWN)][:SHOWN] if world.is_first else range(0)
    confusion, rows = Confusion(len(info.classes), step.device), {}
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # or it would tune again for every size of image
    step.model.eval()
    try:
        predict = Predictor(
            step.model, step.normalise, image_scale=info.image_scale, antialias=info.antialias
        )
        with closing(_scored(predict, val, indices, stop, workers, room)) as scored:
            for index, own, pictures in scored:
                confusion.counts += own.counts.to(step.device)
                if extremes:
                    own.counts = own.counts.cpu()
                    extremes.add(index, val.name(index), own, pictures)
                if index in shown:
                    rows[index] = pictures()
    finally:
        step.model.train()
        torch.backends.cudnn.benchmark = tuning
    return confusion, _sheet([rows[index] for index in sorted(rows)], info) if rows else None


def _scored(
    predict: Predictor, val: Source, indices: range, stop: StopRequest, workers: int, room: int
) -> Generator[tuple[int, Confusion, Pictures]]:
    """Yields each image's number, counts and pictures. Large maps come last, by window."""
    classes = predict.classes
    maps = {index for index in indices if is_large(val, index)}
    others = [index for index in indices if index not in maps]
    loader = load_ahead(val.load, others, workers=workers, pinned=predict.device.type == "cuda")
    with closing(loader):
        pairs = takewhile(lambda _: not stop, zip(others, loader, strict=True))
        samples = (_Sample(index, *pair) for index, pair in pairs)
        for batch, predicted in _predictions(predict, samples, room):
            for (index, image, mask), guess in zip(batch, predicted, strict=True):
                own = Confusion(classes, predict.device)
                own.add(guess, mask)
                yield index, own, partial(_small, image, mask, guess)
    for index in sorted(maps):
        raster, labels = val.open(index)
        parts = takewhile(lambda _: not stop, predict.parts(raster))
        ids = np.arange(256, dtype=np.uint8)
        own, pictures = score_image(parts, raster, labels, ids, classes)
        if not stop:
            yield index, own, partial(_shrunk, pictures)


def _predictions(
    predict: Predictor, samples: Iterable[_Sample], room: int
) -> Iterator[tuple[list[_Sample], Tensor]]:
    """Batches, in any order. Their labels and their predicted masks are on the device."""
    device = predict.device
    waiting: dict[torch.Size, list[_Sample]] = {}
    most_pixels = None if can_measure(device) else 0  # that may wait, of all sizes together

    def on_device(tensor: Tensor) -> Tensor:  # a copy on the CPU too, to free the shared memory
        return tensor.to(device, non_blocking=True, copy=True)

    def pixels(batch: list[_Sample]) -> int:
        return len(batch) * batch[0].mask.numel()

    def run(size: torch.Size) -> tuple[list[_Sample], Tensor]:
        batch = waiting.pop(size)
        return batch, predict.whole(torch.stack([sample.image for sample in batch]), size)

    for number, image, mask in samples:
        (seen,) = predict.copies(image.numpy())
        if not predict.takes_whole(image.numpy(), seen):
            predicted = torch.from_numpy(predict(image.numpy()))
            yield [_Sample(number, image, on_device(mask))], on_device(predicted)[None]
            continue
        while waiting and sum(map(pixels, waiting.values())) + mask.numel() > (most_pixels or 0):
            yield run(max(waiting, key=lambda size: pixels(waiting[size])))
        sample = _Sample(number, on_device(torch.from_numpy(seen[EVERYTHING])), on_device(mask))
        waiting.setdefault(mask.shape, []).append(sample)
        if most_pixels is None:  # the first image goes alone, to learn what a pixel takes
            with PeakMemory(device) as memory:
                first = run(mask.shape)
            most_pixels = int(room * FILL / memory.added_bytes * mask.numel())
            yield first
        elif len(waiting[mask.shape]) == MOST_IMAGES:
            yield run(mask.shape)
    for size in list(waiting):
        yield run(size)


def _small(image: Tensor, mask: Tensor, predicted: Tensor) -> tuple[Image, Mask, Mask]:
    return _shrunk(lambda: (image.cpu().numpy(), mask.cpu().numpy(), predicted.cpu().numpy()))


def _shrunk(pictures: Pictures) -> tuple[Image, Mask, Mask]:
    picture, truth, guess = shrunk(*pictures())
    return picture, truth, guess


def _sheet(samples: list[tuple[Image, Mask, Mask]], info: ModelInfo) -> Picture:
    rows = [
        (image, colourise(truth, info.colours), overlay(image, guess, info.colours))
        for image, truth, guess in samples
    ]
    masks = (mask for _, *pair in samples for mask in pair)
    legend = legend_of(masks, info.classes, info.colours)
    sheet, encoded = titled_sheet(("image", "label", "prediction"), rows, legend), io.BytesIO()
    sheet.save(encoded, "JPEG", quality=95)
    return encoded.getvalue(), sheet.height, sheet.width
