"""Small real runs of `leanseg train`: in this process, and as a user's own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import pytest
import torch

from leanseg.cli import main
from leanseg.engine.records.log import read_records

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="signals a process group")


def write_export(root, train=6, val=3):
    """Three classes in blocks, told by the brightest band, with unequal ignored parts."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            image = rng.integers(0, 256, (5, 6, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            mask = image.argmax(2).astype(np.uint8)
            mask[: 1 + index * 5] = 255
            for kind, pixels in (("images", image), ("masks", mask)):
                (root / split / kind).mkdir(parents=True, exist_ok=True)
                PIL.Image.fromarray(pixels).save(root / split / kind / f"{split}{index}.png")
    return root


def relabel(masks, classes=3):
    """Every labelled pixel gets the next class."""
    for path in masks.iterdir():
        mask = np.array(PIL.Image.open(path))
        PIL.Image.fromarray(np.where(mask < classes, (mask + 1) % classes, mask)).save(path)


def evaluated(run, *overrides):
    """The mIoU of `leanseg evaluate`."""
    assert main(["evaluate", f"weights={run}", "evaluate.worst=0", *overrides]) == 0
    return json.loads((run / "evaluation" / "evaluation.json").read_text())["miou"]


def small(data, out, *more):
    return [
        *("data=custom", f"data.root={data}", "data.crop=32", "data.batch=2", "data.workers=0"),
        *("backbone=resnet18", "model.pretrained=false", "model.head_channels=8", "optim=sgd"),
        *("train.steps=6", "train.precision=fp32", "train.device=cpu", "baseline=none"),
        *(f"out={out}", *more),
    ]


def losses(run):
    return [record["loss"] for record in read_records(run) if "step" in record]


@contextmanager
def started(arguments, *, ranks=1, environment=None):
    """train.py in a process group of its own, with as many threads as this process."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    threads = torch.get_num_threads() if ranks == 1 else 1
    process = psutil.Popen(
        [sys.executable, *launcher, str(ROOT / "train.py"), *arguments],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.stdout.close()
        process.wait()


def ended(process):
    """Its status and output. The pipe closes only when its workers and its twin are gone too."""
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, ended(process)[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_steps(run, count):
    return lambda: (run / "metrics.jsonl").exists() and len(losses(run)) >= count
