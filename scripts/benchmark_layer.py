"""Times the layer's forward and backward against its rivals, interleaved in one process.

    python scripts/benchmark_layer.py [--reuse-memory] [--rivals stock compiled floor torch]

Stock is nn.BatchNorm2d, `+=` and an in-place ReLU. The floor is plain copies that move the bytes
which any such layer must move: 8 passes over the tensor, or 12 with a residual.
Needs only torch (and Triton on a GPU).
"""

import argparse
import ctypes
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leanseg.ops import InPlaceABN
from leanseg.ops.abn.backends import backend_name

# From DeepLab on ResNet-50: the stem, a first-stage output, the last stage at crops of 513, 769
# and 257, and the pooling branch.
SHAPES = ["4x64x256x256", "4x256x128x128", "4x1024x65x65", "2x512x97x97", "4x2048x33x33"]
SMALL_SHAPES = ["2x512x17x17", "8x256x1x1"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
RIVALS = ["stock", "compiled", "floor", "torch"]


class Stock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.activation = nn.BatchNorm2d(channels), nn.ReLU(inplace=True)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        z = self.norm(x)
        if residual is not None:
            z += residual
        y: Tensor = self.activation(z)
        return y


def reuse_memory() -> None:
    """Makes glibc keep freed blocks, so that new tensors cause no page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def layer_timer(
    layer: nn.Module, x: Tensor, dy: Tensor, residual: Tensor | None
) -> Callable[[], float]:
    parameters = list(layer.parameters()) + ([] if residual is None else [residual])

    def timed() -> float:
        h = x.clone()  # a convolution's fresh output; making it is not timed
        inputs: list[Any] = [torch.autograd.graph.get_gradient_edge(h), *parameters]
        return seconds(x.device, lambda: torch.autograd.grad(layer(h, residual), inputs, dy))

    return timed


def floor_timer(x: Tensor, dy: Tensor, passes: int) -> Callable[[], float]:
    sources, targets = [x.detach(), dy], [x.detach().clone(), dy.clone()]

    def copies() -> None:
        for index in range(passes // 2):
            targets[index % 2].copy_(sources[index % 2])

    return lambda: seconds(x.device, copies)


def on_torch_backend(timer: Callable[[], float]) -> Callable[[], float]:
    return mock.patch.dict(os.environ, LEANSEG_BACKEND="torch")(timer)


def measure(
    x: Tensor, with_residual: bool, rivals: list[str], least_seconds: float
) -> dict[str, float]:
    """The median seconds of ours and of each rival."""
    dy, channels = torch.randn_like(x), x.shape[1]
    residual = torch.randn_like(x).relu_().requires_grad_() if with_residual else None

    def timer_of(layer: Any) -> Callable[[], float]:
        return layer_timer(layer.to(x.device), x.requires_grad_(), dy, residual)

    torch.compiler.reset()
    makers = {
        "ours": lambda: timer_of(InPlaceABN(channels, activation="relu")),
        "stock": lambda: timer_of(Stock(channels)),
        "compiled": lambda: timer_of(torch.compile(Stock(channels), dynamic=False)),
        "floor": lambda: floor_timer(x, dy, 12 if with_residual else 8),
        "torch": lambda: on_torch_backend(timer_of(InPlaceABN(channels, activation="relu"))),
    }
    timers = {name: makers[name]() for name in ["ours", *rivals]}
    for timer in timers.values():
        timer()
    times: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + least_seconds
    while len(times["ours"]) < 5 or time.perf_counter() < deadline:
        for name, timer in timers.items():
            times[name].append(timer())
    return {name: statistics.median(values) for name, values in times.items()}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", default=SHAPES + SMALL_SHAPES, metavar="NxCxHxW")
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=DTYPES)
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--residual", nargs="+", default=["no", "yes"], choices=["no", "yes"])
    parser.add_argument("--rivals", nargs="+", default=RIVALS, choices=RIVALS)
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for one case")
    parser.add_argument("--reuse-memory", action="store_true", help="glibc keeps freed blocks")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    options = parse_arguments(argv)
    if options.reuse_memory:
        reuse_memory()
    device = torch.device(options.device)
    print(f"{backend_name(device)} back end on {device}; each rival's column is ours / rival\n")
    print("| shape | dtype | layout | residual | ours, ms |", " | ".join(options.rivals), "|")
    print("|---" * (5 + len(options.rivals)) + "|")
    results = []
    for case in itertools.product(
        options.shapes, options.dtypes, options.layouts, options.residual
    ):
        shape, dtype, layout, residual = case
        x = torch.randn([int(side) for side in shape.split("x")], device=device)
        x = x.to(DTYPES[dtype], memory_format=LAYOUTS[layout])
        times = measure(x, residual == "yes", options.rivals, options.seconds)
        ratios = [f"{times['ours'] / times[name]:.2f}" for name in options.rivals]
        print("|", " | ".join([*case, f"{times['ours'] * 1e3:.3f}", *ratios]), "|", flush=True)
        names = "shape", "dtype", "layout", "residual"
        results.append(dict(zip(names, case, strict=True)) | {"seconds": times})
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return results


if __name__ == "__main__":
    main()
