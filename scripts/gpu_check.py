"""Checks leanseg on a CUDA GPU in under 8 minutes, and writes one file of results.

    python scripts/gpu_check.py --camvid DIR [--out gpu-check.json] [--parts tests layer ...]

tests   the tests of the layer and the loss, on the device
layer   forward and backward against cuDNN, torch.compile and plain copies; the host's time
steps   peak memory and step time of DeepLabV3 ResNet-50 and 101 at 8×768×768
train   on CamVid: a run beside its twin, a run with recomputation, a resume, predict and fit

These run only if --parts names them, and take up to half an hour more:

others  convert, recomputing, timm's and smp's networks, float16, NCCL and a map, against stock
rivals  each level against torch.compile and its memory budgets, at 8×768×768 and 8×256×256

The first two need only torch, Triton and pytest, and `others` needs the smp extra. The card must
not be in exclusive mode. The exit status is 1 if any part fails.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from leanseg.ops.abn.backends import backend_name  # noqa: E402
from scripts.gpu.processes import Result, run_together, worst  # noqa: E402

# Seconds for each part, 465 in all. What one leaves over goes to the next.
LIMITS = {"tests": 125, "layer": 70, "steps": 80, "train": 190}
LONGER = {"others": 300, "rivals": 1500}
TESTS = [
    *(f"tests/ops/abn/test_triton_{name}.py" for name in ("self_check", "kernels")),
    *(f"tests/ops/abn/test_{name}.py" for name in ("layer", "reports", "autograd", "saving")),
    *(f"tests/ops/loss/test_{name}.py" for name in ("loss_backends", "focal")),
]
TRAINER_TESTS = ["tests/engine/training", "tests/engine/memory"]


class Sizes(NamedTuple):
    """What the parts run: full sizes on a GPU, or tiny ones with --rehearse."""

    device: str
    selection: str  # of the tests, for pytest's -k
    workers: int  # the tests' time goes into compiling, which several cores can share
    layer_runs: dict[str, str]  # flags of the layer benchmark
    step_runs: dict[str, str]  # flags of the step benchmark
    host_runs: dict[str, str]  # flags of the host benchmark
    rival_runs: dict[str, str]  # of the step benchmark again


def real_sizes() -> Sizes:
    shapes = "8x64x512x512 8x256x192x192 8x1024x97x97 16x2048x33x33 2x512x17x17 8x256x1x1"
    half = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    batch = 8 if torch.cuda.get_device_properties(0).total_memory > 30 * 2**30 else 2
    step = f"--stride 8 --precision {half} --batch {batch} --crop 768 --repeats 5"
    step += " --arms stock twin inplace"
    arms = "stock compiled compiled_0.5 compiled_0.2 inplace inplace_compiled light max"
    return Sizes(
        "cuda",
        "triton or gpu",
        min(os.cpu_count() or 1, 16),
        {
            "cudnn": f"--shapes {shapes} --rivals stock floor --seconds 0.2",
            "compiled": f"--shapes 8x256x192x192 --dtypes {half} --layouts nhwc --rivals compiled",
        },
        {name: f"--backbone {name} {step}" for name in ("resnet50", "resnet101")},
        {"host": "--turns 20"},
        {
            f"{name}_{crop}": f"--backbone {name} {step} --crop {crop} --arms {arms}"
            for name in ("resnet50", "resnet101")
            for crop in (768, 256)
        },
    )


REHEARSAL = Sizes(
    "cpu",
    "triton and (three_launches or no_statistics_pass)",
    2,
    {"cudnn": "--shapes 2x8x3x3 --dtypes bf16 --layouts nhwc --residual yes --rivals stock floor"},
    {"resnet18": "--backbone resnet18 --batch 2 --crop 32 --repeats 1 --arms stock inplace"},
    {},
    {"resnet18": "--backbone resnet18 --batch 2 --crop 32 --repeats 1 --arms compiled_0.5 max"},
)


def run_tests(sizes: Sizes, deadline: float, folder: Path) -> Result:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else is installed has no say
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # The trainer's tests need all of leanseg's dependencies.
    files = TESTS + (TRAINER_TESTS if sizes.device == "cuda" and find_spec("hydra") else [])
    [listing] = run_together([[*pytest, "--collect-only", "-k", sizes.selection, *files]], deadline)
    if listing["status"] != "passed":
        print(listing["output"])
        return listing
    names = [line for line in listing["output"].splitlines() if line.startswith("tests/")]
    names = [name for name in names if "::" in name]
    workers = min(sizes.workers, len(names))
    reports = [folder / f"tests-{worker}.xml" for worker in range(workers)]
    shards = run_together(
        [[*pytest, f"--junitxml={path}", *names[n::workers]] for n, path in enumerate(reports)],
        deadline,
    )
    counts = {"collected": len(names), "passed": 0, "failed": 0, "skipped": 0}
    for report in filter(Path.exists, reports):
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            outcome = "skipped" if "skipped" in tags else "passed"
            counts["failed" if tags & {"failure", "error"} else outcome] += 1
    output = "\n".join(shard["output"] for shard in shards if shard["status"] != "passed")
    print(output + ", ".join(f"{count} {name}" for name, count in counts.items()))
    return {"status": worst(shards), **counts, "output": output}


def run_benchmarks(
    modules: dict[str, dict[str, str]], device: str, deadline: float, folder: Path
) -> Result:
    results = {}
    for module, name, flags in ((m, *run) for m, runs in modules.items() for run in runs.items()):
        path = folder / f"{name}.json"
        command = ["-m", "scripts.benchmarks", module, *flags.split(), "--device", device]
        [result] = run_together([[*command, "--json", str(path)]], deadline)
        print(result["output"])
        measured = json.loads(path.read_text()) if path.exists() else None
        results[name] = {"command": " ".join(["python", *command]), **result, "measured": measured}
    return {"status": worst(list(results.values())), "runs": results}


def run_part(
    name: str, sizes: Sizes, options: argparse.Namespace, deadline: float, folder: Path
) -> Result:
    if name == "tests":
        return run_tests(sizes, deadline, folder)
    if name == "layer":
        modules = {"host": sizes.host_runs, "layer": sizes.layer_runs}
        return run_benchmarks(modules, sizes.device, deadline, folder)
    if name in ("steps", *LONGER):
        with mock.patch.dict(os.environ):
            if options.rehearse:  # these networks are too slow to interpret
                del os.environ["LEANSEG_BACKEND"]
            if name == "others":
                [result] = run_together([["-m", "scripts.gpu.others", sizes.device]], deadline)
                print(result["output"])
                return result
            runs = sizes.step_runs if name == "steps" else sizes.rival_runs
            return run_benchmarks({"step": runs}, sizes.device, deadline, folder)
    from scripts.gpu.training import check_training  # it needs all of leanseg's dependencies

    return check_training(options.camvid.resolve(), options.set, options.rehearse, deadline, folder)


def describe_machine(device: str) -> Result:
    """Lists the versions, the device and the back end, whose self-check runs as it is chosen."""
    try:
        triton = version("triton")
    except PackageNotFoundError:
        triton = None
    about: Result = {"python": platform.python_version(), "torch": torch.__version__}
    about |= {"triton": triton, "device": "cpu", "backend": backend_name(device)}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties()
        about |= {"device": gpu.name, "architecture": f"sm_{gpu.major}{gpu.minor}"}
        about |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return about


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--parts", nargs="+", choices=LIMITS | LONGER)
    parser.add_argument("--camvid", type=Path, help="CamVid's folder, for the train part")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the train part's runs"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args(arguments)
    if options.parts is None:
        options.parts = [name for name in LIMITS if name != "train" or options.camvid]
    if "train" in options.parts and not (options.camvid and (options.camvid / "val").is_dir()):
        parser.error("the train part needs --camvid DIR, the folder with train/ and val/")
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", LEANSEG_BACKEND="triton")
    elif not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU. To try the script without one, pass --rehearse")
    elif os.environ.get("TRITON_INTERPRET", "0") != "0":
        parser.error("TRITON_INTERPRET is set, so no kernel would run on the GPU: unset it")

    deadline = time.monotonic()
    sizes = REHEARSAL if options.rehearse else real_sizes()
    machine = describe_machine(sizes.device)
    parts: dict[str, Any] = {
        "self-check": {"status": "passed" if machine["backend"] == "triton" else "failed"}
    }
    results = {"rehearsal": options.rehearse, "machine": machine, "parts": parts}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        deadline += (LIMITS | LONGER)[name] * options.patience
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                result = run_part(name, sizes, options, deadline, Path(folder))
            except Exception:  # the other parts still run
                result = {"status": "failed", "output": traceback.format_exc()}
                print(result["output"])
        parts[name] = {**result, "seconds": round(time.monotonic() - start, 1)}
        options.out.write_text(json.dumps(results, indent=1) + "\n")  # so far, in case of Ctrl-C
    print("; ".join(f"{name}: {part['status']}" for name, part in parts.items()))
    if not options.camvid:
        print("To check training too, pass --camvid DIR.")
    print(f"Results: {options.out}")
    return 0 if worst(list(parts.values())) == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
