"""Compares the layer, `convert` and `recomputing` with float64 stock PyTorch on random networks.

    python -m scripts.correctness.random_networks --first 0 --count 20000

Each network trains for two passes, since only the second has a plan. Every tensor of both is judged
by itself. A mismatch is put down to the network, as ill-conditioned, only if rounding alone moves
stock's result for those same elements by a comparable amount.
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
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from leanseg.ops import InPlaceABN, convert, recomputing
from scripts.correctness.network_generator import (
    AFTER_CONVERT,
    BEFORE_CONVERT,
    BETWEEN_PASSES,
    ActivatedNorm,
    Case,
    generate,
    make_changes,
    parts,
)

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
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}  # relative
Tensors = dict[tuple[int, str], Tensor]  # by pass and name


@dataclass(frozen=True)
class Setting:
    """How a network runs. With the defaults, that is on stock PyTorch alone."""

    layers: bool = False  # InPlaceABN takes each ActivatedNorm's place
    change: Callable[[nn.Module], object] | None = None
    level: str = "none"

    def __str__(self) -> str:
        return f"{'converted' if self.change else 'not converted'}, recomputing {self.level}"


STOCK = Setting()
SETTINGS = [
    Setting(True),
    *[Setting(True, convert)] * 3,
    *(Setting(True, how, level) for how in (None, convert) for level in ("lean", "light", "max")),
]


@dataclass
class Result:
    verdict: str
    details: str = ""


def compare(case: Case, setting: Setting) -> Result:
    """Whether the setting leaves the case's outputs, gradients and buffers as they are."""
    terms: list[_Terms] = []
    exact = replace(case, dtype=torch.float64, saved_tensor_hooks=False)
    try:
        expected = run(build(exact), exact, terms=terms)
    except RuntimeError as error:  # such as an in-place write to a checkpoint's input
        return Result(INVALID, str(error))
    if not all(value.isfinite().all() for value in expected.values()):
        return Result(INVALID, "stock's result is not finite")
    try:
        actual = run(build(case, setting), case, setting.level)
    except Exception:
        return Result(LOUD, traceback.format_exc(limit=-3))
    shapes = [{(key, x.shape) for key, x in side.items()} for side in (actual, expected)]
    if odd := shapes[0] ^ shapes[1]:
        return Result(SILENT, f"only one side has {sorted(odd)}")

    errors = {key: _gap(actual[key], want) for key, want in expected.items()}
    others, verdict = roundings(case), EQUAL
    while faults := _faults(errors, expected, terms, TOLERANCES[case.dtype]):
        if (other := next(others, None)) is None:
            return Result(SILENT, "\n".join(faults.values()))
        verdict = ILL_CONDITIONED
        # Element by element, so that one noisy channel does not excuse the others.
        errors = {
            key: errors[key].where(_gap(other[key], expected[key]) < COMPARABLE * errors[key], 0)
            for key in faults
        }
    return Result(verdict)


def build(case: Case, setting: Setting = STOCK) -> nn.Module:
    """A copy of the case's network, ready for its first pass."""
    model = copy.deepcopy(case.network)
    for part in parts(model):
        part.precision = case.dtype
        for name, norm in part.named_children():
            if setting.layers and isinstance(norm, ActivatedNorm):
                part.add_module(name, _layer_like(norm))
    make_changes(model.to(case.dtype), BEFORE_CONVERT)
    if setting.change:
        setting.change(model)
    make_changes(model, AFTER_CONVERT)
    return model


def _layer_like(norm: ActivatedNorm) -> nn.Module:
    names = "num_features", "affine", "activation", "activation_param", "inplace"
    layer = InPlaceABN(**{name: getattr(norm, name) for name in names})
    layer.load_state_dict(norm.state_dict())
    return layer.train(norm.training)


def run(
    model: nn.Module, case: Case, level: str = "none", terms: "list[_Terms] | None" = None
) -> Tensors:
    """Returns the results of every pass. A list given as `terms` gains a record of each."""
    found = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for index, images in enumerate(case.images):
            if index:
                make_changes(model, BETWEEN_PASSES)
            if terms is not None:
                terms.append(_Terms(model))
            for name, value in _step(model, case, images, level).items():
                if value is not None:
                    found[index, name] = value.detach().to(torch.float64, copy=True)
            if terms is not None:
                terms[-1].hooks.close()
    return found


