import numpy as np

from leanseg.data.sampling.crops import TrainingCrops, draw_placement
from leanseg.data.source import IGNORE
from tests.data.sources import blocks, in_memory


def test_a_placement_fits_the_image_and_the_crop_and_covers_the_pixel():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size, crop = rng.integers(1, 200, 2), tuple(rng.integers(16, 100, 2))
        pixel = tuple(rng.integers(size))
        placement = draw_placement(size, crop, rng, pixel)
        for axis, (source, target) in enumerate(zip(*placement, strict=True)):
            assert 0 <= source.start <= pixel[axis] < source.stop <= size[axis]
            assert 0 <= target.start < target.stop <= crop[axis]
            assert source.stop - source.start == target.stop - target.start


def test_every_position_is_drawn():
    rng = np.random.default_rng(0)
    starts = {draw_placement((20, 16), (16, 16), rng)[0][0].start for _ in range(100)}
    assert starts == {0, 1, 2, 3, 4}


def test_padding_is_ignored_and_has_the_fill_colour():
    data_set = in_memory([blocks(32, 96)], mean=(9.6, 20, 30))
    pixels, labels, _ = TrainingCrops(data_set, (64, 64), 0)[0]
    assert (labels == IGNORE).sum() == 32 * 64
    assert (pixels[labels == IGNORE] == (10, 20, 30)).all()
    assert (pixels[..., 0] == labels * 30)[labels != IGNORE].all()


def test_no_crop_is_without_labels():
    image, mask = blocks(320, 320)
    mask[:, :300] = IGNORE
    crops = TrainingCrops(in_memory([(image, mask)]), (16, 16), 0, scale=(0.5, 2))
    assert all((crops[k][1] != IGNORE).any() for k in range(40))
