"""The host's time for one forward and backward of the layer and of the loss, on the Triton path.

    python -m scripts.benchmark_host [--device cpu] [--step resnet50]

The tensors are tiny, so the time is Python's and the dispatcher's. On a GPU the launches are real.
On a CPU they are stubbed out: all else runs as it would, with CPU tensors, against stock's CPU
operators. Rivals take turns, and each one's median counts.

`--step` times a whole DeepLabV3 in bfloat16 at each level instead, with convolutions and the casts
of their weights stubbed out too.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.ops import InPlaceABN, upsample_cross_entropy
from leanseg.ops.abn import backends
from leanseg.ops.loss import functions as loss
from leanseg.ops.runtime.torch_private import assert_async
from scripts.benchmark_layer import Stock
from scripts.benchmark_loss import stock_cross_entropy
from scripts.idle_driver import IdleDriver

SHAPE = (2, 8, 5, 5)
CALLS = 50  # in one turn
Timer = Callable[[], float]


def stub_launches(stack: ExitStack) -> None:
    triton.runtime.driver.set_active(IdleDriver([GPUTarget("cuda", 90, 32)], current=-1))
    stack.enter_context(mock.patch.dict("os.environ", LEANSEG_BACKEND="triton"))
    # The self-check and the assertion on labels would read what no kernel has written.
    stack.enter_context(mock.patch.object(backends, "_start", lambda *_: None))
    stack.enter_context(mock.patch.object(loss, "_refuse_bad_labels", loss._refuse_on_device))
    true = torch.tensor(True)
    passing = mock.patch.object(loss, "assert_async", lambda _, rule: assert_async(true, rule))
    stack.enter_context(passing)


def stub_convolutions(stack: ExitStack) -> Any:
    """Makes them return blank tensors for as long as the result lives."""

    def convolve(x: Tensor, weight: Tensor, _: object, stride: list[int], *rest: object) -> Tensor:
        size = len(x), len(weight), *((side - 1) // stride[0] + 1 for side in x.shape[2:])
        return torch.empty(size, dtype=x.dtype, memory_format=torch.channels_last)

    def backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        blanks = torch.empty_like(x), torch.empty_like(weight), x.new_empty(len(weight))
        return tuple(one if wanted else None for one, wanted in zip(blanks, rest[-1], strict=True))

    def cast(x: Any, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        if not isinstance(x, Tensor):
            return torch.full((), x, dtype=dtype)
        blank = torch.empty_like(x, dtype=dtype)
        return blank if x.is_floating_point() and x.numel() > 4096 else blank.copy_(x)

    stack.enter_context(warnings.catch_warnings(action="ignore"))  # of overriding a kernel
    stack.enter_context(mock.patch("leanseg.ops.recompute.engine.is_worthwhile", lambda _: False))
    library = torch.library.Library("aten", "IMPL")
    for name, stub in {"convolution": convolve, "convolution_backward": backward}.items():
        library.impl(name, stub, "CPU")
    library.impl("_to_copy", cast, "CPU")
    return library


def step_timer(backbone: str, recompute: str) -> Timer:
    spec = ModelSpec(backbone=backbone, classes=19, output_stride=8)
    model, images = build_model(spec, recompute=recompute), torch.zeros(2, 3, 40, 40)
    weights = list(model.parameters())

    def timed() -> float:
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(images).main
        torch.autograd.grad(logits, weights, torch.empty_like(logits))
        return time.perf_counter() - start

    return timed


def layer_timer(layer: torch.nn.Module, device: torch.device, with_residual: bool) -> Timer:
    x, dy, shortcut = (
        torch.randn(SHAPE, device=device).contiguous(memory_format=torch.channels_last)
        for _ in range(3)
    )
    x.requires_grad_()
    residual = shortcut.requires_grad_() if with_residual else None
    leaves = [*layer.to(device).parameters(), *([shortcut] if with_residual else [])]

    def timed() -> float:
        h = x.clone()  # a convolution's fresh output; making it is not timed
        inputs: list[Any] = [torch.autograd.graph.get_gradient_edge(h), *leaves]
        start = time.perf_counter()
        torch.autograd.grad(layer(h, residual), inputs, dy)
        return time.perf_counter() - start

    return timed


def loss_timer(function: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> Timer:
    logits = torch.randn(2, 19, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    logits.requires_grad_()
    target = torch.randint(19, (2, 4, 4), device=device)

    def timed() -> float:
        start = time.perf_counter()
        torch.autograd.grad(function(logits, target), logits)
        return time.perf_counter() - start

    return timed


def compare(timers: dict[str, Timer], device: torch.device, turns: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(turns):
        for name, timer in timers.items():
            if device.type == "cuda":  # or a full queue would make the host wait
                torch.cuda.synchronize(device)
            times[name] += [timer() for _ in range(CALLS)]
    return {name: statistics.median(values) for name, values in times.items()}


def measure(device: torch.device, turns: int) -> dict[str, dict[str, float]]:
    def layers(with_residual: bool) -> dict[str, Timer]:
        return {
            "ours": layer_timer(InPlaceABN(SHAPE[1], activation="relu"), device, with_residual),
            "stock": layer_timer(Stock(SHAPE[1]), device, with_residual),
        }

    cases = {
        "layer": layers(with_residual=False),
        "layer with a residual": layers(with_residual=True),
        "loss": {
            "ours": loss_timer(upsample_cross_entropy, device),
            "stock": loss_timer(stock_cross_entropy, device),
        },
    }
    return {name: compare(timers, device, turns) for name, timers in cases.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--turns", type=int, default=60, help=f"of {CALLS} calls, for each rival")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--step", metavar="BACKBONE", help="time a whole network, on a CPU")
    options = parser.parse_args(arguments)
    if triton.knobs.runtime.interpret:
        parser.error("TRITON_INTERPRET is set, so there would be no launch to time: unset it")
    device = torch.device("cpu" if options.step else options.device)
    torch.set_num_threads(1)  # waking threads would slow stock's CPU operators
    # As in the trainer, backward stays on this thread.
    with ExitStack() as stack, torch.autograd.set_multithreading_enabled(False):
        if device.type == "cpu":
            stub_launches(stack)
        if options.step:
            timers = {level: step_timer(options.step, level) for level in ("none", "light", "max")}
            stubs = stub_convolutions(stack)
            for level, seconds in compare(timers, device, options.turns // 10).items():
                print(f"memory.recompute={level}: {seconds * 1e3:.1f} ms")
            del stubs
            return
        results = measure(device, options.turns)
    launches = "stubbed out" if device.type == "cpu" else f"on {torch.cuda.get_device_name(device)}"
    print(f"Triton {triton.__version__}, launches {launches}\n")
    print("| | ours, µs | stock, µs | ratio |\n|---|---|---|---|")
    for name, times in results.items():
        ours, stock = times["ours"], times["stock"]
        print(f"| {name} | {ours * 1e6:.0f} | {stock * 1e6:.0f} | {ours / stock:.2f} |")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
