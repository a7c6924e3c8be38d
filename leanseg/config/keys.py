"""Looks keys up in the schema, and sets them one at a time so that an error names its override."""

import copy
import functools
import re
from dataclasses import is_dataclass
from typing import Any

from omegaconf import AnyNode, DictConfig, ListConfig, OmegaConf, StringNode, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.guesses import meant_key, unknown_key
from leanseg.config.schema import Config
from leanseg.config.words import GROUPS, RUN_DIR, SWEEP_DIR, leaves, parse_value
from leanseg.errors import UserError


def schema_for(data: object) -> DictConfig:
    """Returns every key with its default, for the data set of this name."""
    return copy.deepcopy(_schema(is_custom=data == "custom"))  # far quicker than making it anew


@functools.cache
def _schema(*, is_custom: bool) -> DictConfig:
    tree: DictConfig = OmegaConf.structured(Config)
    tree.data = OmegaConf.structured(CustomDataConfig if is_custom else DataConfig)
    return tree


@functools.cache
def _widest_schema() -> DictConfig:
    return schema_for("custom")


def is_text(key: str) -> bool:
    of_hydra = key in (RUN_DIR, SWEEP_DIR, "hydra.sweep.subdir")
    return of_hydra or isinstance(_node(_widest_schema(), key), StringNode)


def is_setting(key: str) -> bool:
    """Whether a top-level key is a plain setting, even if a folder of configs has its name."""
    return key not in GROUPS and key in _widest_schema().keys()  # noqa: SIM118  also if missing


def no_such_key(key: str) -> UserError:
    if key.startswith("data.") and _node(_widest_schema(), key) is not None:
        return UserError(f"{key} is for data=custom: add that, or remove the key.")
    return unknown_key(key, _known_keys())


def set_value(tree: DictConfig, key: str, text: str) -> None:
    """Applies one override to the tree. Only a key of the user's own needs a `+`."""
    path = key.lstrip("+~")
    node = _node(tree, path)
    is_own = key[0] == "+" and _node(tree, path.partition(".")[0]) is None
    if path == "overrides" or (node is None and (not is_own or meant_key(path, _known_keys()))):
        raise no_such_key(path)
    try:
        if key[0] == "~":
            _delete(tree, path)
            return
        value = parse_value(path, text, is_text=isinstance(node, StringNode))
        is_section = _is_section(node)
        if is_section and not isinstance(value, dict):
            first = next(iter(node))
            raise UserError(f"{path} is a section: set one of its keys, such as {path}.{first}.")
        # A section takes only the keys that are given. Any other value is replaced as a whole.
        OmegaConf.update(tree, path, value, merge=is_section, force_add=not is_section)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise no_such_key(error.full_key or path) from None
    except (OmegaConfBaseException, IndexError, ValueError, TypeError) as error:
        word = f"{key}={text}" if text else key
        raise UserError(f"{word} is refused: {_wanted(path, error)}") from None


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def _delete(tree: DictConfig, path: str) -> None:
    """Removes a list item or a free-form entry. A key of the schema goes back to its default."""
    parent, _, name = path.rpartition(".")
    holder = OmegaConf.select(tree, parent)
    if OmegaConf.is_list(holder):
        del holder[int(name)]
    elif (default := _node(_widest_schema(), path)) is not None and _is_section(holder):
        holder[name] = default
    elif OmegaConf.is_dict(holder) and name in holder:
        with open_dict(holder):
            del holder[name]
    else:
        raise ValueError("there is no such entry to remove.")


def _is_section(node: Any) -> bool:
    return isinstance(node, DictConfig) and is_dataclass(OmegaConf.get_type(node))


def _node(tree: DictConfig, path: str) -> Any:
    """Finds the key's node, or that of the list or free-form value that holds it; else None."""
    node: Any = tree
    for name in re.split(r"[.\[]", path):
        if node is None or isinstance(node, ListConfig | AnyNode):
            break
        if not isinstance(node, DictConfig):
            return None
        if node is not tree and not _is_section(node):
            break
        node = node._get_node(name, validate_access=False)
    return node


def _known_keys() -> list[str]:
    keys = [key for key, _ in leaves(OmegaConf.to_container(_widest_schema()))]
    hidden = {"overrides", "from_python", *(f"{group}.name" for group in GROUPS)}
    return [*(key for key in keys if key not in hidden), *GROUPS]


def _wanted(key: str, error: BaseException) -> str:
    kinds = {"bool": "true or false", "Integer": "a whole number", "Float": "a number"}
    kinds["not a ListConfig"] = "a list"
    for word, kind in kinds.items():
        if word in first_line(error):
            default = OmegaConf.select(_widest_schema(), key, throw_on_missing=False)
            example = str(default).lower().replace("none", "1").replace(" ", "")
            return f"use {kind}, such as {key}={example}."
    return first_line(error)
