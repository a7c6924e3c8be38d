"""Validation at full size. Each image is counted once, by one rank."""

from contextlib import closing
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from leanseg.data.palette import colourise, overlay, viewable
from leanseg.data.source import Colour, Image, Mask, Source
from leanseg.engine.feed import load_ahead
from leanseg.engine.metrics import Confusion
from leanseg.engine.predictor import Predictor
from leanseg.engine.signals import StopRequest
from leanseg.engine.step import TrainStep
from leanseg.engine.weights import ModelInfo
from leanseg.engine.world import World

Picture = tuple[bytes, int, int]  # a JPEG, its height and its width

SHOWN = 4  # images in the picture
PANEL = 384  # the most pixels that one of its panels is wide or high


def validate(
    step: TrainStep, val: Source, info: ModelInfo, world: World, stop: StopRequest, *, workers: int
) -> tuple[Confusion, Picture | None]:
    """This rank's share. In float32, so that the score is that of the saved and exported model."""
    indices = range(world.rank, len(val), world.size)
    shown = indices[:: max(1, len(indices) // SHOWN)][:SHOWN] if world.is_first else range(0)
    confusion, rows = Confusion(len(info.classes)), []
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # or it would tune again for every size of image
    step.model.eval()
    try:
        predict = Predictor(step.model, step.normalise)
        with closing(load_ahead(val.load, indices, workers=workers)) as pairs:
            for index, (image, mask) in zip(indices, pairs, strict=True):
                if stop:
                    break
                predicted = predict(image.numpy())
                confusion.add(torch.from_numpy(predicted), mask)
                if index in shown:
                    rows.append(_panels(image.numpy(), mask.numpy(), predicted, info.colours))
    finally:
        step.model.train()
        torch.backends.cudnn.benchmark = tuning
    return confusion, _stacked(rows) if rows else None


def _panels(image: Image, mask: Mask, predicted: Mask, colours: tuple[Colour, ...]) -> NDArray[Any]:
    """The image, its labels, and the prediction over it."""
    scale = min(1.0, PANEL / max(mask.shape))
    size = (max(1, round(mask.shape[1] * scale)), max(1, round(mask.shape[0] * scale)))
    small = cv2.resize(viewable(image), size, interpolation=cv2.INTER_AREA)
    truth, guess = (
        cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.uint8)
        for labels in (mask, predicted)
    )
    return np.hstack([small, colourise(truth, colours), overlay(small, guess, colours)])


def _stacked(rows: list[NDArray[Any]]) -> Picture:
    width = max(row.shape[1] for row in rows)
    sheet = np.vstack([np.pad(row, ((0, 2), (0, width - row.shape[1]), (0, 0))) for row in rows])
    _, encoded = cv2.imencode(".jpg", sheet[..., ::-1])
    return encoded.tobytes(), len(sheet), width
