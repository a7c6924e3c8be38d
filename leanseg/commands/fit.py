"""`leanseg fit`: the largest batch and crop by estimate, and then by real steps."""

import os
from dataclasses import replace

from leanseg.choices import DATA_SETS
from leanseg.config.load import typed_keys
from leanseg.config.schema import Config
from leanseg.data.demo import Scenes, open_demo
from leanseg.data.source import DataSet
from leanseg.engine.datasets.opening import checked_data, open_data
from leanseg.engine.memory.budget import Budget, free_bytes
from leanseg.engine.memory.estimate.estimator import Size
from leanseg.engine.memory.planning.auto import prove
from leanseg.engine.memory.planning.fit_table import (
    Row,
    best_row,
    command_lines,
    fit_rows,
    table_lines,
    why_nothing_fits,
)
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, Planner, asked_plan
from leanseg.engine.memory.planning.resolve import follow_initial_model
from leanseg.errors import UserError
from leanseg.sizes import GIB, format_size

QUICK_ON_CPU = GIB  # of activations: a step of this size takes seconds
SMALL_CHECK = (2, 256)  # the batch and the longest side of a check that is always quick
# To plan before a download: the number of classes, and the size of a validation image.
STAND_INS = {name: (entry.classes, entry.size) for name, entry in DATA_SETS.items() if entry}
STAND_INS["coco_stuff_things"] = (171, STAND_INS["coco_stuff"][1])


def run(cfg: Config) -> None:
    follow_initial_model(cfg)
    asked = asked_plan(cfg)
    planner = Planner(cfg, _open(cfg, asked.crop))
    if cfg.data.image_scale == "auto" and planner.image_scale != 1:
        cfg.overrides.append(f"data.image_scale={planner.image_scale:g}")  # for the commands
    budget, spec = planner.budget(), planner.spec
    device = str(planner.device) if planner.present else "a GPU that is not here"
    print(
        f"{spec.title}, {spec.classes} classes, "
        f"{planner.precision}, {cfg.optim.name}\nBudget on {device}: {budget}\n"
    )
    rows = fit_rows(planner, asked, budget.tensors)
    print("\n".join([*table_lines(planner, rows), "", *_counted(planner)]))
    best = best_row(rows, planner, budget.tensors)
    if best is None:
        raise UserError(why_nothing_fits(planner, budget))
    print("\n".join(["", *command_lines(cfg, best)]))

    proved = _prove(planner, rows, best, budget)
    if proved != best:
        if not (proved.by_batch or proved.by_crop):
            raise UserError(
                "No real step fitted. Free the device's memory, or lower memory.budget."
            )
        print("\n".join(["", "The real steps corrected the answer.", *command_lines(cfg, proved)]))


def _open(cfg: Config, crop: Size) -> DataSet:
    data = cfg.data
    if data.name == "custom" or data.skip_bad:  # the check finds the classes and the good pairs
        return checked_data(data, crop)
    is_named = "data.root" in typed_keys(cfg)
    if data.name not in STAND_INS or is_named or os.path.exists(str(data.root)):
        return open_data(data, crop)
    classes, size = STAND_INS[f"{data.name}_things" if data.things else data.name]
    print(f"{data.root} is not here, so validation images are taken to be {size[0]}×{size[1]}.")
    scenes = Scenes("val", 1, size)
    return replace(open_demo(crop), val=scenes, classes=tuple(map(str, range(classes))))


def _counted(planner: Planner) -> list[str]:
    arm, size = ARMS["in-place"], planner.validation_size
    lines = [
        "These peaks are estimated from shapes. They include "
        f"{planner.fixed_parts} of {format_size(planner.estimator(arm).fixed_bytes)}."
    ]
    if size:
        lines.append(
            f"Validation of a {size[0]}×{size[1]} image has to fit too: it peaks at "
            f"{format_size(planner.validation(arm))} "
            f"({format_size(planner.validation(ARMS['stock']))} for stock)."
        )
    if planner.device.type == "cpu" and planner.cfg.train.device == "auto":
        lines.append("For a GPU that is not here, add train.device=cuda.")
    return lines + planner.notes


def _prove(planner: Planner, rows: list[Row], best: Row, budget: Budget) -> Row:
    """The best row, as real steps leave it."""
    wanted, device = planner.cfg.fit.prove, planner.device
    if wanted is False or not planner.present:
        reason = "fit.prove=false" if planner.present else "there is no GPU here"
        print(f"\nNo real step was run: {reason}.")
        return best
    if not budget.is_free_memory and budget.tensors > free_bytes(device):
        print(f"\nThe budget is more than {device} has free, so only a small step is checked:")
    elif wanted is None and device.type == "cpu" and _is_slow(planner, best):
        print("\nSuch steps are slow on a CPU: fit.prove=true runs them. A small one is checked:")
    else:
        print(f"\nReal steps on {device}:")
        for row in rows if wanted or device.type != "cpu" else [best]:
            name, _, by_batch, by_crop = row
            limit = budget.tensors
            by_batch = by_batch and prove(planner, name, by_batch, planner.largest_batch, limit)
            by_crop = by_crop and prove(planner, name, by_crop, planner.largest_crop, limit)
            if row is best:
                best = row._replace(by_batch=by_batch, by_crop=by_crop)
        return best
    batch, side = SMALL_CHECK
    height, width = best.asked.crop
    small = FitPlan(best.asked.arm, batch, (min(height, side), min(width, side)))
    prove(planner, best.name, small, lambda plan, limit: None, budget.tensors)
    return best


def _is_slow(planner: Planner, row: Row) -> bool:
    """Recomputation saves no time, so judge by the activations without it."""
    plans = [plan._replace(arm=ARMS["in-place"]) for plan in (row.by_batch, row.by_crop) if plan]
    return any(planner.step(plan).activation_bytes > QUICK_ON_CPU for plan in plans)
