"""Objects that are found strip by strip, against SciPy and GDAL on the whole mask."""

import tracemalloc

import numpy as np
import pytest
from rasterio.features import sieve
from scipy import ndimage

from leanseg.engine.inference import objects
from leanseg.engine.inference.object_errors import ObjectErrors
from leanseg.engine.inference.objects import Sieve, Tally, cleaned

CORNERS = np.ones((3, 3))


def random_mask(rng, classes=4):
    """Blotches or noise of any size, with some pixels without data."""
    noise = rng.normal(size=(classes + 1, *rng.integers(1, 50, 2)))
    mask = ndimage.gaussian_filter(noise, (0, *rng.uniform(0, 2, 2))).argmax(0).astype(np.uint8)
    return np.where(mask == classes, np.uint8(rng.choice([0, 255])), mask)


def strips_of(mask, rng):
    axis, step = rng.integers(2), rng.integers(1, 12)
    for start in range(0, mask.shape[axis], step):
        window = (slice(start, start + step), slice(None))[:: 1 - 2 * axis]
        yield window, mask[window]


def scipy_objects(mask):
    """Each object's class, pixels, x and y."""
    found = []
    for label in set(np.unique(mask).tolist()) - {255}:
        ids, count = ndimage.label(mask == label, CORNERS)
        centres = ndimage.center_of_mass(ids > 0, ids, range(1, count + 1))
        sizes = np.bincount(ids.ravel())[1:].tolist()
        found += [(label, size, x, y) for size, (y, x) in zip(sizes, centres, strict=True)]
    return found


def scipy_totals(mask, classes=4):
    counts = [ndimage.label(mask == label, CORNERS)[1] for label in range(classes)]
    return [np.bincount(mask.ravel(), minlength=256)[:classes].tolist(), counts]


def clean(strips, shape, min_area):
    result = np.full(shape, 99, np.uint8)
    for window, strip in cleaned(strips, shape, min_area):
        result[window] = strip
    return result


def test_counts_areas_and_centres_are_scipys(monkeypatch):
    monkeypatch.setattr(objects, "CHUNK", 200)
    rng = np.random.default_rng(0)
    for _ in range(100):
        mask = random_mask(rng)
        tally = Tally(mask.shape, listed=True)
        for _, strip in strips_of(mask, rng):
            tally.add(strip)
        assert tally.totals()[:, :4].tolist() == scipy_totals(mask)
        assert sorted(tally.objects()) == sorted(scipy_objects(mask))


def test_cleaning_in_strips_changes_the_small_objects_alone():
    rng = np.random.default_rng(1)
    for _ in range(60):
        mask, min_area = random_mask(rng), int(rng.integers(2, 30))
        result = clean(strips_of(mask, rng), mask.shape, min_area)
        assert (result == clean([(..., mask)], mask.shape, min_area)).all()
        stays = mask == 255
        for label in range(4):
            ids, _ = ndimage.label(mask == label, CORNERS)
            stays |= (np.bincount(ids.ravel())[ids] >= min_area) & (ids > 0)
        assert (result == mask)[stays].all() and ((result == 255) == (mask == 255)).all()
        # A small object is left only where no data lies between it and every large one.
        islands, _ = ndimage.label(mask != 255, CORNERS)
        reached = np.where(np.isin(islands, islands[stays & (mask != 255)]), result, 255)
        assert all(size >= min_area for _, size, *_ in scipy_objects(reached))
        collected = Sieve(mask.shape)
        for _, strip in strips_of(mask, rng):
            collected.add(strip)
        assert collected.totals(min_area)[:, :4].tolist() == scipy_totals(result)


@pytest.mark.parametrize("min_area", [4, 5, 24, 26])
def test_specks_and_holes_take_the_class_that_gdal_gives_them(min_area):
    mask = np.zeros((40, 60), np.uint8)
    mask[:, 40:] = 1
    mask[3:5, 45:47], mask[10:12, 39:41] = 0, 2  # a hole, and a speck between two classes
    mask[20:25, 5:10], mask[22, 7] = 2, 1  # a speck within a speck
    strips = strips_of(mask, np.random.default_rng(min_area))
    assert (clean(strips, mask.shape, min_area) == sieve(mask, min_area, connectivity=8)).all()


def test_counting_takes_no_more_memory_for_a_longer_mask():
    strip = np.random.default_rng(0).integers(6, size=(16, 300), dtype=np.uint8)

    def peak(strips):
        tally = Tally((16 * strips, 300))
        tracemalloc.start()
        for _ in range(strips):
            tally.add(strip)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) < 1.2 * peak(3)


def test_the_best_min_area_spares_a_class_of_small_objects():
    truth, errors = np.zeros((90, 90), np.uint8), ObjectErrors(2)
    truth[:3, :3] = 1
    predicted = truth.copy()
    for top in range(10, 90, 10):  # false objects, each larger than the true one
        predicted[top : top + 5, :5] = 1
    with errors.image(truth.shape) as compare:
        compare(truth, predicted)
    assert errors.best_min_area == 0 and errors.errors(50)[1] == [0, -1]
