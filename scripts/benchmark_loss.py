"""Time and peak memory of the fused loss, forward and backward, against stock PyTorch.

    python scripts/benchmark_loss.py [--task dice] [--reuse-memory] [--rivals stock torch compiled]

Stock is `interpolate` and then `cross_entropy`, a Dice loss on its softmax, or `argmax`.
`--task focal` has focal=2 and ohem=0.7, and its stock is what `loss.fused=false` runs.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leanseg.engine.memory.measure import PeakMemory
from leanseg.ops import upsample_argmax, upsample_cross_entropy, upsample_dice
from leanseg.ops.abn.backends import backend_name
from leanseg.ops.loss import stock as stock_losses
from scripts.benchmark_layer import DTYPES, LAYOUTS, reuse_memory, seconds

Loss = Callable[[Tensor, Tensor], Tensor]

CASES = ["4x2x512/4", "4x19x768/8", "4x19x512/4", "2x150x512/8", "2x150x512/4"]


def upsampled(logits: Tensor, target: Tensor) -> Tensor:
    return F.interpolate(logits.float(), target.shape[1:], mode="bilinear", align_corners=False)


def stock_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(upsampled(logits, target), target, ignore_index=255)


def stock_dice(logits: Tensor, target: Tensor) -> Tensor:
    p = upsampled(logits, target).softmax(1) * (target != 255)[:, None]
    t = target[:, None] == torch.arange(p.shape[1], device=p.device).view(-1, 1, 1)
    pixels = (0, 2, 3)
    return 1 - (2 * (p * t).sum(pixels) / (p.sum(pixels) + t.sum(pixels))).mean()


TASKS: dict[str, tuple[Loss, Loss]] = {  # ours, stock
    "cross_entropy": (upsample_cross_entropy, stock_cross_entropy),
    "focal": (
        partial(upsample_cross_entropy, focal=2.0, ohem=0.7),
        lambda x, target: stock_losses.cross_entropy(x, target, None, 255, 0.0, 2.0, 0.7, "mean"),
    ),
    "dice": (upsample_dice, stock_dice),
    "argmax": (
        lambda logits, target: upsample_argmax(logits, target.shape[1:]),
        lambda logits, target: upsampled(logits.detach(), target).argmax(1),
    ),
}


def measure(
    task: str, logits: Tensor, target: Tensor, rivals: list[str], repeats: int
) -> dict[str, dict[str, float]]:
    ours, stock = TASKS[task]
    torch.compiler.reset()
    functions = {"ours": ours, "stock": stock, "torch": ours}
    if "compiled" in rivals:
        functions["compiled"] = torch.compile(stock, dynamic=False)

    def run(name: str) -> float:
        def work() -> None:
            if (result := functions[name](logits, target)).requires_grad:
                torch.autograd.grad(result, logits)

        with mock.patch.dict(os.environ, {"LEANSEG_BACKEND": name} if name == "torch" else {}):
            return seconds(logits.device, work)

    results: dict[str, dict[str, float]] = {}
    for name in ["ours", *rivals]:
        run(name)
        with PeakMemory(logits.device) as memory:
            run(name)
        results[name] = {"bytes": memory.added_bytes}
    rounds = [[run(name) for name in results] for _ in range(repeats)]
    for result, times in zip(results.values(), zip(*rounds, strict=True), strict=True):
        result["seconds"] = statistics.median(times)
    return results


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--task", default="cross_entropy", choices=TASKS)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="BATCHxCLASSESxCROP/STRIDE")
    parser.add_argument("--dtypes", nargs="+", default=["fp32"], choices=DTYPES)
    parser.add_argument("--layouts", nargs="+", default=["nhwc"], choices=LAYOUTS)
    rivals = ["stock", "torch", "compiled"]
    parser.add_argument("--rivals", nargs="*", default=rivals[:2], choices=rivals)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--reuse-memory", action="store_true", help="glibc keeps freed blocks")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(argv)
    if options.reuse_memory:
        reuse_memory()

    device = torch.device(options.device)
    columns = [f"{name}, {unit}" for unit in ("ms", "MiB") for name in ["ours", *options.rivals]]
    print(f"{options.task}: {backend_name(device)} back end on {device}\n")
    print("| case | dtype | layout |", " | ".join(columns), "|")
    print("|---" * (3 + len(columns)) + "|")
    results = []
    for case, dtype, layout in itertools.product(options.cases, options.dtypes, options.layouts):
        batch, classes, crop, stride = map(int, case.replace("/", "x").split("x"))
        side = -(-crop // stride)
        logits = torch.randn(batch, classes, side, side, device=device)
        logits = logits.to(DTYPES[dtype], memory_format=LAYOUTS[layout]).requires_grad_()
        target = torch.randint(classes, (batch, crop, crop), device=device)
        target[:, : crop // 10] = 255
        arms = measure(options.task, logits, target, options.rivals, options.repeats)
        cells = [f"{arm['seconds'] * 1e3:.2f}" for arm in arms.values()]
        cells += [f"{arm['bytes'] / 2**20:.1f}" for arm in arms.values()]
        print("|", " | ".join([case, dtype, layout, *cells]), "|", flush=True)
        results.append(
            {"task": options.task, "case": case, "dtype": dtype, "layout": layout} | arms
        )
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return results


if __name__ == "__main__":
    main()
