"""`leanseg train`: claim a folder, check the data, train, run the baseline, report."""

import gc
import os
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from leanseg.config.data import crop_size
from leanseg.config.load import key_of
from leanseg.config.run_folder import claimed, discard_if_unsaved, make_room, new_folder
from leanseg.config.saved import CONFIG_FILE, as_yaml, changed_keys, network_overrides, read_config
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.datasets.earlier_runs import training_data
from leanseg.engine.device import layer_backend, pick_device
from leanseg.engine.inference.rescoring import READING_KEYS, leak_count, record_scores, rescored
from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.memory.planning.out_of_memory import out_of_memory_advice, surely_too_large
from leanseg.engine.memory.planning.real_size import is_the_demo, real_size
from leanseg.engine.memory.planning.resolve import anchor_paths, settled
from leanseg.engine.records.checkpoints import checkpoint_files
from leanseg.engine.records.summary import (
    SUMMARY,
    Summary,
    how_to_go_on,
    read_summary,
    remove_summary,
    report,
)
from leanseg.engine.records.weights import FILE_NAME, read_info
from leanseg.engine.training.given import (
    checked_items,
    given_as_at_first,
    require_same_objects,
    save_first_weights,
)
from leanseg.engine.training.model import model_spec
from leanseg.engine.training.resume import require_same_classes
from leanseg.engine.training.trainer import Trainer
from leanseg.engine.training.world import (
    RunContext,
    World,
    failing_alone,
    is_lost_rank,
    join_world,
    spans_machines,
)
from leanseg.errors import Stopped, UserError
from leanseg.files import write_json, write_text
from leanseg.processes import program, python_line, shell_line, train_line
from leanseg.reports.baseline import baseline_summary, check_baseline, rescored_baseline
from leanseg.reports.pages.run import write_run_page
from leanseg.signals import StopRequest

UNSETTLED_CROP = (512, 512)  # opens the data while data.crop is still auto


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    summary: Summary = field(repr=False)  # as in its summary.json


def run(cfg: Config) -> Run:
    if cfg.weights:
        raise UserError(f"Training does not read weights=. Did you mean init={cfg.weights}?")
    require_same_objects(cfg)
    world = join_world(pick_device(cfg))
    anchor_paths(cfg)
    with ExitStack() as stack:
        if not world.is_first:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        folder = world.on_rank_zero(lambda: _claim(cfg, stack))
        try:
            with failing_alone():
                finished = world.on_rank_zero(lambda: _finished(cfg, folder))
                summary = finished or _train(cfg, folder, world)
        except UserError as error:
            raise UserError(f"{error}{_how_to_resume(cfg, folder)}") from None
        except Stopped as stop:
            message = f"{stop}{_how_to_resume(cfg, folder)}" if world.is_first else ""
            raise Stopped(message, stop.status) from None
        except KeyboardInterrupt:
            raise Stopped(f"Interrupted.{_how_to_resume(cfg, folder)}", 130) from None
        except RuntimeError as error:
            if not (cause := _outside_cause(error, world)):
                raise
            raise Stopped(f"error: {cause}{_how_to_resume(cfg, folder)}", 1) from None
        print(f"\n{report(summary)}\n")
        page = world.on_rank_zero(lambda: _report_page(cfg, folder, summary))
        print(f"Weights: {folder / FILE_NAME} (step {summary['best_step']})")
        print(f"Charts:  {shell_line(program('tensorboard'), '--logdir', str(folder))}")
        _say_page(page)
    return Run(folder.absolute(), summary)


def _report_page(cfg: Config, folder: Path, summary: Summary) -> Path | None:
    estimate = None
    if is_the_demo(cfg, summary):
        write_run_page(folder, summary)  # in case the estimate is interrupted
        with suppress(UserError, RuntimeError, MemoryError):  # the run does not depend on it
            estimate = real_size()
    if estimate:
        print(f"{estimate}\n")
    return write_run_page(folder, summary, real_size=estimate)


