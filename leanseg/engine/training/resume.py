"""Finds the checkpoint that a run resumes from, and checks what has changed since it was saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.records.checkpoints import newest_checkpoint
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import SUMMARY
from leanseg.engine.training.optimiser import lr_scale
from leanseg.errors import UserError

Checkpoint = dict[str, Any]
Setting = dict[str, Any]  # see setting_of
Say = Callable[[str], None]
START_ANEW = "start a new run from this one's weights with init="


def starting_checkpoint(cfg: Config, folder: Path, say: Say) -> Checkpoint | None:
    """Reads the checkpoint that the run goes on from. None if it starts at step 0."""
    checkpoint = newest_checkpoint(folder, say)
    if cfg.resume and not checkpoint:
        if (folder / SUMMARY).exists():
            fix = f"Restore them, or {START_ANEW}{folder}."
            raise UserError(f"{folder} has finished, and its checkpoints are gone. {fix}")
        say("The run had saved no checkpoint yet, so it starts again from step 0.")
    return checkpoint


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
        "ema": cfg.train.ema,
        "monitor": Monitor.among(data_set.classes, cfg.train.monitor).name,
        "schedule": [cfg.train.steps, cfg.optim.warmup_steps, cfg.optim.power],
        # What a step's memory and time depend on, of the things that a resume may change.
        "costs": [
            *(cfg.bn.name, cfg.memory.recompute, cfg.memory.lean, cfg.loss.fused, cfg.data.batch),
            *(cfg.train.precision, cfg.train.compile, device.type, ranks),
        ],
    }


def check_changes(checkpoint: Checkpoint, new: Setting, cfg: Config, say: Say) -> None:
    """Refuses or reports what has changed since the checkpoint, in the config or around it."""
    old, done, steps = checkpoint["setting"], checkpoint["history"]["done"], cfg.train.steps
    require_same_classes(old["classes"], new["classes"])
    for key in ("ema", "monitor"):
        if old[key] != new[key]:
            raise UserError(
                f"The run's checkpoint has train.{key}={old[key]}, which cannot change to "
                f"{new[key]}. Set it back, or {START_ANEW}."
            )
    if old["images_per_step"] != new["images_per_step"]:
        raise UserError(
            f"This run takes {old['images_per_step']} images a step, on {old['ranks']} rank(s), "
            f"and would now take {new['images_per_step']}. Keep the product of data.batch, "
            "train.accumulate and the number of ranks the same."
        )
    if steps < done and not cfg.train.time:  # with it, the steps are yet to be counted
        raise UserError(f"train.steps={steps}, but {done} are done: use {done} or more.")
    inexact = "so the losses will differ from those of a run left alone."
    for key, what in (("images", "training images"), ("ranks", "ranks"), ("threads", "threads")):
        if old[key] != new[key]:
            say(f"The number of {what} changes from {old[key]} to {new[key]}, {inexact}")
    length, warmup, power = old["schedule"]
    was = old["lr"] * lr_scale(replace(cfg.optim, warmup_steps=warmup, power=power), length, done)
    if was != (now := new["lr"] * lr_scale(cfg.optim, steps, done)) and not cfg.train.time:
        say(f"The learning rate at step {done + 1} changes from {was:.3g} to {now:.3g}.")


def require_same_classes(old: Sequence[str], new: Sequence[str]) -> None:
    if old != new:
        fix = f"Restore the data, or {START_ANEW}."
        raise UserError(f"The data's classes are no longer those that this run had. {fix}")


def say_changes(changes: dict[str, tuple[Any, Any]]) -> None:
    for key, (old, new) in changes.items():
        print(f"{key} changes from {old} to {new}.")
