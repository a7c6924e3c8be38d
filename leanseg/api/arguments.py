"""From a function's arguments to the config that its command would have."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace

from leanseg.choices import CUSTOM
from leanseg.config.data import CustomDataConfig
from leanseg.config.given import Given
from leanseg.config.load import key_of
from leanseg.config.schema import Config, LossConfig
from leanseg.data.custom.options import Options
from leanseg.data.items import numbered_classes
from leanseg.data.source import MAX_CLASSES
from leanseg.errors import UserError

Overrides = Iterable[str]
Classes = Sequence[str] | int | None

SHARED_KEYS = ("classes", "antialias")  # which an object uses too
# Keys that would be silently idle beside an object.
FILE_KEYS = ("root", "download", *(f.name for f in fields(Options) if f.name not in SHARED_KEYS))
LOSS_KEYS = ("class_weights", "smoothing", "dice", "focal", "ohem")


def configured(
    load: Callable[[list[str]], Config], overrides: Overrides, given: Given, classes: Classes
) -> Config:
    words = _words(overrides)
    keys = set(map(key_of, words))
    resumes = "resume" in keys and "resume=null" not in words
    cfg = load(words if resumes else [*_standing_for(given, words), *words])
    cfg = replace(cfg, given=given, from_python=cfg.from_python if resumes else given.names())
    if cfg.from_python != given.names():  # the command says what is missing
        return cfg
    if given.loss is not None:
        _require_defaults(cfg.loss, LossConfig(), "loss", LOSS_KEYS, "loss= is the whole loss")
    if given.has_data:
        held_out = ("val_share",) if given.val_set is None else ()
        idle = [key for key in FILE_KEYS if key not in held_out]
        _require_defaults(cfg.data, CustomDataConfig(), "data", idle, "the data is an object")
        if cfg.data.cache is True:
            raise UserError(
                "data.cache=true is for files, since nothing shows when an item changes."
            )
    if given.has_data or classes is not None:
        if not isinstance(cfg.data, CustomDataConfig):
            raise UserError(f"data={cfg.data.name} has its own classes: leave out classes=.")
        named = cfg.data.classes if classes is None else classes
        cfg.data.classes = None if named is None else _class_names(named)
    return cfg


def _words(overrides: Overrides) -> list[str]:
    is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str | Mapping)
    words = list(overrides) if is_list else []
    if not is_list or not all(isinstance(word, str) for word in words):
        raise UserError(
            "The overrides are a list of key=value words, such as ['data.batch=4', 'seed=1']. "
            "Objects go after it, by name, such as network=."
        )
    return words


def _standing_for(given: Given, words: list[str]) -> list[str]:
    """The groups that the objects take the place of."""
    groups = {"model": given.network is not None, "data": given.has_data}
    for word in words:
        group, value = key_of(word).removesuffix(".name"), word.partition("=")[2]
        is_network = groups["model"] and group.startswith(("model.network", "backbone"))
        if (groups.get(group) and value != CUSTOM) or (is_network and group != "backbone.frozen"):
            argument = "a data set" if group == "data" else "network="
            raise UserError(f"{word} and {argument} cannot both be used. Leave one out.")
    chosen = [f"{group}={CUSTOM}" for group, is_given in groups.items() if is_given]
    if groups["model"]:  # a record for the reader: the object itself is used
        name = re.sub(
            r"[^\w.]",
            "",
            f"{type(given.network).__module__}.{type(given.network).__name__}",
            flags=re.ASCII,
        )
        chosen.append(f"+model.network._target_={name}")
    return [word for word in chosen if word not in words]


def _require_defaults(
    section: object, defaults: object, title: str, keys: Sequence[str], reason: str
) -> None:
    for key in keys:
        if (value := getattr(section, key)) not in (default := getattr(defaults, key), "auto"):
            default = "null" if default is None else str(default).lower()
            raise UserError(
                f"{title}.{key}={value} would have no effect, since {reason}. "
                f"Leave it out, or set {title}.{key}={default}."
            )


def _class_names(classes: object) -> list[str]:
    """A set has no order, and a dict does not say whether ids are its keys or its values."""
    if isinstance(classes, int) and classes <= MAX_CLASSES:
        classes = numbered_classes(classes)
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set)
    names = [str(name) for name in classes] if is_list else []  # type: ignore[attr-defined]
    if not 2 <= len(set(names)) == len(names) <= MAX_CLASSES or not all(map(str.strip, names)):
        raise UserError(
            f"classes must be a list of 2 to {MAX_CLASSES} different names, in the order of their "
            "ids, such as ['background', 'road']. The background is a class too."
        )
    return names
