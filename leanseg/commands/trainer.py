"""From a settled config to a trainer: with its first weights, or those of its last checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from leanseg.commands.assemble import make_model, make_step, model_spec, pick_device
from leanseg.commands.loading import Loading
from leanseg.commands.resuming import check_changes, setting_of
from leanseg.config.data import crop_size
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.checkpoints import newest_checkpoint
from leanseg.engine.history import History
from leanseg.engine.loop import Trainer
from leanseg.engine.optimiser import Schedule
from leanseg.engine.signals import StopRequest
from leanseg.engine.summary import SUMMARY, Summary, summarise
from leanseg.engine.weights import ModelInfo, is_leanseg_model, read_info
from leanseg.engine.world import World
from leanseg.errors import UserError
from leanseg.models.pretrained import load_initial, load_pretrained
from leanseg.models.segmenter import Segmenter
from leanseg.ops.abn.backends import backend_name

Say = Callable[[str], None]


def make_trainer(
    cfg: Config, data_set: DataSet, folder: Path, world: World, stop: StopRequest, say: Say
) -> Trainer:
    device, crop = pick_device(cfg), crop_size(cfg.data.crop)
    torch.backends.cudnn.benchmark = True  # crops have one size
    torch.manual_seed(cfg.seed)
    model = make_model(cfg, model_spec(cfg, data_set))
    info = ModelInfo(
        model.spec, data_set.classes, data_set.colours, data_set.mean, data_set.std, crop
    )
    loading = Loading(cfg, data_set, device, world)
    schedule = Schedule(cfg.train.steps, cfg.optim.warmup_steps, cfg.optim.power)
    setting = setting_of(cfg, data_set, device, world.size)

    # Rank 0 alone reads the weights. The others need no files of it, and none can disagree.
    checkpoint = world.first(lambda: newest_checkpoint(folder, say))
    if checkpoint:
        check_changes(checkpoint["setting"], setting, checkpoint["history"]["done"], say)
        mean, std = (tuple(checkpoint["setting"][key]) for key in ("mean", "std"))
        info, data_set = replace(info, mean=mean, std=std), replace(data_set, mean=mean, std=std)
        setting |= {"mean": list(mean), "std": list(std)}
    else:
        if cfg.resume:
            if world.first(lambda: (folder / SUMMARY).exists()):
                raise UserError(
                    f"{folder} has finished, and its checkpoints are gone. Restore them, or start "
                    f"a new run from its weights with init={folder}."
                )
            say("The run had saved no checkpoint yet, so it starts again from step 0.")
        world.first(lambda: say(f"Start:   {_load_first_weights(cfg, model, data_set)}"))

    step = make_step(cfg, model, data_set, device, distributed=world.size > 1)
    step.share_statistics()  # DDP has shared the weights
    trainer = Trainer(
        step=step,
        feed=loading.feed,
        supply=loading,
        val=data_set.val,
        info=info,
        schedule=schedule,
        lr=cfg.optim.lr,
        seed=cfg.seed,
        validate_every=cfg.train.validate_every,
        checkpoint_every=cfg.train.checkpoint_every,
        folder=folder,
        label=cfg.bn.name,
        world=world,
        stop=stop,
        setting=setting,
    )
    if checkpoint:
        trainer.restore(checkpoint)
        history = trainer.history
        if checkpoint["setting"]["costs"] != setting["costs"]:
            if history.done < schedule.steps:
                history.forget_costs()
            else:
                say("No step is left, so the run's memory and time are those of its old settings.")
        say(f"Resuming after step {history.done} of {schedule.steps}.")
    return trainer


def layer_backend(cfg: Config) -> str:
    """Standard BN runs on PyTorch's own operators, and on none of the layer's back ends."""
    try:
        return backend_name(pick_device(cfg)) if cfg.bn.name.startswith("inplace") else "standard"
    except (ValueError, RuntimeError) as error:
        if not os.environ.get("LEANSEG_BACKEND"):
            raise
        raise UserError(str(error)) from None


def summary_of(cfg: Config, history: History, world: World) -> Summary:
    return summarise(
        history,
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


def _load_first_weights(cfg: Config, model: Segmenter, data_set: DataSet) -> str:
    if cfg.init:
        path = Path(cfg.init)
        same = cfg.data.name == "voc"  # torchvision's models have VOC's classes
        if is_leanseg_model(path):
            same = read_info(path).classes == data_set.classes
        return load_initial(model, path, same_classes=same)
    if cfg.model.pretrained:
        return load_pretrained(model, cfg.model.pretrained)
    return "random weights, since model.pretrained=false"
