"""What the check learns of a split's images and classes, for choosing a recipe."""

from collections.abc import Sequence

import numpy as np

from leanseg.data.check.sample import Sample
from leanseg.data.check.split import count_pixels
from leanseg.data.source import Profile


def profile_of(samples: Sequence[Sample], classes: int) -> Profile | None:
    pixels = count_pixels(samples)[:classes]
    if not pixels.any():
        return None
    on_lines, runs = np.zeros((2, 256))
    for sample in samples:
        on_lines[sample.labels] += sample.line_pixels
        runs[sample.labels] += sample.line_runs
    low, narrow = np.quantile([(one.height, one.width) for one in samples], 0.25, axis=0)
    return Profile(
        small_size=(int(low), int(narrow)),
        shares=tuple((pixels / pixels.sum()).tolist()),
        widths=tuple((on_lines / np.maximum(runs, 1))[:classes].tolist()),
    )
