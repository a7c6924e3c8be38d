"""Every back end against float64 BatchNorm plus activation."""

import random

import pytest
import torch
from torch import nn

from leanseg.ops import ABN, InPlaceABN
from leanseg.ops.abn.backends import torch_backend
from tests.ops.reference import (
    ACTIVATIONS,
    DTYPES,
    LEAKY,
    Reference,
    assert_matches,
    channels_last,
    error,
    expected_from,
    make_layer,
    run,
)

LAYOUTS = [torch.Tensor.contiguous, channels_last]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["nchw", "channels_last"])
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda pair: pair[0])


def sample(shape, device, dtype=torch.float32, layout=torch.Tensor.contiguous):
    return layout(torch.randn(shape).to(device, dtype))


@pytest.mark.thinned(2)
@each_dtype
@each_layout
@each_activation
def test_matches_batch_norm(device, dtype, layout, activation):
    x, residual = (sample((3, 19, 7, 5), device, dtype, layout) for _ in range(2))
    tolerance = 2e-5 if dtype == torch.float32 and activation[0] != "elu" else None
    for training, shortcut in [(True, None), (True, residual), (False, residual)]:
        layer = make_layer(19, activation, device, dtype).train(training)
        results = assert_matches(layer, x * 1.5 + 0.5, shortcut, tolerance=tolerance)
        assert results["y"].dtype == results["dx"].dtype == dtype
        assert results["y"].stride() == results["dx"].stride() == x.stride()


@each_activation
@pytest.mark.parametrize("training", [True, False])
def test_standard_layer_matches_batch_norm(activation, training):
    layer = make_layer(5, activation, kind=ABN, momentum=None).train(training)
    x = torch.randn(3, 5, 4, 4)
    assert_matches(layer, x, torch.randn_like(x), tolerance=1e-5, prepare=lambda leaf: leaf)


@each_layout
@pytest.mark.parametrize("shape", [(2, 3, 67, 71), (9, 2, 33, 65), (2, 70, 23, 25)])
def test_sums_over_many_parts(device, layout, shape, monkeypatch):
    monkeypatch.setattr(torch_backend, "CPU_CHUNK", 5000)
    layer = make_layer(shape[1], device=device)
    nn.init.zeros_(layer.weight[:1])
    x = sample(shape, device, layout=layout) + torch.arange(shape[0]).view(-1, 1, 1, 1).to(device)
    assert_matches(layer, x, torch.randn_like(x), tolerance=2e-5)


@each_dtype
@pytest.mark.parametrize("gamma", [-0.7, 0.1, 0.02, 1e-4, 1e-7, 0.0])
def test_any_gamma(device, dtype, gamma):
    for index, activation in enumerate(ACTIVATIONS):
        layer = make_layer(8, activation, device, dtype)
        with torch.no_grad():
            layer.weight.fill_(gamma)
            layer.bias.copy_(torch.linspace(0, 3.5, 8))
        assert_matches(layer, sample((4, 8, 4, 8), device, dtype, LAYOUTS[index % 2]))


@each_dtype
@pytest.mark.parametrize("ratio", [6, 7.9, 16, 23, 60, 990])
def test_every_channel_near_the_limit_of_inversion(device, dtype, ratio):
    layer = make_layer(48, LEAKY, device, dtype)
    with torch.no_grad():
        layer.bias.fill_(4.2)  # just above a power of two, where rounding is coarsest
        layer.weight.fill_(4.2 / ratio)
    assert_matches(layer, sample((2, 48, 4, 6), device, dtype))


@pytest.mark.thinned(2)
@each_dtype
@each_layout
@pytest.mark.parametrize("training", [True, False])
def test_small_gamma_under_a_large_residual(device, dtype, layout, training):
    layer = make_layer(6, device=device, dtype=dtype).train(training)
    with torch.no_grad():
        layer.weight[:4] = 0.01
        layer.bias.zero_()
    x, residual = (sample((4, 6, 6, 6), device, dtype, layout) for _ in range(2))
    assert_matches(layer, x, residual * 2000)


@pytest.mark.thinned(2)
@each_dtype
@each_layout
@pytest.mark.parametrize(("gamma", "beta"), [(-0.7, 3.5), (0.15, 1.0), (0.1, 2.0)])
def test_flat_regions_under_a_one_sided_gradient(device, dtype, layout, gamma, beta):
    layer = make_layer(4, LEAKY, device, dtype)
    nn.init.constant_(layer.weight, gamma)
    nn.init.constant_(layer.bias, beta)
    x, dy = (sample((2, 4, 48, 48), device, dtype, layout) for _ in range(2))
    assert_matches(layer, x.masked_fill(torch.rand_like(x) < 0.7, 0.3), dy=dy + 1)


@each_dtype
def test_gamma_drifting_to_zero(device, dtype):
    layer = make_layer(16, LEAKY, device, dtype)
    nn.init.constant_(layer.bias[:6], 0.5)
    x = sample((2, 16, 4, 6), device, dtype)
    for _ in range(13):  # down to about 1e-5, where recovery would fail float32's tolerance too
        assert_matches(layer, x)
        with torch.no_grad():
            layer.weight[:6] *= 0.4


