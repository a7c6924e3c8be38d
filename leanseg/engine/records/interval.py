"""Says how far an mIoU can be trusted, by resampling the images that it was measured on."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from leanseg.data.check.problems import leak_note
from leanseg.data.source import DataSet
from leanseg.tables import percent
from leanseg.wording import counted

Overlap = tuple[str, NDArray[np.int64]]  # an image's name; by class, its intersection and union

KEYS = ("miou_interval", "images", "groups")
TAIL, RESAMPLES, USUAL_FOLDS = 0.05, 2000, 5
FEW = 30  # unrelated images


def interval_scores(overlaps: Iterable[Overlap], groups: Mapping[str, int]) -> dict[str, Any]:
    """Returns KEYS. `groups` is a data set's: related images are drawn together."""
    by_group: dict[object, list[NDArray[np.int64]]] = defaultdict(list)
    for name, overlap in overlaps:
        by_group[groups.get(name, name)].append(overlap)
    # Sorted by their counts, so that neither the files' names nor the ranks change the draws.
    sums = sorted(np.sum(own, axis=0).tolist() for own in by_group.values())
    units = np.array([one for one in sums if any(one[1])], float)
    interval = _interval(units) if len(units) > 1 else None
    return dict(zip(KEYS, (interval, sum(map(len, by_group.values())), len(sums)), strict=True))


def _interval(units: NDArray[np.float64]) -> list[float]:
    """Computes a bootstrap's percentiles from groups × 2 × classes counts.

    Plain percentiles are too narrow for few groups, so they move outwards as Student's t does.
    """
    count, rng = len(units), np.random.default_rng(0)
    draws = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)
    )
    hits, unions = np.tensordot([np.ones(count), *draws], units, 1).swapaxes(0, 1)
    whole, *scores = (hits / unions.clip(min=1)).sum(axis=1) / (unions > 0).sum(axis=1)
    reach = scipy.special.stdtrit(count - 1, TAIL) * math.sqrt(count / (count - 1))
    low, high = np.quantile(scores, scipy.special.ndtr([reach, -reach]))
    return [float(min(low, whole)), float(max(high, whole))]


def trust_notes(scores: Mapping[str, Any], split: str = "val") -> list[str]:
    """Words the interval, the number of images and any leak. An older summary may have none."""
    leak = [leak_note(leaked, split)] if (leaked := scores.get("leaked_images")) else []
    if not (images := scores.get("images")):
        return leak
    basis = f"The scores come from {counted(images, 'image')}"
    if scores["groups"] < images:
        basis += f", in {counted(scores['groups'], 'group')} of related ones"
    if interval := scores["miou_interval"]:
        low, high = map(percent, interval)
        basis += f". The mIoU's 90% interval is {low} to {high}"
    else:
        basis += ", which gives no interval"
    few = "That is few: other images may score very differently, above all in a rare class."
    return [f"{basis}.", *[few] * (scores["groups"] < FEW), *leak]


def possible_folds(data_set: DataSet) -> int:
    """Counts the folds of about one size that train and val allow, up to the usual number."""
    names = {one.name(i) for one in (data_set.train, data_set.val) for i in range(len(one))}
    sizes = Counter(data_set.groups.get(name, name) for name in names)
    return min(USUAL_FOLDS, len(names) // max(sizes.values()))
