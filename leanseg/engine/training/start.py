"""Starts a run: joins its ranks, claims its folder, checks its inputs, and writes its config."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from leanseg.config.data import crop_size
from leanseg.config.given import Given
from leanseg.config.run_folder import FIRST_WEIGHTS, claimed, make_room, new_folder
from leanseg.config.saved import CONFIG_FILE, as_yaml, changed_keys, read_config
from leanseg.config.schema import Config
from leanseg.data.io.windows import histogram
from leanseg.data.source import DataSet
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import remove_summary
from leanseg.engine.records.weights import first_difference, state_on_cpu
from leanseg.engine.training.model import model_spec
from leanseg.engine.training.resume import START_ANEW, say_changes
from leanseg.engine.training.world import RunContext, World, join_world
from leanseg.errors import UserError
from leanseg.files import atomic_file, write_text
from leanseg.models.external.copies import copy_of
from leanseg.processes import python_line
from leanseg.signals import StopRequest
from leanseg.wording import printable


@contextmanager
def claimed_run(cfg: Config) -> Iterator[RunContext]:
    """Locks the run's folder for this block, in which only rank 0 prints."""

    def claim() -> Path:
        root = cfg.data.root and Path(cfg.data.root).resolve()
        if not cfg.out and root and Path("runs").resolve().is_relative_to(root):
            raise UserError(
                f"The run would go into runs/ inside your data, {root}. Name a folder with out=, "
                "or start from outside the data."
            )
        folder = Path(cfg.out) if cfg.out else new_folder(f"{cfg.data.name}_{cfg.bn.name}")
        stack.enter_context(claimed(folder, resuming=bool(cfg.resume)))
        return folder

    world = join_world(pick_device(cfg))
    with ExitStack() as stack:
        if not world.is_first:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        yield RunContext(world.on_rank_zero(claim), world, StopRequest())


def require_same_objects(cfg: Config) -> None:
    """Refuses a resume whose Python objects differ, since a default would take one's place."""
    names = cfg.given.names() if cfg.given else []
    if missing := [name for name in cfg.from_python if name not in names]:
        line = python_line([f"resume={cfg.resume}"] if cfg.resume else [], cfg.from_python)
        raise UserError(
            f"This run was given its {' and '.join(missing)} in Python, and no file can hold "
            f"that. Give the same again: {line}"
        )
    if extra := " or ".join(f"{name}=" for name in names if name not in cfg.from_python):
        fix = f"Leave that out, or {START_ANEW}{cfg.resume}."
        raise UserError(f"This run was started without {extra}. {fix}")


def check_monitor(name: str, data_set: DataSet) -> None:
    """Refuses a train.monitor that is unknown, or a class that no validation mask has."""
    of_class, val = Monitor.among(data_set.classes, name).of_class, data_set.val
    counts = (histogram(val.load_mask(index)) for index in range(len(val)))
    if of_class and not any(count[data_set.classes.index(of_class)] for count in counts):
        raise UserError(
            f"train.monitor={printable(name)}, but no pixel of the validation split has that "
            "class. Put images with it in that split, or monitor another class, miou or dice."
        )


def given_as_at_first(cfg: Config, folder: Path, world: World) -> Given | None:
    """Returns the run's Python objects. On a resume, the network gets its first weights back.

    A module that is made again has other random weights, and the twin has to start as the run did.
    """

    def read() -> dict[str, torch.Tensor]:
        try:
            return safetensors.torch.load((folder / FIRST_WEIGHTS).read_bytes())
        except (OSError, safetensors.SafetensorError):
            print(f"{FIRST_WEIGHTS} cannot be read, so a new twin starts from the weights given.")
            return {}

    given = cfg.given
    if not (cfg.resume and given and given.network is not None):
        return given
    if not (first := world.on_rank_zero(read)):
        return given
    network = copy_of(given.network)
    if fault := first_difference(state_on_cpu(network), first):
        raise UserError(
            f"This {type(network).__name__} is not the run's network: its {fault}. Make it with "
            "the same class and arguments."
        )
    network.load_state_dict(first, strict=False)
    return replace(given, network=network)


def save_config(cfg: Config, data_set: DataSet, folder: Path) -> None:
    """Writes config.yaml and the data's tables. From then on the run can be resumed."""
    if cfg.resume:
        say_changes(changes := changed_keys(read_config(folder / CONFIG_FILE), cfg))
        moves_the_rate = any(key.startswith(("optim.", "train.steps")) for key in changes)
        if cfg.baseline == "train" and moves_the_rate:
            print("The baseline run gets the new learning rate at its own last step.")
        remove_summary(folder)
    else:
        make_room(folder)
        if cfg.given and cfg.given.network is not None:
            with atomic_file(folder / FIRST_WEIGHTS) as file:
                file.write(safetensors.torch.save(state_on_cpu(cfg.given.network)))
    if data_set.tables:
        data_set.tables.write(folder)
    write_text(folder / CONFIG_FILE, as_yaml(cfg))


def describe_run(cfg: Config, data_set: DataSet, folder: Path, world: World) -> None:
    """Prints the run's folder, model, data and plan, and any setting that will have no effect."""
    train, device, (height, width) = cfg.train, pick_device(cfg), crop_size(cfg.data.crop)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    where += f", {world.size} ranks" if world.size > 1 else ""
    name = "from Python" if "train_set" in cfg.from_python else cfg.data.name
    batches = f"{train.accumulate} batches of " if train.accumulate > 1 else ""
    length = f"{train.time} at most, in" if train.time else f"{train.steps:,}"
    print(
        f"Run:     {folder}\n"
        f"Model:   {model_spec(cfg, data_set).title}, bn={cfg.bn.name}, "
        f"back end: {layer_backend(cfg)}\n"
        f"Data:    {name}, {len(data_set.classes)} classes, {len(data_set.train):,} "
        f"training and {len(data_set.val):,} validation images\n"
        f"Plan:    {length} steps of {batches}{cfg.data.batch}×{height}×{width}, "
        f"{cfg.optim.name}, {train.precision}, on {where}"
    )
    if train.compile and (level := cfg.memory.recompute) != "none":
        print(f"Note:    With memory.recompute={level}, the network runs without compiling.")
    # The first validation is always a gain, and the last comes too late to stop anything.
    every = train.validate_every or train.steps
    if train.patience and not train.time and (train.patience + 1) * every >= train.steps:
        fix = "Validate more often with train.validate_every."
        print(f"Note:    train.patience={train.patience} cannot stop so short a run. {fix}")
