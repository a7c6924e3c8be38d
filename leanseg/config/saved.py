"""A run's config.yaml, and the configs that build on it: to resume the run, or to evaluate it."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.load import (
    SEARCH_PATH,
    checked,
    compose_tree,
    key_of,
    leaves,
    literal,
    load_config,
    parse_value,
    set_value,
    split_override,
)
from leanseg.config.schema import Config
from leanseg.errors import UserError

CONFIG_FILE = "config.yaml"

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
    "train.",
)


def as_yaml(cfg: Config) -> str:
    return yaml.safe_dump(asdict(cfg), sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_config(path: Path) -> Config:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
        return from_values(values)
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError, OmegaConfBaseException) as e:
        cause = str(e).partition("\n")[0]
        raise UserError(
            f"{path} is not the config of a run of this leanseg ({cause}). Restore the file, or "
            "upgrade leanseg if a newer one wrote it."
        ) from None


def from_values(values: dict[str, Any]) -> Config:
    return checked(_tree_of(values))


def evaluation_config(overrides: list[str]) -> Config:
    """Unless a data set is named, that of the weights' run, with any `data.*` keys on top."""
    keys = [key_of(item) for item in overrides]
    if "weights" not in keys or {"data", "data.name", "experiment"} & set(keys):
        return load_config(overrides)
    of_data = [item for item in overrides if key_of(item).startswith("data.")]
    cfg = load_config([item for item in overrides if item not in of_data])
    weights = Path(str(cfg.weights))
    path = weights / CONFIG_FILE if weights.is_dir() else weights.with_name(CONFIG_FILE)
    if not path.is_file():
        if of_data and weights.exists():  # or else loading it names the real fault
            raise UserError(
                f"{weights} is not in a run's folder, so its data is unknown. With {of_data[0]}, "
                "name the data set too, as in data=custom data.root=my_export."
            )
        return cfg
    tree = _tree_of(asdict(read_config(path)))
    for item in of_data:
        set_value(tree, *split_override(item))
    return replace(cfg, data=checked(tree).data, overrides=overrides)


def config_for(overrides: list[str]) -> Config:
    """The config of a command line: a new one, or with `resume=` the one that the run saved."""
    overrides = [item.lstrip("+") for item in overrides]  # Hydra's mark means nothing here
    typed = dict(map(split_override, overrides))
    folder, out = (parse_value(k, typed.get(k, "null"), is_text=True) for k in ("resume", "out"))
    if folder is None:
        cfg = load_config(overrides)
        if cfg.resume:
            raise UserError(f"Give resume={cfg.resume} on the command line, not in a config file.")
        return cfg
    if out and Path(out).resolve() != Path(folder).resolve():
        raise UserError(
            f"A resumed run goes on in its own folder: leave out out={out}, or copy {folder} "
            "there and resume the copy."
        )
    path = Path(folder, CONFIG_FILE)
    if not path.is_file() and int(os.environ.get("GROUP_RANK", "0")):  # torchrun's machine number
        raise UserError(
            f"This machine has no {path}. To resume on several machines, keep the run's folder "
            f"on a shared disk, or copy its {CONFIG_FILE} to the same path on each."
        )
    if not path.is_file():
        raise UserError(
            f"resume={folder} is not a run's folder: it has no {CONFIG_FILE}. Give the folder "
            "that `leanseg train` wrote, or start a new run with out=."
        )
    given = [item for item in overrides if split_override(item)[0] not in ("resume", "out")]
    saved = read_config(path)
    is_named = "network" not in saved.from_python  # or else it is an object, and is never made
    if saved.model.network and is_named and not _names_network(given, saved):
        raise UserError(
            f"{folder} trains a network of your own, and no file may name code to run. Name it "
            "again as in the first command: model=custom +model.network._target_=..., with the "
            "same arguments."
        )
    return replace(_overridden(saved, given), resume=folder, out=folder)


def network_overrides(cfg: Config) -> list[str]:
    """What a command that resumes this config's run has to say again."""
    keys = ("model", "experiment", SEARCH_PATH) if cfg.model.network else ()
    return [item for item in cfg.overrides if key_of(item).startswith(keys)]


def _names_network(given: list[str], saved: Config) -> bool:
    named = OmegaConf.to_container(compose_tree(given).model, resolve=True)
    return isinstance(named, dict) and bool(named["network"] == saved.model.network)


def changed_keys(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = dict(leaves(asdict(old))), dict(leaves(asdict(new)))
    settings = [key for key in after if key not in ("out", "resume", "overrides")]
    return {key: (before.get(key), after[key]) for key in settings if before.get(key) != after[key]}


def _overridden(saved: Config, given: list[str]) -> Config:
    """Only what is new in `given` counts. So repeating the first command changes nothing, not
    even where it said `auto` and the saved config holds the number that was chosen.
    """
    typed, given = given, [item for item in given if item not in saved.overrides]
    if not given:
        return saved
    for item in saved.overrides:
        if item not in typed and _may_import(item):
            raise UserError(
                f"This run was started with {item}, and no file may name code to run. If that "
                "package is yours, add this setting to the command."
            )
    named = {split_override(item)[0] for item in given}
    joint = [item for item in saved.overrides if split_override(item)[0] not in named] + given
    before, after = _values_of(saved.overrides), _values_of(joint)
    wanted = {key: new for key, new in after.items() if new != before.get(key) or key in named}
    if "train.epochs" in wanted and "train.steps" not in named:
        wanted["train.steps"] = "auto"
    values = asdict(saved)
    recorded = dict(leaves(values))
    for key, new in wanted.items():
        if new == recorded.get(key):
            continue
        if not key.startswith(MAY_CHANGE):
            raise UserError(
                f"{key} cannot change from {recorded.get(key)} to {new} in a resumed run. Leave "
                "it out, or start a new run from this one's weights with init=."
            )
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = new
    return from_values(values | {"overrides": joint})


def _may_import(override: str) -> bool:
    """Hydra imports a package on its search path. A folder is only read."""
    if key_of(override) != SEARCH_PATH:
        return False
    sources = parse_value(SEARCH_PATH, split_override(override)[1], is_text=False)
    return not isinstance(sources, list) or any(
        "://" in source.removeprefix("file://") or "$" in source for source in map(str, sources)
    )


def _tree_of(values: dict[str, Any]) -> DictConfig:
    data = CustomDataConfig if values["data"]["name"] == "custom" else DataConfig
    tree = OmegaConf.structured(Config)
    tree.data = OmegaConf.structured(data)
    merged = OmegaConf.merge(tree, _escaped(values))
    assert isinstance(merged, DictConfig)
    return merged


def _values_of(overrides: list[str]) -> dict[str, Any]:
    return dict(leaves(OmegaConf.to_container(compose_tree(overrides), resolve=True)))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return literal(value) if isinstance(value, str) else value
