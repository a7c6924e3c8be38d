"""Known masks, written in every format and layout, come back the same or stop the check."""

import random

import numpy as np
import pytest

from leanseg.data.check.problems import Ambiguous
from leanseg.errors import UserError
from tests.data.custom.exports import assert_recalled, masks_by_name, photo, read, save
from tests.data.custom.writers import NAMES, WRITERS, Scene

SEEDS = range(12)


def draw_scenes(root, rng):
    stem, suffix = rng.choice(["a{}", "img_{:03}", "Scan ({})", "{}"]), rng.choice(["jpg", "png"])
    scenes = []
    for number in range(rng.randint(5, 8)):
        labels = [1, 2] if number < 3 else [rng.choice([1, 2])]
        labels += rng.choices([1, 2], k=rng.randint(0, 2))
        boxes = [
            (
                label,
                16 * at + 1,
                rng.randint(1, 20),
                16 * at + rng.randint(8, 14),
                rng.randint(28, 46),
            )
            for at, label in enumerate(labels)
        ]
        scenes.append(Scene(f"images/{stem.format(number)}.{suffix}", stem.format(number), boxes))
        save(root / scenes[-1].image, photo(number))
    return scenes


def assert_known(report, root, scenes, complete=True):
    masks, classes = masks_by_name(report, root), np.array([*report.data_set.classes])
    assert not complete or (report.errors, len(masks)) == ([], len(scenes))
    for scene in scenes:
        if scene.image in masks:
            np.testing.assert_array_equal(
                classes[masks[scene.image]], np.array(NAMES)[scene.mask()]
            )


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_pixels_or_a_stop_and_the_same_again_from_the_written_tables(tmp_path, name):
    stops = 0
    for seed in SEEDS:
        rng, root, out = random.Random(seed), tmp_path / f"{seed}", tmp_path / f"out{seed}"
        scenes = draw_scenes(root, rng)
        options = WRITERS[name](root, scenes, rng) or {}
        try:
            report = read(root, **options)
        except Ambiguous:
            stops += 1
            continue
        assert_known(report, root, scenes)
        pairs, classes, _ = map(str, report.tables.write(out))
        for given in ({"pairs": pairs}, {"classes": classes}, {"pairs": pairs, "classes": classes}):
            again = read(root, **options | given)
            assert_known(again, root, scenes)
            assert again.data_set.classes == report.data_set.classes
            assert again.tables.files["pairs"] == report.tables.files["pairs"]
        assert_recalled(report, root, out, options)
    assert stops <= len(SEEDS) / 4


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_label_file_is_never_taken_as_absent(tmp_path, name):
    for seed in SEEDS[:6]:
        rng, root = random.Random(seed), tmp_path / f"{seed}"
        scenes = draw_scenes(root, rng)
        images = set(root.rglob("*"))
        options = WRITERS[name](root, scenes, rng) or {}
        file = rng.choice(sorted(p for p in set(root.rglob("*")) - images if p.is_file()))
        file.write_bytes(rng.choice([b"\x89\x00\xff\x01" * 9, b"{" + file.read_bytes()[:9]]))
        try:
            report = read(root, **options)
        except UserError:
            continue
        assert report.errors, file
