"""From a resolved config to a trainer: with its first weights, or those of its last checkpoint."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from leanseg.assembly.loading import Loading, scale_of
from leanseg.assembly.monitor import checked_monitor, idle_patience
from leanseg.assembly.network import describe_intake
from leanseg.assembly.published import trained_as
from leanseg.assembly.step import make_model, make_step, model_spec, pick_device
from leanseg.choices import CUSTOM
from leanseg.config.data import CustomDataConfig, crop_size
from leanseg.config.schema import Config
from leanseg.data.io.text import printable
from leanseg.data.source import DataSet
from leanseg.engine.records.checkpoints import newest_checkpoint
from leanseg.engine.records.scores import Monitor
from leanseg.engine.records.summary import SUMMARY, History, Summary, summarise
from leanseg.engine.records.weights import FILE_NAME, ModelInfo, is_leanseg_model, read_info
from leanseg.engine.training.loop import Trainer
from leanseg.engine.training.optimiser import LrSchedule
from leanseg.engine.training.world import World
from leanseg.errors import UserError
from leanseg.models.external.marks import trained_at
from leanseg.models.external.stretch import require_in_place
from leanseg.models.external.timm_models import normalisation
from leanseg.models.pretrained import file_of, load_initial, load_pretrained, record_of, source_of
from leanseg.models.segmenter import Model
from leanseg.ops.abn.backends import backend_name
from leanseg.ops.runtime.torch_private import CAN_SAVE
from leanseg.signals import StopRequest

Say = Callable[[str], None]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation
Setting = dict[str, Any]  # part of the checkpoint's format


def make_trainer(
    cfg: Config,
    data_set: DataSet,
    folder: Path,
    world: World,
    stop: StopRequest,
    say: Say,
    twin_of: Path | None = None,  # the run whose normalisation it shares
) -> Trainer:
    device = pick_device(cfg)
    monitor = world.on_rank_zero(lambda: checked_monitor(cfg.train.monitor, data_set))
    torch.backends.cudnn.benchmark = True  # crops have one size
    torch.default_generator.manual_seed(cfg.seed)  # torch.manual_seed would seed every GPU
    if device.type == "cuda":
        torch.cuda.manual_seed(cfg.seed)
    model = make_model(cfg, model_spec(cfg, data_set))
    if not (cfg.resume or twin_of):  # a run that exists goes on as it began
        require_in_place(model)
    optim = cfg.optim
    schedule = LrSchedule(cfg.train.steps, optim.warmup_steps, optim.power, optim.schedule)

    # Rank 0 alone reads the weights. The others need no files of it, and none can disagree.
    checkpoint = world.on_rank_zero(lambda: newest_checkpoint(folder, say))
    if checkpoint:
        mean, std = (tuple(checkpoint["setting"][key]) for key in ("mean", "std"))
    else:
        if cfg.resume:
            if world.on_rank_zero(lambda: (folder / SUMMARY).exists()):
                raise UserError(
                    f"{folder} has finished, and its checkpoints are gone. Restore them, or start "
                    f"a new run from its weights with init={folder}."
                )
            say("The run had saved no checkpoint yet, so it starts again from step 0.")
        mean, std = world.on_rank_zero(
            lambda: _load_first_weights(cfg, model, data_set, twin_of, say)
        )
    data_set = replace(data_set, mean=mean, std=std)
    setting = setting_of(cfg, data_set, device, world.size)
    if checkpoint:
        check_changes(checkpoint["setting"], setting, checkpoint["history"]["done"], say)

    loading = Loading(cfg, data_set, device, world)  # only now: it pads crops with the mean
    info = _model_info(cfg, model, data_set)
    step = make_step(cfg, model, data_set, device, distributed=world.size > 1)
    step.share_statistics()  # DDP has shared the weights
    trainer = Trainer(
        step=step,
        feed=loading.feed,
        supply=loading,
        val=data_set.val,
        info=info,
        schedule=schedule,
        lr=optim.lr,
        seed=cfg.seed,
        validate_every=cfg.train.validate_every,
        checkpoint_every=cfg.train.checkpoint_every,
        folder=folder,
        label=cfg.bn.name,
        world=world,
        stop=stop,
        setting=setting,
        monitor=monitor,
        patience=cfg.train.patience or 0,
        plain_feed=loading.plain_feed(cfg.seed),
        recalibrate=0 if cfg.train.recalibrate == "auto" else cfg.train.recalibrate,
    )
    if checkpoint:
        trainer.restore(checkpoint)
        history = trainer.history
        if checkpoint["setting"]["costs"] != setting["costs"]:
            if history.done < schedule.steps and not trainer.stops_early():
                history.forget_costs()
            else:
                trainer.has_old_costs = True
                say("No step is left, so the run's memory and time are those of its old settings.")
        say(f"Resuming after step {history.done} of {schedule.steps}.")
    trained_at(model, info.crop)
    for note in filter(None, (describe_intake(model), idle_patience(cfg.train))):
        say(f"Note:    {note}")
    return trainer


def _model_info(cfg: Config, model: Model, data_set: DataSet) -> ModelInfo:
    data = cfg.data
    bands = data.bands if isinstance(data, CustomDataConfig) else None
    return ModelInfo(
        *(model.spec, data_set.classes, data_set.colours, data_set.mean, data_set.std),
        crop=crop_size(data.crop),
        bands=bands and tuple(bands),
        longer_side=data.longer_side,
        image_scale=None if scale_of(data) == 1 else scale_of(data),
        antialias=data.antialias,
        levels=data_set.levels,
        deep=data_set.deep,
        no_data=data_set.no_data,
    )


def layer_backend(cfg: Config) -> str:
    """Standard BN runs on PyTorch's own operators, and on none of the layer's back ends."""
    if not CAN_SAVE:
        return "standard"
    try:
        return backend_name(pick_device(cfg)) if cfg.bn.name.startswith("inplace") else "standard"
    except (ValueError, RuntimeError) as error:
        if not os.environ.get("LEANSEG_BACKEND"):
            raise
        raise UserError(str(error)) from None


def summary_of(cfg: Config, history: History, world: World) -> Summary:
    train = cfg.train
    # A twin that only measured its step has no scores, and so no classes to look among.
    classes = history.best and history.best["val_class_iou"]
    return summarise(
        history,
        Monitor.among(classes, train.monitor) if classes else Monitor(train.monitor),
        stopped_early=history.stops_early(train.patience or 0, train.steps),
        planned_steps=train.steps,
        ema=train.ema,
        backend=layer_backend(cfg),
        bn=cfg.bn.name,
        device=pick_device(cfg).type,
        precision=cfg.train.precision,
        recompute=cfg.memory.recompute,
        batch=cfg.data.batch,
        crop=list(crop_size(cfg.data.crop)),
        ranks=world.size,
        seed=cfg.seed,
    )


def _load_first_weights(
    cfg: Config, model: Model, data_set: DataSet, twin_of: Path | None = None, say: Say = print
) -> Normalisation:
    """Loads a run's first weights, and chooses the mean and deviation to train them with."""
    spec, source, first = model.spec, "", None
    if cfg.init:
        source, first = cfg.init, trained_as(Path(cfg.init))
        # torchvision's models have VOC's classes.
        same = first.classes == data_set.classes if first else cfg.data.name == "voc"
        say(f"Start:   {load_initial(model, source, same_classes=same)}")
    elif cfg.model.pretrained:
        say(f"Start:   {load_pretrained(model, cfg.model.pretrained)}")
        if spec.head != CUSTOM:
            source = source_of(spec, cfg.model.pretrained)
            first = trained_as(file_of(source))
    else:
        say("Start:   random weights, since model.pretrained=false")
    if twin_of and is_leanseg_model(twin_of / FILE_NAME):
        run = read_info(twin_of)
        return run.mean, run.std

    expected = normalisation(spec.timm_name) if spec.timm_name else None
    if first:
        expected = (first.mean, first.std) if first.levels is None else expected
    elif record := source and record_of(spec, source):
        expected = record.mean, record.std
        if record.is_non_commercial:
            licence = printable(record.licence)
            say(f"Note:    The licence of these weights, {licence}, is non-commercial.")
    elif source and not cfg.init:
        say("Note:    No config.json of timm's was found to give these weights' normalisation.")
    mean, std = _normalisation(cfg, data_set, expected)
    if (mean, std) != (data_set.mean, data_set.std):
        numbers = [", ".join(f"{value:.4g}" for value in each) for each in (mean, std)]
        say("Note:    To suit the network, the mean is {} and the deviation {}.".format(*numbers))
    return mean, std


