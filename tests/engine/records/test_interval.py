"""The mIoU's interval, against SciPy's bootstrap and against a known truth."""

import numpy as np
import pytest
import scipy

from leanseg.engine.records.interval import interval_scores


def overlaps(rng, count):
    """Images with a background and a thin class, which differ in size and in difficulty."""
    unions = np.column_stack([np.full(count, 10_000), rng.integers(50, 500, count)])
    shares = np.column_stack([rng.uniform(0.95, 1, count), rng.beta(3, 3, count)])
    return np.stack([(shares * unions).astype(int), unions], axis=1)


def miou(counts):
    hits, unions = counts.sum(axis=0)
    return (hits / unions).mean()


def scores_of(counts, groups=None):
    return interval_scores([(str(at), one) for at, one in enumerate(counts)], groups or {})


def test_many_images_give_the_plain_bootstraps_interval():
    counts = overlaps(np.random.default_rng(0), 100)
    options = {"confidence_level": 0.9, "method": "percentile", "n_resamples": 4000}
    low, high = scipy.stats.bootstrap(
        [range(100)], lambda at: miou(counts[at]), **options
    ).confidence_interval
    found = scores_of(counts)
    assert found["miou_interval"] == pytest.approx([low, high], abs=0.08 * (high - low))
    assert (found["images"], found["groups"]) == (100, 100)
    assert scores_of(counts[::-1]) == found


def test_the_interval_of_six_images_holds_the_truth_about_nine_times_in_ten():
    rng = np.random.default_rng(0)
    truth = miou(overlaps(rng, 100_000))
    intervals = (scores_of(overlaps(rng, 6))["miou_interval"] for _ in range(150))
    assert 0.83 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.97


def test_copies_in_one_group_add_no_certainty_and_one_group_gives_no_interval():
    counts = overlaps(np.random.default_rng(0), 8)
    found = scores_of(counts.repeat(5, axis=0), {str(at): at // 5 for at in range(40)})
    assert found["miou_interval"] == pytest.approx(scores_of(counts)["miou_interval"])
    assert (found["images"], found["groups"]) == (40, 8)
    assert scores_of(counts, dict.fromkeys(map(str, range(8)), 0))["miou_interval"] is None
    assert scores_of(np.stack([counts[0], 0 * counts[0]]))["miou_interval"] is None
