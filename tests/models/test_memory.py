"""Bytes and arithmetic of a training pass at full size, counted on the meta device."""

import pytest
import torch

from leanseg.models.backbones.preactivation import PreactivationBlock
from leanseg.models.layers import Norms
from leanseg.models.spec import ModelSpec
from leanseg.ops.modules import ABN, InPlaceABN
from scripts.benchmarks.arithmetic import added_arithmetic
from scripts.benchmarks.conversion import kept_bytes
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_estimator


def shares_of_stock(setting, arms):
    stock, *others = (
        build_estimator(setting, RIVALS[arm], "cpu").step(16, (768, 768)).activation_bytes
        for arm in ("stock", *arms)
    )
    return [size / stock for size in others]


@pytest.mark.parametrize(
    ("backbone", "classes", "limits"),
    [
        ("resnet50", 19, {"inplace": 0.55, "max": 0.22}),
        ("resnet101", 19, {"inplace": 0.53, "light": 0.33, "max": 0.16}),
        ("resnet50", 150, {"inplace": 0.42, "max": 0.16}),
    ],
)
def test_memory_against_stock(backbone, classes, limits):
    shares = shares_of_stock(Setting(backbone=backbone, classes=classes), limits)
    for share, (arm, limit) in zip(shares, limits.items(), strict=True):
        assert share <= limit, arm


def test_added_arithmetic():
    spec = ModelSpec(backbone="resnet101", classes=19, output_stride=8)
    added = added_arithmetic(spec, "inplace")
    assert 0 < added["none"] <= 0.03 < added["light"] <= 0.1 < added["max"] <= 0.3


@pytest.mark.parametrize(
    ("setting", "arms"),
    [
        (Setting("deeplab_plus", "resnet18", stride=16), ("twin", "twin_light", "twin_max")),
        (Setting("deeplab_mapillary", "wide_resnet38"), ("inplace", "light", "max")),
    ],
)
def test_each_mode_needs_less_than_the_one_before(setting, arms):
    none, light, most = shares_of_stock(setting, arms)
    assert 1 > none > light > most
    assert most < 0.4


@pytest.mark.parametrize(
    ("inputs", "widths", "stride"),
    [(64, (64, 64), 1), (64, (128, 128), 2), (64, (32, 32, 64), 1), (64, (64, 64, 128), 2)],
)
def test_preactivation_blocks_keep_half_without_the_engine(inputs, widths, stride):
    def kept(layer):
        width, norms = widths[-1], Norms(layer)
        later = (PreactivationBlock(width, widths, norms) for _ in range(15))
        stage = torch.nn.Sequential(
            PreactivationBlock(inputs, widths, norms, stride=stride), *later
        )
        return kept_bytes(stage, torch.randn(2, inputs, 24, 24))

    assert kept(InPlaceABN) <= 0.55 * kept(ABN)
