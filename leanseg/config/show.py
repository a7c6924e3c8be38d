"""Prints what `--cfg` and `--info` ask for."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from leanseg.config.composer import compose, hydra_for, one_line_errors, sorted_words
from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import is_text, no_such_key
from leanseg.config.load import expose_hydra
from leanseg.config.run_file import as_yaml
from leanseg.config.schema import Config
from leanseg.config.words import for_hydra


def show_job(cfg: Config, package: str | None) -> None:
    """Prints the checked config. Hydra's own tree is unchecked, and knows nothing of a resume."""
    if package and package != "_global_":
        _show_part(asdict(cfg), package)
    else:
        print(as_yaml(cfg), end="")


@own_hydra()
def show_hydra(words: Sequence[str], package: str | None, *, resolve: bool) -> None:
    """Prints Hydra's own keys."""
    tree = compose(words, strict=False)
    if resolve:
        with one_line_errors():
            expose_hydra(tree)
            OmegaConf.resolve(tree.hydra)
    values: Any = OmegaConf.to_container(tree.hydra, enum_to_str=True)
    del values["help"], values["hydra_help"]
    _show_part({"hydra": values}, package or "hydra")


def show_info(words: Sequence[str], topic: str) -> None:
    """Prints Hydra's account of how it composes the config."""
    with hydra_for(words), one_line_errors():
        name, hydras, values = sorted_words(words)
        for key, text in ((key.lstrip("+"), text) for key, text in values):
            hydras.append(key if key[0] == "~" else f"++{key}={for_hydra(key, text, is_text(key))}")
        running: Any = GlobalHydra.instance().hydra
        running.show_info(topic, name, hydras)


def _show_part(value: Any, package: str) -> None:
    for name in package.split("."):
        if not isinstance(value, dict) or name not in value:
            raise no_such_key(package)
        value = value[name]
    print(yaml.safe_dump(value, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
