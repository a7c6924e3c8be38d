"""Compares `convert` with float64 stock PyTorch on seeded random networks.

    python scripts/random_networks.py --first 0 --count 20000

Every tensor is judged by itself. A mismatch is put down to the network, as ill-conditioned, only
if rounding alone moves stock's result for that same tensor by a comparable amount.
"""

import argparse
import copy
import gc
import math
import random
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leanseg.ops.conversion import conversion_report, convert
from scripts.network_generator import Case, generate

EQUAL, ILL_CONDITIONED, LOUD, SILENT = VERDICTS = (
    "equal",
    "ill-conditioned",
    "loud errors",
    "silently different",
)
ROUNDINGS = 48  # of stock, tried before a mismatch counts
COMPARABLE = 0.1  # stock's own error, as a share of the mismatch
CANCELLATION = 0.1  # a sum that cancels is measured against this share of its usual size


class Tolerance(NamedTuple):
    relative: float
    absolute: float  # ReLU's tiny negatives may stay in a gradient, as long as they stay tiny


TOLERANCES = {torch.float32: Tolerance(1e-3, 1e-8), torch.float64: Tolerance(1e-9, 1e-20)}
Tensors = dict[str, Tensor]


@dataclass
class Result:
    verdict: str
    details: str = ""
    converted: tuple[str, ...] = ()  # the norms' names


def compare(case: Case, change: Callable[[nn.Module], nn.Module] = convert) -> Result:
    """Whether `change` leaves the case's outputs, gradients and buffers as they are."""
    stock = copy.deepcopy(case.network).double()
    slack = _watch_sums(stock, TOLERANCES[case.dtype])
    expected = run(stock, replace(case, dtype=torch.float64, saved_tensor_hooks=False))
    try:
        model = change(copy.deepcopy(case.network).to(case.dtype))
        actual = run(model, case)
    except Exception:
        return Result(LOUD, traceback.format_exc(limit=-3))
    converted = tuple(conversion_report(model).converted)
    shapes = [{(name, x.shape) for name, x in side.items()} for side in (actual, expected)]
    if odd := shapes[0] ^ shapes[1]:
        return Result(SILENT, f"only one side has {sorted(odd)}", converted)

    errors, zeros = _mismatches(actual, expected, slack, TOLERANCES[case.dtype])
    if not (errors or zeros):
        return Result(EQUAL, converted=converted)
    for other in roundings(case):
        errors = {
            name: error
            for name, error in errors.items()
            if _distance(other[name], expected[name]) < COMPARABLE * error
        }
        zeros = {name: lost & (other[name] == 0) for name, lost in zeros.items()}
        if not (errors or any(lost.any() for lost in zeros.values())):
            return Result(ILL_CONDITIONED, converted=converted)
    lines = [
        f"{name} is off by {error:.2g}, where stock has {_rms(expected[name]):.2g} (rms)"
        for name, error in errors.items()
    ] + [
        f"{name} has up to {actual[name][lost].abs().max():.2g} for {lost.sum()} of stock's zeros"
        for name, lost in zeros.items()
        if lost.any()
    ]
    return Result(SILENT, "\n".join(lines), converted)


def run(model: nn.Module, case: Case) -> Tensors:
    """One training step's outputs, gradients and buffers."""
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    images = case.images.to(case.dtype, memory_format=layout, copy=True)
    images.requires_grad_(case.input_gradient)
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with hooks if case.saved_tensor_hooks else nullcontext():
            outputs = model(images)
        loss = sum((y * torch.randn(y.shape, dtype=torch.float32)).sum() for y in outputs)
        if loss.requires_grad:
            loss.backward()
    found = {f"output {index}": y for index, y in enumerate(outputs)}
    found |= {f"{name}.grad": p.grad for name, p in [("input", images), *model.named_parameters()]}
    found |= dict(model.named_buffers())
    return {name: value.detach().double() for name, value in found.items() if value is not None}


def _mismatches(
    actual: Tensors, expected: Tensors, slack: dict[str, float], tolerance: Tolerance
) -> tuple[dict[str, float], Tensors]:
    """The errors that are too large, and where outputs are not zero although stock's are."""
    errors, zeros = {}, {}
    for name, want in expected.items():
        error = _distance(actual[name], want)
        if error > tolerance.relative * _rms(want) + slack.get(name, 0) + tolerance.absolute:
            errors[name] = error
        if name.startswith("output") and (lost := (want == 0) & (actual[name] != 0)).any():
            zeros[name] = lost
    return errors, zeros


