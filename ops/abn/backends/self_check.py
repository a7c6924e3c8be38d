"""A quick comparison of a back end with the `torch` one, made at its first use on a device."""

from typing import NamedTuple

import torch
from torch import Tensor

from leanseg.ops.abn.activation import resolve_activation
from leanseg.ops.abn.backends import torch_backend
from leanseg.ops.abn.backends.interface import Backend, Backward, Forward, Norm, Table
from leanseg.ops.abn.layout import Geometry
from leanseg.ops.runtime.torch_private import without_dispatch_modes


class _Case(NamedTuple):
    geometry: Geometry
    dtype: torch.dtype
    activation: str
    reads: str  # what backward is given: x, y, or with a residual both
    tolerance: float  # of the largest error, relative to the largest value


# Few, as each is compiled. All need several programs per channel, and end in a partial tile.
_CASES = (
    _Case(Geometry(75, 256, 1), torch.bfloat16, "relu", "xy", 5e-2),
    _Case(Geometry(75, 256, 1), torch.bfloat16, "relu", "x", 5e-2),
    _Case(Geometry(3, 5, 37 * 37), torch.float32, "leaky_relu", "y", 1e-3),
)


def _forward_and_backward(backend: Backend, case: _Case, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)  # the user's random state must not move
    geometry, channels = case.geometry, case.geometry.channels

    def eighths(*shape: int) -> Tensor:  # exact in every dtype
        return torch.randint(-16, 17, shape, generator=generator, device="cpu").float().div(8)

    x, shortcut, dy = (eighths(*geometry).to(device, case.dtype) for _ in range(3))
    weight, bias = eighths(channels).abs() + 1, eighths(channels) / 4 + 1 / 3
    weight[1::2] *= -1
    if "x" in case.reads:
        weight[1::3] = 0
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    weight, bias, mean, variance = (t.to(device) for t in (weight, bias, mean, variance))
    batches = torch.zeros((), dtype=torch.int64, device=device)
    norm = Norm(weight, bias, mean, variance, batches, 0.1, 1e-5, True)
    residual = shortcut if case.reads == "xy" else None
    activation = resolve_activation(case.activation, 0.01, case.dtype)

    table = backend.channel_table(backend.statistics(x, geometry, activation), norm, activation)
    y, dx, dz = (torch.empty_like(x) for _ in range(3))
    backend.apply(Forward(x, residual, table, geometry, activation), y)
    saved = x if "x" in case.reads else None, y if "y" in case.reads else None
    call = Backward(dy, *saved, table, geometry, activation)
    sums = backend.gradient_sums(call, True)
    backend.input_gradient(call, sums, dx, None if residual is None else dz)
    return {
        "1/σ": table[Table.INVSTD],
        "running mean": mean,
        "running variance": variance,
        "batch count": batches,
        "output": y,
        "dβ": sums[0],
        "dγ": sums[1],
        "dx": dx,
    } | ({} if residual is None else {"residual gradient": dz})


def self_check(backend: Backend, device: torch.device) -> None:
    """Raises if `backend` fails on `device`, or disagrees with plain PyTorch on the CPU."""
    # First use may come under autocast, a tracer's fake tensors, or a selective checkpoint.
    with (
        without_dispatch_modes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        for case in _CASES:
            expected = _forward_and_backward(torch_backend, case, torch.device("cpu"))
            for name, result in _forward_and_backward(backend, case, device).items():
                wanted = expected[name].double()
                error = float((result.cpu().double() - wanted).abs().max() / wanted.abs().max())
                if not error <= case.tolerance:
                    raise RuntimeError(
                        f"self-check failed: the {name} differs from plain PyTorch's by "
                        f"{error:.2g} of its size ({case.dtype}, shape {tuple(case.geometry)})"
                    )
