"""What a checkpoint records of its run's circumstances, and what a resume makes of changes."""

from collections.abc import Callable
from typing import Any

import torch

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.optimiser import Schedule
from leanseg.errors import UserError

Setting = dict[str, Any]  # part of the checkpoint's format


def setting_of(cfg: Config, data_set: DataSet, device: torch.device, ranks: int) -> Setting:
    return {
        "classes": list(data_set.classes),
        "mean": [float(value) for value in data_set.mean],
        "std": [float(value) for value in data_set.std],
        "images": len(data_set.train),
        "images_per_step": cfg.data.batch * cfg.train.accumulate * ranks,
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "lr": cfg.optim.lr,
        "schedule": [cfg.train.steps, cfg.optim.warmup_steps, cfg.optim.power],
        # What a step's memory and time depend on, of the things that a resume may change.
        "costs": [
            *(cfg.bn.name, cfg.memory.recompute, cfg.memory.lean, cfg.loss.fused, cfg.data.batch),
            *(cfg.train.precision, cfg.train.compile, device.type, ranks),
        ],
    }


def check_changes(old: Setting, new: Setting, done: int, say: Callable[[str], None]) -> None:
    """Refuses or reports what has changed since the checkpoint, in the config or around it."""
    if old["classes"] != new["classes"]:
        raise UserError(
            "The data's classes are no longer those that this run was trained on. Restore the "
            "data, or start a new run from this one's weights with init=."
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
        was, now = (s["lr"] * Schedule(*s["schedule"]).scale(done) for s in (old, new))
        say(f"The learning rate at step {done + 1} changes from {was:.3g} to {now:.3g}.")
