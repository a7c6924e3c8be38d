"""Sets one key through Hydra, so that a refusal can name its override."""

import copy
import functools
import re
from dataclasses import is_dataclass, replace
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import OverrideType
from hydra.errors import HydraException
from omegaconf import MISSING, AnyNode, DictConfig, ListConfig, OmegaConf, StringNode
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.guesses import meant_key, unknown_key
from leanseg.config.schema import Config
from leanseg.config.words import GROUPS, RUN_DIR, SWEEP_DIR, for_hydra, leaves, parsed
from leanseg.errors import UserError


def schema_for(data: object) -> DictConfig:
    """Every key with its default, for the data set of this name."""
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
    """Of the schema, and so no group, even where a folder beside the configs has its name."""
    return key not in GROUPS and key in _widest_schema().keys()  # noqa: SIM118  also if missing


def no_such_key(key: str) -> UserError:
    if key.startswith("data.") and _node(_widest_schema(), key) is not None:
        return UserError(f"{key} is for data=custom: add that, or remove the key.")
    return unknown_key(key, _known_keys())


def set_value(tree: DictConfig, key: str, text: str) -> None:
    """A `+` is needed only for a key of the user's own, and is harmless elsewhere."""
    path = key.lstrip("+~")
    node = _node(tree, path)
    is_own = key[0] == "+" and _node(tree, path.partition(".")[0]) is None
    if path == "overrides" or (node is None and (not is_own or meant_key(path, _known_keys()))):
        raise no_such_key(path)
    try:
        if key[0] == "~":
            _delete(tree, path, text or "null")
            return
        spelt = for_hydra(path, text, is_text=isinstance(node, StringNode))
        if _is_section(node) and spelt[0] != "{":
            first = next(iter(node))
            raise UserError(f"{path} is a section: set one of its keys, such as {path}.{first}.")
        if not _is_section(node) and spelt[0] in "[{":
            _apply(tree, OverrideType.FORCE_ADD, path, MISSING)  # or Hydra would merge the two
        _apply(
            tree, OverrideType.CHANGE if _is_section(node) else OverrideType.FORCE_ADD, path, spelt
        )
    except (HydraException, OmegaConfBaseException, IndexError, ValueError, TypeError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ConfigAttributeError | ConfigKeyError):
            raise no_such_key(cause.full_key or path) from None
        word = f"{key}={text}" if text else key
        raise UserError(f"{word} is refused: {_wanted(path, cause)}") from None


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def _apply(tree: DictConfig, kind: OverrideType, path: str, text: str) -> None:
    override = parsed(text)
    if override is None:
        raise ValueError("its value cannot be read.")
    override = replace(override, type=kind, key_or_group=path)
    ConfigLoaderImpl._apply_overrides_to_config([override], tree)


def _delete(tree: DictConfig, path: str, text: str) -> None:
    """A key of the schema cannot be absent, and goes back to its default."""
    parent, _, name = path.rpartition(".")
    holder = OmegaConf.select(tree, parent)
    if OmegaConf.is_list(holder):  # Hydra cannot delete an item of a list
        del holder[int(name)]
    elif (default := _node(_widest_schema(), path)) is not None and _is_section(holder):
        holder[name] = default
    else:
        _apply(tree, OverrideType.DEL, path, text)


def _is_section(node: Any) -> bool:
    return isinstance(node, DictConfig) and is_dataclass(OmegaConf.get_type(node))


def _node(tree: DictConfig, path: str) -> Any:
    """That of the key, or of the list or free-form value that holds it. None if it is unknown."""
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
