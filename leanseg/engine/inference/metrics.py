"""The benchmarks' IoU: one confusion matrix over the whole set, and not a mean over images."""

import torch
from torch import Tensor

from leanseg.data.source import IGNORE

CHUNK = 1 << 22  # pixels counted at once, which bounds the integer copies


class Confusion:
    """`counts[t, p]` is the number of pixels of class t that were predicted as p."""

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

    def class_iou(self) -> list[float | None]:
        """None for a class that is neither labelled nor predicted anywhere."""
        hits = self.counts.diagonal()
        unions = self.counts.sum(0) + self.counts.sum(1) - hits
        pairs = zip(hits.tolist(), unions.tolist(), strict=True)
        return [hit / union if union else None for hit, union in pairs]

    def miou(self) -> float:
        scores = [iou for iou in self.class_iou() if iou is not None]
        return sum(scores) / len(scores) if scores else 0.0

    def pixel_accuracy(self) -> float:
        return int(self.counts.trace()) / max(1, int(self.counts.sum()))
