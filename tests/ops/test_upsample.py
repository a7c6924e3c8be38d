import pytest
import torch
import torch.nn.functional as F

from leanseg.ops import upsample as module


@pytest.mark.parametrize("limit", [3 * 5 * 80, 200, 81])
def test_no_piece_reaches_the_limit_and_the_result_is_the_same(monkeypatch, limit):
    x = torch.randn(3, 5, 4, 3).double().contiguous(memory_format=torch.channels_last)
    expected, real, sizes = (
        F.interpolate(x.requires_grad_(), (8, 10), mode="bilinear"),
        F.interpolate,
        [],
    )

    def interpolate(*arguments, **options):
        result = real(*arguments, **options)
        sizes.append(result.numel())
        return result

    monkeypatch.setattr(module, "TOO_MANY", limit)
    monkeypatch.setattr(F, "interpolate", interpolate)
    result, dy = module.upsample(x, (8, 10)), torch.randn_like(expected)
    assert max(sizes) < limit
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (result, expected)))
