"""Times the layer's forward and backward against stock, torch.compile and plain copies.

    python -m scripts.benchmarks layer [--reuse-memory] [--rivals stock compiled floor torch]

Stock is nn.BatchNorm2d, `+=` and an in-place ReLU. The floor is plain copies that move the bytes
which any such layer must move: 8 passes over the tensor, or 12 with a residual.
Needs only torch (and Triton on a GPU).
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leanseg.ops import InPlaceABN
from leanseg.ops.abn.backends import backend_name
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
from scripts.benchmarks.shared.timing import Clock, Stopwatch, Timer, take_turns

# From DeepLab on ResNet-50: the stem, a first-stage output, the last stage at crops of 513, 769
# and 257, and the pooling branch.
SHAPES = ["4x64x256x256", "4x256x128x128", "4x1024x65x65", "2x512x97x97", "4x2048x33x33"]
SMALL_SHAPES = ["2x512x17x17", "8x256x1x1"]
RIVALS = ["stock", "compiled", "floor", "torch"]


class Stock(nn.Module):
    """Batch norm, an optional residual and ReLU, as a stock ResNet runs them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.activation = nn.BatchNorm2d(channels), nn.ReLU(inplace=True)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        z = self.norm(x)
        if residual is not None:
            z += residual
        y: Tensor = self.activation(z)
        return y


def layer_timer(
    layer: nn.Module, x: Tensor, dy: Tensor, residual: Tensor | None, clock: Clock
) -> Timer:
    """Makes a timer of one forward and backward pass."""
    parameters = list(layer.parameters()) + ([] if residual is None else [residual])

    def timed() -> float:
        h = x.clone()  # a convolution's fresh output; making it is not timed
        inputs: list[Any] = [torch.autograd.graph.get_gradient_edge(h), *parameters]
        with Stopwatch(clock) as watch:
            torch.autograd.grad(layer(h, residual), inputs, dy)
        return watch.seconds

    return timed


def floor_timer(x: Tensor, dy: Tensor, passes: int, clock: Clock) -> Timer:
    """Makes a timer of plain copies. Each is two passes: one reads and one writes."""
    sources, targets = [x.detach(), dy], [x.detach().clone(), dy.clone()]

    def timed() -> float:
        with Stopwatch(clock) as watch:
            for index in range(passes // 2):
                targets[index % 2].copy_(sources[index % 2])
        return watch.seconds

    return timed


def measure(
    x: Tensor, with_residual: bool, rivals: list[str], least_seconds: float
) -> dict[str, float]:
    """Returns the median seconds of ours and of each rival."""
    dy, channels = torch.randn_like(x), x.shape[1]
    residual = torch.randn_like(x).relu_().requires_grad_() if with_residual else None
    clock = device_clock(x.device)

    def timer_of(layer: Any) -> Timer:
        return layer_timer(layer.to(x.device), x.requires_grad_(), dy, residual, clock)

    torch.compiler.reset()
    makers = {
        "ours": lambda: timer_of(InPlaceABN(channels, activation="relu")),
        "stock": lambda: timer_of(Stock(channels)),
        "compiled": lambda: timer_of(torch.compile(Stock(channels), dynamic=False)),
        "floor": lambda: floor_timer(x, dy, 12 if with_residual else 8, clock),
        "torch": lambda: on_torch_backend(timer_of(InPlaceABN(channels, activation="relu"))),
    }
    timers = {name: makers[name]() for name in ["ours", *rivals]}
    for timer in timers.values():
        timer()
    times = take_turns(timers, 5, least_seconds)
    return {name: statistics.median(values) for name, values in times.items()}


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = make_parser(__name__, __doc__)
    add_device(parser)
    parser.add_argument("--shapes", nargs="+", default=SHAPES + SMALL_SHAPES, metavar="NxCxHxW")
    add_tensor_flags(parser, list(DTYPES), list(LAYOUTS))
    parser.add_argument("--residual", nargs="+", default=["no", "yes"], choices=["no", "yes"])
    parser.add_argument("--rivals", nargs="+", default=RIVALS, choices=RIVALS)
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for one case")
    add_json(parser)
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> None:
    options = parse_arguments(arguments)
    if options.reuse_memory:
        reuse_memory()
    device = options.device
    print(f"{backend_name(device)} back end on {device}; each rival's column is ours / rival\n")
    names = "shape", "dtype", "layout", "residual"
    print_header(*names, "ours, ms", *options.rivals)
    results = []
    for case in itertools.product(
        options.shapes, options.dtypes, options.layouts, options.residual
    ):
        shape, dtype, layout, residual = case
        x = torch.randn([int(side) for side in shape.split("x")], device=device)
        x = x.to(DTYPES[dtype], memory_format=LAYOUTS[layout])
        times = measure(x, residual == "yes", options.rivals, options.seconds)
        ratios = [f"{times['ours'] / times[name]:.2f}" for name in options.rivals]
        print_row(*case, f"{times['ours'] * 1e3:.3f}", *ratios)
        results.append(dict(zip(names, case, strict=True)) | {"seconds": times})
    write_json(options.json, results)