def _rms(x: Tensor) -> float:
    return float(x.detach().norm()) / math.sqrt(x.numel())


def _distance(a: Tensor, b: Tensor) -> float:
    distance = _rms(a - b)
    return math.inf if math.isnan(distance) else distance


def _watch_sums(stock: nn.Module, tolerance: Tolerance) -> dict[str, float]:
    """Fills in, as stock runs, the error allowed to each sum for the size of its own terms.

    Some sums are 0 in theory, such as the gradient of a bias before a norm, and have no relative
    error to speak of.
    """
    slack: dict[str, float] = {}
    share = CANCELLATION * tolerance.relative

    def forward(name: str, layer: nn.Module, inputs: Any, y: Tensor) -> None:
        size = _rms(inputs[0])
        slack[f"{name}.running_mean"] = share * size
        if y.requires_grad:
            is_norm = "Norm" in type(layer).__name__
            y.register_hook(partial(backward, name, 1.0 if is_norm else size))

    def backward(name: str, size: float, dy: Tensor | None) -> None:
        total = 0.0 if dy is None else _rms(dy) * math.sqrt(dy.numel() / dy.shape[1])
        slack[f"{name}.bias.grad"] = share * total
        slack[f"{name}.weight.grad"] = (share * size + tolerance.absolute) * total

    for name, layer in stock.named_modules():
        if hasattr(layer, "weight"):
            layer.register_forward_hook(partial(forward, name))
    return slack


def roundings(case: Case) -> Iterator[Tensors]:
    """Stock's results in the case's dtype, each rounded another way. Exact zeros stay exact."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def nudged(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        ulps = torch.randint(-3, 4, shape, generator=generator).to(case.dtype)
        return x.to(case.dtype) * (1 + ulps * torch.finfo(case.dtype).eps)

    for index in range(ROUNDINGS):
        model = copy.deepcopy(case.network).to(case.dtype)
        other = replace(case, channels_last=case.channels_last != (index % 2 == 1))
        if index >= 6:
            for parameter in model.parameters():
                parameter.data = nudged(parameter.data, parameter.shape)
            # One factor for all pixels keeps a flat image flat.
            other.images = nudged(case.images, rng.choice([(), case.images.shape]))
        for norm in model.modules():
            way = index // 2 if index < 6 else rng.randrange(3)
            if way and isinstance(norm, nn.BatchNorm2d):
                vars(norm)["forward"] = partial(_written_out, norm, way == 2)
        yield run(model, other)


def _written_out(norm: Any, plain_mean: bool, x: Tensor) -> Tensor:
    """The mean of a constant channel is exact from `var_mean`, and rounded from `mean`."""
    var, mean = norm.running_var, norm.running_mean
    if norm.training:
        nn.BatchNorm2d.forward(norm, x.detach())  # for the running statistics
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        mean = x.mean((0, 2, 3)) if plain_mean else mean
    y: Tensor = (x - mean[:, None, None]) * (var + norm.eps).rsqrt()[:, None, None]
    return y * norm.weight[:, None, None] + norm.bias[:, None, None] if norm.affine else y


def describe(seed: int, case: Case, result: Result) -> str:
    converted = ", ".join(result.converted) or "none"
    return f"seed {seed}: {result.verdict}\n{result.details}\nconverted: {converted}\n{case}\n"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--count", type=int, default=1000, metavar="N")
    args = parser.parse_args(argv)
    verdicts: Counter[str] = Counter()
    converted = norms = 0
    for seed in range(args.first, args.first + args.count):
        result = compare(case := generate(seed))
        verdicts[result.verdict] += 1
        converted += len(result.converted)
        norms += sum(isinstance(module, nn.BatchNorm2d) for module in case.network.modules())
        if result.verdict in (LOUD, SILENT):
            print(describe(seed, case, result), flush=True)
    for verdict in VERDICTS:
        print(f"{verdicts[verdict]:7}  {verdict}")
    print(f"{converted:7}  norms converted, of {norms}")
    return int(verdicts[LOUD] + verdicts[SILENT] > 0)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tensors are tiny
    gc.freeze()  # convert may collect, and would walk all that the imports made
    sys.exit(main())
