"""Five faults that users have reported in other in-place layers."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from leanseg.ops import ABN, InPlaceABN
from tests.ops.reference import (
    LEAKY,
    Reference,
    assert_matches,
    bytes_left_by,
    channels_last,
    error,
    expected_from,
    make_layer,
)


def test_sum_makes_dy_one_expanded_scalar(device):
    layer = make_layer(5, ("leaky_relu", 0.01), device, eps=1e-9)
    x = torch.randn(2, 5, 40, 6, device=device, requires_grad=True)
    expected = expected_from(layer, x, None, torch.ones_like(x))
    layer(x.clone()).sum().backward()
    for name, tensor in {"dx": x, "weight": layer.weight, "bias": layer.bias}.items():
        assert error(tensor.grad, expected[name]) < 1e-5


class WholeCopies(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("clone", "_to_copy", "copy_"):
            self.count += args[0].dim() == 4 and args[0].numel() == self.size
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dy_layout", [channels_last, torch.Tensor.contiguous])
def test_channels_last_network_keeps_its_layout(device, dy_layout):
    x = channels_last(torch.randn(2, 128, 38, 38, device=device))
    layer, dy = make_layer(128, device=device, inplace=False), dy_layout(torch.randn_like(x))
    results = assert_matches(layer, x, torch.randn_like(x), dy)
    assert results["y"].stride() == results["dx"].stride() == results["dr"].stride() == x.stride()

    conv = nn.Conv2d(128, 128, 1, bias=False).to(device, memory_format=torch.channels_last)
    with WholeCopies(x.numel()) as copies:
        y = layer(conv(x.requires_grad_()), x)
        torch.autograd.grad(y, conv.weight, dy)
    assert copies.count == (dy_layout is not channels_last)  # dy alone, if it must be


def test_frozen_statistics_save_memory(device):
    x = torch.randn(2, 64, 12, 12, device=device, requires_grad=True)
    ours, stock = (make_layer(64, LEAKY, device, kind=kind).eval() for kind in (InPlaceABN, ABN))
    results = assert_matches(ours, x)
    assert results["weight"].norm() > 0 and results["bias"].norm() > 0
    assert bytes_left_by(lambda: ours(x * 2)) <= 0.6 * bytes_left_by(lambda: stock(x * 2))


@pytest.mark.parametrize("activation", [("relu", 0.0), ("identity", 0.0)])
def test_backward_changes_neither_a_shared_dy_nor_the_output(device, activation):
    layer = make_layer(6, activation, device)
    x, dy = torch.randn(2, 3, 6, 5, 5, device=device).unbind()
    gradients = []
    for module, like in [(Reference(layer), x.double().cpu()), (layer, x)]:
        leaf, gain = like.clone().requires_grad_(), torch.ones_like(like, requires_grad=True)
        y = module(leaf * 2, leaf)
        shared, output = dy.to(like, copy=True), y.detach().clone()
        (y + leaf + y * gain).backward(shared)
        assert torch.equal(shared, dy.to(like)) and torch.equal(y, output)
        gradients.append(torch.cat([leaf.grad, gain.grad]))
    assert error(gradients[1], gradients[0]) < 1e-5


@pytest.mark.parametrize("hooked", [0, 1], ids=["module_before", "layer"])
def test_full_backward_hook_sees_its_own_modules_gradients(device, hooked):
    layer = make_layer(4, device=device, dtype=torch.float64)
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64)
    seen = []
    for norm, where in [(Reference(layer), "cpu"), (layer, device)]:
        torch.manual_seed(1)
        before, after = (nn.Conv2d(4, 4, 1).to(where, torch.float64) for _ in range(2))
        model = nn.Sequential(before, norm, after)
        model[hooked].register_full_backward_hook(
            lambda _, inputs, outputs: seen.append(torch.cat([inputs[0], outputs[0]]))
        )
        model(x.to(where).requires_grad_()).square().sum().backward()
    assert len(seen) == 2 and error(seen[1], seen[0]) < 1e-9
