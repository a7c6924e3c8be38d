"""Reads and writes a run's config.yaml. It is read as plain values, so it can name no code."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leanseg.config.keys import schema_for
from leanseg.config.schema import Config
from leanseg.config.words import literal
from leanseg.engine.migrations.configs import migrated_config
from leanseg.errors import UserError, first_line

CONFIG_FILE = "config.yaml"
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError, OmegaConfBaseException)


def as_yaml(cfg: Config) -> str:
    return yaml.safe_dump(asdict(cfg), sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_config(path: Path) -> Config:
    try:
        return from_values(migrated_config(yaml.safe_load(path.read_text(encoding="utf-8"))))
    except (OSError, *_DAMAGE) as error:
        raise UserError(
            f"{path} is not the config of a run of this leanseg ({first_line(error)}). Restore "
            "the file, or upgrade leanseg if a newer one wrote it."
        ) from None


def is_saved_config(path: Path) -> bool:
    """Tells a run's config from a user's own file of that name, by a key that only runs write."""
    with suppress(OSError):
        return b"\noverrides:" in path.read_bytes()
    return False


def from_values(values: dict[str, Any]) -> Config:
    return checked(tree_of(values))


def tree_of(values: dict[str, Any]) -> DictConfig:
    """Lays plain values over the schema. Text such as ${...} stays text."""
    return cast(DictConfig, OmegaConf.merge(schema_for(values["data"]["name"]), literal(values)))


def checked(tree: DictConfig) -> Config:
    """Resolves a tree into dataclasses, which check their values."""
    try:
        return cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
