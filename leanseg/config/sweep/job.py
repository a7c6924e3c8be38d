"""The task that Hydra's launchers call: it runs one command of a sweep, in a process of its own."""

import atexit
import json
import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from leanseg import processes
from leanseg.config.members import as_paths
from leanseg.config.saved import evaluation_folder, is_run_of, scored_split
from leanseg.config.sweep.ledger import Ledger, Outcome
from leanseg.config.sweep.plan import Plan, job_words
from leanseg.config.words import literal, quoted
from leanseg.signals import SIGNALS, StopRequest, ignore_ctrl_c

RESULT_FILES = {"train": "summary.json", "evaluate": "evaluation.json"}


class SweepEnded(BaseException):
    """Ends the sweep with an exit status. Hydra would take an Exception for one job's failure."""


class _Stop(StopRequest):
    """Asks a job to stop when this process gets a signal, or the sweep ends."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __bool__(self) -> bool:
        return super().__bool__() or not self.ledger.is_open()


@dataclass
class Job:
    """Runs a command with the overrides that the sweeper chose, and records how it ended."""

    command: str
    plan: Plan
    ledger: Ledger
    # A process each, so that no job's memory counts another's. But torchrun's ranks can meet only
    # once, so there this function runs the jobs.
    in_process: Callable[[list[str]], int] | None
    sweep_process: int = field(default_factory=os.getpid)

    def __call__(self, cfg: DictConfig) -> float | None:
        """Runs the job, and returns its score for the sweeper."""
        hydra: Any = HydraConfig.get()
        is_local, is_submitted = os.getpid() == self.sweep_process, self.plan.is_submitted
        if not is_local:
            ignore_ctrl_c()  # joblib kills the jobs that are saving if an idle worker dies of it
            if self.ledger.owner and not is_submitted:  # nor would that worker end by itself
                processes.end_with(self.ledger.owner)
        with suppress(OSError):
            os.rmdir(hydra.runtime.output_dir)  # Hydra has made it, and the command may not use it
        task: Any = OmegaConf.to_container(hydra.overrides.task)
        outcome = Outcome(hydra.job.num, task, cfg.resume or self._folder(cfg, hydra, task))
        words = job_words(cfg, hydra, outcome.folder)
        # SLURM sends SIGTERM ahead of the notice that requeues a pre-empted job. So submitit's
        # jobs go on after it: one that ended here would count as finished.
        while (heard := self._attempt(words, outcome)) == signal.SIGTERM and is_submitted:
            pass
        # Under torchrun one rank can fail alone, and the others would wait for it for ever.
        if outcome.status and is_local and (heard or self.in_process):
            raise SweepEnded(outcome.status)
        if outcome.status and is_submitted:
            atexit.register(os._exit, outcome.status)  # for the scheduler; submitit would say 0
        score: float | None = outcome.figures.get("score")
        # A search needs the error, to count the trial as failed. A grid would end at it.
        if not self.plan.is_grid and (score is None or math.isnan(score)):
            raise RuntimeError(f"job {outcome.number} has no score")
        return score

    @property
    def resumes(self) -> bool:
        """Whether a job goes on with the run that it began. torchrun's ranks could not agree."""
        return self.command == "train" and not self.in_process

    def _folder(self, cfg: DictConfig, hydra: Any, task: list[str]) -> str | None:
        """Names the job's folder, or returns None to let the command write where it would alone."""
        # A launcher's jobs may run at once, and would overwrite the report beside shared weights.
        is_shared = self.command == "evaluate" and not self.plan.is_local
        if self.command == "train" or is_shared or self.plan.folder:
            return self.plan.job_folder(cfg, hydra)
        if self.command == "evaluate" and cfg.weights:  # the table needs the score from there
            weights = as_paths(cfg.weights)
            return str(evaluation_folder(weights, scored_split(task, cfg.evaluate.split)))
        return None

    def _attempt(self, words: list[str], outcome: Outcome) -> int:
        """Runs the command if the sweep still wants it, and returns any signal that stopped it."""
        if not self.ledger.is_open():
            return 0
        folder, is_again = str(outcome.folder), self.ledger.has_begun(outcome.number)
        if self.resumes and is_run_of(Path(folder), words, same_files=is_again):
            words = [*words, f"resume={quoted(literal(folder))}"]
        stop, outcome.status = _Stop(self.ledger), None
        try:
            with stop.listening(() if self.in_process else SIGNALS), self.ledger.running(outcome):
                outcome.status = self._run([self.command, *words], stop)
                outcome.figures = {} if outcome.status else self._figures(folder)
        except Exception as refusal:
            if not (self.plan.is_submitted and stop.signal):
                raise
            print(refusal, file=sys.stderr)  # to requeue the job, which must not end the sweep
            return 0
        return stop.signal

    def _run(self, words: list[str], stop: StopRequest) -> int:
        if self.in_process:
            return self.in_process(words)
        status = processes.run_child(processes.python_command("leanseg", *words), stop)
        if stop.signal or (stop and status):
            return 128 + (stop.signal or signal.SIGTERM)
        return status if status >= 0 else 128 - status

    def _figures(self, folder: str) -> dict[str, Any]:
        """Reads the figures for the closing table from the job's result."""
        try:
            result = json.loads(Path(folder, RESULT_FILES[self.command]).read_bytes())
        except (KeyError, OSError, ValueError):  # only some commands have one, and only on rank 0
            return {}
        figures = {key: result.get(key) for key in ("miou", "images", "peak_bytes", "step_seconds")}
        figures["miou_low"], figures["miou_high"] = result.get("miou_interval") or (None, None)
        return {"score": result.get("score", result["miou"]), **figures}
