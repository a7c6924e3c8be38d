"""Runs a sweep through Hydra, and ends it with a table whatever has happened."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, env_override

from leanseg.config.hydra_state import own_hydra
from leanseg.config.keys import first_line
from leanseg.config.run_folder import new_folder
from leanseg.config.schema import Config
from leanseg.config.sweep.job import STOPPED, Job, SweepEnded
from leanseg.config.sweep.ledger import Ledger
from leanseg.config.sweep.plan import Plan
from leanseg.config.sweep.table import report
from leanseg.config.words import SWEEP_DIR, literal, quoted
from leanseg.errors import UserError
from leanseg.processes import python_environment
from leanseg.signals import ORDERS, SIGNALS, StopRequest


class _EndOfSweep(StopRequest):
    """Ends a sweep on a signal, after its jobs have saved. The launcher would kill them."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def ask(self, number: int, _frame: Any = None) -> None:
        is_first = not self
        super().ask(number)
        if is_first:
            self.ledger.close()
            self.ledger.wait()
            raise SweepEnded(128 + number)


@own_hydra()
def sweep(
    command: str,
    words: list[str],
    config_of: Callable[[list[str]], Config],
    in_process: Callable[[list[str]], int],
) -> int:
    plan = Plan(words)
    configs = [cfg for _, cfg in plan.checked(config_of)]
    is_first = os.environ.get("RANK", "0") == "0"
    with ExitStack() as stack:
        if is_first:
            folder = Path(plan.folder) if plan.folder else _new_folder(configs)
        else:  # rank 0 tells the others each run's folder
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ledger = Ledger(folder, on_cluster=plan.on_cluster)
        stack.callback(ledger.remove)
        # A launcher's jobs may run at once, and would overwrite the report beside shared weights.
        needs_folders = command == "train" or (command == "evaluate" and not plan.is_local)
        job = Job(
            command,
            typed=words,
            shared=plan.shared,
            ledger=ledger,
            gives_folders=needs_folders or bool(plan.folder),
            raises=not plan.is_grid,
            # A process each, so that no job's memory counts another's. But torchrun's ranks can
            # meet only once, so there the jobs share theirs.
            in_process=in_process if "RANK" in os.environ else None,
            is_submitted=plan.is_submitted,
        )
        overrides = plan.words + plan.worker_limit(len(configs))
        overrides += [] if is_first else ["hydra/hydra_logging=none"]
        if plan.out or not (plan.folder and is_first):
            overrides.append(f"{SWEEP_DIR}={quoted(literal(str(folder)))}")
        try:
            status = _launch(plan, job, overrides)
        finally:
            if (outcomes := ledger.outcomes()) and is_first:
                report(outcomes, plan.swept, folder)
    failed = [outcome.status or 1 for outcome in outcomes if outcome.status != 0]
    if is_first and (status or failed):
        ending = "The sweep ended early" if status else f"{len(failed)} of {len(outcomes)} failed"
        print(f"{ending}.", file=sys.stderr)
        if job.resumes and plan.is_grid and {status, *failed} & {*STOPPED, 1}:
            print(f"Run the same command with out={folder} to pick up from here.", file=sys.stderr)
    return status or next(iter(failed), 0)


def _launch(plan: Plan, job: Job, overrides: list[str]) -> int:
    hydra = plan.composer.hydra(job.command)
    lost: list[str] = []
    try:
        with (
            env_override(python_environment()),  # a launcher's processes must find this leanseg too
            # Logging out of a cluster must not end its jobs.
            _EndOfSweep(job.ledger).listening(ORDERS if plan.on_cluster else SIGNALS),
            ExitStack() as stack,
        ):
            if plan.is_submitted:
                lost = stack.enter_context(_outliving_lost_jobs())
            hydra.multirun(plan.composer.name, job, overrides)
    except SweepEnded as end:
        return end.status
    except Exception as error:
        if isinstance(error, UserError) or job.in_process:
            raise
        job.ledger.wait()  # a launcher gives up at the first job that it loses
        raise UserError(f"Hydra's sweep ended: {first_line(error.__cause__ or error)}") from None
    return 1 if lost else 0


@contextmanager
def _outliving_lost_jobs() -> Iterator[list[str]]:
    """Gives a submitit job that dies an empty result, and yields the ids of those that did.

    Hydra's launcher would give up at the first, while the others still run or wait in the queue.
    """
    kind, errors = import_module("submitit").Job, import_module("submitit.core.utils")
    results = kind.results
    lost: list[str] = []

    def results_or_none(job: Any) -> Any:
        try:
            return results(job)
        except errors.UncompletedJobError:
            print(f"submitit's job {job.job_id} died: see {job.paths.folder}.", file=sys.stderr)
            lost.append(job.job_id)
            return [JobReturn(status=JobStatus.COMPLETED)]

    kind.results = results_or_none
    try:
        yield lost
    finally:
        kind.results = results


def _new_folder(configs: list[Config]) -> Path:
    for root in filter(None, (cfg.data.root for cfg in configs)):
        if Path("runs").resolve().is_relative_to(Path(root).resolve()):
            raise UserError(
                f"The sweep would go into runs/ inside your data, {root}. Name a folder with out=, "
                "or start from outside the data."
            )
    return new_folder("sweep")
