"""A sweep's command line, read and checked before any job starts."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import IntervalSweep
from hydra.types import RunMode
from omegaconf import OmegaConf

from leanseg.config.composer import Composer, one_line_errors
from leanseg.config.hydra_state import own_hydra
from leanseg.config.load import chosen_out, expand_sweeps, for_sweeper, job_folder
from leanseg.config.schema import Config
from leanseg.config.words import (
    PRIMARY,
    SEARCH_PATH,
    SWEEP_DIR,
    is_hydras,
    is_sweep,
    key_of,
    parsed,
    texts_of,
)
from leanseg.errors import UserError

MODE = "hydra.mode"
HYDRAS_OWN = "hydra._internal.core_plugins."


@own_hydra()
def asks_for_sweep(words: Sequence[str]) -> bool:
    """Whether `hydra.mode` asks for a sweep. None of leanseg's own files sets it."""
    if not texts_of(words).keys() & {MODE, SEARCH_PATH, *PRIMARY}:
        return False
    composer = Composer(words, strict=False)
    tree = composer.load_configuration(composer.name, composer.overrides, RunMode.MULTIRUN)
    return bool(tree.hydra.mode == RunMode.MULTIRUN)


class Plan:
    """A sweep's jobs, folder, launcher and sweeper. Use it inside `own_hydra`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.composer = composer = Composer(words, strict=False)
        with one_line_errors():
            self.words = for_sweeper(composer)
            tree = composer.load_configuration(composer.name, self.words, RunMode.MULTIRUN)
            HydraConfig.instance().set_config(tree)
            self.hydra = hydra = tree.hydra
            self.out = chosen_out(tree, words, SWEEP_DIR)
            self.folder: str = self.out or hydra.sweep.dir
            composer.resolved = OmegaConf.get_cache(tree)
            self.is_grid: bool = hydra.sweeper._target_.startswith(HYDRAS_OWN)
            self.is_local: bool = hydra.launcher._target_.startswith(HYDRAS_OWN)
            self.is_submitted: bool = "submitit" in hydra.launcher._target_
            is_here = "joblib" in hydra.launcher._target_ or "Local" in hydra.launcher._target_
            self.on_cluster = not (self.is_local or is_here)
            params = (hydra.sweeper.get("params") or {}).items()
        task = [word for word in self.words if not is_hydras(word)]
        ranges = [
            f"{key}={text}" for key, text in params if key_of(f"{key}=_") not in texts_of(task)
        ]
        self.task = [*ranges, *task]
        self.swept = [key for key, text in texts_of(self.task).items() if is_sweep(text)]
        self.shared = [*composer.sources, *([f"{MODE}=RUN"] if hydra.mode else [])]
        if "RANK" in os.environ and not (self.is_local and self.is_grid):
            raise UserError(
                "Under torchrun every rank runs the sweep, so it takes no launcher or sweeper "
                "plugin. Leave out the plugin, or torchrun."
            )

    def jobs(self) -> list[list[str]]:
        """Lists every job of a grid, or for a search enough to try each key and named choice."""
        if not self.is_grid:
            axes = [list(_samples(word)) for word in self.task]
            first = [axis[0] for axis in axes]
            others = ((at, word) for at, axis in enumerate(axes) for word in axis[1:])
            jobs = [first, *([*first[:at], word, *first[at + 1 :]] for at, word in others)]
            return [[*self.composer.sources, *job] for job in jobs]
        for key, text in texts_of(self.task).items():
            if (override := parsed(text)) and override.is_interval_sweep():
                raise UserError(
                    f"{key}={text} has no end of values: list some, or add hydra/sweeper=optuna."
                )
        jobs = expand_sweeps([*self.composer.sources, *self.task])
        if not jobs:
            raise UserError(f"The sweep has no job: a range of {', '.join(self.swept)} is empty.")
        return jobs

    def worker_limit(self, jobs: int) -> list[str]:
        """Limits joblib's workers to the jobs: an idle one dies of Ctrl-C, and kills the rest."""
        if "joblib" not in self.hydra.launcher._target_:
            return []
        batch = jobs if self.is_grid else self.hydra.sweeper.get("n_jobs")
        asked = import_module("joblib").effective_n_jobs(self.hydra.launcher.n_jobs)
        return [f"hydra.launcher.n_jobs={batch}"] if batch and asked > batch else []

    def checked(self, config_of: Callable[[list[str]], Config]) -> list[tuple[list[str], Config]]:
        """Loads every job's config, so that a typo in the last job stops the first."""
        configs = []
        for number, job in enumerate(self.jobs()):
            words = [*job, *_numbered(number)]
            folder = f"hydra.run.dir={Path('sweep', str(number))}"  # it stands in for the job's
            try:
                cfg = config_of(words if "resume" in texts_of(job) else [*words, folder])
            except UserError as error:
                own = " ".join(word for word in job if key_of(word) in self.swept)
                raise UserError(f"In the job {own}: {error}" if own else str(error)) from None
            configs.append((job, cfg))
        return configs

    def shown(self, config_of: Callable[[list[str]], Config]) -> list[tuple[list[str], Config]]:
        """Returns each job's config for `--cfg`, with the folder that the job would get."""
        composer, configs = self.composer, self.checked(config_of)
        for number, (job, cfg) in enumerate(configs):
            words = [*filter(is_hydras, self.words), *job, *_numbered(number)]
            words = [word for word in words if word not in composer.sources]
            with one_line_errors():
                tree = composer.load_configuration(composer.name, words, RunMode.RUN)
                HydraConfig.instance().set_config(tree)
                cfg.out = cfg.resume or job_folder(tree, tree.hydra, composer.overrides)
        return configs


def _numbered(number: int) -> list[str]:
    return [f"hydra.job.num={number}", f"hydra.job.id={number}"]


def _samples(word: str) -> Iterator[str]:
    key, _, text = word.partition("=")
    override = parsed(text)
    if override is None or not override.is_sweep_override():
        yield word
    elif isinstance(span := override.value(), IntervalSweep):
        assert span.start is not None and span.end is not None
        middle = (span.start + span.end) / 2
        yield f"{key}={int(middle) if isinstance(span.start + span.end, int) else middle}"
    else:
        most = 1 if override.is_range_sweep() else None
        yield from (f"{key}={v}" for v in itertools.islice(override.sweep_string_iterator(), most))
