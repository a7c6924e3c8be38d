"""Gets the figures of a run's baseline: an earlier run, or its twin with standard batch norm."""

import gc
import json
import socket
import subprocess
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from leanseg.config.saved import CONFIG_FILE, changed_keys, read_config
from leanseg.config.schema import BASELINES, Config
from leanseg.data.source import DataSet
from leanseg.engine.device import pick_device
from leanseg.engine.inference.rescoring import READING_KEYS, record_scores, rescored, say_if_changed
from leanseg.engine.memory.budget import choose_budget, free_bytes
from leanseg.engine.memory.estimate.estimator import CannotEstimate
from leanseg.engine.memory.planning.out_of_memory import surely_too_large
from leanseg.engine.memory.planning.planner import Planner
from leanseg.engine.records.checkpoints import checkpoint_files
from leanseg.engine.records.log import METRICS, RunLog, read_records
from leanseg.engine.records.summary import SHARED_KEYS, SUMMARY, Summary, read_summary
from leanseg.engine.records.weights import FILE_NAME
from leanseg.engine.training.world import RunContext, World
from leanseg.errors import Stopped, UserError
from leanseg.processes import python_command, python_environment
from leanseg.reports.twin import DOES_NOT_FIT, GPU_IS_BUSY, train_twin
from leanseg.signals import StopRequest, deaf_children
from leanseg.sizes import parse_size

KILLED = -9  # as the kernel ends a process when the machine is out of memory
GRACE_SECONDS = 30.0  # for a twin to end by itself, once another rank's has failed or stopped
NOT_SCORED = "The baseline's weights cannot be scored on this data, so its mIoU is as recorded."


def check_baseline(cfg: Config) -> None:
    """Refuses a `baseline=` that can give no result, before training costs any time."""
    if cfg.baseline not in BASELINES:
        read_summary(Path(cfg.baseline))
    if cfg.baseline == "train" and cfg.train.time and "inplace" in cfg.bn.name:
        raise UserError(
            "With baseline=train the twin must make as many steps as the run, so train.time could "
            "not be kept. Add baseline=none or baseline=memory, or use train.steps in its place."
        )


def baseline_summary(cfg: Config, data_set: DataSet, context: RunContext) -> Summary | None:
    """Trains or measures the twin, or reads the earlier run, as `baseline=` says."""
    folder, world, stop = context
    if cfg.baseline == "none":
        return None
    if cfg.baseline not in BASELINES:
        return world.on_rank_zero(lambda: _earlier_run(cfg, data_set, folder))
    if cfg.bn.name.startswith("standard"):
        print("This run has standard BN, so it is its own twin.")
        return None

    trial = cfg.baseline == "memory"
    twin = _twin_config(cfg, folder)
    if not trial and world.on_rank_zero(lambda: _has_only_its_result(twin)):
        return world.on_rank_zero(lambda: _rescored_twin(twin, data_set))
    if beyond := world.on_rank_zero(lambda: _beyond_budget(twin, data_set)):
        return beyond
    print(f"Now the twin, with bn={twin.bn.name}" + (": only its step." if trial else "."))
    # Objects from Python stay in this process: they may be large, or hold open files.
    statuses = [] if cfg.from_python else world.gather(run_twin_process(twin, trial, world, stop))
    if GPU_IS_BUSY in statuses:
        print("The GPU takes one process at a time, so the twin runs in this one.")
    if cfg.from_python or GPU_IS_BUSY in statuses:
        statuses = world.gather(run_twin_here(twin, trial, world, stop, data_set))
    if signal := max(world.gather(stop.signal)):
        raise Stopped("Stopped in the twin's run. The run itself is complete.", 128 + signal)
    if not any(statuses):
        return world.on_rank_zero(lambda: _as_baseline(read_summary(Path(str(twin.out)))))
    return world.on_rank_zero(lambda: _failed(twin, data_set, statuses))


def rescored_baseline(
    baseline: Summary | None, cfg: Config, data_set: DataSet, folder: Path
) -> Summary | None:
    """Scores a finished run's baseline on the present data, without training or timing it."""
    if baseline is None or baseline["miou"] is None:
        return baseline
    if cfg.baseline not in BASELINES:
        return _rescored_if_possible(baseline, Path(cfg.baseline), cfg, data_set)
    twin = _twin_config(cfg, folder)
    if all(Path(str(twin.out), name).exists() for name in (SUMMARY, FILE_NAME)):
        return _rescored_twin(twin, data_set)
    return _rescored_if_possible(baseline, Path(str(twin.out)), cfg, data_set)


def _twin_config(cfg: Config, folder: Path) -> Config:
    return replace(
        cfg,
        bn=replace(cfg.bn, name=cfg.bn.name.replace("inplace", "standard")),
        baseline="none",
        out=str(folder.resolve() / ("baseline_step" if cfg.baseline == "memory" else "baseline")),
        resume=None,
    )


def _has_only_its_result(twin: Config) -> bool:
    """Whether the twin has finished and lost its checkpoints, so that it would start again."""
    run = Path(str(twin.out))
    if checkpoint_files(run) or not all((run / name).exists() for name in (SUMMARY, FILE_NAME)):
        return False
    return changed_keys(read_config(run / CONFIG_FILE), twin).keys() <= READING_KEYS


