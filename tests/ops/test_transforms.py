"""Batched gradients, forward-mode AD and torch.func: right values, or an error with a cure."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from leanseg.ops import (
    InPlaceABN,
    convert,
    recomputing,
    upsample_argmax,
    upsample_cross_entropy,
    upsample_dice,
)
from leanseg.ops import upsample as upsampling
from leanseg.ops.abn.function import standard_batch_norm

X = torch.arange(96.0).double().square().cos().view(2, 3, 4, 4)
TARGET = (torch.arange(128).view(2, 8, 8) % 3).triu().masked_fill(torch.eye(8).bool(), 255)
WEIGHT = X.flatten()[:81].view(3, 3, 3, 3)


def backward_of(f):
    x = X.clone().requires_grad_()
    y = f(x)
    return partial(torch.autograd.grad, y, x), torch.stack([y.detach().sin(), y.detach().cos()])


def batched(f):
    backward, gradients = backward_of(f)
    return backward(gradients, is_grads_batched=True)


def vmap_over_grad(f):
    backward, gradients = backward_of(f)
    return torch.vmap(backward)(gradients)


def tangent_in_backward(f):
    backward, gradients = backward_of(f)
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(backward(forward_ad.make_dual(*gradients))[0]).tangent


def forward_mode(f):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(X.clone(), X.cos()))))


def func_jvp(f):
    return torch.func.jvp(f, (X,), (X.cos(),))


def func_grad(f):
    return torch.func.grad(lambda x: f(x).sin().sum())(X)


def func_vmap(f):
    return torch.vmap(f)(torch.stack([X, X.cos()]))


OF_BACKWARD = [batched, vmap_over_grad, tangent_in_backward]
OF_FORWARD = [forward_mode, func_jvp, func_grad, func_vmap]


def full(x):
    return F.interpolate(x, (8, 8), mode="bilinear")


def stock_dice(x):
    counted = (TARGET != 255)[:, None]
    p, t = full(x).softmax(1) * counted, F.one_hot(TARGET % 255).movedim(-1, 1) * counted
    return (1 - 2 * (p * t).sum((0, 2, 3)) / (p + t).sum((0, 2, 3))).mean()


def in_pieces(x):
    with mock.patch.object(upsampling, "TOO_MANY", 200):
        return upsampling.upsample(x, (8, 8))


OPTIONS = {"weight": X[0, :, 0, 0].abs(), "ignore_index": 255, "label_smoothing": 0.1}
CONV = partial(F.conv2d, padding=2, dilation=2)


def dilated(x):
    return F.conv2d(x.repeat(1, 1, 2, 2), WEIGHT * x.mean(), None, (1, 1), (6, 6), (6, 6))


OPERATORS = {
    "cross-entropy": (
        lambda x: upsample_cross_entropy(x, TARGET, **OPTIONS),
        lambda x: F.cross_entropy(full(x), TARGET, **OPTIONS),
    ),
    "dice": (lambda x: upsample_dice(x, TARGET), stock_dice),
    "argmax": (
        lambda x: x.sum() * upsample_argmax(x, (8, 8)),
        lambda x: x.sum() * full(x).argmax(1),
    ),
    "upsample": (in_pieces, full),
    "atrous": (lambda x: recomputing(nn.Identity(), "lean")(dilated)(x), dilated),
}


@pytest.mark.parametrize("transform", OF_BACKWARD + OF_FORWARD)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_give_stock_values(name, transform):
    torch.testing.assert_close(*map(transform, OPERATORS[name]))


@pytest.mark.parametrize("loss", [upsample_cross_entropy, upsample_dice])
def test_stock_losses_keep_the_fused_ones_rules(loss):
    for nothing in (torch.full_like(TARGET, 255), TARGET[:, :0]):
        gradient, value = torch.func.grad_and_value(loss)(X.half(), nothing)
        assert value == 0 and value.dtype == torch.float32 and not gradient.any()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        torch.func.grad(loss)(X, torch.full_like(TARGET, 3))


def stock_layer(x):
    return F.leaky_relu(F.batch_norm(x, None, None, training=True))


def eager():
    return InPlaceABN(3, track_running_stats=False).double()


def converted():
    norm = nn.BatchNorm2d(3, track_running_stats=False)
    return convert(nn.Sequential(norm, nn.LeakyReLU()).double())


@pytest.fixture
def synced():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield partial(standard_batch_norm, norm=eager()._norm(), group=dist.group.WORLD)
    dist.destroy_process_group()


def test_an_inverting_layer():
    layer = eager()
    for transform in OF_FORWARD:
        torch.testing.assert_close(transform(layer), transform(stock_layer))
    for transform in OF_BACKWARD:
        with pytest.raises(RuntimeError, match=r"(batched gradients|tangent).*leanseg\.ops\.ABN"):
            transform(layer)


@pytest.mark.parametrize("transform", OF_BACKWARD + OF_FORWARD)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_layer_that_keeps_its_input(transform, inplace):
    layer = InPlaceABN(3, track_running_stats=False, activation="relu", inplace=inplace).double()
    expected = transform(lambda x: F.relu(F.batch_norm(x * 2, None, None, training=True) + x))
    torch.testing.assert_close(transform(lambda x: layer(x * 2, x)), expected)


@pytest.mark.parametrize("transform", OF_FORWARD)
def test_a_converted_network(transform):
    torch.testing.assert_close(transform(converted()), transform(stock_layer))


def test_gradcheck_names_the_cure():
    x = X[:, :, 0].clone().requires_grad_()
    with pytest.raises(RuntimeError, match="check_batched_grad=False"):
        torch.autograd.gradcheck(eager(), x, check_batched_grad=True, fast_mode=True)


def test_the_synced_stock_layer(synced):
    for transform in OF_BACKWARD + OF_FORWARD:
        with pytest.raises(RuntimeError, match=r"leanseg\.ops\.ABN"):
            transform(synced)


def test_the_compiled_layer():
    torch.compiler.reset()
    layer = torch.compile(eager(), backend="eager")
    for transform in (*OF_BACKWARD, func_jvp, forward_mode):
        torch.testing.assert_close(transform(layer), transform(stock_layer))
    torch.compiler.reset()  # it has given up on the layer's code, which later tests compile
