"""Small models, and the comparison with stock PyTorch that every conversion test makes."""

import copy

import torch
from torch import nn

from leanseg.ops.conversion import convert
from scripts.conversion_table import gradient_error, run

CHANNELS = 4


class Net(nn.Module):
    """Runs `code(self, x)` over four convolutions a to d and two norms."""

    def __init__(self, code, **extra):
        super().__init__()
        self.code = code
        self.a, self.b, self.c, self.d = (nn.Conv2d(CHANNELS, CHANNELS, 1) for _ in range(4))
        self.bn, self.bn2 = nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)
        self.relu = nn.ReLU(inplace=True)
        for name, value in extra.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.code(self, x)


def basic(m, x):
    return m.b(m.relu(m.bn(m.a(x))))


def residual(m, x):
    out = m.relu(m.bn(m.a(x)))
    out = m.bn2(m.b(out))
    out += x
    return m.c(m.relu(out))


def images(channels=CHANNELS, side=8):
    return torch.randn(2, channels, side, side, dtype=torch.float64)


def pair(model, *example):
    """The model in float64 with γ of both signs, and a converted copy."""
    model = model.double()
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._NormBase) and norm.affine:
                norm.weight.uniform_(0.5, 1.5)[::3].neg_()
                norm.bias.normal_(std=0.3)
    return model, convert(copy.deepcopy(model), *example)


def agree(stock, converted, *inputs):
    """Asserts equal outputs, gradients and buffers. Returns the share of stock's bytes kept."""
    inputs = inputs or (images(),)
    stock.zero_grad()
    converted.zero_grad()
    expected, stock_bytes = run(stock, *copy.deepcopy(inputs))
    actual, kept_bytes = run(converted, *copy.deepcopy(inputs))
    assert all(type(output) is torch.Tensor for output in actual)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-8)
    assert all(torch.equal(a == 0, e == 0) for a, e in zip(actual, expected, strict=True))
    assert gradient_error(stock, converted) < 1e-7
    torch.testing.assert_close(dict(converted.named_buffers()), dict(stock.named_buffers()))
    assert kept_bytes <= stock_bytes
    return kept_bytes / stock_bytes
