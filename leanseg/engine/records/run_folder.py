"""Claiming a run's folder, so that no run overwrites another."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from leanseg.errors import UserError
from leanseg.files import writing

LOCK = ".lock"
FIRST_WEIGHTS = "first_weights.safetensors"
FINDINGS = "best_validation.npz"
REPORT = "report.html"
RUN_FILES = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "model.safetensors",
    FIRST_WEIGHTS,
    "overlays.jpg",
    FINDINGS,
    REPORT,
    "checkpoints",
    "tensorboard",
    "baseline",
    "baseline_step",
    "baseline_earlier",
)


def new_folder(label: str) -> Path:
    """Makes runs/<time>_<label>. Runs that start in the same second get different ones."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}_{number}")
        with writing(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def discard_if_unsaved(run: Path) -> None:
    """Frees a folder that this process claimed as new, unless weights have been saved in it."""
    if (run / "checkpoints").exists() or (run / "model.safetensors").exists():
        return
    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    for name in ("metrics.jsonl", "config.yaml", FIRST_WEIGHTS):
        with suppress(OSError):
            (run / name).unlink()


@contextmanager
def claimed(run: Path, *, resuming: bool) -> Iterator[None]:
    """Holds a lock of the operating system's, which a killed process gives up by itself."""
    lock = FileLock(run / LOCK)
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise UserError(
                f"{run} is in use by a run that is still going. Stop that one first, or choose "
                "another folder with out=."
            ) from None
    try:
        if not resuming and (taken := [name for name in RUN_FILES if (run / name).exists()]):
            raise UserError(
                f"{run} already holds a run ({taken[0]}). Continue it with resume={run}, or "
                "choose another folder with out=."
            )
        yield
    finally:
        lock.release()
        with suppress(OSError):  # a run that was refused before it began leaves nothing behind
            if {path.name for path in run.iterdir()} <= {LOCK}:
                (run / LOCK).unlink(missing_ok=True)
                run.rmdir()
