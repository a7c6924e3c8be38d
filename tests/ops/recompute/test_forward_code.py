"""Whatever a network's forward does, the results are stock's in every setting."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.ops.conversion.checks import WIDTH, blocks, every_setting, same_as_stock


class HalvesThroughNumPy(torch.autograd.Function):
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


class SquareWithAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.x


class SquaresWhatItCleared(torch.autograd.Function):
    """As a C++ extension might, it writes to its input without `mark_dirty`, and then saves it."""

    @staticmethod
    def forward(ctx, x):
        y = x * x
        ctypes.memset(address_as_in_cpp(x), 0, x.nbytes // 4)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


def halved_in_place(m, x):
    x = x * 2
    return (x + 1).sin() + HalvesThroughNumPy.apply(x, True).sin()


def partly_overwritten(m, x):
    x = x * 2
    before = x + 1
    x[:, :2] = x[:, 2:].mean(1, keepdim=True)
    x.transpose(2, 3).mul_(0.5)
    return x.sin() + before.cos()


def reads_buffers_that_then_change(m, x):
    y = (x + m.offset + m.spare_bn.running_mean.view(-1, 1, 1)).sin()
    m.offset.lerp_(x.detach().mean(), 0.5)
    y = y * (x + m.offset).tanh()
    m.offset.data = m.offset * 0.9
    return m.spare_bn(y)


def frozen_and_then_not(m, x):
    norm = m.spare_bn
    y = norm.eval()(x).sin()
    # Backward reads the frozen statistics.
    norm.running_mean, norm.running_var = norm.running_mean.clone(), norm.running_var.clone()
    return norm.train()(y)


def attention(m, x):
    tokens = x.flatten(2).mT[:, None]
    y = F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.2)
    return F.layer_norm(y, (WIDTH,))[:, 0].mT.reshape(x.shape)


def unpooled(m, x):
    pooled, places = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(m.spare(pooled), places, 2)


def unit(m, x):
    return m.spare_bn(m.spare(x)).relu()


def with_its_own_gradient(m, x, create_graph):
    y = unit(m, x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, retain_graph=True, create_graph=create_graph)
    return y + slope


def in_another_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(unit, m, x).result()


def under_other_hooks(m, x):
    with torch.autograd.graph.save_on_cpu():
        return unit(m, x)


def gated_without_gradients(m, x):
    with torch.no_grad():
        gate = unit(m, x)
    return x * gate


AFTER_RELU = {
    "nothing": lambda m, x: x,
    "root": lambda m, x: x.sqrt(),
    "logarithm": lambda m, x: x.log().clamp(min=-3),
    "zeros counted": lambda m, x: x + (x == 0),
    "normalize": lambda m, x: F.normalize(x),
    "unpooling": unpooled,
    "dropout": lambda m, x: F.dropout(F.dropout2d(x, 0.2), 0.3, inplace=True),
    "stochastic depth": lambda m, x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8),
    "noise": lambda m, x: F.rrelu(x + torch.randn_like(x), training=True) + x.sigmoid().bernoulli(),
    "named generator": lambda m, x: x * x.sigmoid().bernoulli(generator=torch.default_generator),
    "partly overwritten": partly_overwritten,
    "buffers": reads_buffers_that_then_change,
    "frozen": frozen_and_then_not,
    "a shared norm": lambda m, x: m.bn1(m.spare(x)).relu(),
    "attention": attention,
    "complex": lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x).conj() * 0.5j).sin(),
    "selection": lambda m, x: x * x[x > 0].mean(),
    "sparse": lambda m, x: x + x.detach().to_sparse().mul(2).to_dense(),
    "branch on a value": lambda m, x: x.sin() if x.sum().item() % 1 < 0.5 else unit(m, x),
    "data": lambda m, x: (x + x.data.cos() + m.bn1.weight.data[0]).sin() * m.bn1.weight[0],
    "function": lambda m, x: HalvesThroughNumPy.apply(x, False),
    "function that writes unseen": lambda m, x: SquaresWhatItCleared.apply(x + 1),
    "function in place": halved_in_place,
    "function with an attribute": lambda m, x: SquareWithAttribute.apply(x),
    "checkpoint": lambda m, x: checkpoint(unit, m, x, use_reentrant=False),
    "checkpoint by keyword": lambda m, x: checkpoint(unit, m, x=x, use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(unit, m, x, use_reentrant=True),
    "autograd.grad": lambda m, x: with_its_own_gradient(m, x, False),
    "autograd.grad with a graph": lambda m, x: with_its_own_gradient(m, x, True),
    "another thread": in_another_thread,
    "other hooks": under_other_hooks,
    "no_grad": gated_without_gradients,
}


@every_setting
@pytest.mark.parametrize("name", AFTER_RELU)
def test_code_after_a_relu(name, setting):
    same_as_stock(blocks(AFTER_RELU[name]), setting)


@every_setting
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_between_a_norm_and_its_activation(reentrant, setting):
    same_as_stock(
        blocks(lambda m, x: checkpoint(F.silu, x, use_reentrant=reentrant), "norm"), setting
    )


def from_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.data.mul_, 0.5).result()


def address_as_in_cpp(x):
    with torch._C.DisableTorchFunction():
        return x.data_ptr()


# Autograd notices the first group, so stock allows them only on a tensor that it has not saved.
COUNTED_WRITES = {
    "out=": lambda x: torch.mul(x, 0.5, out=x),
    "set_": lambda x: x.set_(x * 0.5),
    "a view": lambda x: x[:, :2].zero_(),
    "foreach": lambda x: torch._foreach_mul_([x], 0.5),
}
HIDDEN_WRITES = {
    "data": lambda x: x.data.clamp_(max=0.3),
    "new data": lambda x: setattr(x, "data", x.round()),
    "numpy": lambda x: x.detach().numpy()[:, :, :4].fill(0),
    "asarray": lambda x: np.asarray(x.detach())[:, :, :4].fill(0),
    "ctypes": lambda x: ctypes.memset(x.data_ptr(), 0, x.nbytes // 4),
    "the storage's pointer": lambda x: ctypes.memset(x.untyped_storage().data_ptr(), 0, 256),
    "the storage": lambda x: x.untyped_storage()[:256].fill_(0),
    "DLPack": lambda x: torch.from_dlpack(x.detach()).mul_(0.5),
    "a DLPack capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).mul_(0.5),
    "an extension": lambda x: ctypes.memset(address_as_in_cpp(x), 0, x.nbytes // 4),
    "apply_": lambda x: x.detach().apply_(lambda number: number / 2),
    "another thread": from_another_thread,
}
WRITES = [
    *((name, place) for name in COUNTED_WRITES for place in ("convolution", "norm", "sum")),
    *((name, place) for name in HIDDEN_WRITES for place in ("convolution", "norm", "relu")),
]


@pytest.mark.parametrize("setting", ["convert", "max"])
@pytest.mark.parametrize(("name", "place"), WRITES)
def test_a_write_between_two_readers(name, place, setting):
    def code(m, x):
        before = (x + 1).sin()
        with torch.no_grad():
            (COUNTED_WRITES | HIDDEN_WRITES)[name](x)
        return x + m.spare(x) + before

    same_as_stock(blocks(code, place), setting)


@every_setting
def test_a_write_through_an_array_that_was_taken_earlier(setting):
    def code(m, x):
        array = x.detach().numpy()
        before = (x + 1).sin()
        array *= 0.5
        return x.sin() + before

    same_as_stock(blocks(code, "norm"), setting)


@every_setting
def test_gammas_at_zero_and_dead_channels(setting):
    def code(m, x):
        m.bn1.bias.data[1] = -12
        m.bn2.weight.data[:3] = 0
        return x

    same_as_stock(blocks(code, "convolution"), setting)


@every_setting
def test_a_parametrized_weight(setting):
    model = blocks()
    for block in model[:-1]:
        nn.utils.parametrizations.weight_norm(block.conv2)
    same_as_stock(model, setting)
