"""Times the Python and dispatch overhead of the layer and the loss on the Triton back end.

    python -m scripts.benchmarks host [--device cpu] [--step resnet50]

The tensors are tiny, so the time is Python's and the dispatcher's. On a GPU the launches are real.
On a CPU they are stubbed out: all else runs as it would, with CPU tensors, against stock's CPU
operators. Rivals take turns, and each one's median counts.

`--step` times a whole DeepLabV3 in bfloat16 at each level instead, with convolutions and the casts
of their weights stubbed out too.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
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
from scripts.benchmarks.layer import Stock, layer_timer
from scripts.benchmarks.loss import stock_cross_entropy
from scripts.benchmarks.shared.arguments import add_json, make_parser
from scripts.benchmarks.shared.devices import add_device, wait_for
from scripts.benchmarks.shared.output import print_header, print_row, write_json
from scripts.benchmarks.shared.timing import Stopwatch, Timer, take_turns
from scripts.gpu.idle_driver import IdleDriver

SHAPE = (2, 8, 5, 5)
CALLS = 50  # in one turn


def stub_launches(stack: ExitStack) -> None:
    """Lets the Triton back end run on CPU tensors. Its driver stays idle until the process ends."""
    triton.runtime.driver.set_active(IdleDriver([GPUTarget("cuda", 90, 32)], current=-1))
    stack.enter_context(mock.patch.dict("os.environ", LEANSEG_BACKEND="triton"))
    # The self-check and the assertion on labels would read what no kernel has written.
    stack.enter_context(mock.patch.object(backends, "_start", lambda *_: None))
    stack.enter_context(mock.patch.object(loss, "_refuse_bad_labels", loss._refuse_on_device))
    true = torch.tensor(True)
    passing = mock.patch.object(loss, "assert_async", lambda _, rule: assert_async(true, rule))
    stack.enter_context(passing)


def stub_convolutions(stack: ExitStack) -> None:
    """Makes convolutions and large casts on the CPU return blank tensors, until `stack` closes."""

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
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for name, stub in {"convolution": convolve, "convolution_backward": backward}.items():
        library.impl(name, stub, "CPU")
    library.impl("_to_copy", cast, "CPU")


def step_timer(backbone: str, recompute: str) -> Timer:
    spec = ModelSpec(backbone=backbone, classes=19, output_stride=8)
    model, images = build_model(spec, recompute=recompute), torch.zeros(2, 3, 40, 40)
    weights = list(model.parameters())

    def timed() -> float:
        with Stopwatch() as watch:
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(images).main
            torch.autograd.grad(logits, weights, torch.empty_like(logits))
        return watch.seconds

    return timed


def tiny_layer_timer(layer: torch.nn.Module, device: torch.device, with_residual: bool) -> Timer:
    x, dy, shortcut = (
        torch.randn(SHAPE, device=device).contiguous(memory_format=torch.channels_last)
        for _ in range(3)
    )
    residual = shortcut.requires_grad_() if with_residual else None
    # This clock does not wait for the GPU, so only the host's time counts.
    return layer_timer(layer.to(device), x.requires_grad_(), dy, residual, time.perf_counter)


def loss_timer(function: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> Timer:
    logits = torch.randn(2, 19, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    logits.requires_grad_()
    target = torch.randint(19, (2, 4, 4), device=device)

    def timed() -> float:
        with Stopwatch() as watch:
            torch.autograd.grad(function(logits, target), logits)
        return watch.seconds

    return timed


def compare(timers: dict[str, Timer], device: torch.device, turns: int) -> dict[str, float]:
    """Returns the median seconds of each timer's calls."""

    def turn(timer: Timer) -> list[float]:
        wait_for(device)  # or a full queue would make the host wait
        return [timer() for _ in range(CALLS)]

    times = take_turns({name: partial(turn, timer) for name, timer in timers.items()}, turns)
    return {name: statistics.median(chain(*values)) for name, values in times.items()}


def measure(device: torch.device, turns: int) -> dict[str, dict[str, float]]:
    def layers(with_residual: bool) -> dict[str, Timer]:
        return {
            "ours": tiny_layer_timer(
                InPlaceABN(SHAPE[1], activation="relu"), device, with_residual
            ),
            "stock": tiny_layer_timer(Stock(SHAPE[1]), device, with_residual),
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


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    add_device(parser)
    parser.add_argument("--turns", type=int, default=60, help=f"of {CALLS} calls, for each rival")
    add_json(parser)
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
            stub_convolutions(stack)
            levels = compare(timers, device, max(1, options.turns // 10))
            for level, seconds in levels.items():
                print(f"memory.recompute={level}: {seconds * 1e3:.1f} ms")
            write_json(options.json, levels)
            return
        results = measure(device, options.turns)
    launches = "stubbed out" if device.type == "cpu" else f"on {torch.cuda.get_device_name(device)}"
    print(f"Triton {triton.__version__}, launches {launches}\n")
    print_header("", "ours, µs", "stock, µs", "ratio")
    for name, times in results.items():
        ours, stock = times["ours"], times["stock"]
        print_row(name, f"{ours * 1e6:.0f}", f"{stock * 1e6:.0f}", f"{ours / stock:.2f}")
    write_json(options.json, results)
