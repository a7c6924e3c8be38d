"""Composes a config from a command line with Hydra, and reports each mistake in one line."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from leanseg.choices import TIMM
from leanseg.config.hydra_state import BASE
from leanseg.config.keys import first_line, is_setting, is_text, no_such_key, schema_for, set_value
from leanseg.config.repeat import defaults_of, kept_values, repeated_file, sources
from leanseg.config.run_file import read_config
from leanseg.config.schema import Config
from leanseg.config.values import one_of
from leanseg.config.words import (
    CONFIG_NAME,
    CONFIG_PATH,
    GROUPS,
    PRIMARY,
    SEARCH_PATH,
    as_typed,
    for_hydra,
    is_hydras,
    is_sweep,
    key_of,
    leaves,
    split_override,
    texts_of,
)
from leanseg.errors import UserError

OURS = "pkg://leanseg.configs"
REPEATED = "repeated_run"
HOW_TO_BEGIN = f"To build on leanseg's own config, begin with defaults: [{BASE}, _self_]."
PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


class Composer(ConfigLoaderImpl):
    """Hydra's config loader for one command line. Use it inside `own_hydra`.

    It is a subclass because Hydra's sweepers and `--info` compose through the loader. Unless
    `strict`, it skips values that it cannot set: with resume= or weights= they belong to a saved
    config, and are checked against that.
    """

    def __init__(self, words: Sequence[str], *, strict: bool = True) -> None:
        texts = texts_of(words)
        self.strict = strict
        self.resolved: dict[str, Any] = {}  # so that ${now:...} is one time in all its trees
        self.file = repeated_file(words)
        self.saved = read_config(self.file) if self.file else None
        self.name = REPEATED if self.saved else texts.get(CONFIG_NAME, "config")
        self.sources = [word for word in words if key_of(word) in (*PRIMARY, SEARCH_PATH)]
        self.overrides = [word for word in words if word not in self.sources]
        main = OURS if self.saved else texts.get(CONFIG_PATH, OURS)
        with one_line_errors():
            search = create_config_search_path(main)
            for place in ([] if main == OURS else [OURS]) + sources(words):
                search.prepend("leanseg", place, SearchPathQuery(provider="schema"))
            super().__init__(search)
            # Or else ours would stand in for a config.yaml that is not there.
            (theirs,) = (source for source in self.get_sources() if source.provider == "main")
            if self.name in ("config", "config.yaml") and not theirs.is_config(self.name):
                raise UserError(
                    f"--config-path {main} has no config.yaml. Give a run's folder, or a folder "
                    "of configs and one of them as --config-name."
                )

    def hydra(self, command: str) -> Hydra:
        return Hydra(task_name=command, config_loader=self)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        with one_line_errors(self):
            composing, values = self._sorted(overrides, run_mode)
            if self.saved:
                self._store_run(self.saved, composing, overrides)
            tree = super().load_configuration(self.name, composing, run_mode)
            if OmegaConf.get_type(tree) is not Config:
                tree = _on_schema(tree, self.name, overrides)
            OmegaConf.set_cache(tree, defaultdict(dict, self.resolved))
            for key, text in values:
                if key[0] == "+" and _is_used(key.lstrip("+"), " ".join(overrides)):
                    _make_room(tree, key.lstrip("+"))
                with suppress(*(() if self.strict else (UserError,))):
                    set_value(tree, key, text)
            _record(tree, overrides)
            if tree.hydra.job.chdir:
                raise UserError("leanseg never changes its folder: remove hydra.job.chdir.")
            return tree

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        return super().load_sweep_config(master_config, as_typed(sweep_overrides, self.overrides))

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> DefaultsList:
        return super().compute_defaults_list(
            self.name, self._sorted(overrides, run_mode)[0], run_mode
        )

    def choices(self, group: str, *, nested: bool = False) -> list[str]:
        names = self.get_group_options(group, ObjectType.CONFIG, self.name)
        found = [name for name in names if not name.startswith(("_", "base_"))]
        for folder in self.get_group_options(group, ObjectType.GROUP, self.name) if nested else ():
            found += [f"{folder}/{name}" for name in self.choices(f"{group}/{folder}", nested=True)]
        return found

    @cached_property
    def _groups(self) -> tuple[dict[str, Any], list[str]]:
        """The primary config's choices, and every group on the search path."""
        if not self.sources:  # asking Hydra would double the time that a config takes
            return dict.fromkeys(GROUPS), list(GROUPS)
        listed = super().compute_defaults_list(self.name, [], RunMode.MULTIRUN).overrides
        return listed.known_choices, self.get_group_options("", ObjectType.GROUP, self.name)

    def _sorted(
        self, overrides: list[str], run_mode: RunMode
    ) -> tuple[list[str], list[tuple[str, str]]]:
        """Splits overrides into those that Hydra composes with, and the values to set after."""
        if self.saved:
            self._store({"defaults": defaults_of(self.saved)})
        listed, folders = self._groups
        named = {f"{group}.name": group for group in GROUPS}  # a name alone would skip its file
        if texts_of(overrides).get("backbone", listed.get("backbone")) == TIMM:
            del named["backbone.name"]
        composing, values = [], []
        for key, text in map(split_override, overrides):
            path = named.get(key.lstrip("+"), key.lstrip("+~"))
            is_group = re.split("[/@]", path)[0] in folders and not is_setting(path)
            if path.startswith("hydra.") and key[0] != "~":
                composing.append(f"{key}={for_hydra(key, text, is_text=is_text(path))}")
            elif run_mode == RunMode.MULTIRUN and is_sweep(text) and not path.startswith("hydra/"):
                continue
            elif not (is_group or path.startswith("hydra/")) or text.startswith("{"):
                values.append((key, text))
            elif path == "data" and (key[0] == "~" or text == "null"):
                raise UserError("Every command needs a data set: choose one, such as data=demo.")
            elif key[0] == "~":
                composing.append(key)
            else:
                mark = "" if path in listed or path.startswith("hydra/") else "+"
                name = for_hydra(path, text, is_text=not is_sweep(text) and text[0] != "[")
                composing.append(f"~{path}" if text == "null" else f"{mark}{path}={name}")
        return composing, values

    def _store_run(self, saved: Config, composing: list[str], overrides: list[str]) -> None:
        moved, regrouped = [], []
        if groups := [word for word in composing if not is_hydras(word)]:
            before, after = (
                ConfigLoaderImpl.load_configuration(self, self.name, words, RunMode.RUN)
                for words in ([], groups)
            )
            old, new = (dict(leaves(OmegaConf.to_container(tree))) for tree in (before, after))
            moved = [key for key in old if old[key] != new.get(key) and not key.startswith("hydra")]
            regrouped = [group for group in GROUPS if _choice(old, group) != _choice(new, group)]
        values = kept_values(saved, moved, regrouped, texts_of(overrides))
        self._store({"defaults": defaults_of(saved), **values})

    def _store(self, primary: dict[str, Any]) -> None:
        source: Any = self.repository.get_schema_source()
        source.store.store(name=REPEATED, node=primary)


