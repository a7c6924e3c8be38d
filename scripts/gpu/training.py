"""Runs the GPU check's `train` part: the commands that a user runs, on CamVid."""

import json
import math
import os
import statistics
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import PIL.Image
import torch

from leanseg.engine.records.log import METRICS, read_records
from leanseg.engine.records.summary import SUMMARY
from scripts.gpu.processes import Result, run_together, worst

STEPS, SHORT_STEPS = 1000, 40
MIOU_GAP = 0.02  # the most that the run may differ from its twin
LOSS_GAP = 1e-3  # relative, between two back ends or two levels of recomputation in float32
TINY = (
    *("backbone=resnet18", "model.pretrained=false", "model.head_channels=8", "optim=sgd"),
    *("data.crop=32", "data.batch=3", "data.workers=0", "train.precision=fp32"),
    "model.output_stride=8",  # the interpreter's time in the loss goes by the stride squared
)
TINY_IMAGES, TINY_SIZE = {"train": 6, "val": 1}, (32, 24)


def check_training(
    camvid: Path, overrides: Sequence[str], rehearsal: bool, deadline: float, folder: Path
) -> Result:
    steps, short = (2, 1) if rehearsal else (STEPS, SHORT_STEPS)
    if rehearsal:
        camvid, overrides = _shrunk(camvid, folder / "camvid"), [*TINY, *overrides]
    setting = ["model=deeplab", "bn=inplace", "data=camvid", f"data.root={camvid}", *overrides]
    run, twin, masks = folder / "run", folder / "run" / "baseline", folder / "masks"
    commands: dict[str, Result] = {}

    def execute(backend: str | None = None, **lines: Sequence[str]) -> None:
        environment = os.environ | ({"LEANSEG_BACKEND": backend} if backend else {})
        results = run_together(list(lines.values()), deadline, environment)
        for (name, line), result in zip(lines.items(), results, strict=True):
            commands[name] = {"command": " ".join(["python", *line]), **result}
            print(f"{name}: {result['status']}\n{result['output']}", flush=True)

    def train(out: Path, steps: int, *more: str) -> list[str]:
        once = "train.validate_every=0"
        return ["train.py", *setting, f"train.steps={steps}", once, f"out={out}", *more]

    with _busy_shares([] if rehearsal else [run, twin]) as busy:
        execute(train=train(run, steps, "baseline=train"))
    figures = {"inplace": _figures(run, busy.get(run)), "twin": _figures(twin, busy.get(twin))}
    losses = _losses(run)
    execute(recompute=train(folder / "max", short, "memory.recompute=max", "baseline=none"))
    figures["recompute"] = _figures(folder / "max", None)

    fit = ["memory.budget=400MiB", "fit.prove=false"] if rehearsal else ["memory.budget=8GiB"]
    inputs = f"weights={run}", f"input={camvid / 'val'}"
    execute(  # nothing of these is timed
        resume=["train.py", f"resume={run}", f"train.steps={steps + short}", "baseline=none"],
        predict=["-m", "leanseg", "predict", *inputs, f"out={masks}"],
        fit=["-m", "leanseg", "fit", *setting, *fit],
    )

    ours, theirs = figures["inplace"], figures["twin"]
    labelled = {path.name for path in (camvid / "valannot").glob("*.png")}
    claims = {
        "the layer ran on Triton": ours.get("backend") == "triton",
        "no step was skipped": ours.get("skipped_steps") == 0,
        "the resume added its steps": _losses(run)[:steps] == losses
        and len(_losses(run)) == steps + short,
        "every image has a mask": set() < labelled <= {path.name for path in masks.rglob("*.png")},
        "recomputation gives the first loss": _agree(_losses(folder / "max")[:1], losses[:1]),
    }
    if rehearsal:
        execute("cpu", cpu=train(folder / "cpu", steps, "baseline=none"))
        claims["the losses are the cpu back end's"] = _agree(_losses(folder / "cpu"), losses)
        figures["losses"] = {"triton": losses, "cpu": _losses(folder / "cpu")}
    else:
        gap = abs(ours.get("miou", math.nan) - theirs.get("miou", math.nan))
        claims["mIoU is within 2 points of the twin's"] = gap <= MIOU_GAP
    print(json.dumps(figures | claims, indent=1))
    status = worst([*commands.values(), {"status": "passed" if all(claims.values()) else "failed"}])
    return {"status": status, "figures": figures, "claims": claims, "commands": commands}


def _shrunk(camvid: Path, copy: Path) -> Path:
    """Copies a few of CamVid's images, shrunk enough for Triton's interpreter."""
    for split, count in TINY_IMAGES.items():
        for mask in sorted((camvid / f"{split}annot").glob("*.png"))[:count]:
            for path in (mask, *(camvid / split).glob(f"{mask.stem}.*")):
                (copy / path.parent.name).mkdir(parents=True, exist_ok=True)
                with PIL.Image.open(path) as picture:
                    small = picture.resize(TINY_SIZE, PIL.Image.Resampling.NEAREST)
                small.save(copy / path.parent.name / path.name)
    return copy


def _losses(run: Path) -> list[float | None]:
    records = read_records(run) if (run / METRICS).exists() else []
    return [record["loss"] for record in records if "step" in record]


def _agree(these: list[float | None], those: list[float | None]) -> bool:
    pairs = [(a or math.nan, b or math.nan) for a, b in zip(these, those, strict=False)]
    close = all(math.isclose(a, b, rel_tol=LOSS_GAP) for a, b in pairs)
    return close and len(these) == len(those) > 0


def _figures(run: Path, busy: float | None) -> Result:
    if not (run / SUMMARY).exists():
        return {}
    summary = json.loads((run / SUMMARY).read_bytes())
    keys = ("miou", "peak_bytes", "activation_bytes", "step_seconds", "data_wait_seconds")
    figures = {key: summary[key] for key in (*keys, "skipped_steps", "backend", "precision")}
    rate = summary["batch"] / (summary["step_seconds"] + summary["data_wait_seconds"])
    return figures | {"images_a_second": rate, "busy_share": busy}


@contextmanager
def _busy_shares(runs: list[Path]) -> Iterator[dict[Path, float]]:
    """Measures how busy the GPU is while each run logs steps. The dict is filled on exit."""
    samples: list[tuple[float, list[int]]] = []  # nvidia-smi's figure, and the logs' sizes
    shares: dict[Path, float] = {}
    ended = threading.Event()

    def watch() -> None:
        card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        query = ["nvidia-smi", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        logs = [run / METRICS for run in runs]
        with suppress(OSError, ValueError, subprocess.SubprocessError):  # as on ROCm: no figure
            while not ended.wait(0.5):
                busy = int(subprocess.check_output(query, timeout=10)) / 100
                samples.append((busy, [log.stat().st_size if log.exists() else 0 for log in logs]))

    watcher = threading.Thread(target=watch if runs else None)
    watcher.start()
    try:
        yield shares
    finally:
        ended.set()
        watcher.join()
    for index, run in enumerate(runs):
        sizes = [logged[index] for _, logged in samples]
        steady = [n for n in range(1, len(sizes) - 1) if 0 < sizes[n - 1] < sizes[n] < sizes[n + 1]]
        if steady:
            shares[run] = statistics.fmean(samples[n][0] for n in steady)
