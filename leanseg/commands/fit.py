"""`leanseg fit`, and the same answer as advice for a run that does not fit."""

import os
from dataclasses import replace
from typing import NamedTuple

from leanseg.commands.auto import asked_plan, budget_of, crop_value, describe, prove
from leanseg.commands.check import checked_data
from leanseg.commands.datasets import open_data
from leanseg.commands.planner import ARMS, Arm, Plan, Planner
from leanseg.commands.processes import train_line
from leanseg.commands.settle import follow_initial_model
from leanseg.config.schema import Config
from leanseg.data.demo import Scenes, open_demo
from leanseg.data.source import DataSet
from leanseg.engine.budget import Budget, choose_budget, free_bytes, own_bytes
from leanseg.engine.estimate import Footprint, Size
from leanseg.engine.sizes import GIB, format_size
from leanseg.errors import UserError

QUICK_ON_CPU = GIB  # of activations: a step of this size takes seconds
SMALL_CHECK = (2, 256)  # the batch and the longest side of a check that is always quick
# No network here needs as much, so a run below these sums can skip the estimate.
MOST_FIXED, MOST_PER_PIXEL = 4 * GIB, 32 * 1024
AFTER_SURPRISE = 0.85  # of an estimate that should have fitted, and did not
# To plan before a download: the number of classes, and the largest image that validation would
# take in one piece.
STAND_INS = {
    "camvid": (11, (360, 480)),
    "cityscapes": (19, (1024, 2048)),
    "voc": (21, (500, 500)),
    "ade20k": (150, (2048, 2048)),
    "coco_stuff": (92, (640, 640)),
    "coco_stuff_things": (171, (640, 640)),
    "vistas": (65, (2048, 2048)),
}


class Row(NamedTuple):
    name: str
    asked: Plan
    by_batch: Plan | None
    by_crop: Plan | None


def run(cfg: Config) -> None:
    follow_initial_model(cfg)
    asked = asked_plan(cfg)
    planner = Planner(cfg, _open(cfg, asked.crop))
    budget, spec = budget_of(planner), planner.spec
    device = str(planner.device) if planner.present else "a GPU that is not here"
    print(
        f"{spec.head} on {spec.backbone}, stride {spec.output_stride}, {spec.classes} classes, "
        f"{planner.precision}, {cfg.optim.name}\nBudget on {device}: {budget}\n"
    )
    rows = _rows(planner, asked, budget.tensors)
    print("\n".join([*_table(planner, rows), "", *_counted(planner)]))
    best = _best(rows, planner, budget.tensors)
    if best is None:
        raise UserError(_no_way(planner, budget))
    print("\n".join(["", *_commands(cfg, best)]))

    proved = _prove(planner, rows, best, budget)
    if proved != best:
        if not (proved.by_batch or proved.by_crop):
            raise UserError(
                "No real step fitted. Free the device's memory, or lower memory.budget."
            )
        print("\n".join(["", "The real steps corrected the answer.", *_commands(cfg, proved)]))


def estimate_memory(cfg: Config, data_set: DataSet) -> Footprint:
    """Of a step of this config, from shapes."""
    plan = asked_plan(cfg)
    return Planner(cfg, data_set, with_weights=False).step(plan)


def surely_too_large(cfg: Config, data_set: DataSet) -> bool:
    """Ask before training on a CPU, where the system kills a process that takes too much."""
    planner, plan = Planner(cfg, data_set, with_weights=False), asked_plan(cfg)
    if planner.device.type != "cpu":  # a GPU's allocator raises an error, which can be caught
        return False
    free = free_bytes(planner.device)
    pixels = plan.batch * plan.crop[0] * plan.crop[1]
    return MOST_FIXED + pixels * MOST_PER_PIXEL > free and planner.step(plan).peak_bytes > free


def out_of_memory_advice(cfg: Config, data_set: DataSet) -> str:
    """It allocates nothing on the device, which may still be full."""
    planner, asked = Planner(cfg, data_set, with_weights=False), asked_plan(cfg)
    room = free_bytes(planner.device) + own_bytes(planner.device)
    budget, needed = choose_budget(planner.device, None, free=room), planner.peak(asked)
    lines = [
        f"Out of memory on {planner.device}: {describe(asked)} needs about {format_size(needed)}, "
        f"and there is {budget}."
    ]
    if needed <= budget.tensors:
        budget = Budget(int(needed * AFTER_SURPRISE), 0, is_free_memory=False)
        lines.append(f"That should fit, so something else took memory. This is for {budget}.")
    rows = _rows(planner, asked, budget.tensors)
    lines += ["", *_table(planner, rows), ""]
    best = _best(rows, planner, budget.tensors)
    if best is None:
        return "\n".join([*lines, _no_way(planner, budget)])
    if planner.peak(best.asked) <= budget.tensors:
        lines += [f"To keep this batch and crop ({best.name}):", _command(cfg, best.asked)]
    else:
        lines += _commands(cfg, best)
    return "\n".join([*lines, "`leanseg fit` with the same keys proves a size with real steps."])


