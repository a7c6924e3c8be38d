"""Lets a comparison that an older leanseg began go on with the defaults that it had."""

from dataclasses import asdict
from typing import Any

from leanseg.config.data import CUSTOM_SCALE
from leanseg.config.load import leaves, load_config, typed_keys

PLANNED = "planned_defaults"  # among an arm's recorded settings; a record without it is older
UNPLANNED = {  # data=custom's defaults: today's, and those of such a record
    "data.image_scale": ("auto", 1),
    "data.scale": (list(CUSTOM_SCALE), "[0.6,1.5]"),
    "loss.dice": ("auto", 0),
    "optim.lr": ("auto", 2e-4),
    "optim.head_multiplier": ("auto", 5),
}
# Keys that may now be `auto` on any data, with the values that an older record's runs had.
FIXED = {
    "train.recalibrate": 0,
    "optim.classifier_gain": 1,
    "optim.momentum": 0.9,
    "optim.beta2": 0.999,
    "optim.power": 0.9,
    "optim.clip": 0,
    "memory.recompute": "none",
    "optim.layer_decay": 1,
}
# data=custom's network, crop and augmentation, in a record from before they were chosen.
UNCHOSEN = {
    "model.name": "deeplab",
    "backbone.name": "resnet50",
    "data.crop": 512,
    "data.augment": "[{name:HorizontalFlip,p:0.5},"
    "{name:RandomBrightnessContrast,brightness_limit:0.2,contrast_limit:0.2,p:0.5}]",
}


def earlier_defaults(
    overrides: list[str], recorded: dict[str, Any] | None, begun: list[dict[str, Any]]
) -> list[str]:
    """Lists the overrides that give an arm the defaults with which its comparison began.

    `recorded` is this arm's entry in arms.json, and `begun` the settings of the arms with runs.
    """
    if not begun:
        return []
    cfg = load_config(overrides)
    typed = typed_keys(cfg)
    values = dict(leaves(asdict(cfg))) | dict.fromkeys(typed)
    is_planned = all(one.get(PLANNED, False) for one in begun)
    unrecorded = values if is_planned else {}  # a new arm follows the record's age
    own = recorded["settings"] if recorded else unrecorded
    had = {key: own.get(key, old) for key, old in FIXED.items()}
    kept = [f"{key}={old}" for key, old in had.items() if values[key] == "auto" != old]
    if cfg.data.name == "custom" and not is_planned:
        kept += [f"{key}={old}" for key, (new, old) in UNPLANNED.items() if values[key] == new]
    named = {f"{key}.name" for key in (("model", "backbone") if cfg.init else typed)} | typed
    unset = {key: None if key == "data.crop" else "auto" for key in UNCHOSEN if key not in named}
    if not any(one.get(key, 0) == word for key, word in unset.items() for one in begun):
        kept += [f"{key}={UNCHOSEN[key]}" for key, word in unset.items() if values[key] == word]
    return kept
