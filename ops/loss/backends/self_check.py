"""A comparison of a loss back end with the `torch` one, made at a kernel's first use on a GPU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.ops.loss.backends import torch_backend
from leanseg.ops.loss.backends.interface import Call, Focus, LossBackend, working_dtype
from leanseg.ops.runtime.torch_private import without_dispatch_modes


class Variant(NamedTuple):
    """All that the Triton kernel is compiled for."""

    device: torch.device
    dtype: torch.dtype
    label_dtype: torch.dtype
    classes: int
    focal: bool = False  # checked apart, so that only its users compile it or fall back for it


def self_check(backend: LossBackend, variant: Variant) -> None:
    """Raises if `backend` fails, or disagrees with plain PyTorch on the CPU."""
    with without_dispatch_modes(), torch.autocast("cpu", enabled=False):
        expected = _results(torch_backend.run, variant._replace(device=torch.device("cpu")))
        for name, result in _results(backend, variant).items():
            wanted = expected[name].double()
            error = float((result.cpu() - wanted).abs().max() / wanted.abs().max().clamp(min=1))
            if not error <= 1e-4:
                raise RuntimeError(f"self-check failed: the {name} is off by {error:.2g}")


def _results(backend: LossBackend, variant: Variant) -> dict[str, Tensor]:
    device, dtype, label_dtype, classes, focal = variant
    generator = torch.Generator().manual_seed(0)  # the user's random state must not move

    def random_ints(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator, device="cpu").to(device)

    logits = (random_ints(64, 2, classes, 5, 9) / 8).to(dtype)  # exact in every dtype
    target = random_ints(min(classes + 1, 256), 2, 20, 18).to(label_dtype)  # some labels are bad
    weights = (random_ints(8, classes, 3) / 8).to(working_dtype(logits))
    gradient, dice_gradient = (torch.zeros_like(logits, dtype=weights.dtype) for _ in range(2))
    call = Call("cross_entropy", logits, target, 1, weights)
    if focal:
        call = call._replace(task="focal", focus=Focus(1.5, _clear_odds(logits, target)))
    sums, name = backend(call._replace(gradient=gradient)), "focal loss" if focal else "loss"
    names = name, "sum of weights", "count of bad labels", "weight of the hard pixels"
    results = dict(zip(names, sums, strict=False))
    results |= {f"{name} without a gradient": backend(call)[0], f"{name}'s gradient": gradient}
    if focal:
        return results
    dice_sums, labels = backend(Call("dice_sums", logits, target, 1)), torch.empty_like(target)
    backend(Call("dice_gradient", logits, target, 1, weights[:, :2].contiguous(), dice_gradient))
    backend(Call("argmax", logits, labels))
    # Rounding decides a tie, so what must agree is the chosen class's logit.
    full = F.interpolate(logits.cpu().double(), target.shape[1:], mode="bilinear")
    return results | {
        "Dice sum": dice_sums[:-1],
        "Dice count of bad labels": dice_sums[-1],
        "Dice gradient": dice_gradient,
        "argmax": full.gather(1, labels.cpu().long()[:, None]),
    }


def _clear_odds(logits: Tensor, target: Tensor) -> float:
    """Finds a bound in a wide gap among the middle odds, so that rounding moves no pixel over."""
    full = F.interpolate(logits.cpu().double(), target.shape[1:], mode="bilinear")
    labels = target.cpu().long().clamp(max=full.shape[1] - 1)[:, None]
    odds = full.scatter(1, labels, -torch.inf).logsumexp(1, True) - full.gather(1, labels)
    middle = odds.flatten().sort().values[odds.numel() // 4 : -odds.numel() // 4]
    gap = int(middle.diff().argmax())
    return float(middle[gap : gap + 2].mean())
