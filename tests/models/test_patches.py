"""Networks that round sizes down, against where a pixel really is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.inference.onnx_export import CHECKED_EXTERNAL, Deployed, checked_onnx
from leanseg.models.build import build_model
from leanseg.models.external.marks import MARK, trained_at
from leanseg.models.spec import ModelSpec
from tests.models.test_margins import INFO, SPEC, Around, averaging, centre, patch, resized

ROUNDING = {  # and the stride of each
    "patches": (lambda: nn.Conv2d(1, 2, 16, 16), 16),
    "fourteen": (lambda: nn.Sequential(nn.Conv2d(1, 2, 14, 14), nn.AvgPool2d(2)), 28),
    "poolings": (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.AvgPool2d(3), nn.AvgPool2d(2)), 6),
    "resized": (lambda: Around(lambda x, _, last: last(resized(F.avg_pool2d(x, 8), x))), 8),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_each_pixel_gets_the_logits_of_its_own_place(name):
    make, stride = ROUNDING[name]
    model = build_model(SPEC, network=averaging(make()))
    assert model.padding.multiple == stride
    for side in (6 * stride - 1, 6 * stride + 1):
        ramp = torch.arange(side).float().expand(1, 1, side, side)  # which no mean changes
        inside = ..., slice(2 * stride, 3 * stride), slice(2 * stride, 3 * stride)
        for image in (ramp, ramp.mT):
            logits = resized(model(image).main[:, :1], image)
            torch.testing.assert_close(logits[inside], image[inside], atol=1e-2, rtol=0)
    assert model(patch(side, side, side - 1, side - 1)).main[0, 0, -1, -1] > 0
    multiple = torch.randn(1, 1, 2 * stride, 3 * stride)
    torch.testing.assert_close(model(multiple).main, model.network(multiple), atol=1e-6, rtol=0)
    with torch.device("meta"):
        shapes = build_model(SPEC, network=make())(torch.zeros(1, 1, side, side)).main
    assert shapes.shape == model(ramp).main.shape


def test_a_pyramid_pooling_is_no_stride():
    network = Around(lambda x, _, last: last(x + resized(F.avg_pool2d(x, x.shape[2] // 4), x)))
    assert build_model(SPEC, network=network).padding is None


def test_the_heads_of_convnext_see_a_multiple():
    spec = ModelSpec(backbone="timm:test_convnext", classes=2, bands=1, head_channels=8, aux=True)
    model = build_model(spec).eval()
    image = torch.randn(1, 1, 113, 127)
    with torch.no_grad():
        padded = model(F.pad(image, (0, 1, 0, 15)))
        for found, whole in zip(model(image), padded, strict=True):
            assert found.shape == whole.shape
        # A head that marks one cell, whose middle is at 71.5 in both directions.
        model.head.register_forward_hook(lambda *_: patch(8, 8, 4, 4, side=1))
        assert centre(model(image).main, (113, 127)) == pytest.approx([71.5, 71.5], abs=1)


@pytest.mark.parametrize(
    ("crop", "is_new", "is_padded"), [(64, False, True), (72, False, False), (72, True, True)]
)
def test_stored_weights_are_padded_unless_they_learnt_the_stretch(crop, is_new, is_padded):
    model, x = build_model(SPEC, network=nn.Conv2d(1, 2, 16, 16)), torch.randn(1, 1, 31, 31)
    if is_new:
        trained_at(model, (64, crop))
    for _ in range(2):  # also once a resumed run has saved them again
        state, model = model.state_dict(), build_model(SPEC, network=nn.Conv2d(1, 2, 16, 16))
        assert (MARK in state) == is_new
        model.load_state_dict(state)
        trained_at(model, (64, crop))
        assert model(x).main.shape[2:] == ((2, 2) if is_padded else (1, 1))


def test_onnx_has_the_same_padding_at_every_size():
    model = build_model(SPEC, network=nn.Conv2d(1, 2, 16, 16), norm="standard").eval()
    assert checked_onnx(Deployed(model, INFO), INFO)[2] == CHECKED_EXTERNAL
