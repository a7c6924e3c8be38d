"""Compares `convert` with float64 stock PyTorch on seeded random networks.

    python scripts/random_networks.py --first 0 --count 20000

Half of them also run under `recomputing`. Every tensor is judged by itself. A mismatch is put down
to the network, as ill-conditioned, only if rounding alone moves stock's result for those same
elements by a comparable amount.
"""

import argparse
import copy
import gc
import math
import random
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leanseg.ops.conversion import conversion_report, convert
from leanseg.ops.recompute.recorder import recomputing
from scripts.network_generator import Case, generate

EQUAL, ILL_CONDITIONED, INVALID, LOUD, SILENT = VERDICTS = (
    "equal",
    "ill-conditioned",
    "refused by stock",
    "loud errors",
    "silently different",
)
ROUNDINGS = 48  # of stock, tried before a mismatch counts
COMPARABLE = 0.1  # stock's own error, as a share of the mismatch
CANCELLATION = 0.1  # a sum that cancels is measured against this share of its usual size


class Tolerance(NamedTuple):
    relative: float
    absolute: float  # ReLU's tiny negatives may stay in a gradient, as long as they stay tiny


TOLERANCES = {torch.float32: Tolerance(1e-3, 1e-6), torch.float64: Tolerance(1e-9, 1e-20)}
Tensors = dict[str, Tensor]


@dataclass
class Result:
    verdict: str
    details: str = ""
    converted: tuple[str, ...] = ()  # the norms' names


def compare(
    case: Case, change: Callable[[nn.Module], nn.Module] = convert, recompute: str = "none"
) -> Result:
    """Whether `change` leaves the case's outputs, gradients and buffers as they are."""
    stock = copy.deepcopy(case.network).double()
    terms = _Terms(stock)
    try:
        expected = run(stock, replace(case, dtype=torch.float64, saved_tensor_hooks=False))
    except RuntimeError as error:  # such as an in-place write to a checkpoint's input
        return Result(INVALID, str(error))
    try:
        model = change(copy.deepcopy(case.network).to(case.dtype))
        if recompute != "none":  # a first pass makes the plan
            state = copy.deepcopy(model.state_dict())
            run(model, case, recompute)
            model.load_state_dict(state)
            model.zero_grad()
        actual = run(model, case, recompute)
    except Exception:
        return Result(LOUD, traceback.format_exc(limit=-3))
    converted = tuple(conversion_report(model).converted)
    shapes = [{(name, x.shape) for name, x in side.items()} for side in (actual, expected)]
    if odd := shapes[0] ^ shapes[1]:
        return Result(SILENT, f"only one side has {sorted(odd)}", converted)

    errors = {name: _gap(actual[name], want) for name, want in expected.items()}
    others, verdict = roundings(case), EQUAL
    while faults := _faults(errors, expected, terms, TOLERANCES[case.dtype]):
        if (other := next(others, None)) is None:
            return Result(SILENT, "\n".join(faults.values()), converted)
        verdict = ILL_CONDITIONED
        # Element by element, so that one noisy channel does not excuse the others.
        errors = {
            name: errors[name].where(
                _gap(other[name], expected[name]) < COMPARABLE * errors[name], 0
            )
            for name in faults
        }
    return Result(verdict, converted=converted)


def run(model: nn.Module, case: Case, recompute: str = "none") -> Tensors:
    """One training step's outputs, gradients and buffers."""
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    images = case.images.to(case.dtype, memory_format=layout, copy=True)
    images.requires_grad_(case.input_gradient)
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with hooks if case.saved_tensor_hooks else nullcontext(), recomputing(model, recompute):
            outputs = model(images)
        # Drawn in float32 for every dtype, so that all runs have the same loss.
        loss = torch.stack([(y * torch.randn(y.shape)).sum() for y in outputs]).sum()
        if loss.requires_grad:
            loss.backward()
    found = {f"output {index}": y for index, y in enumerate(outputs)}
    found |= {f"{name}.grad": p.grad for name, p in [("input", images), *model.named_parameters()]}
    found |= dict(model.named_buffers())
    return {name: value.detach().double() for name, value in found.items() if value is not None}


def _faults(
    errors: Tensors, expected: Tensors, terms: "_Terms", tolerance: Tolerance
) -> dict[str, str]:
    """What is wrong with each tensor whose error is too large."""
    faults = {}
    for name, error in errors.items():
        want = expected[name]
        excess = _rms(error) - tolerance.relative * _rms(want) - tolerance.absolute
        if excess > 0 and excess > tolerance.relative * CANCELLATION * terms.size(name):
            faults[name] = f"{name} is off by {_rms(error):.2g} of {_rms(want):.2g} (rms)"
        elif name.startswith("output") and (lost := error[want == 0]).any():
            count = lost.count_nonzero()
            faults[name] = f"{name} has up to {lost.max():.2g} for {count} of stock's zeros"
    return faults


def _rms(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x)) / math.sqrt(x.numel())


def _gap(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs().nan_to_num(nan=math.inf, posinf=math.inf)


class _Terms:
    """Records, as stock runs, the terms of each layer's sums.

    Some sums are 0 in theory, such as the gradient of a bias before a norm, so their error can be
    relative only to their own terms.
    """

    def __init__(self, stock: nn.Module) -> None:
        self.layers: dict[str, Any] = dict(stock.named_modules())
        self.x: Tensors = {}
        self.dy: Tensors = {}
        for name, layer in self.layers.items():
            if hasattr(layer, "weight"):
                layer.register_forward_hook(partial(self._record, name))

    def _record(self, name: str, _: nn.Module, inputs: Any, y: Tensor) -> None:
        self.x[name] = inputs[0].detach().clone()
        if y.requires_grad:
            y.register_hook(partial(self.dy.__setitem__, name))

    def size(self, tensor: str) -> float:
        """The size that this tensor would have if its terms had random signs."""
        name, _, kind = tensor.removesuffix(".grad").rpartition(".")
        if kind == "running_mean":
            return _rms(self.x[name])
        if not tensor.endswith(".grad") or (dy := self.dy.get(name)) is None:
            return 0.0
        layer = self.layers[name]
        parameter = getattr(layer, kind)
        if "Norm" in type(layer).__name__:  # a normalised input is of size 1 at most
            return _rms(dy) * math.sqrt(dy.numel() / parameter.numel())
        y = layer.forward(-self.x[name].square())  # negative, for PReLU's slope to act
        return _rms(torch.autograd.grad(y, parameter, dy.square())[0].abs().sqrt())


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
        with suppress(RuntimeError):  # in the other layout a copy may be a view, and be written to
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


def recompute_for(seed: int) -> str:
    return ("none", "light", "none", "max")[seed % 4]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--count", type=int, default=1000, metavar="N")
    args = parser.parse_args(argv)
    verdicts: Counter[str] = Counter()
    converted = norms = 0
    for seed in range(args.first, args.first + args.count):
        result = compare(case := generate(seed), recompute=recompute_for(seed))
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
    warnings.filterwarnings("ignore", "leanseg: convert left")
    gc.freeze()  # convert may collect, and would walk all that the imports made
    sys.exit(main())
