"""Bytes and arithmetic of a training pass at full size, counted on the meta device."""

import pytest
import torch

from leanseg.models.layers import Norms
from leanseg.models.preactivation import PreactivationBlock
from leanseg.models.spec import ModelSpec
from leanseg.ops.modules import ABN, InPlaceABN
from scripts.count_model_memory import count_modes


@pytest.mark.parametrize(
    ("backbone", "classes", "limits"),
    [
        ("resnet50", 19, {"none": 0.55, "max": 0.22}),
        ("resnet101", 19, {"none": 0.53, "light": 0.33, "max": 0.16}),
        ("resnet50", 150, {"none": 0.42, "max": 0.16}),
    ],
)
def test_memory_and_arithmetic_against_stock(backbone, classes, limits):
    spec = ModelSpec(backbone=backbone, classes=classes, output_stride=8)
    ratios = count_modes(spec, "inplace", limits)
    for mode, limit in limits.items():
        assert ratios[mode].memory <= limit
        assert 1 < ratios[mode].arithmetic <= {"none": 1.03, "light": 1.1, "max": 1.3}[mode]


@pytest.mark.parametrize(
    ("backbone", "head", "norm"),
    [("resnet18", "deeplab_plus", "standard"), ("wide_resnet38", "deeplab_mapillary", "inplace")],
)
def test_each_mode_needs_less_than_the_one_before(backbone, head, norm):
    spec = ModelSpec(backbone=backbone, head=head, classes=19, aux=True)
    none, light, most = count_modes(spec, norm, ["none", "light", "max"]).values()
    assert 1 > none.memory > light.memory > most.memory
    assert most.memory < 0.4


@pytest.mark.parametrize(
    ("inputs", "widths", "stride"),
    [(64, (64, 64), 1), (64, (128, 128), 2), (64, (32, 32, 64), 1), (64, (64, 64, 128), 2)],
)
def test_a_preactivation_block_keeps_half(inputs, widths, stride):
    def kept_bytes(layer):
        block = PreactivationBlock(inputs, widths, Norms(layer), stride=stride)
        weights = {p.untyped_storage().data_ptr() for p in block.parameters()}
        kept = []
        x = torch.randn(2, inputs, 24, 24, requires_grad=True) * 1
        before = x.clone()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            block(x)
        assert torch.equal(x, before)
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}
        return sum(size for address, size in sizes.items() if address not in weights)

    assert kept_bytes(InPlaceABN) <= 0.52 * kept_bytes(ABN)
