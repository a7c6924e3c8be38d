"""Computes IoU, Dice and other scores from one confusion matrix over all images of a split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanseg.data.source import IGNORE
from leanseg.engine.records.scores import mean_of

CHUNK = 1 << 22  # pixels counted at once, which bounds the integer copies


class Confusion:
    """A confusion matrix: `counts[t, p]` pixels of class t were predicted as class p.

    A class's score is None where it would be 0 / 0. Means leave such classes out.
    """

    def __init__(self, classes: int, device: torch.device | str = "cpu") -> None:
        self.classes = classes
        self.counts = torch.zeros(classes, classes, dtype=torch.int64, device=device)

    def add(self, predicted: Tensor, target: Tensor) -> None:
        if predicted.shape != target.shape:
            raise ValueError(f"predicted {tuple(predicted.shape)}, target {tuple(target.shape)}")
        cells = self.classes**2
        chunks = zip(predicted.flatten().split(CHUNK), target.flatten().split(CHUNK), strict=True)
        for guess, truth in chunks:
            cell = truth.int() * self.classes + guess.int()
            counts = torch.bincount(cell.masked_fill_(truth == IGNORE, cells), minlength=cells + 1)
            self.counts += counts[:cells].view_as(self.counts)

    def overlap(self) -> Tensor:
        """Counts each class's intersection and union, as 2 × classes."""
        hits = self.counts.diagonal()
        return torch.stack([hits, self.counts.sum(0) + self.counts.sum(1) - hits])

    def class_iou(self) -> list[float | None]:
        return _shares(*self.overlap())

    def class_dice(self) -> list[float | None]:
        return _shares(2 * self.counts.diagonal(), self.counts.sum(0) + self.counts.sum(1))

    def class_precision(self) -> list[float | None]:
        return _shares(self.counts.diagonal(), self.counts.sum(0))

    def class_recall(self) -> list[float | None]:
        return _shares(self.counts.diagonal(), self.counts.sum(1))

    def miou(self) -> float:
        return mean_of(self.class_iou())

    def dice(self) -> float:
        return mean_of(self.class_dice())

    def pixel_accuracy(self) -> float:
        return int(self.counts.trace()) / max(1, int(self.counts.sum()))

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns the means and the scores by class name, under the keys of summary.json."""
        by_class = {
            "class_iou": self.class_iou(),
            "class_dice": self.class_dice(),
            "class_precision": self.class_precision(),
            "class_recall": self.class_recall(),
        }
        named = {key: dict(zip(names, values, strict=True)) for key, values in by_class.items()}
        return {"miou": self.miou(), "dice": self.dice(), **named}


def _shares(parts: Tensor, wholes: Tensor) -> list[float | None]:
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [part / whole if whole else None for part, whole in pairs]
