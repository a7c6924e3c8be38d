"""One tensor for each norm: what follows cheaply from its output is not kept."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from leanseg.ops import convert, recomputing
from scripts.conversion_table import gradient_error, run
from tests.ops.conversion.checks import Net, agree, images, pair, residual

SIDE = 32


def tensors_kept(model):
    """Beside the input, in units of its size."""
    x = images(side=SIDE)
    return round(run(model, x)[1] / x.nbytes - 1, 1)


@pytest.mark.parametrize(
    "activation",
    [
        *(kind(inplace=flag) for kind in (nn.SiLU, nn.Hardswish, nn.ReLU6) for flag in (0, 1)),
        nn.GELU(),
        nn.Mish(),
        nn.PReLU(),
    ],
    ids=str,
)
def test_an_activation_that_cannot_be_inverted(activation):
    stock, converted = pair(Net(lambda m, x: m.b(m.act(m.bn(m.a(x)))), act=activation))
    agree(stock, converted)
    assert (tensors_kept(stock), tensors_kept(converted)) in ((2, 1), (3, 1))


def excited(m, x):
    y = m.act(m.bn(m.a(x)))
    return m.c(y * m.b(y.mean((2, 3), keepdim=True)).sigmoid())


@pytest.mark.parametrize("activation", [nn.SiLU(inplace=True), nn.ReLU()], ids=str)
def test_squeeze_and_excitation(activation):
    stock, converted = pair(Net(excited, act=activation))
    agree(stock, converted)
    assert tensors_kept(converted) == 1


def test_a_decoders_upsampled_and_joined_maps():
    def decoder(m, x):
        skip = m.relu(m.bn(m.a(x)))
        deep = m.relu(m.bn2(m.down(skip)))
        return m.up(
            F.pad(torch.cat([F.interpolate(deep, scale_factor=2.0), skip], 1), (1, 1, 1, 1))
        )

    stock, converted = pair(Net(decoder, down=nn.Conv2d(4, 4, 2, 2), up=nn.Conv2d(8, 4, 3)))
    agree(stock, converted)
    assert tensors_kept(converted) == pytest.approx(1.25, abs=0.06)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("zeros", "kept"), [(4, 2), (3, 2), (1, 2.25)])
def test_a_blocks_last_gamma_at_zero(zeros, kept, layout):
    stock, _ = pair(Net(residual))
    stock.bn2.weight.data[:zeros] = 0
    converted = convert(copy.deepcopy(stock))
    agree(stock, converted, images().contiguous(memory_format=layout))
    assert tensors_kept(converted) == pytest.approx(kept, abs=0.06)


def changed_before_it_is_saved(m, x):
    y = F.silu(m.bn(m.a(x)))
    z = F.pad(y, (1, 1))
    y += 1
    z[..., 0] = 2
    return m.b(y).sum() + m.c(z).square().sum()


def changed_through_data(m, x):
    y = F.silu(m.bn(m.a(x)))
    z = y * 2
    y.data = y.data.round()
    z.data.clamp_(max=0.3)
    return m.b(y) + m.c(z)


def checkpointed(m, x):
    return checkpoint(excited, m, x, use_reentrant=False)


@pytest.mark.parametrize("code", [changed_before_it_is_saved, changed_through_data, checkpointed])
def test_other_uses_give_stocks_gradients(code):
    stock, converted = pair(Net(code, act=nn.SiLU()))
    x = images()
    torch.testing.assert_close(run(converted, x)[0], run(stock, x)[0])
    assert gradient_error(stock, converted) < 1e-9


def read_in_a_checkpoint(m, x):
    return checkpoint(m.b, F.silu(m.bn(m.a(x))), use_reentrant=False)


def normalised_in_a_checkpoint(m, x):
    y = m.b(F.silu(m.bn(m.a(x))))
    return checkpoint(lambda y: m.c(m.relu(m.bn2(y) + x)), y, use_reentrant=False)


@pytest.mark.parametrize("code", [read_in_a_checkpoint, normalised_in_a_checkpoint])
@pytest.mark.parametrize("around", [recomputing, lambda _: save_on_cpu(), nullcontext])
def test_a_checkpoint_may_get_a_plain_tensor_in_its_second_run(code, around):
    stock = Net(code).double()
    stock.bn2.weight.data[:3] = 0
    converted, x = convert(copy.deepcopy(stock)), images().double()
    with around(converted):
        y = converted(x)
    (y.square() + stock(x).square()).sum().backward()
    torch.testing.assert_close(converted.b.weight.grad, stock.b.weight.grad)


def test_a_foreach_write_under_recomputing():
    def code(m, x):
        y = F.silu(m.bn(m.a(x)))
        torch._foreach_mul_([y], 2.0)
        return m.b(y)

    stock, converted = (model.double() for model in pair(Net(code)))
    x = images().double()
    with recomputing(converted):
        y = converted(x)
    (y + stock(x)).sum().backward()
    torch.testing.assert_close(converted.b.weight.grad, stock.b.weight.grad)


def test_the_models_caller_gets_plain_tensors():
    def code(m, x):
        y = F.gelu(m.bn(m.a(x)))
        return {"features": [y], "out": m.b(y)}

    assert type(pair(Net(code))[1](images())["features"][0]) is torch.Tensor


def test_under_autocast_the_rebuilt_tensors_have_the_forwards_bits():
    def code(m, x):
        y = m.relu(m.bn2(m.c(F.silu(m.bn(x * 1)))) + m.d(x).relu())
        return m.b(y)

    stock = Net(code)
    nn.init.zeros_(stock.bn2.weight)
    converted, x = convert(copy.deepcopy(stock)), images(side=SIDE).float()
    for model in (stock, converted):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        y.float().square().sum().backward()
    torch.testing.assert_close(converted.bn2.weight.grad, stock.bn2.weight.grad, rtol=2e-2, atol=0)
    assert gradient_error(stock, converted) < 1e-2
