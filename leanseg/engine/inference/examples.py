"""The images that a model got most wrong and most right, kept small enough to look at."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from leanseg.data.source import Image, Mask
from leanseg.engine.inference.metrics import Confusion

REPORTED = 3  # of each kind, in a run's report


class ImageScore(NamedTuple):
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
Place = tuple[float, ...]  # the lowest comes first


@dataclass
class Extremes:
    """By the share of wrong pixels. Neither the order of the images nor their rank matters."""

    most_worst: int = REPORTED
    most_best: int = REPORTED
    _worst: dict[Place, Example] = field(default_factory=dict)
    _best: dict[Place, Example] = field(default_factory=dict)

    @property
    def worst(self) -> list[Example]:
        return [self._worst[place] for place in sorted(self._worst)[: self.most_worst]]

    @property
    def best(self) -> list[Example]:
        return [self._best[place] for place in sorted(self._best)[: self.most_best]]

    def add(self, number: int, name: str, own: Confusion, pictures: Pictures) -> ImageScore:
        """`own` counts this image alone. Of equals, the one with the lower number is kept."""
        pixels = int(own.counts.sum())
        score = ImageScore(name, pixels, 1 - own.pixel_accuracy() if pixels else 0.0, own.miou())
        example = cache(lambda: Example(score, *pictures()))
        if score.wrong:
            _offer(self._worst, self.most_worst, (-score.wrong, number), example)
        if pixels:  # an image of background alone is easy, and would show nothing
            is_plain = int(own.counts.sum(1).count_nonzero()) == 1
            _offer(self._best, self.most_best, (is_plain, score.wrong, number), example)
        return score

    def merge(self, others: Iterable["Extremes"]) -> None:
        for other in others:
            self._worst |= other._worst
            self._best |= other._best


def _offer(
    kept: dict[Place, Example], most: int, place: Place, example: Callable[[], Example]
) -> None:
    if len(kept) < most or (kept and place < max(kept)):
        kept[place] = example()
    if len(kept) > most:
        del kept[max(kept)]