def _normalisation(cfg: Config, data_set: DataSet, expected: Normalisation | None) -> Normalisation:
    """What the weights expect, for 8-bit colour. Other images, and the user, have their own."""
    if expected is None or len(expected[0]) != len(data_set.mean):
        return data_set.mean, data_set.std
    if not isinstance(data := cfg.data, CustomDataConfig):  # all built-in data is 8-bit colour
        return expected
    keeps_mean, keeps_std = data.mean or data_set.levels, data.std or data_set.levels
    return data_set.mean if keeps_mean else expected[0], data_set.std if keeps_std else expected[1]


def setting_of(cfg: Config, data_set: DataSet, device: torch.device, ranks: int) -> Setting:
    return {
        "classes": list(data_set.classes),
        "mean": [float(value) for value in data_set.mean],
        "std": [float(value) for value in data_set.std],
        "images": len(data_set.train),
        "images_per_step": cfg.data.batch * cfg.train.accumulate * ranks,
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "lr": cfg.optim.lr,
        "decay": cfg.optim.schedule,  # which a resume cannot change
        "ema": cfg.train.ema,
        "monitor": Monitor.among(data_set.classes, cfg.train.monitor).name,
        "schedule": [cfg.train.steps, cfg.optim.warmup_steps, cfg.optim.power],
        # What a step's memory and time depend on, of the things that a resume may change.
        "costs": [
            *(cfg.bn.name, cfg.memory.recompute, cfg.memory.lean, cfg.loss.fused, cfg.data.batch),
            *(cfg.train.precision, cfg.train.compile, device.type, ranks),
        ],
    }