def _rescored_twin(twin: Config, data_set: DataSet) -> Summary:
    run = Path(str(twin.out))
    recorded = read_summary(run)
    summary = rescored(recorded, run, twin, data_set)
    record_scores(recorded, summary, run, twin)
    return _as_baseline(summary)


def _rescored_if_possible(baseline: Summary, run: Path, cfg: Config, data_set: DataSet) -> Summary:
    """Scores the baseline again. If its weights are gone or unfit, its old figures stand."""
    note = baseline.get("note", "").removesuffix(NOT_SCORED).strip()
    try:
        summary = rescored(baseline, run, cfg, data_set)
        say_if_changed(baseline, summary, "The baseline")
    except UserError:
        summary, note = baseline, f"{note} {NOT_SCORED}".strip()
    return summary | {"note": note} if note or "note" in summary else summary


def _job(twin: Config, trial: bool) -> dict[str, Any]:
    return {"config": asdict(twin), "trial": trial, "threads": torch.get_num_threads()}


def run_twin_here(
    twin: Config, trial: bool, world: World, stop: StopRequest, data_set: DataSet | None = None
) -> int:
    """Runs the twin in this process, and returns its exit status."""
    status = train_twin(_job(twin, trial), stop, twin.given, data_set)
    gc.collect()
    if world.size > 1 and status in (1, DOES_NOT_FIT):  # the other ranks wait for this one's step
        cause = "ran out of memory" if status == DOES_NOT_FIT else "lost another rank"
        raise UserError(
            f"The twin {cause} on rank {world.rank}. The run itself is complete: resume it with "
            "baseline=none."
        )
    return status


def run_twin_process(twin: Config, trial: bool, world: World, stop: StopRequest) -> int:
    """Runs the twin in a process of its own, and returns its exit status."""
    environment = python_environment()
    if world.size > 1:  # the twins form a world of their own, which rank 0's twin hosts
        environment["MASTER_PORT"] = str(world.on_rank_zero(_free_port))
        environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    with deaf_children():
        command = python_command("leanseg.reports.twin")
        child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0)

    def tell(line: str) -> None:
        assert child.stdin is not None
        with suppress(OSError):  # it has ended already, and its status says why
            child.stdin.write(f"{line}\n".encode())

    with child:
        try:
            tell(json.dumps(_job(twin, trial)))
            # Under NCCL a twin would wait on for a dead peer, so the parents watch together.
            statuses: list[int | None] = [None]
            while None in statuses and not any(statuses):
                if stop:
                    tell("stop")
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.1)
                statuses = world.gather(child.poll())
            return child.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return 1
        finally:
            child.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _beyond_budget(twin: Config, data_set: DataSet) -> Summary | None:
    """Estimates a twin that will not fit: a CPU would swap, or have some process killed."""
    if surely_too_large(twin, data_set):
        return _estimated(twin, data_set, "it needs more memory than is free")
    if twin.memory.budget:
        budget = choose_budget(pick_device(twin), parse_size(twin.memory.budget))
        with suppress(CannotEstimate):
            estimate = _estimated(twin, data_set, f"it needs more than memory.budget, {budget}")
            return estimate if estimate["peak_bytes"] > budget.tensors else None
    return None


def _failed(twin: Config, data_set: DataSet, statuses: list[int]) -> Summary:
    if DOES_NOT_FIT in statuses:
        return _estimated(twin, data_set, "it ran out of memory")
    if KILLED in statuses:
        estimate = _estimated(twin, data_set, "the system ended it for lack of memory")
        if estimate["peak_bytes"] > free_bytes(torch.device("cpu")) / 2:
            return estimate
    raise UserError(
        f"The twin ended with status {next(filter(None, statuses))}. The run itself is complete: "
        "resume it to try the twin again, or resume it with baseline=none."
    )


def _estimated(twin: Config, data_set: DataSet, reason: str) -> Summary:
    planner = Planner(twin, data_set)
    return dict.fromkeys(SHARED_KEYS) | {
        **planner.step(planner.asked)._asdict(),
        "monitor": twin.train.monitor,
        "score": None,
        "backend": "standard",
        "bn": twin.bn.name,
        "fits": False,
        "estimated": True,
        "note": f"The twin does not fit: {reason}. Figures with ~ are estimates from shapes.",
    }


def _earlier_run(cfg: Config, data_set: DataSet, folder: Path) -> Summary:
    earlier = Path(cfg.baseline)
    summary = _as_baseline(read_summary(earlier))
    if (earlier / METRICS).is_file():
        with RunLog(folder / "baseline_earlier", earlier.name) as log:  # for the same charts
            for record in read_records(earlier):
                log.write(record)
    summary["note"] = f"The baseline is the earlier run {earlier}."
    with suppress(UserError):
        keys = set(changed_keys(read_config(earlier / CONFIG_FILE), cfg)) - {"bn.name", "baseline"}
        if keys:
            summary["note"] += f" It also differs in {', '.join(sorted(keys))}."
    if summary["miou"] is None:  # a twin that only measured its step
        return summary
    return _rescored_if_possible(summary, earlier, cfg, data_set)


def _as_baseline(summary: Summary) -> Summary:
    own = {key: value for key, value in summary.items() if key not in ("baseline", "finished")}
    return own | {"fits": True, "estimated": False}
