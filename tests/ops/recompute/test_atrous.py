"""The dilated convolution against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

from leanseg.ops.recompute.atrous import atrous_conv


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("size", [(1, 1), (6, 7), (7, 6), (5, 20), (14, 13)])
def test_output_and_gradients(size, layout):
    inputs = [
        torch.randn(shape, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
        for shape in ((2, 3, *size), (4, 3, 3, 3))
    ]
    found, expected = atrous_conv(*inputs, 6), F.conv2d(*inputs, None, 1, 6, 6)
    assert torch.equal(found, expected)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, dy), torch.autograd.grad(expected, inputs, dy)
    )


def test_second_derivatives():
    x = torch.randn(1, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, w: atrous_conv(x, w, 2), (x, weight))
