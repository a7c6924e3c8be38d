import pytest
import torch
import torch.nn.functional as F

from leanseg.ops.attention import attention


@pytest.mark.parametrize("shape", [(1, 1, 1, 8), (2, 3, 17, 64), (1, 3, 520, 16)])
def test_bfloat16_is_about_as_close_to_float64_as_stock(shape):
    inputs = torch.randn(3, *shape).bfloat16()
    inputs[1] += 3  # real keys share a large part, which must not cost precision
    dy = torch.randn(shape).bfloat16()

    def results(function, dtype):
        x = inputs.to(dtype, copy=True).requires_grad_()
        y = function(*x)
        return y.double(), *torch.autograd.grad(y, x, dy.to(dtype))[0].double()

    exact = results(F.scaled_dot_product_attention, torch.float64)
    for ours, expected in zip(results(attention, torch.bfloat16), exact, strict=True):
        assert (ours - expected).norm() <= 0.015 * expected.norm() + 1e-9
