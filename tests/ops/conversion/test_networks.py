"""Other people's networks, against themselves in float64."""

from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torchvision import models

from leanseg.ops.conversion import conversion_report, convert
from scripts.conversion_table import run
from tests.ops.conversion.checks import agree, images, pair

Bottleneck = models.resnet.Bottleneck


def deeplab():
    backbone = models.ResNet(Bottleneck, [1] * 4, replace_stride_with_dilation=[False, False, True])
    model = models.segmentation.deeplabv3._deeplabv3_resnet(backbone, 5, aux=True)
    model.classifier[0] = models.segmentation.deeplabv3.ASPP(2048, [2])
    return model


def segmenter(head, encoder, **options):
    return partial(smp.create_model, head, encoder, encoder_weights=None, **options)


def from_timm(name, **options):
    return partial(timm.create_model, name, **options)


# Shallow members of each family: (how to build it, most of stock's bytes it may keep).
NETWORKS = {
    "resnet": (models.resnet18, 0.70),
    "resnext": (
        partial(models.ResNet, Bottleneck, [2, 1, 1, 1], groups=8, width_per_group=4),
        0.70,
    ),
    "densenet": (partial(models.DenseNet, 8, (2, 3), 16, drop_rate=0.1), 0.70),
    "densenet, checkpointed": (partial(models.DenseNet, 8, (2, 3), memory_efficient=True), 0.80),
    "mobilenet_v3": (models.mobilenet_v3_small, 0.75),
    "deeplabv3": (deeplab, 0.70),
    "timm resnet, drop path": (from_timm("resnet10t", drop_path_rate=0.3), 0.80),
    "timm regnet": (from_timm("regnety_002"), 0.70),
    "timm efficientnet": (from_timm("tf_efficientnet_b0", drop_path_rate=0.2), 0.80),
    "timm darknet": (from_timm("cs3darknet_s"), 0.75),
    "timm dla": (from_timm("dla46_c"), 0.70),
    "timm features": (from_timm("resnet10t", features_only=True), 0.90),
    "smp unet": (segmenter("Unet", "tu-resnet10t", decoder_attention_type="scse"), 0.85),
    "smp fpn": (segmenter("FPN", "tu-regnetx_002"), 0.80),
    "smp pspnet": (segmenter("PSPNet", "resnet18"), 0.70),
    "smp deeplabv3+": (segmenter("DeepLabV3Plus", "mobilenet_v2"), 0.75),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_stock_and_keeps_less(name):
    build, most = NETWORKS[name]
    stock, converted = pair(build())
    assert agree(stock, converted, images(3, 64)) < most


def test_frozen_statistics_save_too():
    stock, converted = pair(models.mobilenet_v3_small())
    assert agree(stock.eval(), converted.eval(), images(3, 64)) < 0.80


def test_resnet50_keeps_at_most_060_of_the_bytes():
    model, batch = models.resnet50(), torch.randn(2, 3, 96, 96)
    stock_bytes = run(model, batch)[1]
    assert run(convert(model), batch)[1] <= 0.60 * stock_bytes
    assert not conversion_report(model).left_alone


def test_other_entry_points_give_true_zeros():
    stock, converted = pair(timm.create_model("resnet10t"))
    batch = images(3, 64)
    features = converted.forward_features(batch)
    assert features.min() == 0
    torch.testing.assert_close(features, stock.forward_features(batch))


def test_checkpointing_switched_on_after_conversion():
    stock, converted = pair(timm.create_model("resnet10t"))
    stock.set_grad_checkpointing()
    converted.set_grad_checkpointing()
    agree(stock, converted, images(3, 64))
