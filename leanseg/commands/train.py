"""`leanseg train`: claim a folder, check the data, train, run the baseline, report."""

import gc
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from leanseg.config.data import crop_size
from leanseg.config.given import Given
from leanseg.config.load import key_of
from leanseg.config.run_folder import discard_if_unsaved
from leanseg.config.saved import CONFIG_FILE
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.datasets.earlier_runs import training_data
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.inference.rescoring import leak_count
from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.memory.planning.out_of_memory import out_of_memory_advice, surely_too_large
from leanseg.engine.memory.planning.real_size import is_the_demo, real_size
from leanseg.engine.memory.planning.resolve import anchor_paths, settled
from leanseg.engine.records.final_table import final_table
from leanseg.engine.records.summary import SUMMARY, Summary
from leanseg.engine.records.weights import FILE_NAME
from leanseg.engine.training import start
from leanseg.engine.training.deadline import Deadline
from leanseg.engine.training.stopping import saying_how_to_resume
from leanseg.engine.training.trainer import Trainer
from leanseg.engine.training.world import RunContext, World
from leanseg.errors import UserError
from leanseg.files import write_json
from leanseg.processes import program, shell_line
from leanseg.reports.baseline import baseline_summary, check_baseline
from leanseg.reports.finished import finished_summary
from leanseg.reports.pages.repeat import repeat_in_folds
from leanseg.reports.pages.run import write_run_page
from leanseg.reports.starting_model import starting_scores, updated
from leanseg.reports.twin import TRIAL_STEPS


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    summary: Summary = field(repr=False)  # as in its summary.json


def run(cfg: Config) -> Run:
    """Trains or resumes a run, compares it with its baseline, and writes its report."""
    if cfg.weights:
        raise UserError(f"Training does not read weights=. Did you mean init={cfg.weights}?")
    start.require_same_objects(cfg)
    anchor_paths(cfg)
    with start.claimed_run(cfg) as context:
        with saying_how_to_resume(cfg, context):
            summary = context.world.on_rank_zero(lambda: finished_summary(cfg, context.folder))
            if summary is None:
                asked, (cfg, data_set) = cfg, _prepare(cfg, context)
                trial = TRIAL_STEPS[pick_device(cfg).type]
                deadline = Deadline(asked, cfg, context.world, trial) if cfg.train.time else None
                summary = _train(cfg, data_set, context, deadline)
                if deadline and deadline.leaves_out_twin():
                    print("To save time, the twin is left out. baseline=memory keeps time for it.")
                    cfg = replace(cfg, baseline="none")
                summary = _compare_with_baseline(summary, cfg, data_set, context)
        _write_report(summary, cfg, context)
    return Run(context.folder.absolute(), summary)


def _prepare(cfg: Config, context: RunContext) -> tuple[Config, DataSet]:
    """Opens and checks the data, and chooses a value for every `auto` of the config."""
    folder, world, _ = context
    world.on_rank_zero(lambda: check_baseline(cfg))
    layer_backend(cfg)  # a wrong LEANSEG_BACKEND is refused before any work
    data_set = _open_data(cfg, world)
    for note in data_set.notes:
        print(note)
    world.on_rank_zero(lambda: start.check_monitor(cfg.train.monitor, data_set))
    first_crop, given = cfg.data.crop, start.given_as_at_first(cfg, folder, world)
    cfg = world.on_rank_zero(lambda: settled(cfg, data_set, pick_device(cfg), world.size))
    cfg = replace(cfg, given=given)
    if cfg.data.name == "demo" and cfg.data.crop != first_crop:  # its scenes have the crop's size
        data_set = _open_data(cfg, world)
    return cfg, data_set


