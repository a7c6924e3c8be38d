"""Suggests the key that an unknown one may stand for."""

import difflib
from collections.abc import Collection

from leanseg.config.values import nearest
from leanseg.errors import UserError

# The names that Ultralytics, Lightning, MMSegmentation, timm and Transformers have for our keys.
USUAL_NAMES = {
    "backbone": "encoder encoder_name",
    "data": "dataset",
    "data.batch": "batch_size batchsize bs train_batch_size per_device_train_batch_size",
    "data.classes": "names class_names",
    "data.crop": "imgsz img_size image_size input_size crop_size size resolution",
    "data.root": "data_dir data_root data_path dataset_path path",
    "data.workers": "num_workers n_workers",
    "init": "load_from finetune initial_checkpoint",
    "loss.smoothing": "label_smoothing",
    "model.pretrained": "encoder_weights",
    "optim": "optimizer optimiser opt",
    "optim.clip": "clip_grad grad_clip gradient_clip_val max_grad_norm",
    "optim.lr": "learning_rate lr0 base_lr",
    "optim.schedule": "scheduler sched lr_scheduler lr_scheduler_type cos_lr",
    "optim.warmup_steps": "warmup warmup_iters warmup_epochs",
    "optim.weight_decay": "wd",
    "out": "output output_dir out_dir save_dir work_dir log_dir project default_root_dir",
    "resume": "resume_from resume_from_checkpoint ckpt_path",
    "seed": "random_seed",
    "train.accumulate": "accumulate_grad_batches gradient_accumulation_steps grad_accum_steps",
    "train.checkpoint_every": "save_period save_steps",
    "train.device": "accelerator devices gpus",
    "train.ema": "ema_decay model_ema",
    "train.epochs": "max_epochs num_epochs n_epochs num_train_epochs",
    "train.patience": "early_stopping early_stopping_patience",
    "train.precision": "amp half fp16 bf16 mixed_precision",
    "train.steps": "max_steps max_iters iters iterations",
    "train.validate_every": "val_interval val_check_interval eval_steps",
}


def meant_key(key: str, known: Collection[str]) -> str:
    """Finds the known key that was probably meant, or returns an empty string.

    Only the last names are compared: a shared section would make any two of its keys look alike.
    """
    name = key.rpartition(".")[2].lower().replace("-", "_")
    by_name: dict[str, list[str]] = {}
    for ours in known:
        by_name.setdefault(ours.rpartition(".")[2], []).append(ours)
    usual = [ours for ours in known if name in USUAL_NAMES.get(ours, "").split()]
    found = usual or by_name.get(nearest(name, by_name), [])
    return next(iter(difflib.get_close_matches(key, found, n=1, cutoff=0)), "")


def unknown_key(key: str, known: Collection[str]) -> UserError:
    if key.startswith(("hydra.", "hydra/")):
        return UserError(f"There is no key {key}. `--cfg hydra` lists Hydra's keys.")
    meant = meant_key(key, known)
    advice = f"Did you mean {meant}?" if meant else "`--cfg` lists the keys."
    return UserError(f"There is no key {key}. {advice}")
