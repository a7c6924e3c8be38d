"""Names a run's files, and claims its folder so that no run overwrites another."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from leanseg.config.run_file import CONFIG_FILE, is_saved_config
from leanseg.data.run_tables import TABLES, may_hold_tables
from leanseg.errors import UserError
from leanseg.files import writing

LOCK = ".lock"
FIRST_WEIGHTS = "first_weights.safetensors"
FINDINGS = "best_validation.npz"
REPORT = "report.html"
BEFORE_CONFIG = (FIRST_WEIGHTS, TABLES)  # a kill can leave these alone, and then no run has begun
RUN_FILES = (
    CONFIG_FILE,
    *BEFORE_CONFIG,
    "metrics.jsonl",
    "summary.json",
    "model.safetensors",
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


def taken_by(run: Path) -> str | None:
    """Names a file that a new run in this folder would overwrite, if there is one."""
    names = (name for name in RUN_FILES if name not in BEFORE_CONFIG)
    other = None if may_hold_tables(run) else TABLES
    return next((name for name in names if os.path.exists(run / name)), other)


def make_room(run: Path) -> None:
    """Renames any file in the way of a new run's first ones, since it may be the user's own."""
    for path in filter(os.path.lexists, (run / name for name in BEFORE_CONFIG)):
        others = (path.with_stem(f"{path.stem}_old{number}") for number in itertools.count(1))
        aside = next(other for other in others if not os.path.lexists(other))
        with writing(path):
            path.rename(aside)
        print(f"{path} was there before this run, and is now {aside}.")


def discard_if_unsaved(run: Path) -> None:
    """Frees a folder that this process claimed as new, unless weights have been saved in it."""
    is_saved = (run / "checkpoints").exists() or (run / "model.safetensors").exists()
    if is_saved or not (run / CONFIG_FILE).exists():  # without that, nothing here is this run's
        return
    # In this order, a kill at any point leaves a folder to resume, or one to start anew in.
    for name in ("tensorboard", "metrics.jsonl", CONFIG_FILE, *BEFORE_CONFIG):
        shutil.rmtree(run / name, ignore_errors=True)
        with suppress(OSError):
            (run / name).unlink()


@contextmanager
def claimed(run: Path, *, resuming: bool) -> Iterator[None]:
    """Locks the folder for one run.

    A killed process gives the lock up by itself, except on some network disks.
    """
    lock = FileLock(run / LOCK)
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise UserError(
                f"{run} is in use by a run that is still going. Stop that one first, or choose "
                f"another folder with out=. If no such run is left, remove {run / LOCK}."
            ) from None
    try:
        if not resuming and (name := taken_by(run)):
            raise UserError(
                f"{run} already holds a run. Continue it with `leanseg train resume={run}`, or "
                "choose another folder with out=."
                if name == CONFIG_FILE and is_saved_config(run / name)
                else f"{run} already holds {name}, which a run would replace, and no run to "
                "resume. Choose another folder with out=."
            )
        yield
    finally:
        lock.release()
        with suppress(OSError):  # a run that was refused before it began leaves nothing behind
            if {path.name for path in run.iterdir()} <= {LOCK}:
                (run / LOCK).unlink(missing_ok=True)
                run.rmdir()
