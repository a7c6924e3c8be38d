"""Builds a config on a run's saved one, to resume the run, or to evaluate it."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from leanseg.config.composer import one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import defaults, set_value
from leanseg.config.load import job_tree, load_config
from leanseg.config.members import folder_of, members
from leanseg.config.repeat import repeated_file
from leanseg.config.run_file import CONFIG_FILE as CONFIG_FILE
from leanseg.config.run_file import as_yaml as as_yaml
from leanseg.config.run_file import checked, tree_of
from leanseg.config.run_file import from_values as from_values
from leanseg.config.run_file import read_config as read_config
from leanseg.config.schema import Config
from leanseg.config.words import (
    CONFIG_PATH,
    PRIMARY,
    RUN_DIR,
    SEARCH_PATH,
    SOURCES,
    key_of,
    leaves,
    literal,
    parse_value,
    split_override,
    texts_of,
)
from leanseg.errors import UserError

# Prefixes of the keys that leave the weights' meaning and the order of the samples as they are.
# Not data.classes and its like: they can give labels other ids while the names stay the same.
MAY_CHANGE = (
    "baseline",
    "bn.name",
    "data.batch",  # if the batch of a whole step stays the same
    "data.cache",
    "data.download",
    "data.root",
    "data.skip_bad",
    "data.workers",
    "fit.",
    "loss.fused",
    "memory.",
    "optim.clip",
    "optim.head_multiplier",
    "optim.lr",
    "optim.power",
    "optim.warmup_steps",
    "optim.weight_decay",
    "train.accumulate",
    "train.checkpoint_every",
    "train.compile",
    "train.device",
    "train.epochs",
    "train.patience",
    "train.precision",
    "train.steps",
    "train.time",
    "train.validate_every",
)


@own_hydra()
def evaluation_config(overrides: list[str]) -> Config:
    """Loads the config of `evaluate`. Its data is that of the weights' run, unless one is named.

    Any `data.*` keys go on top.
    """
    cfg = _with_run_data(overrides)
    cfg.evaluate.split = scored_split(overrides, cfg.evaluate.split)
    return cfg


def _with_run_data(overrides: list[str]) -> Config:
    keys = [key_of(item) for item in overrides]
    if "weights" not in keys or {"data", "data.name", "experiment", *PRIMARY} & set(keys):
        return load_config(overrides)
    of_data = [item for item in overrides if key_of(item).startswith("data.")]
    cfg = load_config([item for item in overrides if item not in of_data])
    if cfg.weights is None:
        return cfg
    weights = members(cfg.weights)[0]
    path = folder_of(weights) / CONFIG_FILE
    if not path.is_file():
        if of_data and weights.exists():  # or else loading it names the real fault
            raise UserError(
                f"{weights} is not in a run's folder, so its data is unknown. With {of_data[0]}, "
                "name the data set too, as in data=custom data.root=my_export."
            )
        return cfg
    saved = read_config(path)
    tree = tree_of(asdict(saved))
    for item in of_data:
        if item != "data.val=test":  # the run's own tables say what test is
            set_value(tree, *split_override(item))
    if "train_set" in saved.from_python and not tree.data.root:
        raise UserError(
            f"{weights} was given its data in Python, and no file can hold that. Use "
            "leanseg.evaluate(..., val_set=...), or name a folder as data.root=my_export."
        )
    return replace(cfg, data=checked(tree).data, overrides=overrides)


def scored_split(overrides: Sequence[str], split: str) -> str:
    """Names the split that `evaluate` scores. With data.val=test or its like, that is test."""
    typed = texts_of(overrides)
    is_test = any(names_test(typed.get(key)) for key in ("data.val", "data.val_split"))
    return "test" if split == "val" and is_test else split


def names_test(place: object) -> bool:
    """Whether a value of `data.val` is the test split, by its name, its folder or its list."""
    return bool(re.search(r"(?i)(?<![a-z])test(ing)?\d*([/\\]images)?(\.\w+)?\W*$", str(place)))


def evaluation_folder(weights: str | list[str], split: str) -> Path:
    """Names the default folder of `evaluate`. Other splits' scores never replace those on val."""
    is_list = isinstance(weights, list)  # whose scores must not replace its first model's
    folder = folder_of(Path(weights[0] if isinstance(weights, list) else weights))
    has_val = (folder_of(members(weights)[0]) / CONFIG_FILE).exists()
    is_apart = split != "val" and (split != "all" or has_val)
    return folder / "evaluation" / ("ensemble" * is_list) / (split if is_apart else "")