@contextmanager
def one_line_errors(composer: Composer | None = None) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise _missing(error, composer) from None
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


def _missing(error: MissingConfigException, composer: Composer | None) -> UserError:
    path = str(error.missing_cfg_file)
    if path in PLUGINS:
        return UserError(f"{path} is a plugin of Hydra's: pip install {PLUGINS[path]}")
    if composer is None or error.options is None:
        return UserError(f"{first_line(error).strip()} See --config-path and --config-dir.")
    group = path.rpartition("/")[0] if path.startswith("hydra/") else path.partition("/")[0]
    name = path.removeprefix(f"{group}/")
    try:
        one_of(group, name, composer.choices(group, nested=True))
    except UserError as refusal:
        others = f" For one of timm's, use backbone=timm backbone.name={name}."
        return UserError(f"{refusal}{others if group == 'backbone' else ''}")
    return UserError(first_line(error))


def _choice(values: dict[str, Any], group: str) -> object:
    return values.get(f"hydra.runtime.choices.{group}")


def _is_used(key: str, text: str) -> bool:
    return bool(re.search(rf"\$\{{{re.escape(key.partition('.')[0])}[.}}]", text))


def _make_room(tree: DictConfig, key: str) -> None:
    """Adds a top-level key of the user's own, even one that looks like a typo of ours."""
    with open_dict(tree):
        tree.setdefault(key.partition(".")[0], None)


def _on_schema(tree: DictConfig, name: str, overrides: list[str]) -> DictConfig:
    """Merges a primary config that leaves the schema out onto the schema."""
    text = " ".join([OmegaConf.to_yaml(tree), *overrides])
    data = OmegaConf.select(tree, "data.name")
    typed = schema_for(data)
    typed.data.name = data or MISSING
    for key in map(str, tree):
        if key == "hydra" or _is_used(key, text):
            _make_room(typed, key)
    try:
        typed.merge_with(tree)
    except OmegaConfBaseException as error:
        raise HydraException(f"In '{name}': ") from error
    return typed


def _record(tree: DictConfig, overrides: list[str]) -> None:
    """Records every override for the sweepers. Hydra notes only those that it applied itself."""
    task = [word for word in overrides if not is_hydras(word)]
    tree.hydra.overrides.task = task
    naming = tree.hydra.job.config.override_dirname
    words = sorted(word for word in task if key_of(word) not in naming.exclude_keys)
    tree.hydra.job.override_dirname = naming.item_sep.join(words).replace("=", naming.kv_sep)
