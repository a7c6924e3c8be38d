"""Makes a run's saved config the primary one, so that `--config-path RUN` repeats the run.

Hydra never sees the file or its folder. It gets our own defaults list, with the run's choices, and
the run's values just before `experiment`.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from leanseg.choices import CUSTOM, TIMM
from leanseg.config.hydra_state import BASE_FILE
from leanseg.config.run_file import CONFIG_FILE, is_saved_config, read_config
from leanseg.config.schema import Config
from leanseg.config.words import (
    CONFIG_NAME,
    CONFIG_PATH,
    GROUPS,
    key_of,
    leaves,
    literal,
    search_path,
    texts_of,
)
from leanseg.errors import UserError

REPEATED = "repeated_run"  # the primary config's name in Hydra's store
BESIDE_A_RUNS_CONFIG = ("metrics.jsonl", "summary.json", "model.safetensors")


def repeated_file(overrides: Sequence[str]) -> Path | None:
    """Finds the run's saved config that --config-path names. None for any other config."""
    texts = texts_of(overrides)
    name = texts.get(CONFIG_NAME, "config").removesuffix(".yaml") + ".yaml"
    places = [texts[CONFIG_PATH]] if CONFIG_PATH in texts else []
    places += search_path(overrides) if name != CONFIG_FILE else []  # leanseg's own is found first
    for path in filter(Path.is_file, (Path(one.removeprefix("file://"), name) for one in places)):
        in_a_run = any(path.with_name(other).exists() for other in BESIDE_A_RUNS_CONFIG)
        return path if is_saved_config(path) or (in_a_run and name == CONFIG_FILE) else None
    return None


def store_groups(saved: Config, **values: Any) -> str:
    """Stores a primary config with the run's groups and these values, and returns its name."""
    chosen = {group: getattr(saved, group).name for group in ("model", "bn", "optim", "data")}
    chosen["backbone"] = TIMM if saved.backbone.source == TIMM else saved.backbone.name
    schema, _self, *entries, experiment = yaml.safe_load(BASE_FILE.read_bytes())["defaults"]
    groups = [{key: chosen.get(key, name) for key, name in entry.items()} for entry in entries]
    primary = {"defaults": [schema, *groups, "_self_", experiment], **literal(values)}
    ConfigStore.instance().store(name=REPEATED, node=primary)
    return REPEATED


def store_values(saved: Config, groups: list[str], typed_now: Collection[str]) -> None:
    """Adds the run's values to that config, but for those that the command's `groups` change."""
    typed_then = set(map(key_of, saved.overrides))
    dropped = {"out", "resume", "overrides", "model.network"}
    if groups:
        trees = [hydra.compose(REPEATED, words, return_hydra_config=True) for words in ([], groups)]
        old, new = (dict(leaves(OmegaConf.to_container(tree))) for tree in trees)
        moved = {key for key in old if old[key] != new.get(key)}
        regrouped = [group for group in GROUPS if f"hydra.runtime.choices.{group}" in moved]
        # What the first command typed stays, unless its own group is now another.
        dropped |= {k for k in moved if k not in typed_then or k.split(".")[0] in regrouped}
        dropped |= {group if group == "data" else f"{group}.name" for group in regrouped}
    if saved.memory.lean == saved.loss.fused and "memory.lean" not in typed_then:
        dropped.add("memory.lean")  # so that it still follows loss.fused
    values = {key: value for key, value in asdict(saved).items() if key not in dropped}
    for section, _, name in (key.partition(".") for key in dropped if "." in key):
        values.get(section, {}).pop(name, None)
    if "train.epochs" in typed_now:
        values["train"]["steps"] = "auto"
    store_groups(saved, **values)


def require_network(tree: DictConfig, path: Path, *, takes_objects: bool) -> None:
    """Refuses to repeat a run of a user's own network unless the command names it again.

    The saved network is left out of the tree, so what is there came from the command.
    """
    if tree.model.name != CUSTOM or not (network := read_config(path).model.network):
        return
    if takes_objects and "network" in tree.from_python and not tree.model.network:
        tree.model.network = literal(network)  # only recorded: the caller gave the object
    named = dict(leaves(OmegaConf.to_container(tree.model)))
    if needed := [key for key, _ in leaves({"network": network}) if key not in named]:
        raise UserError(
            f"{path} trains a network of your own, and no file may name code to run. Name it "
            f"again as in the first command: {' '.join(f'+model.{key}=...' for key in needed)}"
        )
