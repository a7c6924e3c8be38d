"""The task that Hydra's launchers call: one command, in a process of its own."""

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
from leanseg.config.load import chosen_out, job_folder
from leanseg.config.saved import evaluation_folder, is_run_of, scored_split
from leanseg.config.sweep.ledger import Ledger, Outcome
from leanseg.config.words import SWEEP_DIR, literal, quoted
from leanseg.signals import SIGNALS, StopRequest, ignore_ctrl_c

RESULT_FILES = {"train": "summary.json", "evaluate": "evaluation.json"}
STOPPED = tuple(128 + number for number in SIGNALS)


class JobFailed(Exception):
    """Tells a sweeper that learns from the scores that this job has none."""


class SweepEnded(BaseException):
    """Ends the whole sweep. Hydra would take an Exception for one job's failure, and go on."""

    def __init__(self, status: int) -> None:
        self.status = status


class _Stop(StopRequest):
    """Asks a job to stop when this process gets a signal, or the sweep ends."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __bool__(self) -> bool:
        return super().__bool__() or not self.ledger.is_open()


@dataclass
class Job:
    command: str
    typed: list[str]  # the sweep's own command line
    shared: list[str]  # what a job needs beside the words that the sweeper gives it
    ledger: Ledger
    gives_folders: bool  # or else, without out=, the command writes where it would alone
    raises: bool  # Hydra's basic sweeper would end at a job that does
    in_process: Callable[[list[str]], int] | None
    is_submitted: bool  # by submitit
    sweep_process: int = field(default_factory=os.getpid)

    def __call__(self, cfg: DictConfig) -> float | None:
        hydra: Any = HydraConfig.get()
        is_local = os.getpid() == self.sweep_process
        if not is_local:
            ignore_ctrl_c()  # joblib kills the jobs that are saving if an idle worker dies of it
            if self.ledger.owner and not self.is_submitted:  # nor would that worker end by itself
                processes.end_with(self.ledger.owner)
        with suppress(OSError):
            os.rmdir(hydra.runtime.output_dir)  # Hydra has made it, and the command may not use it
        words: Any = OmegaConf.to_container(hydra.overrides.task)
        outcome = Outcome(hydra.job.num, words, cfg.resume or self._folder(cfg, hydra))
        words = [*self.shared, *words]
        if "${hydra:" in OmegaConf.to_yaml(cfg):
            words += [f"hydra.job.num={hydra.job.num}", f"hydra.job.id={hydra.job.id}"]
        if outcome.folder and not cfg.resume:
            words.append(f"out={quoted(literal(outcome.folder))}")
        heard = self._attempt(words, outcome)
        # SLURM sends SIGTERM ahead of the notice that requeues a pre-empted job. So submitit's
        # jobs go on after it: one that ended here would count as finished.
        while self.is_submitted and heard == signal.SIGTERM:
            heard = self._attempt(words, outcome)
        # Under torchrun one rank can fail alone, and the others would wait for it for ever.
        if outcome.status and is_local and (heard or self.in_process):
            raise SweepEnded(outcome.status)
        if outcome.status and self.is_submitted:
            atexit.register(os._exit, outcome.status)  # for the scheduler; submitit would say 0
        score: float | None = outcome.figures.get("score")
        if self.raises and (score is None or math.isnan(score)):
            raise JobFailed(f"job {outcome.number} has no score")
        return score

    @property
    def resumes(self) -> bool:
        """Whether a job goes on with the run that it began. torchrun's ranks could not agree."""
        return self.command == "train" and not self.in_process

    def _folder(self, cfg: DictConfig, hydra: Any) -> str | None:
        if self.gives_folders or chosen_out(cfg, self.typed, SWEEP_DIR):
            return job_folder(cfg, hydra, self.typed)
        if self.command == "evaluate" and cfg.weights:  # the table needs the score from there
            split = scored_split(list(hydra.overrides.task), cfg.evaluate.split)
            return str(evaluation_folder(Path(cfg.weights), split))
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
                outcome.figures = {} if outcome.status else self._figures(outcome.folder)
        except Exception as refusal:
            if not (self.is_submitted and stop.signal):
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

    def _figures(self, folder: str | None) -> dict[str, Any]:
        if not (folder and self.command in RESULT_FILES):
            return {}
        try:
            result = json.loads(Path(folder, RESULT_FILES[self.command]).read_bytes())
        except (OSError, ValueError):  # only rank 0 has it
            return {}
        figures = {key: result.get(key) for key in ("miou", "peak_bytes", "step_seconds")}
        return {"score": result.get("score", result["miou"]), **figures}
