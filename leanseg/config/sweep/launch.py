"""Runs a sweep through Hydra, and ends it with a table whatever has happened."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks  # a sweeper needs one, and it has no public name
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.types import HydraContext

from leanseg.config.hydra_state import own_hydra
from leanseg.config.load import expose_hydra
from leanseg.config.run_folder import new_folder
from leanseg.config.schema import Config
from leanseg.config.sweep.job import Job, SweepEnded
from leanseg.config.sweep.ledger import Ledger
from leanseg.config.sweep.plan import Plan
from leanseg.config.sweep.table import STOPPED, report
from leanseg.config.words import literal
from leanseg.errors import UserError, first_line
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
    """Runs every job of a multirun, and returns the exit status."""
    is_first = os.environ.get("RANK", "0") == "0"
    plan = Plan(words if is_first else [*words, "hydra/hydra_logging=none"])
    configs = [cfg for _, cfg in plan.checked(config_of)]
    hydra = plan.tree.hydra
    if plan.is_joblib:  # a worker without a job would die of Ctrl-C, and kill the rest
        batch = len(configs) if plan.is_grid else hydra.sweeper.get("n_jobs")
        asked = import_module("joblib").effective_n_jobs(hydra.launcher.n_jobs)
        hydra.launcher.n_jobs = min(asked, batch or asked)
    with ExitStack() as stack:
        if is_first:
            folder = Path(plan.folder) if plan.folder else _new_folder(configs)
        else:  # rank 0 tells the others each run's folder
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if plan.out or not (plan.folder and is_first):
            hydra.sweep.dir = plan.sweep_dir = literal(str(folder))
        ledger = Ledger(folder, on_cluster=plan.on_cluster)
        stack.callback(ledger.remove)
        job = Job(command, plan, ledger, in_process if "RANK" in os.environ else None)
        try:
            status = _launch(plan, job)
        finally:
            if (outcomes := ledger.outcomes()) and is_first:
                report(outcomes, [key.lstrip("+") for key in plan.axes], folder)
    failed = [outcome.status or 1 for outcome in outcomes if outcome.status != 0]
    if is_first and (status or failed):
        ending = "The sweep ended early" if status else f"{len(failed)} of {len(outcomes)} failed"
        print(f"{ending}.", file=sys.stderr)
        if job.resumes and plan.is_grid and {status, *failed} & {*STOPPED, 1}:
            print(f"Run the same command with out={folder} to pick up from here.", file=sys.stderr)
    return status or next(iter(failed), 0)


def _launch(plan: Plan, job: Job) -> int:
    """Hands the swept keys to Hydra's sweeper, which has its launcher call `job`."""
    tree, name = plan.tree, plan.tree.hydra.job.config_name
    expose_hydra(tree)
    try:
        with (
            env_override(python_environment()),  # a launcher's processes must find this leanseg too
            # Logging out of a cluster must not end its jobs.
            _EndOfSweep(job.ledger).listening(ORDERS if plan.on_cluster else SIGNALS),
            ExitStack() as stack,
        ):
            lost = stack.enter_context(_outliving_lost_jobs()) if plan.is_submitted else []
            callbacks = Callbacks(tree)
            callbacks.on_multirun_start(config=tree, config_name=name)
            context = HydraContext(plan, callbacks)  # type: ignore[arg-type]
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=job, config=tree
            )
            sweeper.sweep([f"{key}={text}" for key, text in plan.axes.items()])
            callbacks.on_multirun_end(config=tree, config_name=name)
    except SweepEnded as end:
        return int(end.args[0])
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
