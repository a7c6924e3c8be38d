"""`leanseg fit`: finds the largest batch and crop by estimate, and checks them with real steps."""

import os
from dataclasses import replace

from leanseg.choices import DATA_SETS
from leanseg.config.load import typed_keys
from leanseg.config.schema import Config
from leanseg.data.demo import Scenes, open_demo
from leanseg.data.source import DataSet
from leanseg.engine.datasets.opening import checked_data, open_data
from leanseg.engine.memory.budget import Budget, free_bytes
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.memory.planning.auto import prove
from leanseg.engine.memory.planning.fit_table import Row, fit_table, why_nothing_fits
from leanseg.engine.memory.planning.network import choose_network
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, Planner, asked_plan
from leanseg.engine.memory.planning.recipe import say_decisions
from leanseg.errors import UserError
from leanseg.sizes import GIB, format_size

QUICK_ON_CPU = GIB  # of activations: a step of this size takes seconds
SMALL_CHECK = (2, 256)  # the batch and the longest side of a check that is always quick
# To plan before a download: the number of classes, and the size of a validation image.
STAND_INS = {name: (entry.classes, entry.size) for name, entry in DATA_SETS.items() if entry}
STAND_INS["coco_stuff_things"] = (171, STAND_INS["coco_stuff"][1])


def run(cfg: Config) -> None:
    say_decisions(choose_network(cfg, data_set := _open_data(cfg)))
    planner = Planner(cfg, data_set)
    if cfg.data.image_scale == "auto" and planner.image_scale != 1:
        cfg.overrides.append(f"data.image_scale={planner.image_scale:g}")  # for the commands
    budget, spec, ours = planner.budget(), planner.spec, ARMS["in-place"]
    print(f"{spec.title}, {spec.classes} classes, {planner.precision}, {cfg.optim.name}")
    print(f"Budget on {planner.device if planner.present else 'a GPU that is not here'}: {budget}")
    table, rows, best = fit_table(planner, budget)
    fixed = f"{planner.fixed_parts} of {format_size(planner.estimator(ours).fixed_bytes)}"
    print(f"\n{table}\n\nThese peaks are estimated from shapes. They include {fixed}.")
    if size := planner.validation_size:
        own, stock = (format_size(planner.validation(arm)) for arm in (ours, ARMS["stock"]))
        image = f"Validation of a {size[0]}×{size[1]} image"
        print(f"{image} has to fit too: it peaks at {own} ({stock} for stock).")
    if planner.device.type == "cpu" and cfg.train.device == "auto":
        print("For a GPU that is not here, add train.device=cuda.")
    if not (best.by_batch or best.by_crop):
        raise UserError(why_nothing_fits(planner, best.asked, budget))
    print(*planner.notes, "", best.commands(cfg), sep="\n")
    proved = _prove(planner, rows, best, budget)
    if not (proved.by_batch or proved.by_crop):
        raise UserError("No real step fitted. Free the device's memory, or lower memory.budget.")
    if proved != best:
        print(f"\nThe real steps corrected the answer.\n{proved.commands(cfg)}")


def _open_data(cfg: Config) -> DataSet:
    """Opens the data, or a stand-in for a public data set that has not been downloaded."""
    data, crop = cfg.data, asked_plan(cfg).crop
    if data.name == "custom" or data.skip_bad:  # the check finds the classes and the good pairs
        return checked_data(data, crop)
    is_named = "data.root" in typed_keys(cfg)
    if data.name not in STAND_INS or is_named or os.path.exists(str(data.root)):
        return open_data(data, crop)
    classes, size = STAND_INS[f"{data.name}_things" if data.things else data.name]
    print(f"{data.root} is not here, so validation images are taken to be {size[0]}×{size[1]}.")
    scenes = Scenes("val", 1, size)
    return replace(open_demo(crop), val=scenes, classes=tuple(map(str, range(classes))))


def _prove(planner: Planner, rows: list[Row], best: Row, budget: Budget) -> Row:
    """Runs the real steps that fit.prove asks for, and returns the best row as they leave it."""
    wanted, device, room = planner.cfg.fit.prove, planner.device, budget.tensors
    if wanted is False or not (planner.present and can_measure(device)):
        reason = "memory cannot be measured" if planner.present else "there is no GPU here"
        reason = "fit.prove=false" if wanted is False else reason
        print(f"\nNo real step was run: {reason}.")
        return best
    # Recomputation saves no time, so a step's time is judged by the activations without it.
    plans = (plan._replace(arm=ARMS["in-place"]) for plan in (best.by_batch, best.by_crop) if plan)
    is_slow = (planner.step(plan).activation_bytes > QUICK_ON_CPU for plan in plans)
    if not budget.is_free_memory and room > free_bytes(device):
        print(f"\nThe budget is more than {device} has free, so only a small step is checked:")
    elif wanted is None and device.type == "cpu" and any(is_slow):
        print("\nSuch steps are slow on a CPU: fit.prove=true runs them. A small one is checked:")
    else:
        print(f"\nReal steps on {device}:")
        for row in rows if wanted or device.type != "cpu" else [best]:
            by_batch = prove(planner, row.name, row.by_batch, planner.largest_batch, room)
            by_crop = prove(planner, row.name, row.by_crop, planner.largest_crop, room)
            if row is best:
                best = row._replace(by_batch=by_batch, by_crop=by_crop)
        return best
    (batch, side), (height, width) = SMALL_CHECK, best.asked.crop
    small = FitPlan(best.asked.arm, batch, (min(height, side), min(width, side)))
    prove(planner, best.name, small, lambda *_: None, room)
    return best