def _step(model: nn.Module, case: Case, images: Tensor, level: str) -> dict[str, Tensor | None]:
    """One training step's outputs, what its hooks stored, its gradients and its buffers."""
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    batches = [images, images.flip(1)] if case.two_forwards else [images]
    inputs = [batch.to(case.dtype, memory_format=layout, copy=True) for batch in batches]
    model.zero_grad()
    for part in parts(model):
        part.seen.clear()
    outputs: list[Tensor] = []
    for x in inputs:
        with ExitStack() as stack:
            if case.saved_tensor_hooks:
                stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            if level != "none":
                stack.enter_context(recomputing(model, level))
            outputs += model(x.requires_grad_(case.input_gradient))
    found: dict[str, Tensor | None] = {f"output {i}": y for i, y in enumerate(outputs)}
    seen = [x for part in parts(model) for x in part.seen]  # before a checkpoint adds to them
    found |= {f"output {i} of a hook": x for i, x in enumerate(seen)}
    for retain_graph in [True, False] if case.two_backwards else [False]:
        # Drawn in float32 for every dtype, so that all runs have the same loss.
        loss = torch.stack([(y * torch.randn(y.shape)).sum() for y in outputs]).sum()
        if loss.requires_grad:
            loss.backward(retain_graph=retain_graph)
    found |= {f"input {i}.grad": x.grad for i, x in enumerate(inputs)}
    found |= {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return found | dict(model.named_buffers())


def _faults(
    errors: Tensors, expected: Tensors, terms: "list[_Terms]", tolerance: float
) -> dict[tuple[int, str], str]:
    """Says what is wrong with each tensor whose error is too large."""
    faults = {}
    for key, error in errors.items():
        (index, name), want = key, expected[key]
        label = f"pass {index + 1}: {name}"
        excess = _rms(error) - tolerance * _rms(want)
        if excess > 0 and excess > tolerance * CANCELLATION * terms[index].size(name):
            faults[key] = f"{label} is off by {_rms(error):.2g} of {_rms(want):.2g} (rms)"
        elif name.startswith("output") and (lost := error[want == 0]).any():
            count = lost.count_nonzero()
            faults[key] = f"{label} has up to {lost.max():.2g} for {count} of stock's zeros"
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
        self.x: dict[str, Tensor] = {}
        self.dy: dict[str, Tensor] = {}
        self.hooks = ExitStack()
        for name, layer in self.layers.items():
            if hasattr(layer, "weight"):
                record = partial(self._record, name)
                self.hooks.enter_context(layer.register_forward_hook(record, prepend=True))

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
        parameter = getattr(layer, kind).requires_grad_()  # a later pass may have frozen it
        if "Norm" in type(layer).__name__:  # a normalised input is of size 1 at most
            dy = dy.nan_to_num(0, 0, 0)  # a root's gradient at ReLU's zeros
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
        model = build(case)
        other = replace(case, channels_last=case.channels_last != (index % 2 == 1))
        if index >= 6:
            for parameter in model.parameters():
                parameter.data = nudged(parameter.data, parameter.shape)
            # One factor for all pixels keeps a flat image flat.
            as_one = rng.random() < 0.5
            other.images = [nudged(x, () if as_one else x.shape) for x in case.images]
        for norm in model.modules():
            way = index // 2 if index < 6 else rng.randrange(3)
            if way and isinstance(norm, nn.BatchNorm2d):
                method = "normalise" if isinstance(norm, ActivatedNorm) else "forward"
                vars(norm)[method] = partial(_written_out, norm, way == 2)
        with suppress(RuntimeError):  # in the other layout a copy may be a view, and be written to
            yield run(model, other)


def _written_out(norm: Any, plain_mean: bool, x: Tensor) -> Tensor:
    """Computes batch norm from its formula.

    The mean of a constant channel is exact from `var_mean`, and rounded from `mean`.
    """
    var, mean = norm.running_var, norm.running_mean
    if norm.training:
        nn.BatchNorm2d.forward(norm, x.detach())  # for the running statistics
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        mean = x.mean((0, 2, 3)) if plain_mean else mean
    y: Tensor = (x - mean[:, None, None]) * (var + norm.eps).rsqrt()[:, None, None]
    return y * norm.weight[:, None, None] + norm.bias[:, None, None] if norm.affine else y


def setting_for(seed: int) -> Setting:
    return SETTINGS[seed % len(SETTINGS)]


def describe(seed: int, case: Case, result: Result) -> str:
    return f"seed {seed}: {result.verdict}\n{result.details}\n{setting_for(seed)}\n{case}\n"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--count", type=int, default=1000, metavar="N")
    parser.add_argument("--stock", action="store_true", help="check this script, without leanseg")
    args = parser.parse_args(argv)
    verdicts: Counter[str] = Counter()
    for seed in range(args.first, args.first + args.count):
        result = compare(case := generate(seed), STOCK if args.stock else setting_for(seed))
        verdicts[result.verdict] += 1
        if result.verdict in (LOUD, SILENT):
            print(describe(seed, case, result), flush=True)
    for verdict in VERDICTS:
        print(f"{verdicts[verdict]:7}  {verdict}")
    return int(verdicts[LOUD] + verdicts[SILENT] > 0)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tensors are tiny
    warnings.filterwarnings(
        "ignore", ".*recomputing"
    )  # convert's advice for a network with few norms
    gc.freeze()  # or each collection would walk all that the imports made
    sys.exit(main())
