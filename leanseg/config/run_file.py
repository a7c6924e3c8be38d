"""A run's config.yaml. It is read as plain values, so nothing in it can name code to run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leanseg.config.keys import first_line, schema_for
from leanseg.config.schema import Config
from leanseg.config.words import literal
from leanseg.errors import UserError

CONFIG_FILE = "config.yaml"


def as_yaml(cfg: Config) -> str:
    return yaml.safe_dump(asdict(cfg), sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_config(path: Path) -> Config:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
        data = values["data"]
        # A run from before this key had no choice.
        data.setdefault("antialias", data["name"] == "custom" and bool(data.get("longer_side")))
        return from_values(values)
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        yaml.YAMLError,
        OmegaConfBaseException,
    ) as e:
        raise UserError(
            f"{path} is not the config of a run of this leanseg ({first_line(e)}). Restore the "
            "file, or upgrade leanseg if a newer one wrote it."
        ) from None


def predates_tables(path: Path) -> bool:
    """Whether the run is from before runs stored their tables, as `data.antialias` shows."""
    return b"antialias:" not in path.read_bytes()


def from_values(values: dict[str, Any]) -> Config:
    return checked(tree_of(values))


def tree_of(values: dict[str, Any]) -> DictConfig:
    merged = OmegaConf.merge(schema_for(values["data"]["name"]), escaped(values))
    assert isinstance(merged, DictConfig)
    return merged


def checked(tree: DictConfig) -> Config:
    try:
        cfg = OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    assert isinstance(cfg, Config)
    return cfg


def escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return literal(value) if isinstance(value, str) else value
