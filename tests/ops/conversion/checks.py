"""A small network, and the comparison with stock PyTorch that most of these tests make."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from leanseg.ops import convert, recomputing
from scripts.benchmarks.conversion import kept_bytes

WIDTH = 4
every_setting = pytest.mark.parametrize("setting", ["convert", "lean", "light", "convert and max"])


def conv(size=1):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2)


def images(channels=WIDTH, side=8, dtype=torch.float64):
    return torch.randn(2, channels, side, side, dtype=dtype)


def stack(depth=6, activation=nn.ReLU):
    units = (nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), activation()) for _ in range(depth))
    return nn.Sequential(*units, conv())


def unchanged(_, x):
    return x


class Block(nn.Module):
    """A residual block that passes the tensor at `place` through `code(self, tensor)`."""

    def __init__(self, code, place):
        super().__init__()
        self.code, self.place, self.flag = code, place, False
        self.conv1, self.conv2, self.spare = conv(3), conv(), conv()
        self.bn1, self.bn2, self.spare_bn = (nn.BatchNorm2d(WIDTH) for _ in range(3))
        self.relu = nn.ReLU()
        self.register_buffer("offset", torch.ones(WIDTH, 1, 1))

    def at(self, place, x):
        return self.code(self, x) if place == self.place else x

    def forward(self, x):
        h = self.at("convolution", self.conv1(x))
        h = self.at("norm", self.bn1(h))
        h = self.at("relu", self.relu(h))
        h = self.bn2(self.conv2(h))
        h += x
        return self.at("sum", h).relu()


def blocks(code=unchanged, place="relu", depth=3):
    return nn.Sequential(*(Block(code, place) for _ in range(depth)), conv())


def varied(model):
    """The model in float64, with γ of both signs and β other than 0."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._NormBase) and norm.affine:
                norm.weight.uniform_(0.5, 1.5)[::3].neg_()
                norm.bias.normal_(std=0.3)
    return model.double()


def pair(model):
    return varied(model), convert(copy.deepcopy(model))


def forward_in(setting, model):
    """A function that runs the model in this setting. A setting with "convert" converts it."""
    if "convert" in setting:
        convert(model)
    if setting in ("stock", "convert"):
        return model

    def forward(*inputs):
        with recomputing(model, setting.split()[-1]):
            return model(*inputs)

    return forward


def backward(outputs, **options):
    losses = [(y * torch.randn(y.shape)).sum() for y in tree_leaves(outputs)]
    sum(losses).backward(**options)


def step(model, forward, **size):
    """A plain training step. Other functions of this form can take its place."""
    x = images(**size).requires_grad_()
    outputs = forward(x)
    backward(outputs)
    return outputs, x.grad


def results(model, forward, use):
    """What two passes give: the first has no plan, and the second has one."""
    found = []
    for seed in range(2):
        torch.manual_seed(seed)
        model.zero_grad()
        returned = [x.detach().clone() for x in tree_leaves(use(model, forward))]
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        found.append([returned, gradients, buffers, torch.get_rng_state()])
    return found


def agree(stock, ours, use=step, forward=None):
    """Asserts the same results, zeros, gradients, buffers and state of the random generator."""
    expected, found = results(stock, stock, use), results(ours, forward or ours, use)
    for (returned, gradients, *rest), (wanted, stock_gradients, *stock_rest) in zip(
        found, expected, strict=True
    ):
        assert all(type(x) is torch.Tensor for x in returned)
        torch.testing.assert_close([returned, rest], [wanted, stock_rest], rtol=1e-7, atol=1e-8)
        assert torch.equal(returned[0] == 0, wanted[0] == 0)
        # The gradient of a bias before a norm is all rounding, at the scale of the others.
        scale = max((float(each.abs().max()) for each in stock_gradients.values()), default=0)
        torch.testing.assert_close(gradients, stock_gradients, rtol=1e-7, atol=1e-10 * scale)


def same_as_stock(model, setting, use=step):
    ours = copy.deepcopy(varied(model))
    agree(model, ours, use, forward_in(setting, ours))


def share_kept(stock, ours, **size):
    """The bytes that a planned forward pass leaves for backward, as a share of stock's."""
    x = images(**{"side": 32, **size})
    return kept_bytes(ours, x) / kept_bytes(stock, x)


def sized(**size):
    return partial(step, **size)
