"""The one resizer, against OpenCV's and PyTorch's."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from leanseg.data.io import scaling
from leanseg.data.io.scaling import scaled, scaled_mask
from leanseg.data.source import EVERYTHING, blocks

SIZES = [(9, 13), (37, 52), (50, 70), (70, 101), (250, 333)]


def expected(image, size, antialias):
    if not antialias and 2 * size[0] < len(image):
        bands = np.moveaxis(image.astype(np.float32), 2, 0)
        return np.dstack([cv2.resize(b, size[::-1], interpolation=cv2.INTER_AREA) for b in bands])
    planes = torch.from_numpy(image).double().permute(2, 0, 1)[None]
    return F.interpolate(planes, size, mode="bilinear", antialias=antialias)[0].permute(1, 2, 0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("bands", "kind"), [(1, "f4"), (2, "f4"), (3, "u1"), (4, "u1"), (7, "f4")])
def test_each_window_is_that_of_the_whole_scaled_image(monkeypatch, size, antialias, bands, kind):
    monkeypatch.setattr(scaling, "BLOCK", 45)
    image = np.random.default_rng(0).uniform(0, 255, (100, 140, bands)).astype(kind)
    whole, ours = np.asarray(expected(image, size, antialias)), scaled(image, size, antialias)
    for window in [EVERYTHING, *blocks(size, 40)]:
        assert ours[window].dtype == image.dtype
        np.testing.assert_allclose(ours[window], whole[window], atol=0.52 if kind == "u1" else 0.02)


@pytest.mark.parametrize("size", SIZES)
def test_a_pixel_takes_the_label_under_its_centre(size):
    mask = np.random.default_rng(0).integers(0, 9, (47, 61), np.uint8)
    whole = F.interpolate(torch.tensor(mask)[None, None].double(), size, mode="nearest-exact")[0, 0]
    for window in [EVERYTHING, *blocks(size, 40)]:
        np.testing.assert_array_equal(scaled_mask(mask, size)[window], whole[window])
