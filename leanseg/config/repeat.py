"""A run's saved config as the primary one: `--config-path RUN` repeats the run.

Hydra never sees the file or its folder. It gets our own defaults list, with the run's choices, and
the run's values where a data set's preset would be.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from leanseg.choices import CUSTOM, TIMM
from leanseg.config.hydra_state import BASE
from leanseg.config.run_file import CONFIG_FILE, escaped
from leanseg.config.schema import Config
from leanseg.config.words import (
    CONFIG_NAME,
    CONFIG_PATH,
    SEARCH_PATH,
    key_of,
    leaves,
    parse_value,
    split_override,
    texts_of,
)
from leanseg.errors import UserError

BESIDE_A_RUNS_CONFIG = ("metrics.jsonl", "summary.json", "model.safetensors")


def sources(overrides: Sequence[str]) -> list[str]:
    """Lists the places that --config-dir and hydra.searchpath add to the search path."""
    found: list[str] = []
    for text in (split_override(word)[1] for word in overrides if key_of(word) == SEARCH_PATH):
        places = parse_value(SEARCH_PATH, text or "[]", is_text=False)
        if not isinstance(places, list):
            raise UserError(
                f"{SEARCH_PATH}={text} must be a list. For one folder use --config-dir."
            )
        found += map(str, places)
    return found


def repeated_file(overrides: Sequence[str]) -> Path | None:
    """Finds the run's saved config that --config-path names. None for any other config."""
    texts = texts_of(overrides)
    name = texts.get(CONFIG_NAME, "config").removesuffix(".yaml") + ".yaml"
    places = [texts[CONFIG_PATH]] if CONFIG_PATH in texts else []
    places += sources(overrides) if name != CONFIG_FILE else []  # ours comes before theirs
    paths = (Path(place.removeprefix("file://"), name) for place in places)
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return None
    in_a_run = any(path.with_name(other).exists() for other in BESIDE_A_RUNS_CONFIG)
    is_ours = re.search(rb"^overrides:", path.read_bytes(), re.MULTILINE)
    return path if is_ours or (in_a_run and path.name == CONFIG_FILE) else None


def defaults_of(saved: Config) -> list[Any]:
    chosen = {group: getattr(saved, group).name for group in ("model", "bn", "optim", "data")}
    chosen["backbone"] = TIMM if saved.backbone.source == TIMM else saved.backbone.name
    ours: Any = OmegaConf.to_container(ConfigStore.instance().load(f"{BASE}.yaml").node)
    *groups, experiment = (
        {key: chosen.get(key, name) for key, name in entry.items()}
        if isinstance(entry, dict)
        else entry
        for entry in ours["defaults"]
        if entry != "_self_"
    )
    return [*groups, "_self_", experiment]


def kept_values(
    saved: Config, moved: Collection[str], regrouped: Collection[str], typed: Collection[str]
) -> dict[str, Any]:
    """Returns the saved values that a repeat keeps: all but those that its groups change.

    `moved` are the keys whose defaults the new command's groups change, and `regrouped` the groups
    with another choice.
    """
    first_typed = set(map(key_of, saved.overrides))
    dropped = {"out", "resume", "overrides", "model.network"}
    dropped |= {key for key in moved if key not in first_typed or key.split(".")[0] in regrouped}
    dropped |= {group if group == "data" else f"{group}.name" for group in regrouped}
    if saved.memory.lean == saved.loss.fused and "memory.lean" not in first_typed:
        dropped.add("memory.lean")  # so that it still follows loss.fused
    values = {key: value for key, value in asdict(saved).items() if key not in dropped}
    for section, _, name in (key.partition(".") for key in dropped if "." in key):
        values.get(section, {}).pop(name, None)
    if "train.epochs" in typed:
        values["train"]["steps"] = "auto"
    return dict(escaped(values))


def require_network(tree: DictConfig, saved: Config, path: Path, *, takes_objects: bool) -> None:
    """Refuses to repeat a run of a user's own network unless the command names it again.

    The saved network is left out of the tree, so what is there came from the command.
    """
    if tree.model.name != CUSTOM or not saved.model.network:
        return
    if takes_objects and "network" in tree.from_python and not tree.model.network:
        tree.model.network = escaped(saved.model.network)  # it is an object, and is never made
        return
    named = dict(leaves(OmegaConf.to_container(tree.model)))
    needed = [key for key, _ in leaves({"network": saved.model.network}) if key not in named]
    if needed:
        raise UserError(
            f"{path} trains a network of your own, and no file may name code to run. Name it "
            f"again as in the first command: {' '.join(f'+model.{key}=...' for key in needed)}"
        )