def _say_page(page: Path | None) -> None:
    if page:
        print(f"Report:  {page}")


def _claim(cfg: Config, stack: ExitStack) -> Path:
    root = cfg.data.root and Path(cfg.data.root).resolve()
    if not cfg.out and root and Path("runs").resolve().is_relative_to(root):
        raise UserError(
            f"The run would go into runs/ inside your data, {root}. Name a folder with out=, or "
            "start from outside the data."
        )
    folder = Path(cfg.out) if cfg.out else new_folder(f"{cfg.data.name}_{cfg.bn.name}")
    stack.enter_context(claimed(folder, resuming=bool(cfg.resume)))
    return folder


def _finished(cfg: Config, folder: Path) -> Summary | None:
    """The summary of a resumed run that has nothing left to do, on the present data."""
    if not (cfg.resume and (folder / SUMMARY).exists()):
        return None
    recorded = read_summary(folder)
    changes = changed_keys(read_config(folder / CONFIG_FILE), cfg)
    if not recorded.get("finished") or changes.keys() - READING_KEYS:
        return None
    # With a checkpoint the trainer can do more: the last step's weights may now be the best.
    has_checkpoint = bool(checkpoint_files(folder))
    if has_checkpoint and (changes or not (folder / FILE_NAME).exists()):
        return None
    if cfg.data.root and not changes and not os.path.exists(cfg.data.root):
        print(f"{folder} has finished. {cfg.data.root} is gone, so its scores are as recorded.")
        return recorded
    data_set = training_data(cfg, crop_size(cfg.data.crop), folder)
    require_same_classes(read_info(folder).classes, data_set.classes)
    summary = rescored(recorded, folder, cfg, data_set, keep_findings=True)
    if has_checkpoint and summary != recorded:
        return None
    baseline = rescored_baseline(recorded["baseline"], cfg, data_set, folder)
    summary = summary | {"baseline": baseline} | leak_count(data_set)
    _say_changes(changes)
    record_scores(recorded, summary, folder, cfg)
    print(f"{folder} has finished. {how_to_go_on(summary)}")
    return summary


def _train(cfg: Config, folder: Path, world: World) -> Summary:
    world.on_rank_zero(lambda: check_baseline(cfg))
    layer_backend(cfg)  # a wrong LEANSEG_BACKEND is refused before any work
    data_set = _open_data(cfg, world)
    for note in data_set.notes:
        print(note)
    first_crop, given = cfg.data.crop, given_as_at_first(cfg, folder, world)
    cfg = world.on_rank_zero(lambda: settled(cfg, data_set, pick_device(cfg), world.size))
    cfg = replace(cfg, given=given)
    if cfg.data.name == "demo" and cfg.data.crop != first_crop:  # its scenes have the crop's size
        data_set = _open_data(cfg, world)

    stop, summary = StopRequest(), None
    if not world.on_rank_zero(lambda: surely_too_large(cfg, data_set)):
        with suppress_out_of_memory():
            summary = _train_ours(cfg, data_set, folder, world, stop)
    gc.collect()  # the twin needs the room
    torch.cuda.empty_cache()
    if summary is None:
        if world.is_first and not cfg.resume:
            discard_if_unsaved(folder)  # so that a smaller size can have the same out=
        raise UserError(_memory_advice(cfg, data_set, folder))

    # Written twice, so that whatever happens to the twin, the run's own result is safe.
    with stop.listening():
        summary |= {"baseline": None, "finished": False}
        world.on_rank_zero(lambda: write_json(folder / SUMMARY, summary))
        if cfg.baseline == "train" and world.is_first:  # that twin takes as long as the run did
            write_run_page(folder, summary)
        try:
            summary["baseline"] = baseline_summary(cfg, data_set, folder, world, stop)
        except Exception as error:
            if world.is_first:
                _say_page(write_run_page(folder, summary, failure=str(error)))
            raise
        summary["finished"] = True
        world.on_rank_zero(lambda: write_json(folder / SUMMARY, summary))
    return summary


