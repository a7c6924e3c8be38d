"""Tiles, bands, scales and flips against one plain pass over the whole image."""

import itertools

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.inference import predictor
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.inference.tiles import GRID, spans
from leanseg.engine.memory.measure import PeakMemory
from leanseg.engine.normalise import Normalise
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.segmenter import Logits
from leanseg.models.spec import ModelSpec


class Local(nn.Module):
    """Each logit sees only its own 4 × 4 pixels, so tiling must change nothing."""

    def __init__(self, classes=6):
        super().__init__()
        self.conv = nn.Conv2d(3, classes, 4, stride=4)
        self.seen = []

    def forward(self, x):
        self.seen.append(x.shape[2:])
        return Logits(4 * self.conv(F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))), None)


def make(model, **options):
    return Predictor(model, Normalise((100, 120, 140), (50, 60, 70)), **options)


def noise(height, width):
    return np.random.default_rng(0).uniform(0, 255, (height, width, 3)).astype(np.float32)


@torch.no_grad()
def plain_probabilities(model, image, scales, flip):
    x = torch.from_numpy((image - (100, 120, 140)) / (50, 60, 70)).float().permute(2, 0, 1)[None]
    total = 0
    for scale, mirror in itertools.product(scales, {False, flip}):
        size = [int(side * scale + 0.501) for side in x.shape[2:]]
        way = cv2.INTER_AREA if 2 * size[0] < x.shape[2] else cv2.INTER_LINEAR
        view = cv2.resize(x[0].permute(1, 2, 0).numpy(), size[::-1], interpolation=way)
        view = torch.from_numpy(view).permute(2, 0, 1)[None]
        logits = model(view.flip(3) if mirror else view).main
        p = F.interpolate(logits.double(), x.shape[2:], mode="bilinear").softmax(1)[0]
        total = total + (p.flip(2) if mirror else p)
    return total


def assert_most_probable(mask, p):
    assert (mask.dtype, mask.shape) == (np.uint8, p.shape[1:])
    assert (p.amax(0) - p.gather(0, torch.from_numpy(mask).long()[None])[0]).max() < 1e-3


@pytest.mark.parametrize("size", [(201, 147), (70, 333), (2, 130), (64, 64)])
@pytest.mark.parametrize("tile", [None, 64, 100])
@pytest.mark.parametrize(
    ("scales", "flip"), [([1], False), ([1], True), ([0.5], False), ([0.7, 1, 1.5], True)]
)
def test_equals_plain_passes(size, tile, scales, flip, monkeypatch):
    monkeypatch.setattr(predictor, "BAND_VALUES", 9000)
    model, image = Local(), noise(*size)
    predict = make(model, scales=scales, flip=flip, tile=tile)
    model.seen.clear()  # the probe for the stride
    mask = predict(image)
    assert tile is None or max(map(max, model.seen)) <= -(-tile // 32) * 32
    assert_most_probable(mask, plain_probabilities(model, image, scales, flip))


def test_longer_side_comes_before_the_scales():
    model, image = Local(), noise(60, 200)
    mask = make(model, longer_side=50, scales=[2, 4])(image)
    assert_most_probable(mask, plain_probabilities(model, image, [0.5, 1], False))


def test_tiles_cover_the_axis_and_fade_into_each_other():
    cases = itertools.product((1, 64, 65, 333, 1000), (0, 0.25, 0.75), (4, 16), (False, True))
    for length, overlap, stride, mirrored in cases:
        tiles = spans(length, 128, overlap, stride, mirrored)
        assert (tiles[0].pixels.start, tiles[-1].pixels.stop) == (0, length)
        for one, other in itertools.pairwise(tiles):
            assert one.pixels.stop - other.pixels.start >= 128 * overlap
        total = torch.zeros(-(-length // stride))
        for tile in tiles:
            total[tile.cells] += tile.weights
        torch.testing.assert_close(total, torch.ones_like(total))
    first, _ = spans(192, 128, 0.5, 16, False)
    assert first.weights.tolist() == [1, 1, 1, 1, 0.875, 0.625, 0.375, 0.125]


@pytest.mark.parametrize("turned", [False, True])
def test_memory_does_not_grow_with_the_longer_side(turned, monkeypatch):
    monkeypatch.setattr(predictor, "BAND_VALUES", 1 << 18)
    monkeypatch.setattr(predictor, "WHOLE_PIXELS", 1000)
    monkeypatch.setattr(predictor, "TILE", 64)
    predict, added = make(Local(100)), []
    for length in (160, 800):
        image = noise(128, length) if turned else noise(length, 128)
        with PeakMemory("cpu") as memory:
            predict(image)
        added.append(memory.added_bytes - 128 * length)  # less the mask
    assert added[1] < 1.2 * added[0]


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50c", "wide_resnet38", "resnext101"])
def test_every_kind_of_network_has_the_grid_that_tiles_assume(backbone):
    for head, stride in (("deeplab_plus", 8), ("deeplab_mapillary", 16)):
        spec = ModelSpec(head=head, backbone=backbone, classes=2, output_stride=stride)
        with torch.device("meta"), torch.no_grad():
            model = build_model(spec, norm="standard").eval()
            size = model(torch.empty(1, 3, 33, 64)).main.shape[2:]
        cell = 64 // size[1]
        assert size == (-(-33 // cell), 64 / cell)
        assert GRID % cell == 0


def test_wrong_bands_and_damaged_weights_are_refused():
    model = Local()
    predict = make(model)
    with pytest.raises(UserError, match="has 2 bands"):
        predict(noise(8, 8)[..., :2])
    model.conv.bias.data[1] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        predict(noise(8, 8))
