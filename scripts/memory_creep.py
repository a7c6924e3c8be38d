"""Shows that memory stays flat over many training steps.

    python -m scripts.memory_creep --steps 1000

It reports the allocator's peak in one step, all live tensors after it, and the resident memory
of the process, which also sees what Python and the kernels might leak.
"""

import argparse
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil
import torch

from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.memory.measure import StepMemory, tensor_bytes
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.sizes import MIB
from scripts.step_arms import RIVALS, Setting, build_step, markdown


class Reading(NamedTuple):
    step: int
    peak: int
    live: int
    resident: int


def live_bytes() -> int:
    """Of every tensor that Python knows of. It collects no garbage first: cycles must show."""
    with warnings.catch_warnings(action="ignore"):  # deprecated objects complain when looked at
        found = [
            item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)
        ]
    return tensor_bytes(t for t in found if t.layout == torch.strided and not t.is_meta)


def readings(step: TrainStep, batches: list[Batch], steps: int, every: int) -> Iterator[Reading]:
    for number in range(1, steps + 1):
        if number % every:
            step(batches)
            continue
        with StepMemory(step.model, step.optimiser, batches[0]) as memory:
            step(batches)
        yield Reading(number, memory.peak_bytes, live_bytes(), psutil.Process().memory_info().rss)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    Setting.add_flags(parser)
    parser.set_defaults(backbone="resnet18", stride=16)
    parser.add_argument("--arm", choices=tuple(RIVALS), default="max")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=48)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args(arguments)
    step = build_step(Setting.of(vars(flags)), RIVALS[flags.arm], torch.device(flags.device))
    batches = [noise_batch(flags.batch, (flags.crop, flags.crop), flags.classes)]
    rows = [["step", "peak, MiB", "live tensors, MiB", "resident, MiB"]]
    for number, *sizes in readings(step, batches, flags.steps, max(1, flags.steps // 5)):
        rows.append([str(number), *(f"{size / MIB:,.2f}" for size in sizes)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
