"""Dead channels, groups and layers give stock's gradients in leanseg's own networks."""

import pytest
import torch

from leanseg.models.backbones.preactivation import PreactivationBlock
from leanseg.models.backbones.resnet import Block
from leanseg.models.layers import Conv, Norms
from leanseg.ops import ABN, InPlaceABN
from tests.models.networks import assert_same, small_model, train_pass
from tests.ops.reference import TOLERANCE, error


@torch.no_grad()
def make_hostile(model, dead_layers):
    """Zeros in γ and β, dead channels, dead groups and dead layers.

    No β is positive. That would make constant channels other than 0, in which stock's own rounding
    decides the next ReLU's mask.
    """
    torch.manual_seed(0)
    model.head.classifier.bias.normal_()  # or dead features would give a loss without a gradient
    for name, norm in model.named_modules():
        if isinstance(norm, ABN):
            draws = torch.rand(3, norm.num_features)
            norm.running_mean.zero_()
            norm.weight[draws[0] < 0.1] = 0
            norm.bias.clamp_(max=0)[draws[1] < 0.5] = 0
            norm.bias[draws[2] < 0.1] = -10
            norm.bias[: norm.num_features // 2 if name.endswith(("bn1", "convs.bn2")) else 0] = -10
            if name.endswith(dead_layers):
                norm.bias.fill_(-20)
    return model


@pytest.mark.parametrize(
    ("backbone", "head", "images", "dead_layers", "options"),
    [
        ("resnet18", "deeplab", 3, ("layer2.1.bn1", "project.bn"), {"lean": False}),
        ("resnet18", "deeplab", 1, ("layer4.0.bn2",), {}),
        ("resnet18", "deeplab_plus", 3, ("decoder.0.bn",), {"frozen_backbone": True}),
        ("resnet50c", "deeplab_plus", 3, ("layer3.0.bn2", "reduce.bn"), {"recompute": "light"}),
        ("resnext101", "deeplab_mapillary", 3, ("mod3.block2.bn1",), {"recompute": "max"}),
        ("resnext101", "deeplab_mapillary", 1, ("mod1.bn2",), {}),
        ("wide_resnet38", "deeplab", 3, ("mod2.block2.bn1", "mod6.block1.convs.bn2"), {}),
    ],
)
def test_hostile_parameters_give_stocks_gradients(
    thin_layers, backbone, head, images, dead_layers, options
):
    batch = torch.randn(images, 3, 24, 24, dtype=torch.float64)
    batch[1:2], batch[2:] = 0, 1  # a blank image and a flat one
    found, expected = (
        train_pass(make_hostile(model, dead_layers).double(), batch)
        for model in (
            small_model(backbone, head, spec={"aux": True}, norm=norm, **options)
            for norm in ("inplace", "standard")
        )
    )
    assert_same(found, expected, 1e-6)


GROUPED_BLOCKS = {
    "resnext": lambda norms: Block(
        [Conv(8, 16, 1), Conv(16, 16, 3, groups=4), Conv(16, 8, 1)], norms
    ),
    "preactivation": lambda norms: PreactivationBlock(8, (16, 16, 8), norms, groups=4),
}


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
@pytest.mark.parametrize("kind", GROUPED_BLOCKS)
def test_a_dead_group_in_float16(kind, activation):
    def gradients(layer, dtype):
        torch.manual_seed(0)
        block = GROUPED_BLOCKS[kind](Norms(layer, activation)).half().to(dtype)
        for norm in block.modules():
            if isinstance(norm, ABN):
                norm.bias.data.fill_(4)  # far from the kink, which rounding would move
        before, after = (
            (block.bn1, block.bn2) if kind == "resnext" else (block.convs.bn2, block.convs.bn3)
        )
        before.bias.data[:4] = -10
        after.bias.data[:4] = 0 if activation == "relu" else 4
        x, dy = torch.randn(2, 4, 8, 6, 6).half().to(dtype)
        return torch.cat(torch.autograd.grad(block(x), [after.weight, after.bias], dy))

    found, expected = gradients(InPlaceABN, torch.float16), gradients(ABN, torch.float64)
    assert error(found, expected) <= TOLERANCE[torch.float16]