def _train(
    cfg: Config, data_set: DataSet, context: RunContext, deadline: Deadline | None
) -> Summary:
    """Trains to the last step, or says what would fit if memory runs out."""
    folder, world, stop = context
    summary = trainer = None
    if not world.on_rank_zero(lambda: surely_too_large(cfg, data_set)):
        start.describe_run(cfg, data_set, folder, world)
        with suppress_out_of_memory():
            first = world.on_rank_zero(lambda: starting_scores(cfg, data_set))
            trainer = Trainer.build(cfg, data_set, context, deadline=deadline)  # or resumes
            trainer.history.init = updated(trainer.history.init, first)
            saved = deadline.to_save() if deadline else cfg
            with stop.listening():  # a signal now saves the run, and ends it between two steps
                # Only now, so that a resume which is refused leaves the run as it was.
                world.on_rank_zero(lambda: start.save_config(saved, data_set, folder))
                trainer.fit()  # for each step: load, forward, backward, update, validate, save
            summary = trainer.summary() | leak_count(data_set)
    del trainer  # the twin needs the room
    gc.collect()
    torch.cuda.empty_cache()
    if summary is None:
        if world.is_first and not cfg.resume:
            discard_if_unsaved(folder)  # so that a smaller size can have the same out=
        raise UserError(_memory_advice(cfg, data_set, folder))
    return summary


def _compare_with_baseline(
    summary: Summary, cfg: Config, data_set: DataSet, context: RunContext
) -> Summary:
    """Runs the twin with standard BN, or reads an earlier run, and writes summary.json."""
    folder, world, stop = context
    summary = summary | {"baseline": None, "finished": False}
    # Written twice, so that whatever happens to the twin, the run's own result is safe.
    with stop.listening():
        world.on_rank_zero(lambda: write_json(folder / SUMMARY, summary))
        if cfg.baseline == "train" and world.is_first:  # that twin takes as long as the run did
            write_run_page(folder, summary)
        try:
            summary["baseline"] = baseline_summary(cfg, data_set, context)
        except Exception as error:
            if world.is_first:
                _say_page(write_run_page(folder, summary, failure=str(error)))
            raise
        summary["finished"] = True
        world.on_rank_zero(lambda: write_json(folder / SUMMARY, summary))
    return summary


def _write_report(summary: Summary, cfg: Config, context: RunContext) -> None:
    """Prints the closing table, and writes report.html."""
    folder, world, _ = context
    print(f"\n{final_table(summary)}\n")
    if folds := repeat_in_folds(cfg, folder.resolve(), summary):
        print(f"{folds.notes[0]}\n  {folds.line}\n")
    page = world.on_rank_zero(lambda: _report_page(cfg, folder, summary))
    print(f"Weights: {folder / FILE_NAME} (step {summary['best_step']})")
    print(f"Charts:  {shell_line(program('tensorboard'), '--logdir', str(folder))}")
    _say_page(page)


def _report_page(cfg: Config, folder: Path, summary: Summary) -> Path | None:
    """Writes report.html. The demo's page also shows the saving at larger sizes."""
    estimate = None
    if is_the_demo(cfg, summary) and not cfg.train.time:
        write_run_page(folder, summary)  # in case the estimate is interrupted
        with suppress(UserError, RuntimeError, MemoryError):  # the run does not depend on it
            estimate = real_size(cfg.train.device)
    if estimate:
        print(f"{estimate}\n")
    return write_run_page(folder, summary, real_size=estimate)


def _say_page(page: Path | None) -> None:
    if page:
        print(f"Report:  {page}")


def _memory_advice(cfg: Config, data_set: DataSet, folder: Path) -> str:
    if not (folder / CONFIG_FILE).exists():
        return out_of_memory_advice(cfg, data_set)
    elsewhere = [item for item in cfg.overrides if key_of(item) != "out"]
    return (
        f"{out_of_memory_advice(replace(cfg, overrides=elsewhere), data_set)}\n"
        "Those commands start a new run. To keep this one, resume it with memory.recompute=max, "
        "or with data.batch halved and train.accumulate doubled."
    )


def _open_data(cfg: Config, world: World) -> DataSet:
    """Opens the data. Rank 0 downloads and checks it, and the others get its list of files."""
    crop = crop_size(cfg.data.crop)
    own, given = Path(cfg.resume) if cfg.resume else None, cfg.given
    if not (given and given.has_data):
        return world.on_rank_zero(lambda: training_data(cfg, crop, own))

    def holding(data_set: DataSet, objects: Given) -> DataSet:
        splits: dict[str, Any] = {"train": data_set.train, "val": data_set.val}
        held = {name: replace(s, items=getattr(objects, s.title)) for name, s in splits.items()}
        return replace(data_set, **held)

    # The user's own data sets do not travel: each rank joins the check's findings to its own.
    findings = world.on_rank_zero(lambda: holding(training_data(cfg, crop, own), Given()))
    return holding(findings, given)
