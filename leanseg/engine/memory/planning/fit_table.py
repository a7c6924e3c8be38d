"""What fits under each arm, as a table and as commands to paste."""

from typing import NamedTuple

from leanseg.config.load import key_of
from leanseg.config.schema import Config
from leanseg.engine.memory.budget import Budget
from leanseg.engine.memory.planning.planner import (
    ARMS,
    FitPlan,
    MemoryOptions,
    Planner,
    asked_plan,
    crop_value,
    describe,
)
from leanseg.processes import train_line
from leanseg.sizes import format_size
from leanseg.tables import text_table


class Row(NamedTuple):
    name: str
    asked: FitPlan
    by_batch: FitPlan | None
    by_crop: FitPlan | None


def fit_rows(planner: Planner, asked: FitPlan, budget: int) -> list[Row]:
    plans = {name: asked._replace(arm=arm) for name, arm in ARMS.items()}
    return [
        Row(name, plan, planner.largest_batch(plan, budget), planner.largest_crop(plan, budget))
        for name, plan in plans.items()
    ]


def best_row(rows: list[Row], planner: Planner, budget: int) -> Row | None:
    """The least recomputation, from the config's own up, that fits the batch and crop asked for."""
    levels = [row.asked.arm.recompute for row in rows[1:]]
    ours = rows[1 + levels.index(asked_plan(planner.cfg).arm.recompute) :]
    fitting = (row for row in ours if planner.peak(row.asked) <= budget)
    best = next(fitting, ours[-1])
    return best if best.by_batch or best.by_crop else None


def table_lines(planner: Planner, rows: list[Row]) -> list[str]:
    def peak(plan: FitPlan) -> str:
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
    return text_table(cells).split("\n")


def why_nothing_fits(planner: Planner, budget: Budget) -> str:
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


def command_lines(cfg: Config, row: Row) -> list[str]:
    lines = []
    for what, plan in (("batch", row.by_batch), ("crop", row.by_crop)):
        if plan:
            lines += [f"The largest {what} ({row.name}):", command_line(cfg, plan)]
    return lines


def command_line(cfg: Config, plan: FitPlan) -> str:
    """What the user typed, with the plan in place of the keys that it settles."""
    own = MemoryOptions.of(cfg)
    keys: dict[str, object] = {}
    if plan.arm.inplace != own.inplace:
        keys["bn"] = cfg.bn.name.replace(own.norm, plan.arm.norm)
    if (plan.arm.fused, plan.arm.lean) != (own.fused, own.lean):
        keys |= {"loss.fused": plan.arm.fused, "memory.lean": plan.arm.lean}
    if plan.arm.recompute != own.recompute:
        keys["memory.recompute"] = plan.arm.recompute
    keys |= {"data.batch": plan.batch, "data.crop": crop_value(plan.crop)}
    dropped = {*keys, "memory.budget", "fit.prove", "fit.reserve"}
    words = [word for word in cfg.overrides if key_of(word) not in dropped]
    words += [f"{key}={value}".lower().replace(" ", "") for key, value in keys.items()]
    return "  " + train_line(*words)
