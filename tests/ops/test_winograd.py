"""Winograd's convolution against PyTorch's in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from leanseg.ops import winograd


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)],
)
def test_equals_a_plain_convolution(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(winograd, "TILES_AT_ONCE", 16)  # so that turns end within a row
    rng = random.Random(0)
    for _ in range(40):
        batch, inputs, outputs, height, width = (rng.randint(1, n) for n in (3, 40, 40, 19, 19))
        dilation, relu, adds = rng.choice((1, 2, 3, 12)), rng.random() < 0.5, rng.random() < 0.5
        x, residual = (torch.randn(batch, n, height, width).to(dtype) for n in (inputs, outputs))
        wide = torch.promote_types(dtype, torch.float32)
        weight = torch.randn(outputs, inputs, 3, 3, dtype=wide) / (3 * inputs**0.5)
        bias = torch.randn(outputs, dtype=wide)
        expected = F.conv2d(x.double(), weight.double(), bias.double(), 1, dilation, dilation)
        expected += residual * adds
        matrices = winograd.transformed(weight).to(dtype)
        found = winograd.convolve(x, matrices, bias, dilation, residual if adds else None, relu)
        expected = expected.relu() if relu else expected
        torch.testing.assert_close(found.double(), expected, atol=2 * tolerance, rtol=tolerance)