def _train_ours(
    cfg: Config, data_set: DataSet, folder: Path, world: World, stop: StopRequest
) -> Summary:
    print(_describe(cfg, data_set, folder, world))
    if cfg.train.compile and cfg.memory.recompute != "none":
        print(f"With memory.recompute={cfg.memory.recompute}, the network runs without compiling.")
    trainer = Trainer.build(cfg, data_set, RunContext(folder, world, stop))
    with stop.listening():
        world.on_rank_zero(
            lambda: _save_config(cfg, data_set, folder)
        )  # only now, after every refusal
        trainer.fit()
    return trainer.summary() | leak_count(data_set)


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
    """Rank 0 downloads and checks, and the others get its list of files."""
    crop = UNSETTLED_CROP if cfg.data.crop == "auto" else crop_size(cfg.data.crop)
    check = partial(training_data, cfg, crop, Path(cfg.resume) if cfg.resume else None)
    if cfg.given and cfg.given.has_data:
        return checked_items(check, cfg.given, world)
    return world.on_rank_zero(check)


def _save_config(cfg: Config, data_set: DataSet, folder: Path) -> None:
    if cfg.resume:
        changes = changed_keys(read_config(folder / CONFIG_FILE), cfg)
        _say_changes(changes)
        moves_the_rate = any(key.startswith(("optim.", "train.steps")) for key in changes)
        if cfg.baseline == "train" and moves_the_rate:
            print("The baseline run gets the new learning rate at its own last step.")
        remove_summary(folder)
    else:
        make_room(folder)
        save_first_weights(cfg, folder)
    if data_set.tables:
        data_set.tables.write(folder)
    write_text(folder / CONFIG_FILE, as_yaml(cfg))


def _say_changes(changes: dict[str, tuple[Any, Any]]) -> None:
    for key, (old, new) in changes.items():
        print(f"{key} changes from {old} to {new}.")


def _describe(cfg: Config, data_set: DataSet, folder: Path, world: World) -> str:
    height, width = crop_size(cfg.data.crop)
    device = pick_device(cfg)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    where += f", {world.size} ranks" if world.size > 1 else ""
    name = "from Python" if "train_set" in cfg.from_python else cfg.data.name
    batches = f"{cfg.train.accumulate} batches of " if cfg.train.accumulate > 1 else ""
    return (
        f"Run:     {folder}\n"
        f"Model:   {model_spec(cfg, data_set).title}, bn={cfg.bn.name}, "
        f"back end: {layer_backend(cfg)}\n"
        f"Data:    {name}, {len(data_set.classes)} classes, {len(data_set.train):,} "
        f"training and {len(data_set.val):,} validation images\n"
        f"Plan:    {cfg.train.steps:,} steps of {batches}{cfg.data.batch}×{height}×{width}, "
        f"{cfg.optim.name}, {cfg.train.precision}, on {where}"
    )


def _outside_cause(error: RuntimeError, world: World) -> str | None:
    """A process that died is no bug of ours, and a traceback would say nothing about it."""
    if world.size > 1 and is_lost_rank(error):
        return f"Rank {world.rank} lost contact with another rank, which has died or frozen."
    if str(error).startswith("DataLoader worker"):
        return (
            "A loader worker died, most likely for lack of memory or of shared memory "
            "(Docker's --shm-size). Lower data.workers."
        )
    if "</torch_" in str(error):  # the name of a worker's batch in shared memory
        return "Shared memory is full. Raise Docker's --shm-size, or lower data.workers."
    return None


def _how_to_resume(cfg: Config, folder: Path) -> str:
    if not (folder / CONFIG_FILE).exists():
        return ""
    shared = f"\nEvery machine must see {folder / CONFIG_FILE}." if spans_machines() else ""
    words = [f"resume={folder}", *([] if "network" in cfg.from_python else network_overrides(cfg))]
    line = python_line(words, cfg.from_python) if cfg.given else train_line(*words)
    return f"\nTo continue: {line}{shared}"
