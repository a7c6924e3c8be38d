"""Reads a sweep's command line, and composes the config of each of its jobs."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from leanseg.config.composer import compose, group_choices, hydra_for, one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import is_text
from leanseg.config.load import chosen_out, expose_hydra
from leanseg.config.schema import Config
from leanseg.config.words import (
    GROUPS,
    SOURCES,
    SWEEP_DIR,
    for_hydra,
    is_hydras,
    is_sweep,
    key_of,
    literal,
    parsed,
    quoted,
    split_override,
    texts_of,
)
from leanseg.errors import UserError


def asks_for_sweep(words: Sequence[str]) -> bool:
    """Whether `hydra.mode` asks for a sweep. None of leanseg's own files sets it."""
    if not texts_of(words).keys() & {"hydra.mode", *SOURCES}:
        return False
    fixed = [word for word in words if not is_sweep(split_override(word)[1])]
    return bool(compose(fixed, strict=False).hydra.mode == RunMode.MULTIRUN)


class Plan:
    """A sweep's swept keys, folder, launcher and sweeper.

    Hydra's plugins take it as their config loader, of which they need only `load_sweep_config`.
    """

    @own_hydra()
    def __init__(self, words: Sequence[str]) -> None:
        self.words, self.sweep_dir = list(words), ""
        self.axes = self._axes()
        first = [_values(key, text)[0] for key, text in self.axes.items()]
        self.tree = compose(self.job(first), strict=False)
        hydra = self.tree.hydra
        with one_line_errors():
            expose_hydra(self.tree)
            if params := hydra.sweeper.get("params"):  # a config file's sweeps
                more = [f"{key}={text}" for key, text in params.items()]
                self.words[:0] = [word for word in more if key_of(word) not in texts_of(words)]
                self.axes, hydra.sweeper.params = self._axes(), None
            self.out = chosen_out(self.tree, words, SWEEP_DIR)
            self.folder: str = self.out or hydra.sweep.dir
        launcher: str = hydra.launcher._target_
        self.is_grid: bool = hydra.sweeper._target_.startswith("hydra.")  # not a plugin
        self.is_local = launcher.startswith("hydra.")
        self.is_joblib, self.is_submitted = "joblib" in launcher, "submitit" in launcher
        self.on_cluster = not (self.is_local or self.is_joblib or "Local" in launcher)
        if "RANK" in os.environ and not (self.is_local and self.is_grid):
            raise UserError(
                "Under torchrun every rank runs the sweep, so it takes no launcher or sweeper "
                "plugin. Leave out the plugin, or torchrun."
            )

    def _axes(self) -> dict[str, str]:
        """Finds the swept keys, and spells their values in Hydra's grammar."""
        last = dict(split_override(word) for word in self.words if not is_hydras(word))
        axes = {}
        for key, text in last.items():
            path, override = key.lstrip("+"), parsed(text)
            if override is None or not override.is_sweep_override():
                continue
            if text.startswith("glob("):  # not every sweeper can list a group
                with hydra_for(self.words):
                    names = override.value().filter(group_choices(path))  # type: ignore[union-attr]
                if not names:
                    raise UserError(f"{key}={text} matches no file of the group {path}.")
                text = f"choice({','.join(map(quoted, names))})"
            elif (is_text(path) or path in GROUPS) and not set(text) & set("([{'\"\\"):
                text = ",".join(for_hydra(path, part.strip(), True) for part in text.split(","))
            axes[key] = text
        return axes

    def job(self, chosen: Sequence[str]) -> list[str]:
        """Returns the command line with the `chosen` overrides in place of the swept ones."""
        words = [*self.words, *chosen]
        # As in Hydra, a key's last word wins. Only the places of config files add up.
        last = {w if key_of(w) in SOURCES else split_override(w)[0]: w for w in words}
        return list(last.values())

    def load_sweep_config(self, master_config: Any, sweep_overrides: Sequence[str]) -> DictConfig:
        """Composes one job's config. Hydra's plugins call it, by these names."""
        tree = compose(self.job(sweep_overrides), strict=False)
        OmegaConf.copy_cache(master_config, tree)  # so that ${now:...} is one time in all jobs
        if self.sweep_dir:
            tree.hydra.sweep.dir = self.sweep_dir
        return tree

    def job_folder(self, cfg: DictConfig, hydra: Any) -> str | None:
        """Names the folder of one job, or returns None if the sweep has no folder yet."""
        sweep = chosen_out(cfg, self.words, SWEEP_DIR) or hydra.sweep.dir
        return str(Path(sweep, str(hydra.sweep.subdir))) if sweep else None

    @own_hydra()
    def checked(self, config_of: Callable[[list[str]], Config]) -> list[tuple[list[str], Config]]:
        """Loads the jobs' configs, so that a typo in the last job stops the first.

        For a search, which has no list of jobs, it tries each key and each named choice.
        """
        axes = [_values(key, text, whole=self.is_grid) for key, text in self.axes.items()]
        first = [axis[0] for axis in axes]
        others = [[*first, word] for axis in axes for word in axis[1:]]
        jobs = itertools.product(*axes) if self.is_grid else [first, *others]
        configs = []
        for number, job in enumerate(jobs):
            try:
                tree = self.load_sweep_config(self.tree, job)
                tree.hydra.job.num = tree.hydra.job.id = number
                with one_line_errors():
                    expose_hydra(tree)
                    folder = tree.resume or self.job_folder(tree, tree.hydra)
                # A repeated run is refused without a folder, so "sweep" stands in for a new one.
                cfg = config_of(job_words(tree, tree.hydra, folder or "sweep"))
            except UserError as error:
                own = " ".join(word for word in self.job(job) if word in job)
                raise UserError(f"In the job {own}: {error}" if own else str(error)) from None
            cfg.out = folder
            configs.append((self.job(job), cfg))
        return configs


def job_words(cfg: DictConfig, hydra: Any, folder: str | None) -> list[str]:
    """Lists the overrides with which one job runs as a command of its own."""
    words: Any = OmegaConf.to_container(hydra.overrides.task)
    if hydra.mode:
        words.append("hydra.mode=RUN")  # or else it would sweep again
    if "${hydra:" in OmegaConf.to_yaml(cfg):
        words += [f"hydra.job.num={hydra.job.num}", f"hydra.job.id={hydra.job.id}"]
    return [*words, *([f"out={quoted(literal(folder))}"] if folder and not cfg.resume else [])]


def _values(key: str, text: str, *, whole: bool = False) -> list[str]:
    """Lists a swept key's overrides. Unless `whole`, one value stands for a range or interval."""
    override: Any = parsed(text)
    if override.is_interval_sweep():
        if whole:
            raise UserError(
                f"{key}={text} has no end of values: list some, or add hydra/sweeper=optuna."
            )
        total = override.value().start + override.value().end
        return [f"{key}={total // 2 if isinstance(total, int) else total / 2}"]
    most = 1 if override.is_range_sweep() and not whole else None
    if values := list(itertools.islice(override.sweep_string_iterator(), most)):
        return [f"{key}={value}" for value in values]
    raise UserError(f"The sweep has no job: {key}={text} is empty.")