def _open(cfg: Config, crop: Size) -> DataSet:
    data = cfg.data
    if data.name == "custom" or data.skip_bad:  # the check finds the classes and the good pairs
        return checked_data(data, crop)
    is_default_root = not any(word.startswith("data.root=") for word in cfg.overrides)
    if data.name not in STAND_INS or not is_default_root or os.path.exists(str(data.root)):
        return open_data(data, crop)
    classes, size = STAND_INS[f"{data.name}_things" if data.things else data.name]
    print(f"{data.root} is not here, so validation images are taken to be {size[0]}×{size[1]}.")
    scenes = Scenes("val", 1, size)
    return replace(open_demo(crop), val=scenes, classes=tuple(map(str, range(classes))))


def _rows(planner: Planner, asked: Plan, budget: int) -> list[Row]:
    plans = {name: asked._replace(arm=arm) for name, arm in ARMS.items()}
    return [
        Row(name, plan, planner.largest_batch(plan, budget), planner.largest_crop(plan, budget))
        for name, plan in plans.items()
    ]


def _best(rows: list[Row], planner: Planner, budget: int) -> Row | None:
    """The least recomputation, from the config's own up, that fits the batch and crop asked for."""
    levels = [row.asked.arm.recompute for row in rows[1:]]
    ours = rows[1 + levels.index(asked_plan(planner.cfg).arm.recompute) :]
    fitting = (row for row in ours if planner.peak(row.asked) <= budget)
    best = next(fitting, ours[-1])
    return best if best.by_batch or best.by_crop else None


def _table(planner: Planner, rows: list[Row]) -> list[str]:
    def peak(plan: Plan) -> str:
        return format_size(planner.step(plan).peak_bytes)

    asked = rows[0].asked
    height, width = asked.crop
    cells = [
        [
            "Estimates",
            describe(asked),
            f"largest batch of {height}×{width}",
            f"largest crop at batch {asked.batch}",
        ]
    ]
    for name, plan, by_batch, by_crop in rows:
        batch = f"{by_batch.batch} ({peak(by_batch)})" if by_batch else "none"
        crop = f"{by_crop.crop[0]}×{by_crop.crop[1]} ({peak(by_crop)})" if by_crop else "none"
        cells.append([name, peak(plan), batch, crop])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _counted(planner: Planner) -> list[str]:
    arm, size = ARMS["in-place"], planner.validation_size
    lines = [
        "These peaks are estimated from shapes. They include kept channels, and weights, "
        f"gradients and optimiser state of {format_size(planner.estimator(arm).fixed_bytes)}."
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


def _no_way(planner: Planner, budget: Budget) -> str:
    arm = ARMS["max"]
    if planner.estimator(arm).fixed_bytes > budget.tensors * 0.9:
        cause = "the model's own state leaves no room. Try a smaller backbone, or optim=sgd"
    elif planner.validation(arm) > budget.tensors:
        cause = (
            f"validation alone needs {format_size(planner.validation(arm))}. "
            "Try model.output_stride=16, train.precision=bf16 or a smaller backbone"
        )
    else:
        cause = "neither this crop nor this batch can stay. Lower both data.crop and data.batch"
    return f"Nothing fits in {budget}: {cause}."


def _commands(cfg: Config, row: Row) -> list[str]:
    lines = []
    for what, plan in (("batch", row.by_batch), ("crop", row.by_crop)):
        if plan:
            lines += [f"The largest {what} ({row.name}):", _command(cfg, plan)]
    return lines


def _command(cfg: Config, plan: Plan) -> str:
    """What the user typed, with the plan in place of the keys that it settles."""
    own = Arm.of(cfg)
    keys: dict[str, object] = {}
    if plan.arm.inplace != own.inplace:
        keys["bn"] = cfg.bn.name.replace(own.norm, plan.arm.norm)
    if plan.arm[1:3] != own[1:3]:
        keys |= {"loss.fused": plan.arm.fused, "memory.lean": plan.arm.lean}
    if plan.arm.recompute != own.recompute:
        keys["memory.recompute"] = plan.arm.recompute
    keys |= {"data.batch": plan.batch, "data.crop": crop_value(plan.crop)}
    dropped = {*keys, "memory.budget", "fit.prove", "fit.reserve"}
    words = [word for word in cfg.overrides if word.partition("=")[0].lstrip("+") not in dropped]
    words += [f"{key}={value}".lower().replace(" ", "") for key, value in keys.items()]
    return "  " + train_line(*words)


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
    small = Plan(best.asked.arm, batch, (min(height, side), min(width, side)))
    prove(planner, best.name, small, lambda plan, limit: None, budget.tensors)
    return best


def _is_slow(planner: Planner, row: Row) -> bool:
    """Recomputation saves no time, so judge by the activations without it."""
    plans = [plan._replace(arm=ARMS["in-place"]) for plan in (row.by_batch, row.by_crop) if plan]
    return any(planner.step(plan).activation_bytes > QUICK_ON_CPU for plan in plans)
