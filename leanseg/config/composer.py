"""Composes a config from a command line with Hydra, and reports each mistake in one line.

Hydra chooses the groups' files and sets its own keys. The other values are set afterwards, by
`set_value`, because `+` and `~` mean something else here.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from leanseg.choices import TIMM
from leanseg.config import repeat
from leanseg.config.hydra_state import BASE, searching
from leanseg.config.keys import defaults, is_text, no_such_key, schema_for, set_value
from leanseg.config.run_file import read_config
from leanseg.config.schema import Config
from leanseg.config.values import one_of
from leanseg.config.words import (
    CONFIG_NAME,
    CONFIG_PATH,
    GROUPS,
    SOURCES,
    for_hydra,
    is_hydras,
    key_of,
    search_path,
    split_override,
    texts_of,
)
from leanseg.errors import UserError, first_line

HOW_TO_BEGIN = f"To build on leanseg's own config, begin with defaults: [{BASE}, _self_]."
PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


def compose(words: Sequence[str], *, strict: bool = True) -> DictConfig:
    """Composes the typed tree, with Hydra's own keys. It checks no limits.

    Unless `strict`, it skips values that it cannot set: with resume= or weights= they belong to a
    saved config, and are checked against that.
    """
    with hydra_for(words), one_line_errors():
        name, hydras, values = sorted_words(words)
        tree = hydra.compose(name, hydras, return_hydra_config=True)
        if OmegaConf.select(tree, "data.name") is None:
            raise UserError(f"The config names no data set. {HOW_TO_BEGIN}")
        if tree.hydra.job.chdir:
            raise UserError("leanseg never changes its folder: remove hydra.job.chdir.")
        if OmegaConf.get_type(tree) is not Config:  # a primary config that leaves the schema out
            plain, tree = tree, schema_for(tree.data.name)
            _allow_own_keys(tree, map(str, plain), f"${{hydra}} {OmegaConf.to_yaml(plain)} {words}")
            tree.merge_with(plain)
        _allow_own_keys(tree, [key.lstrip("+") for key, _ in values if key[0] == "+"], str(words))
        for key, text in values:
            with suppress(*(() if strict else (UserError,))):
                set_value(tree, key, text)
        # A sweep can name its folders by the overrides, and Hydra has seen only some of them.
        task = [word for word in words if key_of(word) in SOURCES or not is_hydras(word)]
        naming = tree.hydra.job.config.override_dirname
        named = sorted(w for w in task if key_of(w) not in (*SOURCES, *naming.exclude_keys))
        tree.hydra.job.override_dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)
        tree.hydra.overrides.task = task
    return tree


def hydra_for(words: Sequence[str]) -> AbstractContextManager[None]:
    """Starts Hydra with the command line's search path. A repeated run's folder is not on it."""
    texts = texts_of(words)
    main = [texts[CONFIG_PATH]] if CONFIG_PATH in texts and not repeat.repeated_file(words) else []
    # Or else ours would stand in for a config.yaml that is not there.
    if main and CONFIG_NAME not in texts and not Path(*main, "config.yaml").is_file():
        raise UserError(
            f"--config-path {main[0]} has no config.yaml. Give a run's folder, or a folder of "
            "configs and one of them as --config-name."
        )
    return searching([*main, "pkg://leanseg.configs", *search_path(words)])


def sorted_words(words: Sequence[str]) -> tuple[str, list[str], list[tuple[str, str]]]:
    """Returns the primary config's name, the overrides for Hydra, and the values to set after."""
    texts, file = texts_of(words), repeat.repeated_file(words)
    saved = read_config(file) if file else None
    name = repeat.store_groups(saved) if saved else texts.get(CONFIG_NAME, "config")
    listed, folders = dict.fromkeys(GROUPS), list(GROUPS)
    if texts.keys() & SOURCES:  # only then, since it doubles the time that a config takes
        loader = GlobalHydra.instance().config_loader()
        listed = loader.compute_defaults_list(name, [], RunMode.MULTIRUN).overrides.known_choices
        folders = loader.get_group_options("", ObjectType.GROUP, name)
    folders = [folder for folder in folders if folder in GROUPS or folder not in defaults()]
    named = {f"{group}.name": group for group in GROUPS}  # a name alone would skip its file
    if texts.get("backbone", listed.get("backbone")) == TIMM:
        del named["backbone.name"]
    hydras, values = [], []
    for key, text in (split_override(word) for word in words if key_of(word) not in SOURCES):
        path = named.get(key.lstrip("+"), key.lstrip("+~"))
        is_group = path.startswith("hydra/") or re.split("[/@]", path)[0] in folders
        if path.startswith("hydra.") and key[0] != "~":
            hydras.append(f"{key}={for_hydra(key, text, is_text(path))}")
        elif not is_group or text.startswith("{"):
            values.append((key, text))
        elif key[0] == "~" or text == "null":
            if path == "data":
                raise UserError("Every command needs a data set: choose one, such as data=demo.")
            hydras.append("backbone=_unnamed" if path == "backbone" else f"~{path}")
        else:
            mark = "" if path in listed or path.startswith("hydra/") else "+"
            is_name = not set(text) & set("[(,")
            hydras.append(f"{mark}{path}={for_hydra(path, text, is_name)}")
    if saved:
        repeat.store_values(saved, [word for word in hydras if not is_hydras(word)], texts)
    return name, hydras, values


