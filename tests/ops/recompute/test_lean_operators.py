"""The lean pooling, dropout and dilated convolution against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

from leanseg.ops.recompute.atrous import atrous_conv
from leanseg.ops.recompute.dropout import repeatable_mask
from leanseg.ops.recompute.pooling import lean_global_average, lean_max_pool

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def assert_same_function(ours, theirs, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    got, expected = ours(*inputs), theirs(*inputs)
    assert torch.equal(got, expected)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, dy), torch.autograd.grad(expected, inputs, dy)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(1, 1), (5, 1), (6, 2), (2, 3), (7, 8), (3, 40_001)])
def test_pooling(size, layout):
    x = torch.randn(2, 3, *size).round().contiguous(memory_format=layout)  # with ties
    assert_same_function(lean_max_pool, lambda x: F.max_pool2d(x, 3, 2, 1), x)
    assert_same_function(lean_global_average, lambda x: F.adaptive_avg_pool2d(x, 1), x)


def test_max_pool_keeps_a_byte_for_each_output():
    y = lean_max_pool(torch.randn(2, 3, 9, 9, requires_grad=True))
    assert sum(tensor.nbytes for tensor in y.grad_fn.saved_tensors) == y.numel()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(1, 1), (6, 7), (7, 6), (5, 20), (14, 13)])
def test_atrous_convolution(size, layout):
    x = torch.randn(2, 3, *size, dtype=torch.float64).contiguous(memory_format=layout)
    weight = torch.randn(4, 3, 3, 3, dtype=torch.float64).contiguous(memory_format=layout)
    assert_same_function(
        lambda x, w: atrous_conv(x, w, 6), lambda x, w: F.conv2d(x, w, None, 1, 6, 6), x, weight
    )


def test_second_derivatives():
    x = torch.randn(1, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, w: atrous_conv(x, w, 2), (x, weight))
    assert torch.autograd.gradgradcheck(lean_max_pool, x)
    assert torch.autograd.gradgradcheck(lean_global_average, x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [False, True])
def test_a_mask_is_dropouts_and_comes_again_without_moving_the_generator(channels, layout):
    x = torch.randn(4, 8, 5, 5).contiguous(memory_format=layout)
    torch.manual_seed(1)
    expected, following = (F.dropout2d if channels else F.dropout)(x, 0.3), torch.rand(2)
    torch.manual_seed(1)
    mask, again = repeatable_mask(x, 0.3, channels)
    assert torch.equal(x * mask, expected)
    assert torch.rand(1) == following[0]
    assert torch.equal(again(), mask)
    assert torch.rand(1) == following[1]
