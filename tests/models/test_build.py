"""What a built model promises, whatever its options."""

import copy
import dataclasses
import json
import pickle

import pytest
import torch
import torchvision

from leanseg.errors import UserError
from leanseg.models.build import NORMS, build_model
from leanseg.models.spec import BACKBONES, HEADS, ModelSpec
from leanseg.ops.modules import ABN
from tests.models.networks import assert_same, on_meta, small_model, train_pass


@pytest.mark.parametrize("stride", [8, 16])
@pytest.mark.parametrize("backbone", ["resnet18", "resnet50c", "resnext101", "wide_resnet38"])
def test_features_have_the_strides_and_channels_that_the_heads_are_told(backbone, stride):
    model = on_meta(ModelSpec(backbone=backbone, classes=3, output_stride=stride), norm="standard")
    net = model.backbone.eval()
    features = net(torch.empty(1, 3, 97, 64, device="meta"))
    for feature, channels, step in zip(features, net.channels, (4, stride, stride), strict=True):
        assert feature.shape == (1, channels, -(-97 // step), 64 // step)


@pytest.mark.parametrize("head", HEADS)
def test_any_size(head):
    model = small_model(head=head, spec={"aux": True})
    stride = {"deeplab_plus": 4, "unet": 1}.get(head, 8)
    for height, width in [(1, 1), (7, 30)]:
        main, aux = model.eval()(torch.randn(1, 3, height, width))
        assert main.shape == (1, 4, -(-height // stride), -(-width // stride))
        assert aux.shape == (1, 4, -(-height // 8), -(-width // 8))


@pytest.mark.parametrize("head", [head for head in HEADS if head != "unet"])
def test_pooling_in_a_batch_of_one(head):
    model = small_model(head=head, spec={"aux": True})
    pooled = model.head.global_pooling_bn if "mapillary" in head else model.head.aspp.pooling.bn
    before = pooled.running_mean.clone()
    results = train_pass(model.train(), torch.randn(1, 3, 17, 24))
    assert all(value.isfinite().all() for value in results.values())
    assert pooled.training
    assert torch.equal(pooled.running_mean, before)
    train_pass(model, torch.randn(2, 3, 17, 24))
    assert not torch.equal(pooled.running_mean, before)


@pytest.mark.parametrize("norm", NORMS)
def test_options_change_no_weight_and_every_norm_is_the_chosen_one(norm):
    plain = small_model(norm="standard", lean=False, spec={"aux": True})
    model = small_model(norm=norm, recompute="max", frozen_backbone=True, spec={"aux": True})
    assert_same(model.state_dict(), plain.state_dict())
    assert {type(m) for m in model.modules() if hasattr(m, "running_var")} == {NORMS[norm]}


def test_the_stock_model_saves_what_torchvisions_does():
    def saved_bytes(network):
        storages = {}

        def note(tensor):
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network(torch.empty(2, 64, 64, 3, device="meta").permute(0, 3, 1, 2))
        return sum(storage.nbytes() for storage in storages.values())

    with torch.device("meta"):
        theirs = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    ours = on_meta(ModelSpec(classes=21, output_stride=8), norm="standard", lean=False)
    assert saved_bytes(ours) == saved_bytes(theirs)


def test_frozen_parts_stay_frozen_in_training():
    images = torch.randn(2, 3, 24, 24)
    model = small_model(frozen_backbone=True, recompute="max").eval().train()
    before = copy.deepcopy(model.state_dict())
    results = train_pass(model, images)
    assert all(p.grad is None for p in model.backbone.parameters())
    assert all(p.grad is not None for p in model.head.parameters())
    for name, _ in model.named_buffers():
        assert torch.equal(results[name], before[name]) == name.startswith("backbone.")

    model = small_model(frozen_statistics=True).eval().train()
    assert model.head.training
    assert not any(m.training for m in model.modules() if isinstance(m, ABN))
    assert all(p.requires_grad for p in model.parameters())


def test_a_trained_model_can_be_copied_and_pickled():
    model, images = small_model(recompute="max"), torch.randn(2, 3, 24, 24)
    train_pass(model, images)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = train_pass(model, images)
    for other in copies:
        assert_same(train_pass(other, images), expected)


def test_a_spec_survives_json():
    spec = ModelSpec(backbone=BACKBONES[-1], classes=7, bands=5, aux=True)
    assert ModelSpec(**json.loads(json.dumps(dataclasses.asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"head": "fcn"}, "deeplab_plus"),
        ({"backbone": "resnet51"}, "resnet50"),
        ({"output_stride": 4}, "8, 16"),
        ({"classes": 0}, "classes"),
        ({"bands": 0}, "bands"),
        ({"dropout": 1.0}, "dropout"),
        ({"activation": "gelu"}, "leaky_relu"),
    ],
)
def test_a_wrong_spec_is_refused(wrong, named):
    with pytest.raises(UserError, match=named):
        ModelSpec(**{"classes": 2} | wrong)


@pytest.mark.parametrize("wrong", [{"norm": "group"}, {"recompute": "auto"}])
def test_a_wrong_option_is_refused(wrong):
    with pytest.raises(UserError, match="choose one of"):
        build_model(ModelSpec(classes=2), **wrong)
