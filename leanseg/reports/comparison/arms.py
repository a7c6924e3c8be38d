"""Checks the settings of a comparison's arms, sizes them, and records both in arms.json.

With one seed, batch size and crop, arms share their first weights and samples.
"""

import json
import multiprocessing
import os
import shlex
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from leanseg.config.keys import defaults
from leanseg.config.load import key_of, leaves, load_config, typed_keys
from leanseg.config.schema import Config
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.memory.planning.network import choose_network
from leanseg.engine.memory.planning.planner import Planner, asked_plan
from leanseg.engine.migrations.comparisons import PLANNED, earlier_defaults
from leanseg.errors import UserError
from leanseg.files import write_json
from leanseg.processes import end_with
from leanseg.signals import ignore_ctrl_c
from leanseg.sizes import format_size

PLAN_FILE = "arms.json"
OURS = ("seed", "out", "baseline", "resume")  # the comparison sets them for each run
# Keys that may differ when a comparison is picked up: none changes a run's results.
FREE = (*OURS, "overrides", "data.root", "data.download", "data.workers", "data.cache")
FREE_SECTIONS = ("compare.", "fit.", "evaluate.", "predict.", "export.")


@dataclass(frozen=True)
class Arm:
    """One set of settings in a comparison, as overrides of the config."""

    name: str
    shared: tuple[str, ...]  # the overrides of every arm
    own: tuple[str, ...]
    grows: str | None = None  # "batch" or "crop", up to the first arm's memory
    size: tuple[str, ...] = ()  # the override that does so, once it is known
    level: tuple[str, ...] = ()  # the override that stands in for memory.recompute=auto

    @property
    def overrides(self) -> list[str]:
        return [*self.shared, *self.own, *self.size, *self.level]


def asked_arms(cfg: Config) -> list[Arm]:
    """Checks every arm's settings, so that a typo in the last stops the first."""
    if cfg.resume or "seed" in typed_keys(cfg):
        raise UserError(
            "A comparison takes compare.seeds=[0,1,2] in place of seed=, and in place of resume= "
            "it is run again with the same out=."
        )
    shared = tuple(item for item in cfg.overrides if not _is_ours(item))
    sync = "_sync" if cfg.bn.name.endswith("_sync") else ""
    given = cfg.compare.arms or {norm: f"bn={norm}{sync}" for norm in ("standard", "inplace")}
    arms: list[Arm] = []
    for name, text in given.items():
        try:
            arm = _checked(Arm(name, shared, tuple(shlex.split(text))), cfg.compare.mode)
        except (UserError, ValueError) as error:
            raise UserError(f"In the arm {name}: {error}") from None
        grown = ("batch", "crop") if arms and cfg.compare.mode == "same_memory" else ()
        arms += [arm, *(replace(arm, name=f"{name}_{what}", grows=what) for what in grown)]
    names = [arm.name for arm in arms]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"compare.mode=same_memory makes an arm {name} too. Rename yours.")
    return arms


def settled_arms(arms: list[Arm], ranks: int, folder: Path) -> list[Arm]:
    """With their sizes. An arm that the folder knows keeps its size, and may not have changed."""
    record = _read_record(folder / PLAN_FILE)
    begun = [entry["settings"] for name, entry in record.items() if (folder / name).exists()]
    kept = (earlier_defaults(a.overrides, record.get(a.name), begun) for a in arms)
    arms = [replace(a, shared=(*a.shared, *old)) for a, old in zip(arms, kept, strict=True)]
    asked = {arm.name: _settings(arm, arms[0], ranks) for arm in arms}
    known = {name: record[name] for name in asked if name in record and (folder / name).exists()}
    for name, entry in known.items():
        for key, old in entry["settings"].items():
            if (new := asked[name].get(key, old)) != old:
                raise UserError(
                    f"{folder} holds runs of {name} with {key}={old}, and now it is {new}. Repeat "
                    "the first command to pick them up, or choose another folder with out=."
                )
    sizes = {name: entry["size"] for name, entry in known.items()}
    if unsized := [arm for arm in arms if arm.grows and arm.name not in sizes]:
        # In a process of its own, so that this one holds no GPU memory while the runs train.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _serve, (os.getpid(),)) as pool:
            sizes |= pool.submit(same_memory_sizes, arms[0], unsized).result()
    arms = [replace(arm, size=tuple(sizes.get(arm.name, ()))) for arm in arms]
    mark = {PLANNED: all(one.get(PLANNED, False) for one in begun)}
    record |= {arm.name: {"size": arm.size, "settings": asked[arm.name] | mark} for arm in arms}
    write_json(folder / PLAN_FILE, record)
    return arms


