"""`verify`, against measurements and gradients taken by hand."""

import copy

import pytest
import torch
from torch import nn

from leanseg.ops import InPlaceABN, convert, verify

WIDTH, DEPTH, SHAPE = 16, 4, (4, 16, 24, 24)
MAP = 4 * 4 * 16 * 24 * 24  # bytes


def stack(placed=False):
    torch.manual_seed(0)
    layers = []
    for _ in range(DEPTH):
        norm = (
            [InPlaceABN(WIDTH)] if placed else [nn.BatchNorm2d(WIDTH), nn.LeakyReLU(inplace=True)]
        )
        layers += [nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), *norm]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("make", [stack, lambda: convert(stack()), lambda: stack(placed=True)])
def test_it_counts_one_map_a_layer_against_two_and_changes_nothing(make):
    model, x = make(), torch.randn(SHAPE)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = verify(model, x)
    assert DEPTH * MAP <= result.memory <= 1.02 * (DEPTH + 1) * MAP  # the output may be one more
    assert result.stock_memory == pytest.approx(2 * DEPTH * MAP, rel=0.02)
    assert 0 < result.error < 1e-3 and 0 < result.stock_error < 1e-3
    assert f"{result.memory / result.stock_memory:.0%} of PyTorch's" in str(result)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state())
    assert all(one.grad is None for one in model.parameters())


def test_autocast_rounds_both_ways_alike():
    with torch.autocast("cpu", torch.bfloat16):
        result = verify(stack(), torch.randn(SHAPE))
    assert 1e-3 < result.stock_error < 0.3 and result.error < 1.5 * result.stock_error
    assert result.stock_memory < 1.3 * DEPTH * MAP


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.dropout, self.unused = stack(), nn.Dropout(0.5), nn.Linear(2, 2)

    def forward(self, pair, *, gain):
        y = self.dropout(self.body(pair[0].add_(pair[1]))) * gain
        return {"out": [y, y.argmax(1)], "name": "text"}


def test_any_structure_of_inputs_and_outputs():
    pair = [torch.randn(SHAPE), torch.randn(SHAPE)]
    first = pair[0].clone()
    with torch.no_grad():
        result = verify(Named(), pair, gain=torch.tensor(2.0))
    assert result.error < 1e-3 and result.memory < 0.7 * result.stock_memory
    assert torch.equal(pair[0], first)


def test_a_wrong_gradient_shows():
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 1), InPlaceABN(WIDTH, inplace=True)

        def forward(self, x):
            x = self.conv(x)
            return self.norm(x) + x

    result = verify(Reuses(), torch.randn(SHAPE))
    assert result.error > 0.1 and result.stock_error < 1e-3


def test_a_model_that_cannot_learn_is_refused():
    with pytest.raises(ValueError, match="requires a gradient"):
        verify(stack().requires_grad_(False), torch.randn(SHAPE))