@pytest.mark.thinned(1)
@each_dtype
@each_activation
def test_gamma_set_to_zero_between_steps(device, dtype, activation):
    layer, x = make_layer(64, activation, device, dtype), sample((3, 64, 4, 4), device, dtype)
    assert_matches(layer, x)
    nn.init.zeros_(layer.weight[:48])
    assert_matches(layer, x)


@pytest.mark.thinned(1)
@each_layout
@each_activation
@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_constant_channels(device, layout, activation, beta):
    layer, x = make_layer(4, activation, device), sample((5, 4, 9, 7), device, layout=layout)
    nn.init.constant_(layer.bias, beta)
    x[:, 0], x[:, 1] = 0, 0.75
    assert_matches(layer, x, tolerance=1e-4)


@pytest.mark.thinned(2)
@each_dtype
@each_layout
@pytest.mark.parametrize(("gamma", "beta"), [(1, -18), (1, -40), (12, 0), (1, -3), (1e-3, 0)])
def test_saturated_elu(device, dtype, layout, gamma, beta):
    layer = make_layer(4, ("elu", 1.3), device, dtype)
    nn.init.constant_(layer.weight, gamma)
    nn.init.constant_(layer.bias, beta)
    assert_matches(layer, sample((4, 4, 6, 6), device, dtype, layout))


@pytest.mark.thinned(1)
@each_dtype
@pytest.mark.parametrize("name", ["leaky_relu", "elu"])
@pytest.mark.parametrize("slope", [0.0, 1e-40, 1e-30, 1e-7, 3.0])
def test_unusual_slopes(device, dtype, name, slope):
    assert_matches(make_layer(5, (name, slope), device, dtype), sample((4, 5, 6, 6), device, dtype))


@each_layout
def test_large_mean_is_as_accurate_as_stock(device, layout):
    x = sample((8, 4, 24, 24), device, layout=layout) * 0.01 + 1000
    dy = torch.randn_like(x)
    layer = make_layer(4, ("identity", 0), device)
    stock = make_layer(4, ("identity", 0), device, kind=ABN)
    stock.load_state_dict(layer.state_dict())
    expected = expected_from(layer, x, None, dy)
    ours, theirs = run(layer, x, None, dy), run(stock, x.contiguous(), None, dy.contiguous())
    for name in ("y", "dx", "weight", "running_var"):
        allowed = 2 * error(theirs[name], expected[name]) + 1e-5
        assert error(ours[name], expected[name]) <= allowed, name


@pytest.mark.thinned(1)
@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_input_far_smaller_than_eps(device, dtype, training):
    layer = make_layer(6, LEAKY, device, dtype, eps=1e-2).train(training)
    layer.running_mean.zero_()
    assert_matches(layer, sample((4, 6, 5, 5), device, dtype) * 1e-4)


@pytest.mark.parametrize("shape", [(9, 5), (4, 5, 7), (2, 5, 3, 4, 2), (6, 1, 3, 3), (6, 5, 1, 1)])
@each_layout
def test_any_rank(device, shape, layout):
    x = sample(shape, device, layout=layout)
    assert_matches(make_layer(shape[1], device=device), x, torch.randn_like(x))


STRIDED = {
    "transposed": lambda t: t.transpose(2, 3).contiguous().transpose(2, 3),
    "sliced": lambda t: torch.cat([t, t], 3)[..., ::2],
    "channel_slice": lambda t: channels_last(torch.cat([t, t], 1))[:, 1:6],
    "batch_slice": lambda t: torch.cat([t, t])[1:4],
    "expanded": lambda t: t[:1].expand_as(t),
    "channels_last": channels_last,
    "lazily_negated": torch._neg_view,
}


@pytest.mark.thinned(1)
@pytest.mark.parametrize("strided", STRIDED)
@pytest.mark.parametrize("which", range(3), ids=["x", "residual", "dy"])
def test_any_strides(device, strided, which):
    tensors = [sample((3, 5, 7, 3), device) for _ in range(3)]
    tensors[which] = STRIDED[strided](tensors[which])
    before = [tensor.clone() for tensor in tensors]
    layer = make_layer(5, device=device)
    nn.init.zeros_(layer.weight[:1])
    assert_matches(layer, *tensors, prepare=lambda leaf: leaf.view_as(leaf))
    assert all(map(torch.equal, tensors, before))


def test_broadcast_residual(device):
    x = sample((3, 5, 4, 4), device)
    assert_matches(make_layer(5, device=device), x, sample((1, 5, 1, 4), device))


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_batch_norm_options(device, options):
    layer = make_layer(5, device=device, **options)
    for training in (True, True, False):
        assert_matches(layer.train(training), sample((3, 5, 4, 4), device), tolerance=1e-5)


