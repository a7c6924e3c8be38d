"""Keeps small pictures of the images that a model got most wrong and most right."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from leanseg.data.source import Image, Mask
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.interval import Overlap

REPORTED = 3  # of each kind, in a run's report
SPECK = 0.005  # of an image's pixels: a class that covers less says little about its label


class ImageScore(NamedTuple):
    """How well one image was predicted. It is a row of images.csv."""

    name: str
    pixels: int  # that are labelled
    wrong: float  # the share of those
    miou: float


class Example(NamedTuple):
    score: ImageScore
    image: Image  # all three at one small size
    truth: Mask
    predicted: Mask


Pictures = Callable[[], tuple[Image, Mask, Mask]]  # an example's, made only if it is kept
Place = tuple[float, ...]  # an example's sort key: the lowest are kept


@dataclass
class Extremes:
    """Collects the worst and best examples by their share of wrong pixels, from any order."""

    most_worst: int = REPORTED
    most_best: int = REPORTED
    by_suspicion: bool = False  # then the worst are those whose labels are likeliest to be wrong
    overlaps: list[Overlap] = field(default_factory=list)  # of every image
    faults: dict[ImageScore, float] = field(default_factory=dict)  # likewise: what ranks the worst
    _worst: dict[Place, Example] = field(default_factory=dict)
    _best: dict[Place, Example] = field(default_factory=dict)

    @property
    def worst(self) -> list[Example]:
        return [self._worst[place] for place in sorted(self._worst)[: self.most_worst]]

    @property
    def best(self) -> list[Example]:
        return [self._best[place] for place in sorted(self._best)[: self.most_best]]

    def add(self, number: int, name: str, own: Confusion, pictures: Pictures) -> ImageScore:
        """Scores an image by its `own` confusion matrix. The lower `number` wins a tie."""
        pixels = int(own.counts.sum())
        score = ImageScore(name, pixels, 1 - own.pixel_accuracy() if pixels else 0.0, own.miou())
        example = cache(lambda: Example(score, *pictures()))
        self.overlaps.append((name, own.overlap().numpy()))
        if fault := score.wrong and (_suspicion(own) if self.by_suspicion else score.wrong):
            _offer(self._worst, self.most_worst, (-fault, number), example)
        self.faults[score] = fault
        if pixels:  # an image of background alone is easy, and would show nothing
            is_plain = int(own.counts.sum(1).count_nonzero()) == 1
            _offer(self._best, self.most_best, (is_plain, score.wrong, number), example)
        return score

    def merge(self, others: Iterable["Extremes"]) -> None:
        """Adds the examples that other processes have collected."""
        for other in others:
            self._worst |= other._worst
            self._best |= other._best


def _suspicion(own: Confusion) -> float:
    """Averages 1 − IoU over an image's classes. Wrong pixels alone would miss a thin class."""
    hits, unions = own.overlap()
    return float(((unions - hits) / (unions + SPECK * own.counts.sum()))[unions > 0].mean())


def _offer(
    kept: dict[Place, Example], most: int, place: Place, example: Callable[[], Example]
) -> None:
    if len(kept) < most or (kept and place < max(kept)):
        kept[place] = example()
    if len(kept) > most:
        del kept[max(kept)]
