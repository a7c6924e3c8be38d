"""What is left of ReLU's tiny negatives, where stock has exact zeros, against float64 stock."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanseg.ops import InPlaceABN, InPlaceABNSync
from leanseg.ops.abn.activation import residue_floor
from tests.ops.reference import (
    ACTIVATIONS,
    DTYPES,
    TOLERANCE,
    Reference,
    assert_matches,
    channels_last,
    error,
    expected_from,
    make_layer,
    run,
)

with_a_floor = pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str
)


def sample(device, dtype, shape=(3, 6, 5, 4)):
    return torch.randn(shape).to(device, dtype)


def assert_as_for_zeros(layer, x, residual, call=None):
    """Scales x's first four channels to just under the floor. Stock gets zeros there."""
    zeros, dy = x.clone(), torch.randn_like(x)
    zeros[:, :4] = 0
    x[:, :4] *= 0.6 * residue_floor(x.dtype)
    expected = expected_from(layer, zeros, residual, dy)
    results = run(layer if call is None else call, x, residual, dy)
    for name, value in results.items():
        assert error(value, expected[name]) <= TOLERANCE[x.dtype], name
    assert not results["weight"][:4].any()
    assert torch.equal(results["y"][:, :4].cpu() > 0, expected["y"][:, :4] > 0)
    return results


@pytest.mark.thinned(1)
@with_a_floor
@pytest.mark.parametrize(
    ("activation", "exact_zeros"),
    [(ACTIVATIONS[0], True), *((pair, False) for pair in [*ACTIVATIONS, ("elu", 0.3)])],
)
def test_residue_counts_as_zeros(device, dtype, activation, exact_zeros):
    layer = make_layer(6, activation, device, dtype, momentum=1.0, exact_zeros=exact_zeros)
    with torch.no_grad():
        layer.bias[:4] = torch.tensor([0, 0.5, -30, 0])
        layer.weight[3] = 0
    results = assert_as_for_zeros(layer, sample(device, dtype), None)
    assert not results["running_mean"][:4].any() and not results["running_var"][:4].any()
    shortcut = sample(device, dtype).relu()
    assert_as_for_zeros(layer, channels_last(sample(device, dtype)), shortcut)
    layer.running_var.fill_(0.5)
    assert_as_for_zeros(layer.eval(), sample(device, dtype), shortcut)


def test_a_frozen_mean_still_shifts_residue(device):
    x = sample(device, torch.float32) * 0.1 * residue_floor(torch.float32)
    assert_matches(make_layer(6, device=device).eval(), x, tolerance=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_input_just_above_the_floor_is_not_residue(device, dtype):
    layer = make_layer(6, ("identity", 0.0), device, dtype)
    nn.init.zeros_(layer.bias)
    x = sample(device, dtype).sign() * (1.05 * residue_floor(dtype) or 2.0**-20)
    x[:, 0] = x[:, 0].abs() * 0.97 + x[:, 0] * 0.25  # the mean counts, and not only the variance
    assert assert_matches(layer, x)["weight"].all()


@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
def test_residue_is_not_kept(device):
    layer = make_layer(6, device=device)
    assert_as_for_zeros(layer, sample(device, torch.float32), None)
    assert layer.budget.capacity == 0


def test_a_repeat_and_a_compiled_layer_see_the_same_zeros(device):
    layer, repeats = make_layer(6, device=device, inplace=False), []
    nn.init.zeros_(layer.bias)
    x = sample(device, torch.float32) * 2.0**-40
    assert not layer(x, None, repeats).any() and not repeats[0](x, None).any()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_as_for_zeros(layer, sample(device, torch.float32), None, compiled)


def through_chain(norms, weights, x, shortcut, dy):
    """The output and the gradients of norms with a convolution between each two."""
    x, shortcut, *weights = (t.clone().requires_grad_() for t in (x, shortcut, *weights))
    y = norms[0](x.clone())
    for norm, weight in zip(norms[1:], weights, strict=True):
        y = F.conv2d(y, weight, padding=1, groups=x.shape[1] // weight.shape[1])
        y = norm(y, shortcut if norm is norms[-1] else None)
    return y, *torch.autograd.grad(y, [shortcut, *norms.parameters()], dy)


@pytest.mark.thinned(1)
@with_a_floor
@pytest.mark.parametrize(("dead", "reads"), [(3, 1), (6, 6)], ids=["depthwise", "dead_layer"])
def test_a_chain_after_dead_channels(device, dtype, dead, reads):
    norms = nn.ModuleList(make_layer(6, device=device, dtype=dtype) for _ in range(5))
    with torch.no_grad():
        for norm in norms:
            norm.bias[:dead] = 0
            norm.bias[dead:] = 6  # far from the kink, which rounding would move
        norms[0].bias[:dead] = -10
        norms[-1].bias[0] = 0.5
    stock = nn.ModuleList(map(Reference, norms))
    weights = [sample(device, dtype, (6, reads, 3, 3)) for _ in range(4)]
    x, shortcut, dy = (sample(device, dtype) for _ in range(3))
    tensors = x, shortcut.relu(), dy
    wide = [[t.double().cpu() for t in group] for group in (weights, tensors)]
    found = through_chain(norms, weights, *tensors)
    for value, wanted in zip(found, through_chain(stock, wide[0], *wide[1]), strict=True):
        value, wanted = (t[:, :dead] if t.dim() > 1 else t[:dead] for t in (value, wanted))
        assert error(value, wanted) <= TOLERANCE[dtype]


def through_unpooling(norm, x, shortcut, values):
    """As SegNet: the decoder's values go where the encoder's maxima were."""
    x = x.clone().requires_grad_()
    pooled, indices = F.max_pool2d(norm(x.clone(), shortcut), 2, return_indices=True)
    y = F.max_unpool2d(pooled + values, indices, 2)
    ramp = torch.linspace(-1, 2, y.numel()).square().view_as(y).to(y)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], ramp)


@pytest.mark.parametrize("case", ["plain", "residual", "sync", "compiled"])
def test_exact_zeros_give_stocks_pooling_indices(device, case):
    x, shortcut = (sample(device, torch.float32, (3, 6, 8, 8)) for _ in range(2))
    tensors = x, None if case == "plain" else shortcut, sample(device, torch.float32, (3, 6, 4, 4))
    layer = make_layer(6, device=device, kind=InPlaceABNSync if case == "sync" else InPlaceABN)
    nn.init.constant_(layer.bias, -1.0)
    wide = [None if t is None else t.double().cpu() for t in tensors]
    expected = through_unpooling(Reference(layer), *wide)
    exact = copy.deepcopy(layer)
    exact.exact_zeros = True
    if case == "compiled":
        torch.compiler.reset()
        layer, exact = (
            torch.compile(norm, fullgraph=True, backend="aot_eager") for norm in (layer, exact)
        )
    # In a dead window stock takes the first zero, and the tiny negatives have a largest.
    assert error(through_unpooling(layer, *tensors)[0], expected[0]) > 0.3
    assert max(map(error, through_unpooling(exact, *tensors), expected)) < 1e-5
