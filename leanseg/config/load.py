"""Turns the overrides of a command line into a checked `Config`."""

import os
from collections.abc import Sequence
from dataclasses import asdict

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from leanseg.config.composer import compose, one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.repeat import repeated_file, require_network
from leanseg.config.run_file import checked
from leanseg.config.schema import Config
from leanseg.config.words import RUN_DIR, literal, texts_of
from leanseg.config.words import key_of as key_of
from leanseg.config.words import leaves as leaves


@own_hydra()
def load_config(overrides: Sequence[str], *, takes_objects: bool = False) -> Config:
    """Composes and checks a config that resumes no run.

    With `takes_objects`, the caller supplies the objects that `Config.from_python` names.
    """
    tree = job_tree(overrides)
    if file := repeated_file(overrides):
        require_network(tree, file, takes_objects=takes_objects)
    cfg = checked(tree)
    cfg.overrides = list(overrides)
    return cfg


def job_tree(overrides: Sequence[str]) -> DictConfig:
    """Composes an unchecked config without Hydra's keys. Read its values inside `own_hydra`."""
    tree = compose(overrides)
    with one_line_errors():
        expose_hydra(tree)
        if out := chosen_out(tree, overrides, RUN_DIR) or tree.hydra.run.dir:
            tree.out = literal(out)
            tree.hydra.runtime.output_dir = literal(os.path.abspath(out))
            expose_hydra(tree)
    job = tree.copy()  # Hydra's own keys may refer to the job's, so `tree` stays whole
    with open_dict(job):
        del job["hydra"]
    return job


def expose_hydra(tree: DictConfig) -> None:
    """Makes ${hydra:...} read this tree's keys."""
    HydraConfig.instance().set_config(tree)
    OmegaConf.set_readonly(tree.hydra, False)


def chosen_out(tree: DictConfig, overrides: Sequence[str], rival: str) -> str | None:
    """Returns `out`, or None if the command line names the folder only by Hydra's key `rival`."""
    typed = texts_of(overrides)
    follows_hydra = "${hydra" in str(OmegaConf.masked_copy(tree, "out"))
    return None if follows_hydra or (rival in typed and "out" not in typed) else tree.out


def typed_keys(cfg: Config) -> set[str]:
    """Lists the keys that the user set. In a repeated run, that is every key of a section."""
    typed = set(map(key_of, cfg.overrides))
    if repeated_file(cfg.overrides):
        typed |= {key for key, _ in leaves(asdict(cfg)) if "." in key}
    return typed
