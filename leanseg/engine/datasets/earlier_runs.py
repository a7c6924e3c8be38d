"""Finds the earlier runs whose splits and classes a command has to keep.

Each run stores them in `tables/`. Without those, an image that a model was trained on could move
to the validation split when the data changes.
"""

import os
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from leanseg.cache import cache_folder
from leanseg.config.data import CustomDataConfig
from leanseg.config.run_file import CONFIG_FILE, read_config
from leanseg.config.schema import BASELINES, Config
from leanseg.data.custom.options import Options
from leanseg.data.io.cache_files import digest
from leanseg.data.run_tables import NO_RUN, Earlier, Entry, RunTables, may_hold_tables
from leanseg.data.source import DataSet
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.migrations.configs import predates_tables
from leanseg.engine.migrations.tables import migrated_tables
from leanseg.engine.records.weights import weights_file
from leanseg.errors import UserError

# Keys that change neither the pairs nor their splits and classes.
OF_PIXELS = ("bands", "longer_side", "antialias")


def training_data(cfg: Config, crop: tuple[int, int], own: Path | None) -> DataSet:
    """Opens a run's checked data. `own` is the run that is resumed, or whose twin this is."""
    return checked_data(cfg.data, crop, cfg.given, earlier=_for_training(cfg, own))


def _for_training(cfg: Config, own: Path | None) -> Earlier:
    if not isinstance(cfg.data, CustomDataConfig):
        return NO_RUN
    first = ancestors(cfg)
    if own and (earlier := _stored(own, cfg)).entries:
        return replace(earlier, behind_weights=[*earlier.entries, *first])
    others = (cfg.data.splits_of, None if cfg.baseline in BASELINES else cfg.baseline)
    named, baseline = (Path(run).expanduser() if run else None for run in others)
    if named and not cfg.resume and not (named / CONFIG_FILE).is_file():
        raise UserError(f"data.splits_of={named} is not a run's folder. Name one, or leave it out.")
    return Earlier(_if_readable(named).entries or first or _if_readable(baseline).entries, first)


def for_scoring(cfg: Config, run: Path) -> Earlier:
    """Finds the tables to score a run by. Its splits hold, unless the data's keys have changed."""
    if not (isinstance(cfg.data, CustomDataConfig) and (run / CONFIG_FILE).is_file()):
        return NO_RUN
    saved = read_config(run / CONFIG_FILE)
    earlier = _for_scoring(cfg, run, saved)
    return replace(earlier, behind_weights=[*earlier.behind_weights, *ancestors(saved)])


def _for_scoring(cfg: Config, run: Path, saved: Config) -> Earlier:
    keys = [field.name for field in fields(Options) if field.name not in OF_PIXELS]
    is_same = "val_set" not in cfg.from_python and isinstance(saved.data, CustomDataConfig)
    is_same = is_same and all(getattr(cfg.data, key) == getattr(saved.data, key) for key in keys)
    if not (is_same and cfg.data.root and saved.data.root):
        return replace(_if_readable(run), binding=False)
    here, there = (Path(root).expanduser().resolve() for root in (cfg.data.root, saved.data.root))
    if here == there:
        return _stored(run, saved)
    if (earlier := _if_readable(run)).entries:
        return replace(earlier, elsewhere=True)
    with suppress(UserError):  # an older run's data may have moved here, or this may be other data
        moved = replace(saved, data=replace(saved.data, root=str(here)))
        return replace(_stored(run, moved, is_sure=False), behind_weights=())
    return NO_RUN


def ancestors(cfg: Config) -> list[Entry]:
    """Collects the pairs of the run that gave this one its first weights, and of those before."""
    runs: list[Path] = []
    while cfg.init and ((run := weights_file(cfg.init).parent) / CONFIG_FILE).is_file():
        if run in runs:  # a folder's name may have been used again
            break
        runs.append(run)
        with suppress(UserError):
            cfg = read_config(run / CONFIG_FILE)
    return [entry for run in runs for entry in _if_readable(run).entries]


def _stored(run: Path, cfg: Config, is_sure: bool = True) -> Earlier:
    """Reads a run's tables. An older run gets them now, and stores them if its data is known."""
    tables, home = RunTables.read(run), run
    if tables is None and predates_tables(run / CONFIG_FILE):
        tables = migrated_tables(run, cfg)
        if tables and tables.classes:
            if not (is_sure and os.access(run, os.W_OK) and may_hold_tables(run)):
                home = cache_folder("runs") / digest([str(run.resolve())])
            tables.write(home)
    return Earlier(tables.pairs, tables.pairs, home, binding=True) if tables else NO_RUN


def _if_readable(run: Path | None) -> Earlier:
    """Reads the tables of a run that the command can do without, and whose data may be gone."""
    if run and (run / CONFIG_FILE).is_file():
        with suppress(UserError):
            return _stored(run, read_config(run / CONFIG_FILE))
    return NO_RUN
