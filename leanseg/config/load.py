"""From the overrides on a command line to a checked `Config`.

Hydra composes the groups. Values are then set one by one, so that a refusal can name its
override, and so that a path needs no quoting beyond the shell's.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, StringNode
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

import leanseg.configs
from leanseg.choices import TIMM
from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.schema import Config
from leanseg.config.values import nearest, one_of
from leanseg.errors import UserError

GROUPS = ("model", "backbone", "bn", "data", "optim", "experiment")
SEARCH_PATH = "hydra.searchpath"


def load_config(overrides: Sequence[str]) -> Config:
    tree = compose_tree(overrides)
    tree.overrides = [literal(override) for override in overrides]
    return checked(tree)


def compose_tree(overrides: Sequence[str]) -> DictConfig:
    """The typed tree, before the checks of its values."""
    pairs = [split_override(override) for override in overrides]
    names = {f"{group}.name": group for group in GROUPS}  # a name alone would skip its file
    if ("backbone", TIMM) in [(key.lstrip("+"), text) for key, text in pairs]:
        del names["backbone.name"]
    pairs = [(names.get(key, key), text) for key, text in pairs]
    tree = _compose_groups({key.lstrip("+"): text for key, text in pairs})
    OmegaConf.set_struct(tree, None)  # typed nodes stay closed; plain dicts take new entries
    for key, text in pairs:
        if key.lstrip("+") not in (*GROUPS, SEARCH_PATH):
            set_value(tree, key, text)
    return tree


def checked(tree: DictConfig) -> Config:
    try:
        cfg = OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_first_line(error)}") from None
    assert isinstance(cfg, Config)
    return cfg


def split_override(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not key.startswith("~") and not (key and equals and text):
        raise UserError(f"'{override}' is not a setting: write key=value, such as train.steps=100.")
    return key, text


def key_of(override: str) -> str:
    """Without Hydra's marks for adding and deleting."""
    return split_override(override)[0].lstrip("+~")


def typed_keys(cfg: Config) -> set[str]:
    """The keys that the user set on the command line."""
    return set(map(key_of, cfg.overrides))


def expand_sweeps(overrides: Sequence[str]) -> list[list[str]]:
    """The jobs of a multirun: every combination of values such as `seed=1,2` or `range(3)`."""
    axes = []
    for override in overrides:
        try:
            parsed = OverridesParser.create().parse_override(override)
        except HydraException:
            axes.append([override])
            continue
        if parsed.is_discrete_sweep():
            axes.append([f"{parsed.get_key_element()}={v}" for v in parsed.sweep_string_iterator()])
        else:
            axes.append([override])
    return [list(job) for job in itertools.product(*axes)]


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and values of nested dicts."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def literal(text: str) -> str:
    """Escapes what OmegaConf would take for an interpolation."""
    return text.replace("${", r"\${")


def _compose_groups(given: dict[str, str]) -> DictConfig:
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    store.store(group="data", name="base_data", node=DataConfig)
    store.store(group="data", name="base_custom", node=CustomDataConfig)
    search = [f"{SEARCH_PATH}={given[SEARCH_PATH]}"] if SEARCH_PATH in given else []
    chosen = {group: given[group] for group in GROUPS if group in given}
    folders = [Path(leanseg.configs.__file__).parent]
    if search:
        sources = parse_value(SEARCH_PATH, given[SEARCH_PATH], is_text=False)
        folders += [Path(str(source).removeprefix("file://")) for source in sources]
    for group, name in chosen.items():
        try:
            one_of(group, name.removesuffix(".yaml"), _choices(group, folders))
        except UserError as error:
            others = f" For one of timm's, use backbone=timm backbone.name={name}."
            raise UserError(f"{error}{others if group == 'backbone' else ''}") from None
    with initialize_config_module("leanseg.configs", version_base="1.3"):
        try:
            return compose("config", search + [f"{g}='{name}'" for g, name in chosen.items()])
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            message = " ".join(str(error).split())
            raise UserError(f"The config files do not compose: {message}") from None


def _choices(group: str, folders: list[Path]) -> list[str]:
    files = [p.relative_to(f / group) for f in folders for p in (f / group).rglob("*.yaml")]
    return sorted({file.with_suffix("").as_posix() for file in files if file.name[0] != "_"})


def set_value(tree: DictConfig, key: str, text: str) -> None:
    path = key.lstrip("+~")
    parent, _, name = path.rpartition(".")
    try:
        holder = OmegaConf.select(tree, parent) if parent else tree
        if not OmegaConf.is_config(holder) or path == "overrides":
            raise _unknown_key(tree, path)
        typed = OmegaConf.get_type(holder) not in (dict, list)
        if typed and name not in holder.keys():  # noqa: SIM118  `in` alone skips missing values
            raise _unknown_key(tree, path)
        if key.startswith("~"):
            del holder[name if OmegaConf.is_dict(holder) else int(name)]
            return
        node = holder._get_node(name) if typed else None
        value = parse_value(path, text, is_text=isinstance(node, StringNode))
        is_section = OmegaConf.is_dict(node) and OmegaConf.get_type(node) not in (dict, None)
        if is_section and not isinstance(value, dict):
            raise _unknown_key(tree, f"{path}.{text}")
        OmegaConf.update(tree, path, value, merge=is_section)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise _unknown_key(tree, error.full_key or path) from None
    except (OmegaConfBaseException, IndexError, ValueError) as error:
        raise UserError(f"{key}={text} is refused: {_wanted(tree, path, error)}") from None


def parse_value(key: str, text: str, *, is_text: bool) -> Any:
    if is_text and text != "null" and text[0] not in "'\"" and "${" not in text:
        # Hydra's grammar would make a number of out=2024_01, and refuses accents and brackets.
        return os.path.expanduser(text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        if text[0] in "[{'\"":
            raise UserError(
                f"{key}={text} cannot be read. Write a list as [1,2] with no spaces, and put "
                "text that has unusual characters in quotes."
            ) from None
        return os.path.expanduser(text)
    if parsed.is_sweep_override():
        raise UserError(
            f"{key}={text} is several values: write {key}=[{text}] for a list, "
            "or add --multirun for one run each."
        )
    return parsed.value()


def _unknown_key(tree: DictConfig, key: str) -> UserError:
    known = [name for name, _ in leaves(OmegaConf.to_container(tree)) if name != "overrides"]
    known += GROUPS
    # `steps=` and `model.lr=` have the right name in the wrong place; `batch_size=` nearly so.
    last = key.rpartition(".")[2]
    ends = {last, last.partition("_")[0], last.rpartition("_")[2]}
    moved = [name for name in known if name.rpartition(".")[2] in ends]
    return UserError(f"There is no key {key}. Did you mean {nearest(key, moved or known)}?")


def _wanted(tree: DictConfig, key: str, error: Exception) -> str:
    kinds = {"bool": "true or false", "Integer": "a whole number", "Float": "a number"}
    kinds["not a ListConfig"] = "a list"
    for word, kind in kinds.items():
        if word in _first_line(error):
            example = str(OmegaConf.select(tree, key)).lower().replace("none", "1").replace(" ", "")
            return f"use {kind}, such as {key}={example}."
    return _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
