"""Folded networks against the same ones, unfolded and in float64."""

import copy

import pytest
import torch

from leanseg.models import folding
from leanseg.models.build import build_model
from leanseg.models.folding import folded
from leanseg.models.spec import ModelSpec
from leanseg.ops import ABN

DESIGNS = [
    {"head": "deeplab_plus", "backbone": "resnet18"},
    {"head": "deeplab", "backbone": "resnet50c", "activation": "leaky_relu", "aux": True},
    {"head": "deeplab_mapillary", "backbone": "resnet18", "activation": "elu", "output_stride": 8},
    {"head": "deeplab_mmseg", "backbone": "timm:resnet10t"},
    {"head": "unet", "backbone": "dinov2_small"},
]


def network(design):
    model = build_model(ModelSpec(classes=3, head_channels=64, **design), norm="standard").eval()
    for norm in (each for each in model.modules() if isinstance(each, ABN)):
        norm.weight.data.uniform_(-1, 1)
        norm.running_var.uniform_(0.5, 2)
        for shift in (norm.bias.data, norm.running_mean):
            shift.normal_(0, 0.3)
    return model


def error(found, expected):
    return (found.main - expected.main).norm() / expected.main.norm()


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design["head"])
@torch.no_grad()
def test_the_logits_stay_and_so_does_the_model(design):
    model = network(design)
    exact, before = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    single, half = (folded(model, dtype) for dtype in (torch.float32, torch.bfloat16))
    for x in (torch.randn(2, 3, 61, 75), torch.randn(1, 3, 33, 20)):
        expected = exact(x.double())
        assert error(single(x), expected) < 1e-5
        with torch.autocast("cpu", torch.bfloat16):
            assert error(half(x), expected) < 2 * error(model(x), expected)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("size", [(1, 3, 130, 2050), (9, 3, 271, 118), (1, 3, 1, 2)])
@torch.no_grad()
def test_a_large_map_is_decoded_in_bands_without_seams(size):
    model, x = network(DESIGNS[0]), torch.randn(size)
    found, expected = folded(model, torch.float32)(x).main, model(x).main
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max())


@torch.no_grad()
def test_the_operators_of_any_device_give_the_same(monkeypatch):
    monkeypatch.setattr(folding, "packs", lambda _: False)
    monkeypatch.setenv("LEANSEG_BACKEND", "torch")
    model, x = network(DESIGNS[0]), torch.randn(2, 3, 61, 75)
    assert error(folded(model, torch.float32)(x), copy.deepcopy(model).double()(x.double())) < 1e-5


@torch.no_grad()
def test_damaged_weights_still_give_nan():
    model = network(DESIGNS[0])
    model.backbone.conv1.weight[0] = torch.nan
    assert folded(model, torch.float32)(torch.randn(1, 3, 33, 20)).main.isnan().any()


class Doubling(ABN):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "norm", [Doubling(48), ABN(48, affine=False), ABN(48, track_running_stats=False)]
)
@torch.no_grad()
def test_an_unusual_norm_is_left_as_it_is(norm):
    model, x = network(DESIGNS[0]), torch.randn(2, 3, 33, 20)
    model.head.reduce.bn = norm.eval()
    assert error(folded(model, torch.float32)(x), model(x)) < 1e-5