def _serve(parent: int) -> None:
    ignore_ctrl_c()
    end_with(parent)  # or it would wait for more work for ever, with its GPU memory


def same_memory_sizes(first: Arm, arms: list[Arm]) -> dict[str, list[str]]:
    """Finds for each arm the batch or crop that fills the first arm's estimated peak memory."""
    planners: dict[tuple[str, ...], Planner] = {}
    for arm in (first, *arms):
        if arm.own not in planners:
            cfg = load_config(arm.overrides)
            choose_network(cfg, data_set := checked_data(cfg.data, asked_plan(cfg).crop))
            planners[arm.own] = Planner(cfg, data_set)
    budget = planners[first.own].peak(planners[first.own].asked)
    sizes = {}
    for arm in arms:
        planner = planners[arm.own]
        search = planner.largest_batch if arm.grows == "batch" else planner.largest_crop
        plan = search(planner.asked, budget)
        if plan is None:
            raise UserError(
                f"No {arm.grows} of the arm {arm.name} fits in the {format_size(budget)} of "
                f"{first.name}. Put the arm that needs the most memory first."
            )
        value = plan.batch if arm.grows == "batch" else plan.crop_value
        sizes[arm.name] = [f"data.{arm.grows}={value}".replace(" ", "")]
        if arm.grows == "crop" and planner.cfg.data.image_scale == "auto":
            sizes[arm.name].append(f"data.image_scale={planner.image_scale:g}")
    for note in dict.fromkeys(note for each in planners.values() for note in each.notes):
        print(note)
    return sizes


def _is_ours(override: str) -> bool:
    return key_of(override).partition(".")[0] in (*OURS, "compare")


def _checked(arm: Arm, mode: str) -> Arm:
    """Refuses or pins each setting that would depend on the memory that happens to be free."""
    for override in filter(_is_ours, arm.own):
        raise UserError(f"{override} belongs to the whole comparison. Take it out of the arm.")
    cfg = load_config(arm.overrides)
    if cfg.train.time:
        raise UserError("with train.time, the machine's load would set its steps. Use train.steps.")
    if mode == "same_settings" and cfg.memory.budget is not None:
        return arm
    if "auto" in (cfg.data.batch, cfg.data.crop):
        raise UserError(
            "with `auto`, each run would choose by the memory that happens to be free. Give the "
            "values that `leanseg fit` prints, or with compare.mode=same_settings a memory.budget."
        )
    return replace(arm, level=("memory.recompute=none",)) if cfg.memory.recompute == "auto" else arm


def _settings(arm: Arm, first: Arm, ranks: int) -> dict[str, Any]:
    values = dict(leaves(asdict(cfg := load_config(arm.overrides))))
    for key in ("model.name", "backbone.name") if cfg.init else ():
        if values[key] == "auto":  # init= then decides, as it does over the schema's default
            values[key] = defaults()[key]
    values = {k: v for k, v in values.items() if k not in FREE and not k.startswith(FREE_SECTIONS)}
    return values | {"compare.ranks": ranks, "memory_of": first.name if arm.grows else None}


def _read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        entries = json.loads(path.read_bytes()).items()
        return {name: {"size": e["size"], "settings": dict(e["settings"])} for name, e in entries}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is not the record of a comparison. Restore it, or choose another out=."
        ) from None
