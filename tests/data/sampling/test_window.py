import numpy as np
import pytest
import torch
import torch.nn.functional as F

from leanseg.data.sampling.window import cut, draw_window, resize
from leanseg.data.source import IGNORE
from tests.data.sources import blocks


@pytest.mark.parametrize("size", [(31, 45), (64, 80), (101, 149)])
@pytest.mark.parametrize("bands", [1, 3, 13])
def test_resizing_equals_pytorch_with_aligned_centres(size, bands):
    rng = np.random.default_rng(0)
    image = rng.normal(0, 500, (46, 62, bands)).astype(np.float32)
    mask = rng.integers(0, 9, (46, 62), np.uint8)
    ours, labels = resize(image, mask, size)
    expected = F.interpolate(torch.tensor(image).permute(2, 0, 1)[None], size, mode="bilinear")
    np.testing.assert_allclose(ours, expected[0].permute(1, 2, 0), atol=0.05)
    nearest = F.interpolate(torch.tensor(mask)[None, None], size, mode="nearest-exact")[0, 0]
    # They may differ where a centre falls exactly between two pixels.
    clear = [(2 * np.arange(n) + 1) * m % (2 * n) > 0 for n, m in zip(size, (46, 62), strict=True)]
    np.testing.assert_array_equal(labels[np.ix_(*clear)], nearest.numpy()[np.ix_(*clear)])


def test_a_strong_reduction_averages_fine_stripes():
    image = np.zeros((60, 60, 5), np.uint8)
    image[:, ::3] = 240
    assert (resize(image, image[..., 0], (20, 20))[0] == 80).all()


def test_windows_have_the_scale_fit_the_crop_and_cover_the_pixel():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size, crop = rng.integers(1, 200, 2), tuple(rng.integers(16, 100, 2))
        scale, pixel = 2 ** rng.uniform(-3, 3), tuple(rng.integers(size))
        window = draw_window(size, crop, scale, rng, pixel)
        for axis, (source, target) in enumerate(zip(*window, strict=True)):
            assert 0 <= source.start <= pixel[axis] < source.stop <= size[axis]
            assert 0 <= target.start < target.stop <= crop[axis]
            scaled = (source.stop - source.start) * scale
            assert abs(scaled - (target.stop - target.start)) <= max(1, scale / 2)


def test_every_position_is_drawn():
    rng = np.random.default_rng(0)
    starts = {draw_window((20, 16), (16, 16), 1, rng).source[0].start for _ in range(100)}
    assert starts == {0, 1, 2, 3, 4}


def test_padding_is_ignored_and_has_the_fill_colour():
    image, mask = blocks(32, 96)
    window = draw_window(mask.shape, (64, 64), 1, np.random.default_rng(0))
    pixels, labels = cut(image, mask, window, (64, 64), (9.6, 20, 30))
    assert (labels == IGNORE).sum() == 32 * 64
    assert (pixels[labels == IGNORE] == (10, 20, 30)).all()
    assert (pixels[..., 0] == labels * 30)[labels != IGNORE].all()