def test_state_dict_is_batch_norms():
    assert list(InPlaceABN(3).state_dict()) == list(nn.BatchNorm2d(3).state_dict())


def test_empty_batch(device):
    layer, stock = InPlaceABN(3).to(device), nn.BatchNorm2d(3).to(device)
    for module in (layer, stock):
        x = torch.randn(0, 3, 4, 4, device=device, requires_grad=True)
        module(x.clone()).sum().backward()
        assert x.grad.shape == x.shape
    torch.testing.assert_close(layer.state_dict(), stock.state_dict())
    torch.testing.assert_close(layer.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layer_cast_wholly_to_half(device, dtype):
    x = sample((4, 5, 30, 30), device, dtype) * 40  # its sum of squares overflows float16
    results = assert_matches(make_layer(5, device=device).to(dtype), x)
    assert results["weight"].dtype == dtype


def test_autocast(device):
    conv, layer = nn.Conv2d(4, 4, 1).to(device), make_layer(4, device=device)
    x = sample((4, 4, 6, 6), device)
    with torch.autocast(device.type, torch.bfloat16):
        h = conv(x)
        assert assert_matches(layer, h)["y"].dtype == torch.bfloat16
        assert assert_matches(layer, h, x, torch.randn_like(x))["y"].dtype == torch.float32


@each_dtype
@pytest.mark.parametrize("with_residual", [False, True])
def test_relu_writes_true_zeros(device, dtype, with_residual):
    layer = make_layer(5, device=device, dtype=dtype, exact_zeros=False)
    x, residual = (sample((3, 5, 4, 4), device, dtype) for _ in range(2))
    inputs = [x, residual] if with_residual else [x]
    expected = Reference(layer)(*(tensor.double().cpu() for tensor in inputs))
    y = layer(*inputs)
    assert y.requires_grad and torch.equal(y.cpu() == 0, expected == 0) and y.min() == 0


def test_relu_stops_an_infinite_gradient_as_stock_does(device):
    layer, x = make_layer(5, device=device), sample((3, 5, 4, 4), device)
    layer(x.requires_grad_()).sqrt().sum().backward()
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()


@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_nan_comes_through(device, dtype, training):
    x = sample((3, 5, 4, 4), device, dtype)
    x[1, 2, 3, 0] = torch.nan
    layer = make_layer(5, device=device, dtype=dtype).train(training)
    assert torch.equal(layer(x.clone()).isnan().cpu(), Reference(layer)(x.double().cpu()).isnan())


@pytest.mark.parametrize("seed", range(30))
def test_random_cases(device, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    dtype, layout = choose.choice(DTYPES), choose.choice(LAYOUTS)
    channels = choose.choice([8, 15, 16, 17, 33])
    shape = [choose.randint(8, 11), channels, *choose.sample(range(1, 6), choose.randint(0, 3))]
    layer = make_layer(channels, choose.choice(ACTIVATIONS), device, dtype, inplace=seed % 3 > 0)
    with torch.no_grad():
        layer.weight *= 10 ** -(torch.rand(channels, device=device) * choose.choice([0, 2, 8]))
        layer.bias *= choose.choice([0, 1, 5])
    x = sample(shape, device, dtype, layout) * choose.choice([0.1, 1, 20]) + choose.choice([0, 3])
    residual = sample(shape, device, dtype, choose.choice(LAYOUTS)) if seed % 2 else None
    dy = sample(shape, device, dtype, choose.choice(LAYOUTS))
    assert_matches(layer.train(choose.random() < 0.7), x, residual, dy)


@pytest.mark.thinned(1)
@each_activation
@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(device, activation, training):
    layer = make_layer(3, activation, device, torch.float64).train(training)
    nn.init.zeros_(layer.weight[:1])

    def function(x, residual, weight, bias):
        parameters = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, (x.clone(), residual))

    x, residual = (sample((3, 3, 2), device, torch.float64).requires_grad_() for _ in range(2))
    inputs = x, residual, layer.weight, layer.bias
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.slow
@each_layout
def test_over_two_billion_elements(device, backend, layout):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("the interpreter would take hours")
    # A batch of identical images has the statistics, and so the results, of one.
    x, dy = (sample((1, 8, 256, 256), device, torch.bfloat16, layout) for _ in range(2))
    copies = 2**31 // x.numel() + 3
    layer = make_layer(8, device=device)
    nn.init.zeros_(layer.weight[:1])
    expected = expected_from(layer, x, None, dy)
    leaf = x.requires_grad_()
    h = layout(leaf.expand(copies, -1, -1, -1))
    ends = []
    y = layer(h)
    y.grad_fn.register_hook(lambda grads, _: ends.append(grads[0][[0, -1]]))
    y.backward(layout(dy.expand(copies, -1, -1, -1)))
    assert error(y[[0, -1]], expected["y"].expand(2, -1, -1, -1)) < 1e-2
    assert error(ends[0], expected["dx"].expand(2, -1, -1, -1)) < 3e-2
    assert error(layer.weight.grad / copies, expected["weight"]) < 3e-2
