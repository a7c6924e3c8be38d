"""Times whole training steps of several rivals, interleaved, and measures their memory.

    python -m scripts.benchmark_step --backbone resnet50 --batch 4 --crop 512 --json steps.json

Each rival's first step is measured for memory and is its warm-up. Then the rivals take turns,
so that a change in the machine's load falls on all of them. A rival's fastest step counts: the
first timed one can still be growing the heap, which would flatter the leaner rivals.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from leanseg.engine.training.step import Batch, TrainStep
from leanseg.ops.abn.backends import backend_name
from leanseg.sizes import MIB
from scripts.step_arms import RIVALS, Setting, build_step, markdown

DEFAULT_ARMS = ("stock", "checkpoint", "twin", "inplace", "light", "max")


def benchmark(
    setting: Setting, arms: Sequence[str], batch: int, crop: int, repeats: int, device: torch.device
) -> dict[str, Any]:
    images, masks = noise_batch(batch, (crop, crop), setting.classes)
    batches = [(images.to(device), masks.to(device))]
    steps: dict[str, TrainStep] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in arms:
        print(f"{name}: measuring memory", file=sys.stderr)
        results[name] = {"out_of_memory": True}
        with suppress_out_of_memory():
            step = build_step(setting, RIVALS[name], device)
            if RIVALS[name].compiled:
                step(batches, rehearsal=True)
            results[name] = {**measure_step(step, batches, alone=False)._asdict(), "times": []}
            steps[name] = step
    for turn in range(repeats):
        print(f"timing: round {turn + 1} of {repeats}", file=sys.stderr)
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            results[name]["times"].append(_seconds(steps[name], batches))
    for name in steps:
        times = results[name]["times"]
        results[name]["step_seconds"] = min(times, default=None)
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
    def now() -> float:
        if step.device.type == "cuda":
            torch.cuda.synchronize(step.device)
        return time.perf_counter()

    start = now()
    skipped = step(batches).skipped
    seconds = now() - start
    if skipped and step.dtype != torch.float16:  # float16 skips to find its loss scale
        raise RuntimeError("a step gave a loss or gradients that are not finite")
    return seconds


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    about = Path("/proc/cpuinfo")
    lines = about.read_text().splitlines() if about.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def table(result: dict[str, Any]) -> str:
    """Ratios are to the first arm that ran."""
    ran = {name: arm for name, arm in result["arms"].items() if "peak_bytes" in arm}
    base = next(iter(ran), "")
    rows = [
        ["", "peak, MiB", "activations, MiB", f"of {base}", "step, s", f"of {base}", "range, s"]
    ]
    for name, arm in result["arms"].items():
        if name not in ran:
            rows.append([name, "out of memory", *[""] * 5])
            continue
        timing = ["", "", ""]
        if times := arm["times"]:
            ratio = arm["step_seconds"] / ran[base]["step_seconds"]
            spread = f"{min(times):.3g} to {max(times):.3g}"
            timing = [f"{arm['step_seconds']:.3g}", f"{ratio:.2f}", spread]
        sizes = [f"{arm[key] / MIB:,.0f}" for key in ("peak_bytes", "activation_bytes")]
        share = arm["activation_bytes"] / ran[base]["activation_bytes"]
        rows.append([name, *sizes, f"{share:.2f}", *timing])
    title = (
        "{model} {backbone}, {classes} classes, stride {stride}, {precision}, "
        "{batch}×{crop}×{crop}; {device}, {threads} threads, torch {torch}, {backend} back end"
    )
    return f"{title.format(**result)}\n\n{markdown(rows)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    Setting.add_flags(parser)
    parser.add_argument("--arms", nargs="+", choices=tuple(RIVALS), default=DEFAULT_ARMS)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--crop", type=int, default=384)
    parser.add_argument("--repeats", type=int, default=3, help="timed steps an arm; 0 for none")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    flags = parser.parse_args(arguments)
    torch.backends.cudnn.benchmark = True
    setting, device = Setting.of(vars(flags)), torch.device(flags.device)
    result = benchmark(setting, flags.arms, flags.batch, flags.crop, flags.repeats, device)
    print(table(result))
    if flags.json:
        flags.json.parent.mkdir(parents=True, exist_ok=True)
        flags.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
