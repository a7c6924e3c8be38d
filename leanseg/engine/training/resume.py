"""Resuming a run: finding its checkpoint, checking what has changed, and saying how to go on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from leanseg.config.saved import CONFIG_FILE, network_overrides
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.records.checkpoints import newest_checkpoint
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import SUMMARY
from leanseg.engine.training.optimiser import LrSchedule
from leanseg.engine.training.world import (
    RunContext,
    World,
    failing_alone,
    is_lost_rank,
    spans_machines,
)
from leanseg.errors import Stopped, UserError
from leanseg.processes import python_line, train_line

Setting = dict[str, Any]  # part of the checkpoint's format


def setting_of(cfg: Config, data_set: DataSet, device: torch.device, ranks: int) -> Setting:
    """Collects what each checkpoint stores for a resume to compare."""
    return {
        "classes": list(data_set.classes),
        "mean": [float(value) for value in data_set.mean],
        "std": [float(value) for value in data_set.std],
        "images": len(data_set.train),
        "images_per_step": cfg.data.batch * cfg.train.accumulate * ranks,
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "lr": cfg.optim.lr,
        "decay": cfg.optim.schedule,  # which a resume cannot change
        "ema": cfg.train.ema,
        "monitor": Monitor.among(data_set.classes, cfg.train.monitor).name,
        "schedule": [cfg.train.steps, cfg.optim.warmup_steps, cfg.optim.power],
        # What a step's memory and time depend on, of the things that a resume may change.
        "costs": [
            *(cfg.bn.name, cfg.memory.recompute, cfg.memory.lean, cfg.loss.fused, cfg.data.batch),
            *(cfg.train.precision, cfg.train.compile, device.type, ranks),
        ],
    }


def require_same_classes(old: Sequence[str], new: Sequence[str]) -> None:
    if old != new:
        raise UserError(
            "The data's classes are no longer those that this run was trained on. Restore the "
            "data, or start a new run from this one's weights with init=."
        )


def check_changes(old: Setting, new: Setting, done: int, say: Callable[[str], None]) -> None:
    """Refuses or reports what has changed since the checkpoint, in the config or around it."""
    require_same_classes(old["classes"], new["classes"])
    for key in ("ema", "monitor"):
        if (saved := old[key]) != new[key]:
            raise UserError(
                f"The run's checkpoint has train.{key}={saved}, which cannot change to {new[key]}. "
                "Set it back, or start a new run from this one's weights with init=."
            )
    if old["images_per_step"] != new["images_per_step"]:
        raise UserError(
            f"This run takes {old['images_per_step']} images a step, on {old['ranks']} rank(s), "
            f"and would now take {new['images_per_step']}. Keep the product of data.batch, "
            "train.accumulate and the number of ranks the same."
        )
    if (steps := new["schedule"][0]) < done:
        raise UserError(
            f"train.steps={steps}, but {done} are done: use train.steps={done} or more."
        )
    inexact = "so the losses will differ from those of a run left alone."
    for key, what in (("images", "training images"), ("ranks", "ranks"), ("threads", "threads")):
        if old[key] != new[key]:
            say(f"The number of {what} changes from {old[key]} to {new[key]}, {inexact}")
    if (old["lr"], old["schedule"]) != (new["lr"], new["schedule"]):
        decay = {"name": new["decay"]}
        was, now = (s["lr"] * LrSchedule(*s["schedule"], **decay).scale(done) for s in (old, new))
        if was != now:
            say(f"The learning rate at step {done + 1} changes from {was:.3g} to {now:.3g}.")


def starting_checkpoint(
    cfg: Config, folder: Path, say: Callable[[str], None]
) -> dict[str, Any] | None:
    """Reads the checkpoint that the run goes on from. None if it starts at step 0."""
    checkpoint = newest_checkpoint(folder, say)
    if cfg.resume and not checkpoint:
        if (folder / SUMMARY).exists():
            raise UserError(
                f"{folder} has finished, and its checkpoints are gone. Restore them, or start "
                f"a new run from its weights with init={folder}."
            )
        say("The run had saved no checkpoint yet, so it starts again from step 0.")
    return checkpoint


def say_changes(changes: dict[str, tuple[Any, Any]]) -> None:
    for key, (old, new) in changes.items():
        print(f"{key} changes from {old} to {new}.")


@contextmanager
def saying_how_to_resume(cfg: Config, context: RunContext) -> Iterator[None]:
    """Adds the command that continues the run to whatever ends this block early."""
    folder, world, _ = context
    try:
        with failing_alone():
            yield
    except UserError as error:
        raise UserError(f"{error}{_how_to_resume(cfg, folder)}") from None
    except Stopped as stop:
        message = f"{stop}{_how_to_resume(cfg, folder)}" if world.is_first else ""
        raise Stopped(message, stop.status) from None
    except KeyboardInterrupt:
        raise Stopped(f"Interrupted.{_how_to_resume(cfg, folder)}", 130) from None
    except RuntimeError as error:
        if not (cause := _outside_cause(error, world)):
            raise
        raise Stopped(f"error: {cause}{_how_to_resume(cfg, folder)}", 1) from None


def _outside_cause(error: RuntimeError, world: World) -> str | None:
    """Explains an error that comes of another process's death, which a traceback would not."""
    if world.size > 1 and is_lost_rank(error):
        return f"Rank {world.rank} lost contact with another rank, which has died or frozen."
    if str(error).startswith("DataLoader worker"):
        return (
            "A loader worker died, most likely for lack of memory or of shared memory "
            "(Docker's --shm-size). Lower data.workers."
        )
    if "</torch_" in str(error):  # the name of a worker's batch in shared memory
        return "Shared memory is full. Raise Docker's --shm-size, or lower data.workers."
    return None


def _how_to_resume(cfg: Config, folder: Path) -> str:
    if not (folder / CONFIG_FILE).exists():
        return ""
    shared = f"\nEvery machine must see {folder / CONFIG_FILE}." if spans_machines() else ""
    words = [f"resume={folder}", *([] if "network" in cfg.from_python else network_overrides(cfg))]
    line = python_line(words, cfg.from_python) if cfg.given else train_line(*words)
    return f"\nTo continue: {line}{shared}"
