"""`recomputing` on any network: stock's gradients, statistics and draws, in less memory."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanseg.engine.memory.measure import PeakMemory
from leanseg.ops import InPlaceABN, convert, recomputing

WIDTH = 4


class Chain(nn.Module):
    def __init__(self, between=lambda m, x: x, depth=8, norm=nn.BatchNorm2d):
        super().__init__()
        self.between = between
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(WIDTH, 3 * WIDTH, 1),
                norm(3 * WIDTH),
                nn.SiLU(inplace=True),
                nn.Conv2d(3 * WIDTH, WIDTH, 3, padding=1),
            )
            for _ in range(depth)
        )
        self.bn, self.abn = nn.BatchNorm2d(WIDTH), InPlaceABN(WIDTH)
        self.register_buffer("average", torch.ones(WIDTH, 1, 1))

    def forward(self, x):
        for block in self.blocks:
            x = self.between(self, x + block(x))
        return x


class WritesThroughAPointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        y = x if in_place else x.clone()
        y.detach().numpy()[...] *= 0.5
        if in_place:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * 0.5, None


def partly_overwritten(m, x):
    before = x + 1
    x[:, :2] = x[:, 2:].mean(1, keepdim=True)
    x.transpose(2, 3).mul_(0.5)
    return x.sin() + before.cos()


def reads_a_buffer_that_then_changes(m, x):
    y = (x + m.average + m.bn.running_mean.view(-1, 1, 1)).sin()
    m.average.lerp_(x.detach().mean(), 0.5)
    return m.bn(y)


def frozen_and_then_not(m, x):
    y = m.bn.eval()(x).sin()
    m.bn.running_var = m.bn.running_var.clone()  # which backward reads
    m.bn.running_mean = m.bn.running_mean.clone()
    return m.bn.train()(y)


def attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)[:, None]
    y = F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.2)
    return F.layer_norm(y, (WIDTH,))[:, 0].transpose(1, 2).reshape(x.shape)


def given_then_overwritten(m, x):
    y = WritesThroughAPointer.apply(x, False)
    return (y + 1).sin() + m.abn(y)


def given_other_data(m, x):
    y = (x + m.average).tanh()
    m.average.data = m.average * 0.9
    y.data = y.data.round()
    return y.sin()


BETWEEN = {
    "nothing": lambda m, x: x,
    "dropout": lambda m, x: F.dropout(F.dropout2d(x, 0.2), 0.3, inplace=True).sin(),
    "stochastic depth": lambda m, x: (x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8)).sin(),
    "noise": lambda m, x: (
        F.rrelu(x + torch.randn_like(x), training=True) + x.sigmoid().bernoulli()
    ).sin(),
    "own generator": lambda m, x: x * x.sigmoid().bernoulli(generator=torch.default_generator),
    "partly overwritten": partly_overwritten,
    "buffers": reads_a_buffer_that_then_changes,
    "frozen": frozen_and_then_not,
    "attention": attention,
    "pooling": lambda m, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).sin(),
    "complex": lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x).conj() * 0.5j).sin(),
    "selection": lambda m, x: x.sin() * x[x > 0].mean(),
    "data": lambda m, x: (x + x.data.cos() + m.bn.weight.data[0]).sin() * m.bn.weight[0],
    "other data": given_other_data,
    "pointer": lambda m, x: WritesThroughAPointer.apply(x, False).sin(),
    "pointer in place": lambda m, x: (x + 1).sin() + WritesThroughAPointer.apply(x, True).sin(),
    "hand-placed": lambda m, x: m.abn(x),
    "given, then overwritten": given_then_overwritten,
    "checkpoint": lambda m, x: checkpoint(lambda x: m.abn(x).sin(), x, use_reentrant=False),
    "reentrant": lambda m, x: checkpoint(torch.sin, x, use_reentrant=True),
}


def step(model, recompute, side=6, passes=1):
    torch.manual_seed(1)
    model.zero_grad()
    x = torch.randn(2, WIDTH, side, side, dtype=torch.float64, requires_grad=True)
    with recomputing(model, recompute):
        y = model(x)
    for remaining in reversed(range(passes)):
        y.square().mean().backward(retain_graph=bool(remaining))
    gradients = [weight.grad for weight in model.parameters()]
    return y, x.grad, gradients, list(model.buffers()), torch.get_rng_state()


@pytest.mark.parametrize("recompute", ["light", "max"])
@pytest.mark.parametrize("name", BETWEEN)
def test_every_step_is_stocks(name, recompute):
    stock = Chain(BETWEEN[name], depth=5).double()
    ours = copy.deepcopy(stock)
    for side in (6, 6, 8):  # without a plan, with its own, and with one for another size
        found, expected = step(ours, recompute, side), step(stock, "none", side)
        torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-13)


def test_backward_twice():
    stock = Chain(BETWEEN["dropout"]).double()
    ours = convert(copy.deepcopy(stock))
    torch.testing.assert_close(step(ours, "max", passes=2), step(stock, "none", passes=2))


def test_autocast_gives_the_same_bits():
    stock, x = Chain(), torch.randn(2, WIDTH, 6, 6)
    ours = copy.deepcopy(stock)
    for model, recompute in ((stock, "none"), (ours, "max")):
        with torch.autocast("cpu", torch.bfloat16):
            with recomputing(model, recompute):
                y = model(x)
            y.square().sum().backward()
    for found, expected in zip(ours.blocks.parameters(), stock.blocks.parameters(), strict=True):
        assert torch.equal(found.grad, expected.grad)


def peak(model, recompute):
    with PeakMemory("cpu") as memory:
        step(model, recompute, side=32)
    return memory.added_bytes


@pytest.mark.parametrize("change", [lambda model: model, convert], ids=["stock", "converted"])
def test_memory_falls_from_the_first_pass_on(change):
    stock = Chain(BETWEEN["dropout"], depth=16).double()
    whole = peak(stock, "none")
    for recompute, most in (("light", 0.35), ("max", 0.25)):
        model = change(copy.deepcopy(stock))
        assert max(peak(model, recompute), peak(model, recompute)) < most * whole


def test_a_planned_pass_repeats_no_convolution_twice():
    model, counts = Chain(depth=16).double(), []
    for _ in range(2):
        with torch.profiler.profile() as profile:
            step(model, "max")
        counts.append(sum(event.name == "aten::_convolution" for event in profile.events()))
    assert 32 < counts[1] < 64 < counts[0] <= 96


def test_a_pass_without_backward_is_freed_without_the_collector():
    model = Chain(BETWEEN["hand-placed"]).double()
    step(model, "max")
    outputs = []
    for module in model.modules():
        module.register_forward_hook(
            lambda *call: outputs.append(weakref.ref(call[2].untyped_storage()))
        )
    gc.disable()
    try:
        with recomputing(model, "max"):
            model(torch.randn(2, WIDTH, 6, 6).double())
        assert outputs and not any(each() is not None for each in outputs)
    finally:
        gc.enable()


def test_a_weight_that_changes_before_backward_is_an_error():
    model = Chain()
    with recomputing(model, "max"):
        y = model(torch.randn(2, WIDTH, 6, 6))
    with torch.no_grad():
        model.blocks[0][0].bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_misuse_is_named():
    model = Chain()
    with pytest.raises(ValueError, match="none, light or max"), recomputing(model, "auto"):
        pass
    with pytest.raises(TypeError, match=r"nn\.Module"), recomputing("max"):
        pass
    with pytest.raises(RuntimeError, match="after the block"), recomputing(model):
        model(torch.randn(2, WIDTH, 6, 6)).sum().backward()
    torch.testing.assert_close(step(model.double().eval(), "max"), step(model, "none"))


@pytest.mark.parametrize("level", ["light", "max"])
def test_a_write_through_numpy_is_not_lost(level):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(8))
    first = torch.from_numpy(torch.randn(2, 3, 16, 16).numpy())

    def loss(x=first):
        for conv in model:
            x = conv(x)
            before = x + 1
            x.detach().numpy()[:, :, :8] = 0
            x = x.mul_(2).tanh() * before
        return x.square().mean()

    expected = torch.autograd.grad(loss(), model.parameters())
    for _ in range(2):  # without a plan, and with one
        with recomputing(model, level):
            result = loss()
        torch.testing.assert_close(torch.autograd.grad(result, model.parameters()), expected)
