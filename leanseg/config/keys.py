"""Looks keys up in the schema, and sets them one at a time so that an error names its override."""

import copy
import difflib
import functools
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.schema import Config
from leanseg.config.values import nearest
from leanseg.config.words import GROUPS, RUN_DIR, SWEEP_DIR, leaves, parse_value
from leanseg.errors import UserError, first_line

# The names that Ultralytics, Lightning, MMSegmentation, timm and Transformers have for our keys.
# Without them, +batch_size=4 would pass for a key of the user's own, and do nothing.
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
    "train.time": "max_time time_limit time_budget timeout",
    "train.validate_every": "val_interval val_check_interval eval_steps",
}
# A word in OmegaConf's message about a wrong type, and what the user should give instead.
KINDS = {"bool": "true or false", "Integer": "a whole number", "Float": "a number"}
KINDS["ListConfig"] = "a list, in square brackets"


def schema_for(data: object) -> DictConfig:
    """Returns every key with its default, for the data set of this name."""
    return copy.deepcopy(_schema(is_custom=data == "custom"))  # far quicker than making it anew


@functools.cache
def _schema(*, is_custom: bool) -> DictConfig:
    tree: DictConfig = OmegaConf.structured(Config)
    tree.data = OmegaConf.structured(CustomDataConfig if is_custom else DataConfig)
    return tree


@functools.cache
def defaults() -> dict[str, Any]:
    """Maps every dotted key to its default, and every section to a dict of those."""
    sections: Any = OmegaConf.to_container(_schema(is_custom=True))
    return dict(leaves(sections)) | dict(sections)


def is_text(key: str) -> bool:
    """Whether the key takes text, so that a value such as 2024_01 must not become a number."""
    if key not in defaults():
        return key in (RUN_DIR, SWEEP_DIR, "hydra.sweep.subdir")
    section, _, name = key.rpartition(".")
    owner: Any = OmegaConf.get_type(_schema(is_custom=True), section or None)
    return key == "weights" or owner.__dataclass_fields__[name].type in (str, str | None)


def meant_key(key: str) -> str:
    """Finds the known key that was probably meant, or returns an empty string.

    Only the last names are compared: a shared section would make any two of its keys look alike.
    """
    hidden = {"overrides", "from_python", *(f"{group}.name" for group in GROUPS)}
    known = [k for k in defaults() if k not in hidden and not _is_section(k)] + list(GROUPS)
    last = {ours: ours.rpartition(".")[2] for ours in known}
    name = key.rpartition(".")[2].lower().replace("-", "_")
    close = nearest(name, set(last.values()))
    found = [ours for ours in known if name in USUAL_NAMES.get(ours, "").split()]
    found = found or [ours for ours in known if last[ours] == close]
    return "".join(difflib.get_close_matches(key, found, n=1, cutoff=0))


def no_such_key(key: str) -> UserError:
    if key.startswith("data.") and key in defaults():
        return UserError(f"{key} is for data=custom: add that, or remove the key.")
    if key.startswith(("hydra.", "hydra/")):
        return UserError(f"There is no key {key}. `--cfg hydra` lists Hydra's keys.")
    advice = f"Did you mean {meant}?" if (meant := meant_key(key)) else "`--cfg` lists the keys."
    return UserError(f"There is no key {key}. {advice}")


def set_value(tree: DictConfig, key: str, text: str) -> None:
    """Applies one override. `+` adds a key of the user's own, and `~` restores a default."""
    path = key.lstrip("+~")
    top, name, *_ = *re.split(r"[.\[]", path), ""
    if top in list(tree):
        is_known = not (name and _is_section(top)) or name in list(tree[top])
    else:
        is_known = key[0] == "+" and not meant_key(path)
    if not is_known or path == "overrides":
        raise no_such_key(path)
    try:
        if key[0] == "~" and path not in defaults():  # a list's item, or a free-form entry
            parent, _, name = path.rpartition(".")
            with open_dict(holder := OmegaConf.select(tree, parent)):
                del holder[int(name) if OmegaConf.is_list(holder) else name]
            return
        value = defaults()[path] if key[0] == "~" else parse_value(path, text, is_text(path))
        if (is_section := _is_section(path)) and not isinstance(value, dict):
            first = next(iter(defaults()[path]))
            raise UserError(f"{path} is a section: set one of its keys, such as {path}.{first}.")
        # A section takes only the keys that are given. Any other value is replaced as a whole.
        OmegaConf.update(tree, path, value, merge=is_section, force_add=not is_section)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise no_such_key(error.full_key or path) from None
    except (OmegaConfBaseException, AttributeError, IndexError, ValueError, TypeError) as error:
        fixes = (f"use {kind}." for word, kind in KINDS.items() if word in first_line(error))
        word = f"{key}={text}" if text else key
        raise UserError(f"{word} is refused: {next(fixes, first_line(error))}") from None


def _is_section(key: str) -> bool:
    return "." not in key and isinstance(defaults().get(key), dict)
