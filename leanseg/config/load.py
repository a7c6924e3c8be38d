"""Turns the overrides of a command line into a checked `Config`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from leanseg.config.composer import HOW_TO_BEGIN, Composer, one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import is_text
from leanseg.config.repeat import repeated_file, require_network
from leanseg.config.run_file import checked
from leanseg.config.schema import Config
from leanseg.config.words import (
    GROUPS,
    RUN_DIR,
    SWEEP_DIR,
    as_typed,
    for_hydra,
    is_hydras,
    is_sweep,
    literal,
    quoted,
    split_override,
    texts_of,
)
from leanseg.config.words import key_of as key_of
from leanseg.config.words import leaves as leaves
from leanseg.errors import UserError


def load_config(overrides: Sequence[str]) -> Config:
    return new_config(overrides, takes_objects=False)


@own_hydra()
def new_config(overrides: Sequence[str], *, takes_objects: bool) -> Config:
    """Composes and checks a config that resumes no run.

    With `takes_objects`, the caller supplies the objects that `Config.from_python` names.
    """
    composer = Composer(overrides)
    tree = _composed(composer)
    if composer.saved and composer.file:
        require_network(tree, composer.saved, composer.file, takes_objects=takes_objects)
    cfg = checked(tree)
    cfg.overrides = list(overrides)
    return cfg


@own_hydra()
def compose_tree(overrides: Sequence[str]) -> DictConfig:
    """Composes the typed tree, without checking its values."""
    return _composed(Composer(overrides))


def typed_keys(cfg: Config) -> set[str]:
    """The keys that the user set on the command line. A repeated run has all of its sections'."""
    typed = set(map(key_of, cfg.overrides))
    if repeated_file(cfg.overrides):
        typed |= {key for key, _ in leaves(asdict(cfg)) if "." in key}
    return typed


def chosen_out(tree: DictConfig, overrides: Sequence[str], rival: str) -> str | None:
    """Returns `out`, or None if the command line names the folder only by Hydra's key `rival`."""
    typed = texts_of(overrides)
    follows_hydra = "${hydra" in str(tree._get_node("out"))
    return None if follows_hydra or (rival in typed and "out" not in typed) else tree.out


def job_folder(tree: DictConfig, hydra: DictConfig, overrides: Sequence[str]) -> str | None:
    """The folder of one job of a sweep, or None if the sweep has no folder yet."""
    sweep = chosen_out(tree, overrides, SWEEP_DIR) or hydra.sweep.dir
    return str(Path(sweep, str(hydra.sweep.subdir))) if sweep else None


@own_hydra()
def expand_sweeps(overrides: Sequence[str]) -> list[list[str]]:
    """The jobs of a multirun: every combination of values such as `seed=1,2` or `range(3)`."""
    composer = Composer(overrides)
    with one_line_errors():
        words = [word for word in for_sweeper(composer) if not is_hydras(word)]
        parsed = OverridesParser.create().parse_overrides(words)
        (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    shared = [*composer.sources, *filter(is_hydras, composer.overrides)]
    return [[*shared, *as_typed(job, composer.overrides)] for job in jobs]


def for_sweeper(composer: Composer) -> list[str]:
    """Spells the overrides in Hydra's grammar, since a sweeper parses every word itself."""
    words = []
    for key, text in map(split_override, composer.overrides):
        path = key.lstrip("+~")
        as_text = is_text(path) or path in GROUPS
        if text.startswith("glob(") and is_sweep(text):  # not every sweeper can list a group
            pattern = OverridesParser.create().parse_override(f"key={text}").value()
            names = pattern.filter(composer.choices(path))  # type: ignore[union-attr]
            if not names:
                raise UserError(f"{key}={text} matches no file of the group {path}.")
            text = ",".join(map(quoted, names))
        elif not is_sweep(text):
            text = text and for_hydra(path, text, is_text=as_text and text[0] != "{")
        elif as_text and not set(text) & set("([{'\"\\"):
            text = ",".join(for_hydra(path, part.strip(), is_text=True) for part in text.split(","))
        words.append(f"{key}={text}" if text else key)
    return words


def _composed(composer: Composer) -> DictConfig:
    tree = composer.load_configuration(composer.name, composer.overrides, RunMode.RUN)
    if OmegaConf.select(tree, "data.name") is None:
        raise UserError(f"The config names no data set. {HOW_TO_BEGIN}")
    with one_line_errors():
        HydraConfig.instance().set_config(tree)  # for ${hydra:...}
        if out := chosen_out(tree, composer.overrides, RUN_DIR) or tree.hydra.run.dir:
            tree.out = literal(out)
            OmegaConf.set_readonly(tree.hydra, False)
            tree.hydra.runtime.output_dir = literal(os.path.abspath(out))
            HydraConfig.instance().set_config(tree)
    job = tree.copy()  # Hydra's own keys may refer to the job's, so `tree` stays whole
    with open_dict(job):
        del job["hydra"]
    return job
