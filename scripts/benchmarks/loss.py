"""Measures the fused loss's time and peak memory against stock PyTorch.

    python -m scripts.benchmarks loss [--task dice] [--reuse-memory] [--rivals stock compiled]

Stock is `interpolate` and then `cross_entropy`, a Dice loss on its softmax, or `argmax`.
`--task focal` has focal=2 and ohem=0.7, and its stock is what `loss.fused=false` runs.
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanseg.engine.memory.measure import PeakMemory
from leanseg.ops import upsample_argmax, upsample_cross_entropy, upsample_dice
from leanseg.ops.abn.backends import backend_name
from leanseg.ops.loss import stock as stock_losses
from scripts.benchmarks.shared.arguments import add_json, make_parser
from scripts.benchmarks.shared.devices import (
    DTYPES,
    LAYOUTS,
    add_device,
    add_tensor_flags,
    device_clock,
    on_torch_backend,
    reuse_memory,
)
from scripts.benchmarks.shared.output import print_header, print_row, write_json
from scripts.benchmarks.shared.timing import Stopwatch, Timer, take_turns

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


def loss_timer(function: Loss, logits: Tensor, target: Tensor) -> Timer:
    """Makes a timer of the forward pass, and of the backward pass if the result has one."""

    def work() -> None:
        if (result := function(logits, target)).requires_grad:
            torch.autograd.grad(result, logits)

    def timed() -> float:
        with Stopwatch(device_clock(logits.device)) as watch:
            work()
        return watch.seconds

    return timed


def measure(
    task: str, logits: Tensor, target: Tensor, rivals: list[str], repeats: int
) -> dict[str, dict[str, float]]:
    """Returns the peak bytes and the median seconds of ours and of each rival."""
    ours, stock = TASKS[task]
    torch.compiler.reset()
    makers = {
        "ours": lambda: loss_timer(ours, logits, target),
        "stock": lambda: loss_timer(stock, logits, target),
        "torch": lambda: on_torch_backend(loss_timer(ours, logits, target)),
        "compiled": lambda: loss_timer(torch.compile(stock, dynamic=False), logits, target),
    }
    timers = {name: makers[name]() for name in ["ours", *rivals]}
    results: dict[str, dict[str, float]] = {}
    for name, timer in timers.items():
        timer()
        with PeakMemory(logits.device) as memory:
            timer()
        results[name] = {"bytes": memory.added_bytes}
    for name, times in take_turns(timers, repeats).items():
        results[name]["seconds"] = statistics.median(times)
    return results


def main(arguments: Sequence[str]) -> list[dict[str, Any]]:
    parser = make_parser(__name__, __doc__)
    add_device(parser)
    parser.add_argument("--task", default="cross_entropy", choices=TASKS)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="BATCHxCLASSESxCROP/STRIDE")
    add_tensor_flags(parser, ["fp32"], ["nhwc"])
    rivals = ["stock", "torch", "compiled"]
    parser.add_argument("--rivals", nargs="*", default=rivals[:2], choices=rivals)
    parser.add_argument("--repeats", type=int, default=5)
    add_json(parser)
    options = parser.parse_args(arguments)
    if options.reuse_memory:
        reuse_memory()

    device = options.device
    columns = [f"{name}, {unit}" for unit in ("ms", "MiB") for name in ["ours", *options.rivals]]
    print(f"{options.task}: {backend_name(device)} back end on {device}\n")
    print_header("case", "dtype", "layout", *columns)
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
        print_row(case, dtype, layout, *cells)
        results.append(
            {"task": options.task, "case": case, "dtype": dtype, "layout": layout} | arms
        )
    write_json(options.json, results)
    return results
