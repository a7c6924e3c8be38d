"""Starts a run: joins its ranks, claims its folder, and writes its config there."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import torch

from leanseg.config.data import crop_size
from leanseg.config.run_folder import claimed, make_room, new_folder
from leanseg.config.saved import CONFIG_FILE, as_yaml, changed_keys, read_config
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.records.summary import remove_summary
from leanseg.engine.training.given import save_first_weights
from leanseg.engine.training.model import model_spec
from leanseg.engine.training.resume import say_changes
from leanseg.engine.training.world import RunContext, World, join_world
from leanseg.errors import UserError
from leanseg.files import write_text
from leanseg.signals import StopRequest


@contextmanager
def claimed_run(cfg: Config) -> Iterator[RunContext]:
    """Locks the run's folder for this block, in which only rank 0 prints."""
    world = join_world(pick_device(cfg))
    with ExitStack() as stack:
        if not world.is_first:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        yield RunContext(world.on_rank_zero(lambda: _claim(cfg, stack)), world, StopRequest())


def _claim(cfg: Config, stack: ExitStack) -> Path:
    root = cfg.data.root and Path(cfg.data.root).resolve()
    if not cfg.out and root and Path("runs").resolve().is_relative_to(root):
        raise UserError(
            f"The run would go into runs/ inside your data, {root}. Name a folder with out=, or "
            "start from outside the data."
        )
    folder = Path(cfg.out) if cfg.out else new_folder(f"{cfg.data.name}_{cfg.bn.name}")
    stack.enter_context(claimed(folder, resuming=bool(cfg.resume)))
    return folder


def save_config(cfg: Config, data_set: DataSet, folder: Path) -> None:
    """Writes config.yaml and the data's tables. From then on the run can be resumed."""
    if cfg.resume:
        changes = changed_keys(read_config(folder / CONFIG_FILE), cfg)
        say_changes(changes)
        moves_the_rate = any(key.startswith(("optim.", "train.steps")) for key in changes)
        if cfg.baseline == "train" and moves_the_rate:
            print("The baseline run gets the new learning rate at its own last step.")
        remove_summary(folder)
    else:
        make_room(folder)
        save_first_weights(cfg, folder)
    if data_set.tables:
        data_set.tables.write(folder)
    write_text(folder / CONFIG_FILE, as_yaml(cfg))


def describe_run(cfg: Config, data_set: DataSet, folder: Path, world: World) -> str:
    """Returns the lines that a run prints first: its folder, model, data and plan."""
    height, width = crop_size(cfg.data.crop)
    device = pick_device(cfg)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    where += f", {world.size} ranks" if world.size > 1 else ""
    name = "from Python" if "train_set" in cfg.from_python else cfg.data.name
    batches = f"{cfg.train.accumulate} batches of " if cfg.train.accumulate > 1 else ""
    lines = (
        f"Run:     {folder}\n"
        f"Model:   {model_spec(cfg, data_set).title}, bn={cfg.bn.name}, "
        f"back end: {layer_backend(cfg)}\n"
        f"Data:    {name}, {len(data_set.classes)} classes, {len(data_set.train):,} "
        f"training and {len(data_set.val):,} validation images\n"
        f"Plan:    {cfg.train.steps:,} steps of {batches}{cfg.data.batch}×{height}×{width}, "
        f"{cfg.optim.name}, {cfg.train.precision}, on {where}"
    )
    if cfg.train.compile and (level := cfg.memory.recompute) != "none":
        lines += f"\nWith memory.recompute={level}, the network runs without compiling."
    return lines
