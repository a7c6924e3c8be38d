"""Compares the areas and counts of predicted objects with the labels', and finds a min_area.

IoU hardly notices specks, so a model with a high score can still count far too many objects.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from leanseg.data.io.rasters import ignoring
from leanseg.data.source import IGNORE, Mask
from leanseg.engine.inference.objects import Sieve, Tally
from leanseg.engine.records.scores import short_name

MIN_AREAS = (0, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
Errors = list[float | None]  # by class: 0.1 is a tenth too much; None without labels


class ObjectErrors:
    """Sums each class's labelled pixels and objects, and those predicted with each of MIN_AREAS."""

    def __init__(self, classes: int) -> None:
        self._labelled = np.zeros((2, classes), np.int64)
        self._predicted = np.zeros((len(MIN_AREAS), 2, classes), np.int64)
        # By image, so that specks in one do not make up for objects that another has lost.
        self._miscounted = np.zeros(len(MIN_AREAS), np.int64)

    @contextmanager
    def image(self, size: Sequence[int]) -> Iterator[Callable[[Mask, Mask], None]]:
        """Yields a function that takes an image's labels and its prediction, strip by strip."""
        tally, sieve, classes = Tally(size), Sieve(size), self._labelled.shape[1]

        def add(truth: Mask, predicted: Mask) -> None:
            tally.add(truth)
            sieve.add(ignoring(predicted, truth == IGNORE))

        yield add
        labelled = tally.totals()[:, :classes]
        predicted = np.stack([sieve.totals(area)[:, :classes] for area in MIN_AREAS])
        self._labelled += labelled
        self._predicted += predicted
        self._miscounted += np.abs(predicted[:, 1] - labelled[1]).sum(1)

    @property
    def best_min_area(self) -> int:
        """The least min_area with which the images' counts are closest to their labels'.

        It is never above a class's mean labelled object, or it would erase real ones.
        """
        pixels, objects = self._labelled[:, self._labelled[1] > 0]
        allowed = bisect_right(MIN_AREAS, min(pixels / objects, default=0))
        return MIN_AREAS[self._miscounted[:allowed].argmin()]

    def errors(self, min_area: int = 0) -> tuple[Errors, Errors]:
        """Returns each class's error in area, and its error in count."""
        predicted = self._predicted[MIN_AREAS.index(min_area)].tolist()
        areas, counts = (
            [ours / true - 1 if true else None for ours, true in zip(*pair, strict=True)]
            for pair in zip(predicted, self._labelled.tolist(), strict=True)
        )
        return areas, counts

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns the errors by class name and the best min_area, for evaluation.json."""
        areas, counts = (dict(zip(names, own, strict=True)) for own in self.errors())
        best = self.best_min_area
        return {"class_area_error": areas, "class_count_error": counts, "best_min_area": best}

    def table(self, names: Sequence[str]) -> list[list[str]]:
        """Lays out the errors as rows of text: as they are, and with the best min_area."""
        titles, columns = ["class", "objects", "area error", "count error"], [*self.errors()]
        if best := self.best_min_area:
            titles += [f"area, min_area={best}", f"count, min_area={best}"]
            columns += self.errors(best)
        rows = [titles]
        for name, count, *errors in zip(names, self._labelled[1], *columns, strict=True):
            cells = ("-" if error is None else f"{error:+.1%}" for error in errors)
            rows.append([short_name(name), f"{count:,}", *cells])
        return rows

    def advice(self, is_scaled: bool) -> str:
        """Words the best min_area. `is_scaled` says that the data is not at its files' size."""
        if not (best := self.best_min_area):
            return "No predict.min_area brings the counts closer to the labels'."
        scale = ", in pixels of the images as data.longer_side scales them" * is_scaled
        return f"The counts are closest to the labels' with predict.min_area={best}{scale}."
