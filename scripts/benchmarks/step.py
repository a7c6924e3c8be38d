"""Measures the time and memory of whole training steps, against stock and other rivals.

    python -m scripts.benchmarks step --backbone resnet50 --batch 4 --crop 512 --json steps.json

Each rival's first step is timed apart, and its second is measured for memory. Then they take turns,
so that a change in the machine's load falls on all of them. A rival's fastest step counts: the
first timed one can still be growing the heap, which would flatter the leaner rivals.
"""

import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.files import write_figure
from leanseg.ops.abn.backends import backend_name
from leanseg.sizes import MIB
from scripts.benchmarks.shared.arguments import add_json, make_parser
from scripts.benchmarks.shared.devices import add_device, device_clock
from scripts.benchmarks.shared.output import print_header, print_row, write_json
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step
from scripts.benchmarks.shared.timing import Stopwatch, take_turns

DEFAULT_ARMS = ("stock", "checkpoint", "twin", "inplace", "light", "max")


def benchmark(
    setting: Setting, arms: Sequence[str], batch: int, crop: int, repeats: int, device: torch.device
) -> dict[str, Any]:
    """Measures each arm, and returns the results with their settings, as --json stores them."""
    images, masks = noise_batch(batch, (crop, crop), setting.classes)
    batches = [(images.to(device), masks.to(device))]
    steps: dict[str, TrainStep] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in arms:
        print(f"{name}: measuring memory", file=sys.stderr)
        results[name] = {"out_of_memory": True}
        with suppress_out_of_memory():
            step = build_step(setting, RIVALS[name], device)
            with Stopwatch(device_clock(device)) as first:
                step(batches, dry_run=True)
            results[name] = measure_step(step, batches, alone=False)._asdict()
            results[name]["first_step_seconds"] = first.seconds
            steps[name] = step
    print(f"timing {repeats} rounds", file=sys.stderr)
    timers = {name: partial(_seconds, step, batches) for name, step in steps.items()}
    for name, times in take_turns(timers, repeats, alternate=True).items():
        results[name] |= {"times": times, "step_seconds": min(times, default=None)}
    return {
        **asdict(setting),
        "batch": batch,
        "crop": crop,
        "device": _device_name(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "backend": backend_name(device),
        "arms": results,
    }


def _seconds(step: TrainStep, batches: list[Batch]) -> float:
    with Stopwatch(device_clock(step.device)) as watch:
        skipped = step(batches).skipped
    if skipped and step.dtype != torch.float16:  # float16 skips to find its loss scale
        raise RuntimeError("a step gave a loss or gradients that are not finite")
    return watch.seconds


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    about = Path("/proc/cpuinfo")
    lines = about.read_text().splitlines() if about.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def print_table(result: dict[str, Any]) -> None:
    """Prints a row for each arm, with ratios to the first arm that ran."""
    title = (
        "{model} {backbone}, {classes} classes, stride {stride}, {precision}, "
        "{batch}×{crop}×{crop}; {device}, {threads} threads, torch {torch}, {backend} back end"
    )
    print(title.format(**result), end="\n\n")
    ran = {name: arm for name, arm in result["arms"].items() if "peak_bytes" in arm}
    base = next(iter(ran), "")
    ratio_title = f"of {base}"
    memory_titles = "peak, MiB", "activations, MiB", ratio_title
    print_header("", *memory_titles, "step, s", ratio_title, "range, s", "first step, s")
    for name, arm in result["arms"].items():
        if name not in ran:
            print_row(name, "out of memory", *[""] * 6)
            continue
        timing = ["", "", ""]
        if times := arm["times"]:
            ratio = arm["step_seconds"] / ran[base]["step_seconds"]
            spread = f"{min(times):.3g} to {max(times):.3g}"
            timing = [f"{arm['step_seconds']:.3g}", f"{ratio:.2f}", spread]
        sizes = [f"{arm[key] / MIB:,.0f}" for key in ("peak_bytes", "activation_bytes")]
        share = arm["activation_bytes"] / ran[base]["activation_bytes"]
        print_row(name, *sizes, f"{share:.2f}", *timing, f"{arm['first_step_seconds']:.1f}")


def draw_chart(result: dict[str, Any], path: Path) -> None:
    """Plots each arm's peak memory against its step time, as a ratio to the first's.

    Activation memory would wrong the compiled arms: their gradients count in it until the end.
    """
    from matplotlib.figure import Figure

    ran = {name: arm for name, arm in result["arms"].items() if arm.get("step_seconds")}
    base, figure = next(iter(ran)), Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, arm in ran.items():
        x, y = arm["peak_bytes"] / MIB, arm["step_seconds"] / ran[base]["step_seconds"]
        axes.plot(x, y, "o", color="C0" if RIVALS[name].norm == "inplace" else "C1")
        axes.annotate(name, (x, y), xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xlabel="peak memory, MiB", ylabel=f"step time, of {base}")
    axes.set(title="leanseg (blue) and PyTorch (orange). Lower left is better.")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    write_figure(figure, path)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(__name__, __doc__)
    Setting.add_flags(parser)
    parser.add_argument("--arms", nargs="+", choices=tuple(RIVALS), default=DEFAULT_ARMS)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=384)
    parser.add_argument("--repeats", type=int, default=3, help="timed steps an arm; 0 for none")
    parser.add_argument("--chart", type=Path, help="also draw memory against time, in this file")
    add_device(parser)
    add_json(parser)
    options = parser.parse_args(arguments)
    torch.backends.cudnn.benchmark = True
    setting, device = Setting.of(vars(options)), options.device
    result = benchmark(setting, options.arms, options.batch, options.crop, options.repeats, device)
    print_table(result)
    write_json(options.json, result)
    if options.chart:
        draw_chart(result, options.chart)
