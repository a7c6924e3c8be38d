"""Compares a training step with stock's, for the smallest member of every timm family.

    python -m scripts.correctness.timm_families [--only resnet convnext ...] [--part 1/2]

Each runs under DeepLabV3+ in float64, with stochastic depth where it has that. Stock is timm's
network with standard norms, PyTorch's loss and nothing dropped. The default and `max` must give its
loss, gradients and running statistics. The exit status is 1 if one differs, or fails unclearly.
"""

import argparse
import copy
import gc
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import timm
import torch
from timm.layers.drop import DropPath
from torch import Tensor, nn

from leanseg.config.schema import LossConfig
from leanseg.engine.training.objective import Objective
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from scripts.benchmarks.shared.rivals import RIVALS

TOLERANCE = 1e-7  # of each tensor's norm, beside a thousandth of the largest tensor's
CLASSES, SIZE = 3, (80, 96)
CANDIDATES = 6  # of a family's names, whose parameters are counted
SMALL_WORDS = "test zepto atto femto pico nano xxs xs tiny small mini lite 050 b0 _t _s".split()  # noqa: SIM905


def smallest_member(family: str) -> tuple[int, str]:
    """Returns the smallest member's size and name, or (0, "") if none gives feature maps."""

    def rank(name: str) -> int:
        return next((i for i, word in enumerate(SMALL_WORDS) if word in name), len(SMALL_WORDS))

    sizes = {}
    for name in sorted(timm.list_models(module=family), key=rank):
        with suppress(Exception), torch.device("meta"):
            network = timm.create_model(name, features_only=True)
            sizes[name] = sum(weight.numel() for weight in network.parameters())
        if len(sizes) == CANDIDATES:
            break
    return min(((size, name) for name, size in sizes.items()), default=(0, ""))


def build(name: str, arm: str) -> Model:
    rival = RIVALS[arm]
    spec = ModelSpec(head="deeplab_plus", backbone=f"timm:{name}", classes=CLASSES, head_channels=8)
    torch.manual_seed(0)
    return build_model(spec, norm=rival.norm, lean=rival.lean, recompute=rival.recompute)


def unsettle(model: nn.Module) -> None:
    """Randomises two in three of the weights near 0, and turns stochastic depth on.

    Fresh scales of 0 or 1e-6 would hide whole branches.
    """
    for number, weight in enumerate(model.parameters()):
        if weight.numel() and weight.abs().max() < 1e-3 and number % 3:
            weight.data.normal_(std=0.3 / weight[0].numel() ** 0.5 if weight.dim() else 0.3)
    for module in model.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.2


def step(model: Model, fused: bool, size: tuple[int, int]) -> dict[str, Tensor]:
    torch.manual_seed(1)
    images = torch.randn(2, 3, *size, dtype=torch.float64)
    masks = torch.randint(CLASSES, (2, *size), dtype=torch.uint8)
    objective = Objective(LossConfig(fused=fused), CLASSES)
    loss = objective(*model(images), masks, objective.labelled_weight(masks), 1)
    loss.backward()
    gradients = {key: w.grad for key, w in model.named_parameters() if w.grad is not None}
    model.zero_grad()
    statistics = {
        k: v.clone() for k, v in model.named_buffers() if "running" in k or "tracked" in k
    }
    return {"loss": loss.detach(), **gradients, **statistics}


def largest_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    if found.keys() != expected.keys():
        return float("inf")
    norms = {key: value.double().norm() for key, value in expected.items()}
    floor = 1e-3 * max(norms.values())
    errors = [(found[k] - v).double().norm() / (norms[k] + floor) for k, v in expected.items()]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def check(name: str) -> tuple[str, str]:
    """Compares one backbone with stock, and returns a verdict and its details."""
    try:
        stock, ours = build(name, "stock"), build(name, "inplace")
        for model in (stock, ours):
            unsettle(model.double())
        with torch.no_grad():  # a norm over two or three values magnifies any rounding
            cells = stock.backbone.eval()(torch.zeros(1, 3, *SIZE).double()).high[0, 0].numel()
        size = SIZE if cells >= 4 else (2 * SIZE[0], 2 * SIZE[1])
        stock.train()
        start = copy.deepcopy(stock.state_dict())
        expected, errors = step(stock, False, size), []
        for recompute in ("none", "max", "max"):  # the second `max` follows the first one's plan
            ours.recompute = recompute
            ours.load_state_dict(start)
            errors.append(largest_error(step(ours, True, size), expected))
    except UserError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}".partition("\n")[0]
    intake, stride = vars(stock.backbone)["intake"], stock.backbone.stride
    details = f"error {max(errors):.0e}, stride {stride}; {intake}".removesuffix("; ")
    return "equal" if max(errors) <= TOLERANCE else "DIFFERENT", details


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", metavar="FAMILY", default=timm.list_modules())
    parser.add_argument("--part", default="1/1", help="such as 2/4, to share the work")
    parser.add_argument("--most", type=int, default=120, help="parameters, in millions")
    options = parser.parse_args(arguments)
    part, parts = map(int, options.part.split("/"))
    verdicts: Counter[str] = Counter()
    for family in sorted(options.only)[part - 1 :: parts]:
        with warnings.catch_warnings(action="ignore"):
            size, name = smallest_member(family)
            verdict, details = "too large" if name else "no feature maps", ""
            if 0 < size <= options.most * 1e6:
                verdict, details = check(name)
        verdicts[verdict] += 1
        print(f"{family:<28}{name:<34}{verdict}  {details}", flush=True)
        gc.collect()
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int(bool(verdicts["FAILED"] or verdicts["DIFFERENT"]))


if __name__ == "__main__":
    sys.exit(main())