def group_choices(group: str, *, nested: bool = False) -> list[str]:
    """Lists the files of a group that a user can choose, on the running Hydra's search path."""
    options = GlobalHydra.instance().config_loader().get_group_options
    found = [name for name in options(group) if not name.startswith(("_", "base_"))]
    for folder in options(group, ObjectType.GROUP) if nested else ():
        found += [f"{folder}/{name}" for name in group_choices(f"{group}/{folder}", nested=True)]
    return found


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into a `UserError` of one line."""
    try:
        yield
    except MissingConfigException as error:
        raise _missing(error) from None
    except RecursionError:
        raise UserError(f"A config's defaults list names that config. {HOW_TO_BEGIN}") from None
    except UnicodeError:
        raise UserError("A config file is not UTF-8 text. Save it as UTF-8.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__context__
        file = re.match(r"In '(.*?)': ", str(error))
        place = f"In {file[1]}: " if file else ""
        if isinstance(cause, ConfigKeyError | ConfigAttributeError):
            raise UserError(f"{place}{no_such_key(str(cause.full_key))}") from None
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            raise UserError(f"{place}{cause.full_key}: {first_line(cause)}") from None
        raise UserError(f"The config does not compose: {' '.join(str(error).split())}") from None


def _missing(error: MissingConfigException) -> UserError:
    """Words the error for a config file that is not there, with the nearest one that is."""
    path = str(error.missing_cfg_file)
    if path in PLUGINS:
        return UserError(f"{path} is a plugin of Hydra's: pip install {PLUGINS[path]}")
    group = path.rpartition("/")[0] if path.startswith("hydra/") else path.partition("/")[0]
    name = path.removeprefix(f"{group}/")
    try:
        if error.options is not None:
            one_of(group, name, group_choices(group, nested=True))
    except UserError as refusal:
        others = f" For one of timm's, use backbone=timm backbone.name={name}."
        return UserError(f"{refusal}{others if group == 'backbone' else ''}")
    return UserError(f"{first_line(error).strip()} See --config-path and --config-dir.")


def _allow_own_keys(tree: DictConfig, keys: Iterable[str], text: str) -> None:
    """Adds the top-level keys that `text` interpolates, even if one looks like a typo of ours."""
    for top in (key.partition(".")[0] for key in keys):
        if re.search(rf"\$\{{{re.escape(top)}[.}}]", text):
            with open_dict(tree):
                tree.setdefault(top, None)
