"""Gives leanseg its own copy of Hydra's global state, so that a caller's Hydra is not touched."""

import copy
import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.conf import HydraConf
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

import leanseg.configs
from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.schema import Config

BASE = "base_config"  # configs/config.yaml, under a name that a user's config.yaml does not hide
BASE_FILE = Path(leanseg.configs.__file__).with_name("config.yaml")
HYDRAS_GROUPS = {"output": "leanseg", "hydra_logging": "leanseg", "job_logging": "none"}
# Every score is better when higher, and a study should outlive its failed trials.
OPTUNA = {"direction": "maximize", "max_failure_rate": 1.0}


@contextmanager
def own_hydra() -> Iterator[None]:
    """Swaps in leanseg's Hydra state. A caller's resolvers and plugins work; its configs don't."""
    own = {Plugins: copy.deepcopy(Plugins.instance()), ConfigStore: _store()}
    fresh = (GlobalHydra, HydraConfig, JobRuntime, hydra.version.VersionBase)
    # Hydra's own Singleton.set_state would import every plugin again.
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    Singleton._instances = {k: v for k, v in (instances | own).items() if k not in fresh}  # type: ignore[misc]
    BaseContainer._resolvers = dict(resolvers)
    try:
        hydra.version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "leanseg")
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers
        root.handlers = handlers
        root.setLevel(level)


@contextmanager
def searching(places: Sequence[str]) -> Iterator[None]:
    """Starts Hydra for this block, with these folders and packages as its search path."""

    class Places(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for place in places:
                search_path.append("leanseg", place)

    with own_hydra():
        Plugins.instance().register(Places)
        hydra.initialize(version_base="1.3", config_path=None, job_name="leanseg")
        yield


@functools.cache
def _store() -> ConfigStore:
    """Makes a config store with Hydra's own entries, the schema, and our settings for Hydra."""
    store = copy.copy(ConfigStore.instance())
    hydras = ("hydra", "_dummy_empty_config_.yaml")
    store.repo = {name: copy.deepcopy(store.repo[name]) for name in hydras}
    store.store(name="schema", node=Config)
    store.store(name=BASE, node=OmegaConf.load(BASE_FILE))
    store.store(group="data", name="base_data", node=DataConfig)
    store.store(group="data", name="base_custom", node=CustomDataConfig)

    # As Hydra's own defaults, these also hold under a user's primary config, which can change them.
    settings = HydraConf(output_subdir=None)  # a run saves its own config.yaml
    settings.defaults = [
        {group: HYDRAS_GROUPS.get(group, name) for group, name in entry.items()}
        for entry in settings.defaults
    ]
    store.store(group="hydra", name="config", node=settings, provider="hydra")
    if optuna := store.repo["hydra"]["sweeper"].get("optuna.yaml"):
        optuna.node.merge_with({key: value for key, value in OPTUNA.items() if key in optuna.node})
    return store
