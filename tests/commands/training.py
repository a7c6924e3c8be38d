"""Small real runs of `leanseg train`: in this process, and as a user's own."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from leanseg.cli import main
from leanseg.engine.records.log import read_records
from tests.forks import ended as ended
from tests.forks import on_ranks, python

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
        *("model=deeplab", "backbone=resnet18", "model.pretrained=false", "optim=sgd"),
        "model.head_channels=8",
        *("train.steps=6", "train.precision=fp32", "train.device=cpu", "baseline=none"),
        *(f"out={out}", *more),
    ]


def end_twins_with(monkeypatch, status):
    """Each twin's process exits at once. After GPU_IS_BUSY the twin trains in this process, which
    saves the seconds that a new one spends on its imports.
    """
    command = [sys.executable, "-S", "-c", f"raise SystemExit({status})"]
    monkeypatch.setattr("leanseg.reports.baseline.python_command", lambda *_: command)


def losses(run):
    return [record["loss"] for record in read_records(run) if "step" in record]


def started(arguments, *, ranks=1, environment=None, fresh=False):
    """train.py in a process group of its own, with as many threads as this process."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    threads = torch.get_num_threads() if ranks == 1 else 1
    environment = {"OMP_NUM_THREADS": str(threads)} | (environment or {})
    fresh = fresh or ranks > 1  # the launcher as a user starts it
    return python(*launcher, ROOT / "train.py", *arguments, environment=environment, fresh=fresh)


def train_on_two_ranks(arguments):
    """As under torchrun, whose ranks would each import torch anew."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    on_ranks(_train_as_rank, port, arguments)


def _train_as_rank(rank, port, arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.set_num_threads(1)
    sys.exit(main(["train", *arguments]))


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, ended(process)[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_steps(run, count):
    return lambda: (run / "metrics.jsonl").exists() and len(losses(run)) >= count
