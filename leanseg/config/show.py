"""Prints what `--cfg` and `--info` ask for."""

from dataclasses import asdict

import yaml

from leanseg.config.composer import Composer, one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import no_such_key
from leanseg.config.run_file import as_yaml
from leanseg.config.schema import Config
from leanseg.config.words import is_sweep, split_override


def show_job(cfg: Config, package: str | None) -> None:
    """Prints the checked config. Hydra's own tree is unchecked, and knows nothing of a resume."""
    if package in (None, "_global_"):
        print(as_yaml(cfg), end="")
        return
    value = asdict(cfg)
    for name in str(package).split("."):
        if not isinstance(value, dict) or name not in value:
            raise no_such_key(str(package))
        value = value[name]
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    print(text.removesuffix("...\n"), end="")


@own_hydra()
def show_hydra(command: str, words: list[str], package: str | None, *, resolve: bool) -> None:
    composer = Composer(words, strict=False)
    with one_line_errors():
        hydra = composer.hydra(command)
        hydra.show_cfg(composer.name, _fixed(composer), "all", package or "hydra", resolve)


@own_hydra()
def show_info(command: str, words: list[str], topic: str) -> None:
    composer = Composer(words, strict=False)
    with one_line_errors():
        composer.hydra(command).show_info(topic, composer.name, _fixed(composer))


def _fixed(composer: Composer) -> list[str]:
    return [word for word in composer.overrides if not is_sweep(split_override(word)[1])]
