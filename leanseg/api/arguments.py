"""Turns the arguments of `leanseg.train`, `check` and `evaluate` into a command's config."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from leanseg.choices import CUSTOM
from leanseg.config.data import CustomDataConfig
from leanseg.config.given import Given
from leanseg.config.load import key_of
from leanseg.config.schema import Config, LossConfig
from leanseg.config.values import Section
from leanseg.data.custom.options import Options
from leanseg.data.items import numbered_classes
from leanseg.data.source import MAX_CLASSES
from leanseg.errors import UserError

Overrides = Iterable[str]
Classes = Sequence[str] | int | None

SHARED_KEYS = ("classes", "antialias")  # they apply to files and to a data set object alike
# Keys that would silently do nothing beside a data set object, and beside a loss function.
FILE_KEYS = ("root", "download", *(f.name for f in fields(Options) if f.name not in SHARED_KEYS))
LOSS_KEYS = ("class_weights", "smoothing", "dice", "focal", "ohem")


def configured(
    load: Callable[[list[str]], Config], overrides: Overrides, given: Given, classes: Classes
) -> Config:
    """Loads a config with `load`, attaches the objects, and refuses keys that they make idle."""
    words = _as_list(overrides)
    if words is None or not all(isinstance(word, str) for word in words):
        raise UserError(
            "The overrides are a list of key=value words, such as ['data.batch=4', 'seed=1']. "
            "Objects go after it, by name, such as network=."
        )
    resumes = "resume" in map(key_of, words) and "resume=null" not in words
    cfg = load(words if resumes else [*_standing_for(given, words), *words])
    cfg = replace(cfg, given=given, from_python=cfg.from_python if resumes else given.names())
    if cfg.from_python != given.names():  # the command says what is missing
        return cfg
    if given.loss is not None:
        _require_defaults(cfg.loss, LossConfig(), LOSS_KEYS, "loss= is the whole loss")
    if given.has_data:
        if {"train_set", "val_set"} <= {*given.names()} and getattr(cfg.data, "folds", None):
            raise UserError("data.folds divides train_set. Put the items of val_set into it.")
        held_out = ["folds", "fold", *["val_share"] * (given.val_set is None)]
        idle = [key for key in FILE_KEYS if key not in held_out]
        _require_defaults(cfg.data, CustomDataConfig(), idle, "the data is an object")
        if cfg.data.cache is True:
            raise UserError("data.cache=true is for files: nothing shows when an item changes.")
    if given.has_data or classes is not None:
        if not isinstance(cfg.data, CustomDataConfig):
            raise UserError(f"data={cfg.data.name} has its own classes: leave out classes=.")
        named = cfg.data.classes if classes is None else classes
        cfg.data.classes = None if named is None else _class_names(named)
    return cfg


def _as_list(items: Any) -> list[Any] | None:
    """Lists an ordered collection. A set has no order, and a dict could mean its keys or values."""
    is_list = isinstance(items, Iterable) and not isinstance(items, str | Mapping | set)
    return list(items) if is_list else None


def _standing_for(given: Given, words: list[str]) -> list[str]:
    """Lists the overrides that stand for the objects, such as model=custom for a network."""
    groups = {"model": given.network is not None, "data": given.has_data}
    for word in words:
        group, value = key_of(word).removesuffix(".name"), word.partition("=")[2]
        is_network = groups["model"] and group.startswith(("model.network", "backbone"))
        if (groups.get(group) and value != CUSTOM) or (is_network and group != "backbone.frozen"):
            argument = "a data set" if group == "data" else "network="
            raise UserError(f"{word} and {argument} cannot both be used. Leave one out.")
    chosen = [f"{group}={CUSTOM}" for group, is_given in groups.items() if is_given]
    if groups["model"]:  # a record for the reader: the object itself is used
        name = f"{type(given.network).__module__}.{type(given.network).__name__}"
        chosen.append("+model.network._target_=" + re.sub(r"[^A-Za-z0-9_.]", "", name))
    return [word for word in chosen if word not in words]


def _require_defaults(section: Section, usual: Section, names: Sequence[str], reason: str) -> None:
    for name in names:
        key, value, default = section.prefix + name, getattr(section, name), getattr(usual, name)
        if value not in (default, "auto"):
            raise UserError(
                f"{key}={value} would have no effect, since {reason}. Leave it out, or set "
                f"{key}={'null' if default is None else str(default).lower()}."
            )


def _class_names(classes: object) -> list[str]:
    """Checks `classes=`, which is a list of names or their number, and returns the names."""
    if isinstance(classes, int) and classes <= MAX_CLASSES:
        classes = numbered_classes(classes)
    names = list(map(str, _as_list(classes) or ()))
    if not 2 <= len(set(names)) == len(names) <= MAX_CLASSES or not all(map(str.strip, names)):
        raise UserError(
            f"classes must be a list of 2 to {MAX_CLASSES} different names, in the order of their "
            "ids, such as ['background', 'road']. The background is a class too."
        )
    return names
