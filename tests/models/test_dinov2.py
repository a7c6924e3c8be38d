"""DINOv2 against timm's, and under leanseg's heads."""

import pytest
import timm
import torch
import torch.nn.functional as F

from leanseg.choices import DINOV2, HEADS, Transformer
from leanseg.models.build import build_model
from leanseg.models.pretrained import load_pretrained
from leanseg.models.spec import ModelSpec
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator
from tests.models.networks import assert_same, on_meta, small_model, train_pass


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setitem(DINOV2, "dinov2_small", Transformer(64, ""))


@pytest.mark.parametrize("name", DINOV2)
def test_keys_and_shapes_are_timms(name):
    ours = on_meta(ModelSpec(backbone=name, classes=2)).backbone
    with torch.device("meta"):
        theirs = timm.create_model(DINOV2[name].weights)
    shapes = [{key: x.shape for key, x in net.state_dict().items()} for net in (ours, theirs)]
    assert shapes[0] == shapes[1]


def test_pretrained_features_are_timms():
    model = build_model(ModelSpec(head="unet", backbone="dinov2_small", classes=2)).eval()
    assert "DINOv2" in load_pretrained(model, True)
    theirs = timm.create_model(DINOV2["dinov2_small"].weights, pretrained=True).eval()
    images = torch.randn(1, 3, 37 * 16, 37 * 16)  # timm interpolates other grids in another way
    with torch.no_grad():
        resized = F.interpolate(images, (518, 518), mode="bilinear")
        _, maps = theirs.forward_intermediates(resized, [3, 7, 11], norm=True)
        for ours, expected in zip(model.backbone(images), maps, strict=True):
            assert (ours - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("head", HEADS)
def test_any_size_and_bands_under_every_head(narrow, head):
    model = small_model("dinov2_small", head, spec={"output_stride": 16, "bands": 5}).eval()
    for height, width in [(1, 1), (33, 70)]:
        stride = 1 if head == "unet" else 16
        logits = model(torch.randn(1, 5, height, width)).main
        assert logits.shape == (1, 4, -(-height // stride), -(-width // stride))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("recompute", ["none", "max"])
def test_recomputation_changes_no_gradient(narrow, recompute, autocast):
    images, spec = torch.randn(2, 3, 40, 56), {"output_stride": 16}
    plain = small_model("dinov2_small", "unet", spec=spec, norm="standard", lean=False)
    model = small_model("dinov2_small", "unet", spec=spec, norm="standard", recompute=recompute)
    for _ in range(2):  # the second pass is planned from the first
        expected = train_pass(plain, images, autocast=autocast)
        assert_same(train_pass(model, images, autocast=autocast), expected)


def test_it_needs_under_half_of_stocks_memory_by_default():
    setting = Setting("unet", "dinov2_small", stride=16, precision="bf16")
    stock, ours = (
        build_estimator(setting, RIVALS[arm], "cpu").step(8, (512, 512)).activation_bytes
        for arm in ("stock", "inplace")
    )
    assert ours <= 0.5 * stock
