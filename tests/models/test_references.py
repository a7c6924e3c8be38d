"""Our networks against timm's and torchvision's, given the same weights."""

import pytest
import timm
import torch
import torchvision

from leanseg.choices import DESIGNS
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.pretrained import load_initial, load_pretrained
from leanseg.models.spec import ModelSpec
from tests.models.networks import on_meta, stir_norms

NORMS = ["inplace", "standard"]


def close(got, expected, tolerance):
    assert got.shape == expected.shape
    assert (got - expected).norm() <= tolerance * expected.norm()


def geometry(network):
    return {
        name: (conv.weight.shape, conv.stride, conv.padding, conv.groups)
        for name, conv in network.named_modules()
        if isinstance(conv, torch.nn.Conv2d)
    }


@pytest.mark.parametrize("name", DESIGNS)
def test_keys_strides_and_dilations_are_timms(name):
    stride = 8 if list(DESIGNS).index(name) % 2 else 16
    ours = on_meta(ModelSpec(backbone=name, classes=2, output_stride=stride)).backbone
    with torch.device("meta"):
        theirs = timm.create_model(name, num_classes=0, output_stride=stride)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert geometry(ours) == geometry(theirs)
    assert DESIGNS[name].imagenet in timm.list_pretrained(f"{name}.*")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "stride"), [("resnet18", 8), ("resnet50", 16)])
def test_pretrained_features_are_timms(name, stride, norm):
    spec = ModelSpec(backbone=name, classes=2, output_stride=stride, head_channels=8)
    model = build_model(spec, norm=norm)
    try:
        message = load_pretrained(model, True)
    except UserError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")
    assert f"timm/{name}.a1_in1k" in message
    theirs = timm.create_model(
        f"{name}.a1_in1k", pretrained=True, features_only=True, output_stride=stride
    )
    images = torch.randn(2, 3, 65, 50)
    for training in (False, True):
        _, low, _, middle, high = theirs.train(training)(images)
        features = model.train(training).backbone(images)
        for got, expected in zip(features, (low, middle, high), strict=True):
            close(got, expected, 1e-3)


@pytest.fixture(scope="module")
def torchvision_deeplab(tmp_path_factory):
    torch.manual_seed(0)
    network = torchvision.models.segmentation.deeplabv3_resnet50(
        weights_backbone=None, num_classes=5, aux_loss=True
    )
    stir_norms(network)
    path = tmp_path_factory.mktemp("weights") / "deeplabv3.pth"
    torch.save(network.state_dict(), path)
    # Wide enough for every dilated tap to meet the map, and cheap.
    images = torch.randn(3, 3, 9, 301) * torch.tensor([0.5, 1, 2]).view(3, 1, 1, 1)
    with torch.no_grad():
        in_evaluation = network.eval()(images)
        for module in network.modules():
            module.training = not isinstance(module, torch.nn.Dropout)
        return path, images, {False: in_evaluation, True: network(images)}


@pytest.mark.parametrize("norm", NORMS)
def test_logits_are_torchvisions(torchvision_deeplab, norm):
    path, images, expected = torchvision_deeplab
    model = build_model(ModelSpec(classes=5, output_stride=8, aux=True, dropout=0), norm=norm)
    message = load_initial(model, path, same_classes=True)
    assert "torchvision" in message
    assert "new:" not in message
    for training in (False, True):
        for logits, key in zip(model.train(training)(images), ("out", "aux"), strict=True):
            full = torch.nn.functional.interpolate(logits, images.shape[2:], mode="bilinear")
            close(full, expected[training][key], 1e-3)
