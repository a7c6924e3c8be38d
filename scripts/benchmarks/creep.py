"""Measures whether memory grows over many training steps.

    python -m scripts.benchmarks creep --steps 1000

It reports the allocator's peak in one step, all live tensors after it, and the resident memory
of the process, which also sees what Python and the kernels might leak.
"""

import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil
import torch

from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.memory.measure import StepMemory, tensor_bytes
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.ops.runtime.gradients import is_batched
from leanseg.sizes import MIB
from scripts.benchmarks.shared.arguments import make_parser
from scripts.benchmarks.shared.devices import add_device
from scripts.benchmarks.shared.output import print_header, print_row
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step


class Reading(NamedTuple):
    step: int
    peak: int
    live: int
    resident: int


def live_bytes() -> int:
    """Adds up every tensor that Python knows of, without collecting garbage: cycles must show."""
    with warnings.catch_warnings(action="ignore"):  # deprecated objects complain when looked at
        found = [
            item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)
        ]
    plain = (t for t in found if t.layout == torch.strided and not (t.is_meta or is_batched(t)))
    return tensor_bytes(plain)


def readings(step: TrainStep, batches: list[Batch], steps: int, every: int) -> Iterator[Reading]:
    for number in range(1, steps + 1):
        if number % every:
            step(batches)
            continue
        with StepMemory(step.model, step.optimiser, batches[0]) as memory:
            step(batches)
        yield Reading(number, memory.peak_bytes, live_bytes(), psutil.Process().memory_info().rss)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    Setting.add_flags(parser)
    parser.set_defaults(backbone="resnet18", stride=16)
    parser.add_argument("--arm", choices=tuple(RIVALS), default="max")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=48)
    parser.add_argument("--steps", type=int, default=1000)
    add_device(parser)
    options = parser.parse_args(arguments)
    step = build_step(Setting.of(vars(options)), RIVALS[options.arm], options.device)
    batches = [noise_batch(options.batch, (options.crop, options.crop), options.classes)]
    print_header("step", "peak, MiB", "live tensors, MiB", "resident, MiB")
    for number, *sizes in readings(step, batches, options.steps, max(1, options.steps // 5)):
        print_row(str(number), *(f"{size / MIB:,.2f}" for size in sizes))
