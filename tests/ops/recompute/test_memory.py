"""How much is kept, how much is repeated, and that nothing outlives its pass."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.engine.memory import PeakMemory
from leanseg.ops import ABN, InPlaceABN, convert
from tests.ops.conversion.checks import (
    WIDTH,
    agree,
    blocks,
    conv,
    every_setting,
    forward_in,
    images,
    pair,
    share_kept,
    stack,
    step,
)


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Mish, nn.PReLU),
        *(partial(kind, inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish)),
    ],
    ids=lambda kind: str(kind()),
)
def test_a_converted_norm_and_its_activation_keep_one_tensor(activation):
    stock, converted = pair(stack(12, activation))
    agree(stock, converted)
    assert share_kept(stock, converted) <= 0.55


def excited(m, x):
    return x * m.spare(x.mean((2, 3), keepdim=True)).sigmoid()


def test_squeeze_and_excitation_keep_no_further_tensor():
    stock, converted = pair(blocks(excited, depth=8))
    agree(stock, converted)
    assert share_kept(stock, converted) <= 0.55


@pytest.mark.parametrize("zeros", [WIDTH, 1])
def test_a_blocks_last_gamma_at_zero_costs_no_memory(zeros):
    stock, converted = pair(blocks(depth=8))
    for block in (*stock[:-1], *converted[:-1]):
        block.bn2.weight.data[:zeros] = 0
    agree(stock, converted)
    assert share_kept(stock, converted) <= 0.6


class Residual(nn.Module):
    """The block of docs/layer.md."""

    def __init__(self, kind):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False) for _ in "12")
        self.bn1, self.bn2 = (kind(WIDTH, activation="relu") for _ in "12")

    def forward(self, x):
        h = self.bn1(self.conv1(x))
        return self.bn2(self.conv2(h), residual=x)


def unit(kind, activation):
    return nn.Sequential(conv(), kind(WIDTH, activation=activation))


@pytest.mark.parametrize(
    "part",
    [partial(unit, activation="relu"), partial(unit, activation="leaky_relu"), Residual],
    ids=["relu", "leaky_relu", "residual"],
)
def test_hand_placed_layers_keep_half_without_convert(part):
    stock, ours = (
        nn.Sequential(*(part(kind) for _ in range(16))).double() for kind in (ABN, InPlaceABN)
    )
    ours.load_state_dict(stock.state_dict())
    agree(stock, ours)
    assert share_kept(stock, ours) <= 0.55


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Conv2d(WIDTH, 3 * WIDTH, 1), nn.BatchNorm2d(3 * WIDTH)
        self.narrow = nn.Conv2d(3 * WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        x = x + self.narrow(F.silu(self.norm(self.wide(x)), inplace=True))
        return F.dropout(x, 0.3).sin()


def deep():
    return nn.Sequential(*(Inverted() for _ in range(16))).double()


def peak(model, forward):
    with PeakMemory("cpu") as memory:
        step(model, forward, side=32)
    return memory.added_bytes


@pytest.mark.parametrize("converted", ["", "convert and "])
@pytest.mark.parametrize(("level", "most"), [("light", 0.35), ("max", 0.25)])
def test_the_peak_falls_from_the_first_pass_on(level, most, converted):
    stock, ours = deep(), deep()
    forward = forward_in(converted + level, ours)
    assert max(peak(ours, forward), peak(ours, forward)) < most * peak(stock, stock)


def test_a_planned_pass_repeats_about_one_forward_pass():
    model = deep()
    forward = forward_in("max", model)
    step(model, forward)
    with torch.profiler.profile() as profile:
        step(model, forward)
    assert 32 < sum(event.name == "aten::_convolution" for event in profile.events()) <= 80


@pytest.fixture
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


@every_setting
@pytest.mark.usefixtures("without_the_collector")
@pytest.mark.parametrize("with_backward", [False, True])
def test_a_pass_is_freed_without_the_collector(with_backward, setting):
    model = blocks().insert(1, unit(InPlaceABN, "relu")).double()
    forward, storages = forward_in(setting, model), []
    for module in model.modules():
        module.register_forward_hook(
            lambda _, x, y: storages.extend(weakref.ref(t.untyped_storage()) for t in (*x, y))
        )
    for _ in range(2):
        y = forward(images())
        if with_backward:
            y.sum().backward()
        del y
        assert storages and all(each() is None for each in storages)


def test_a_converted_model_can_be_freed():
    model = convert(blocks()).double()
    step(model, model)
    weight = weakref.ref(model[0].conv1.weight)
    del model
    gc.collect()
    assert weight() is None