def require_same_classes(old: Sequence[str], new: Sequence[str]) -> None:
    if old != new:
        raise UserError(
            "The data's classes are no longer those that this run was trained on. Restore the "
            "data, or start a new run from this one's weights with init=."
        )


def check_changes(old: Setting, new: Setting, done: int, say: Callable[[str], None]) -> None:
    """Refuses or reports what has changed since the checkpoint, in the config or around it."""
    require_same_classes(old["classes"], new["classes"])
    for key, default in (("ema", 0.0), ("monitor", Monitor.name)):  # as in format version 1
        if (saved := old.get(key, default)) != new.get(key, default):
            raise UserError(
                f"The run's checkpoint has train.{key}={saved}, which cannot change to {new[key]}. "
                "Set it back, or start a new run from this one's weights with init=."
            )
    if old["images_per_step"] != new["images_per_step"]:
        raise UserError(
            f"This run takes {old['images_per_step']} images a step, on {old['ranks']} rank(s), "
            f"and would now take {new['images_per_step']}. Keep the product of data.batch, "
            "train.accumulate and the number of ranks the same."
        )
    if (steps := new["schedule"][0]) < done:
        raise UserError(
            f"train.steps={steps}, but {done} are done: use train.steps={done} or more."
        )
    inexact = "so the losses will differ from those of a run left alone."
    for key, what in (("images", "training images"), ("ranks", "ranks"), ("threads", "threads")):
        if old[key] != new[key]:
            say(f"The number of {what} changes from {old[key]} to {new[key]}, {inexact}")
    if (old["lr"], old["schedule"]) != (new["lr"], new["schedule"]):
        decay = {"name": new.get("decay", LrSchedule.name)}
        was, now = (s["lr"] * LrSchedule(*s["schedule"], **decay).scale(done) for s in (old, new))
        if was != now:
            say(f"The learning rate at step {done + 1} changes from {was:.3g} to {now:.3g}.")