def config_for(overrides: list[str]) -> Config:
    """Loads the config of `train`: a new one, or with `resume=` the one that the run saved."""
    typed = texts_of(overrides)
    typed.setdefault("out", typed.get(RUN_DIR, ""))
    folder, out = (parse_value(key, typed.get(key) or "null", True) for key in ("resume", "out"))
    if folder is not None:
        if out and Path(out).resolve() != Path(folder).resolve():
            raise UserError(
                f"A resumed run goes on in its own folder: leave out out={out}, or copy {folder} "
                "there and resume the copy."
            )
        others = [item for item in overrides if key_of(item) not in ("resume", "out", RUN_DIR)]
        return replace(_resumed(folder, others), resume=folder, out=folder)
    cfg = load_config(overrides, takes_objects=True)
    if cfg.resume:
        raise UserError(f"Give resume={cfg.resume} on the command line, not in a config file.")
    if not cfg.out and (file := repeated_file(overrides)):
        raise UserError(
            f"A repeat of {file} needs a folder of its own, so that the first run stays as it "
            f"is: add out=NEW. To continue the first run, use resume={file.parent} alone."
        )
    return cfg


@own_hydra()
def _resumed(folder: str, typed: list[str]) -> Config:
    """Applies to a run's saved config those overrides that its first command did not have.

    So repeating the first command changes nothing, not even where it said `auto` and the saved
    config holds the number that was chosen.
    """
    if not (path := Path(folder, CONFIG_FILE)).is_file():
        from leanseg.config.run_folder import taken_by  # which would slow every start

        fresh = "another out=" if taken_by(Path(folder)) else f"out={folder}"
        raise UserError(
            f"resume={folder} is not a run's folder: it has no {CONFIG_FILE}. Give the folder "
            "that `leanseg train` wrote. If the run was stopped before it began, repeat its first "
            f"command, with {fresh}. On several machines, keep the folder on a shared disk, or "
            f"copy its {CONFIG_FILE} to the same path on each."
        )
    saved = read_config(path)
    if saved.model.network and "network" not in saved.from_python:  # an object is never made
        with one_line_errors():
            named: Any = OmegaConf.to_container(job_tree(typed).model, resolve=True)
        if named["network"] != saved.model.network:
            raise UserError(
                f"{folder} trains a network of your own, and no file may name code to run. Name "
                "it again as in the first command: model=custom +model.network._target_=..., with "
                "the same arguments."
            )
    said = _by_key(saved.overrides)
    new = {k: w for k, w in _by_key(typed).items() if w.lstrip("+") != said.get(k, "").lstrip("+")}
    if not new:
        return saved
    if new.keys() & PRIMARY:
        raise UserError("resume= reads the run's own config: leave out --config-path and its name.")
    places = [item for item in typed if key_of(item) == SEARCH_PATH and item not in new.values()]
    tree = job_tree([f"{CONFIG_PATH}={folder}", *places, *new.values()])
    if saved.model.network and tree.model.name == saved.model.name:
        tree.model.network = literal(saved.model.network)
    cfg = checked(tree)
    # A key of the user's own would change nothing now, since the saved values are resolved.
    own = [key for key in map(str, tree) if key in new and key in said and key not in defaults()]
    changes = {key: (texts_of(saved.overrides)[key], tree[key]) for key in own}
    for key, (old, value) in (changed_keys(saved, cfg) | changes).items():
        if not key.startswith(MAY_CHANGE):
            raise UserError(
                f"{key} cannot change from {old} to {value} in a resumed run. Leave it out, or "
                "start a new run from this one's weights with init=."
            )
    kept = [item for item in saved.overrides if not _by_key([item]).keys() & new]
    return replace(cfg, overrides=[*kept, *new.values()])


def is_run_of(folder: Path, overrides: list[str], *, same_files: bool) -> bool:
    """Whether this command line began the run in `folder`, so that it may go on with it.

    Unless `same_files` vouches for them, a user's config files must still give the run's values.
    """
    try:
        saved = read_config(folder / CONFIG_FILE)
        then, now = (_by_key(words) | {"out": ""} for words in (saved.overrides, overrides))
        if then != now or same_files or not now.keys() & SOURCES:
            return then == now
        changes = changed_keys(saved, load_config(overrides)).values()
    except UserError:
        return False
    # A run saves what it chose for these, and its paths in full.
    chosen = (None, "auto", "balanced")
    return all(new in chosen or old == os.path.abspath(str(new)) for old, new in changes)


def network_overrides(cfg: Config) -> list[str]:
    """Lists the overrides that name a user's own network, which a resume must give again."""
    keys = ("model", "experiment", SEARCH_PATH, *(() if repeated_file(cfg.overrides) else PRIMARY))
    return [item for item in cfg.overrides if cfg.model.network and key_of(item).startswith(keys)]


def changed_keys(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Finds the keys that differ between two configs, each with its old and its new value."""
    before, after = dict(leaves(asdict(old))), dict(leaves(asdict(new)))
    settings = [key for key in after if key not in ("out", "resume", "overrides")]
    return {key: (before.get(key), after[key]) for key in settings if before.get(key) != after[key]}


def _by_key(overrides: Sequence[str]) -> dict[str, str]:
    """Maps each key to its last override. `~key` counts as a key of its own."""
    return {split_override(item)[0].lstrip("+"): item for item in overrides}
