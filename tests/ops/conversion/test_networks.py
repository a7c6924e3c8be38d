"""Other people's networks, against themselves in float64."""

import copy
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from leanseg.ops import conversion_report, convert
from tests.ops.conversion.checks import (
    agree,
    backward,
    every_setting,
    images,
    pair,
    same_as_stock,
    share_kept,
    sized,
)

Bottleneck = models.resnet.Bottleneck
PHOTOS = {"channels": 3, "side": 64}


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
    "densenet, checkpointed": (partial(models.DenseNet, 8, (2, 3), memory_efficient=True), 0.90),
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
    assert not conversion_report(converted).left_alone
    agree(stock, converted, sized(**PHOTOS))
    assert share_kept(stock.float(), converted.float(), **PHOTOS, dtype=torch.float32) < most


def test_frozen_statistics_save_too():
    stock, converted = pair(models.mobilenet_v3_small().eval())
    agree(stock, converted, sized(**PHOTOS))
    assert share_kept(stock, converted, **PHOTOS) < 0.80


def test_resnet50_keeps_at_most_060_of_the_bytes():
    stock = models.resnet50()
    converted = convert(copy.deepcopy(stock))
    assert share_kept(stock, converted, channels=3, side=96, dtype=torch.float32) <= 0.60


def test_another_entry_point():
    def use(model, _):
        backward(features := model.forward_features(images(**PHOTOS)))
        return features

    agree(*pair(timm.create_model("resnet10t")), use)


def test_checkpointing_switched_on_after_conversion():
    stock, converted = pair(timm.create_model("resnet10t"))
    stock.set_grad_checkpointing()
    converted.set_grad_checkpointing()
    agree(stock, converted, sized(**PHOTOS))


class MixStage(nn.Module):
    """A stage of SegFormer: patches, attention to a shrunken map, and a convolutional MLP."""

    def __init__(self, channels, width):
        super().__init__()
        self.patches, self.shrink = (
            nn.Conv2d(channels, width, 3, 2, 1),
            nn.Conv2d(width, width, 2, 2),
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mix = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)

    def forward(self, x):
        x = self.patches(x)
        size, tokens = x.shape[2:], x.flatten(2).mT
        queries = self.norm1(tokens)
        keys = self.shrink(queries.mT.unflatten(2, size)).flatten(2).mT
        tokens = tokens + self.attention(queries, keys, keys, need_weights=False)[0]
        hidden = self.mix(self.up(self.norm2(tokens)).mT.unflatten(2, size))
        tokens = tokens + self.down(F.gelu(hidden.flatten(2).mT))
        return tokens.mT.unflatten(2, size).contiguous()


class SegFormer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([MixStage(4, 8), MixStage(8, 8)])
        self.head = nn.Sequential(
            nn.Conv2d(16, 64, 1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Conv2d(64, 3, 1),
        )

    def forward(self, x):
        fine = self.stages[0](x)
        coarse = F.interpolate(self.stages[1](fine), fine.shape[2:], mode="bilinear")
        return {"logits": self.head(torch.cat([coarse, fine], 1))}


@every_setting
def test_a_transformer_with_one_batch_norm(setting):
    same_as_stock(SegFormer(), setting, sized(side=16))


def test_a_transformer_with_one_batch_norm_keeps_less():
    assert share_kept(*pair(SegFormer()), side=16) < 0.9
