"""Code around a hand-placed layer sees what it would see around stock operators."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.ops import InPlaceABN, upsample_cross_entropy
from scripts.correctness.network_generator import ActivatedNorm
from tests.ops.conversion.checks import (
    WIDTH,
    agree,
    backward,
    conv,
    forward_in,
    images,
    sized,
    varied,
)
from tests.ops.recompute.test_forward_code import SquareWithAttribute, unpooled


class Placed(nn.Module):
    def __init__(self, code, layer):
        super().__init__()
        self.code, self.layer = code, layer
        self.first, self.spare, self.last = conv(3), conv(), conv()

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def changed_residual(m, x):
    shortcut = m.spare(x)
    y = m.layer(x, residual=shortcut)
    return y + shortcut.mul_(2)


def around(code, activation, setting):
    """Compares two such layers in a row with their stock twins."""
    norm = ActivatedNorm(WIDTH, True, activation, 0.2, inplace=False)
    stock = varied(nn.Sequential(*(Placed(code, copy.deepcopy(norm)) for _ in range(2))))
    ours = copy.deepcopy(stock)
    for part in ours:
        part.layer = InPlaceABN(WIDTH, activation=activation, activation_param=0.2).double()
    ours.load_state_dict(stock.state_dict())
    agree(stock, ours, forward=forward_in(setting, ours))


with_and_without_an_engine = pytest.mark.parametrize("setting", ["stock", "convert", "max"])
USES = {
    "plus its input": lambda m, x: m.layer(x) + x,
    "unpooling": lambda m, x: unpooled(m, m.layer(x)),
    "after a checkpoint by keyword": lambda m, x: (
        checkpoint(torch.sin, input=x, use_reentrant=False) + m.layer(x)
    ),
    "in a checkpoint": lambda m, x: checkpoint(m.layer, x, use_reentrant=False),
    "after a function with an attribute": lambda m, x: SquareWithAttribute.apply(x) + m.layer(x),
    "its input as the residual": lambda m, x: m.layer(x, residual=x),
    "a residual that changes later": changed_residual,
    "twice": lambda m, x: m.layer(m.spare(m.layer(x))),
}


@with_and_without_an_engine
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "identity"])
@pytest.mark.parametrize("name", USES)
def test_a_use_of_the_layer(name, activation, setting):
    around(USES[name], activation, setting)


def doubled_through_numpy(m, x):
    y = m.layer(x)
    y.detach().numpy()[:, :2] *= 2
    return y


@with_and_without_an_engine
@pytest.mark.parametrize(
    "code",
    [lambda m, x: m.layer(x).sqrt(), lambda m, x: x * (m.layer(x) == 0), doubled_through_numpy],
    ids=["root", "zeros counted", "numpy"],
)
def test_a_use_of_relus_output(code, setting):
    around(code, "relu", setting)


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "identity"])
def test_changing_an_inverting_layers_output_in_place_is_an_error(activation):
    y = InPlaceABN(WIDTH, activation=activation)(conv()(images().float()))
    with pytest.raises(RuntimeError, match=r"in.?place"):
        backward(conv()(y.mul_(2)))


def test_in_float16_a_norm_after_a_dead_layer_gives_zeros():
    dead, following = (InPlaceABN(WIDTH, activation=name) for name in ("relu", "identity"))
    dead.bias.data.fill_(-10)
    model = nn.Sequential(conv(3), dead, nn.Conv2d(WIDTH, WIDTH, 3, bias=False), following)
    with torch.autocast("cpu", torch.float16):
        assert not model(images().float()).any()


def own_networks():
    spec = ModelSpec(head="deeplab", backbone="resnet18", classes=3)
    stock, ours = varied(build_model(spec, norm="standard")), build_model(spec).double()
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.usefixtures("thin_resnet18")
def test_hooks_in_leansegs_own_network_store_and_scale_as_in_stock():
    def use(model, forward):
        stored, block = [], model.backbone.layer4[0]
        with (
            block.conv1.register_forward_hook(lambda _, x, y: stored.append(y)),
            block.downsample[1].register_forward_hook(lambda _, x, y: 2 * y),
        ):
            return sized(channels=3, side=32)(model, lambda x: forward(x)[0]), stored

    agree(*own_networks(), use)


def test_the_fused_loss_takes_a_class_that_is_masked_with_minus_infinity():
    logits, target = images(3), torch.randint(2, (2, 8, 8))
    logits[:, 2] = -torch.inf
    found = []
    for loss_of in (upsample_cross_entropy, F.cross_entropy):
        loss = loss_of(logits.requires_grad_(), target)
        found.append((loss, torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*found)
