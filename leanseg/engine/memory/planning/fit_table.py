"""Tabulates what fits a budget with each set of memory options, and words the commands to paste."""

from typing import NamedTuple

from leanseg.config.load import key_of
from leanseg.config.schema import Config
from leanseg.engine.memory.budget import Budget
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, MemoryOptions, Planner
from leanseg.processes import train_line
from leanseg.sizes import format_size
from leanseg.tables import text_table


class Row(NamedTuple):
    """The size that was asked for, and the largest batch and crop, under one of ARMS."""

    name: str
    asked: FitPlan
    by_batch: FitPlan | None
    by_crop: FitPlan | None

    def commands(self, cfg: Config) -> str:
        plans = {"batch": self.by_batch, "crop": self.by_crop}
        return "\n".join(
            f"The largest {what} ({self.name}):\n{command_line(cfg, plan)}"
            for what, plan in plans.items()
            if plan
        )


def fit_table(planner: Planner, budget: Budget) -> tuple[str, list[Row], Row]:
    """Returns the table as text, its rows, and the row to recommend.

    That has the least recomputation, from the config's own up, at which the asked size fits.
    """
    asked, room, rows = planner.asked, budget.tensors, []
    titles = [f"largest batch of {asked.size}", f"largest crop at batch {asked.batch}"]
    cells = [["Estimates", str(asked), *titles]]

    def peak(plan: FitPlan) -> str:
        return format_size(planner.step(plan).peak_bytes)

    for name, arm in ARMS.items():
        plan = asked._replace(arm=arm)
        by_batch, by_crop = planner.largest_batch(plan, room), planner.largest_crop(plan, room)
        rows.append(Row(name, plan, by_batch, by_crop))
        batch = f"{by_batch.batch} ({peak(by_batch)})" if by_batch else "none"
        crop = f"{by_crop.size} ({peak(by_crop)})" if by_crop else "none"
        cells.append([name, peak(plan), batch, crop])
    levels = [row.asked.arm.recompute for row in rows]
    ours = rows[levels.index(asked.arm.recompute, 1) :]  # the first is stock
    best = next((row for row in ours if planner.peak(row.asked) <= room), ours[-1])
    return text_table(cells), rows, best


def why_nothing_fits(planner: Planner, least: FitPlan, budget: Budget) -> str:
    """Explains why even the plan that needs `least` memory does not fit, and what would help."""
    if reason := planner.refusal(least):
        return f"{reason}, as {least} has. Lower data.batch or data.crop."
    fixed, validation = planner.estimator(least.arm).fixed_bytes, planner.validation(least.arm)
    fix = "Lower both data.crop and data.batch"
    if fixed > 0.9 * budget.tensors:
        fix = "Try a smaller backbone or optim=sgd"
    elif validation > budget.tensors:
        fix = f"Validation alone needs {format_size(validation)}. Try model.output_stride=16"
        fix += " or a smaller backbone"
    return (
        f"Nothing fits in {budget}. By estimate, {least} with memory.recompute="
        f"{least.arm.recompute} needs {format_size(planner.step(least).peak_bytes)}, of which "
        f"{planner.fixed_parts} are {format_size(fixed)}. {fix}, or allow more memory."
    )


def command_line(cfg: Config, plan: FitPlan) -> str:
    """Spells the user's command as `leanseg train`, with the plan's values in place of theirs."""
    own = MemoryOptions.of(cfg)
    keys: dict[str, object] = {}
    if plan.arm.inplace != own.inplace:
        keys["bn"] = cfg.bn.name.replace(own.norm, plan.arm.norm)
    if (plan.arm.fused, plan.arm.lean) != (own.fused, own.lean):
        keys |= {"loss.fused": plan.arm.fused, "memory.lean": plan.arm.lean}
    if plan.arm.recompute != own.recompute:
        keys["memory.recompute"] = plan.arm.recompute
    keys |= {"data.batch": plan.batch, "data.crop": plan.crop_value}
    dropped = {*keys, "memory.budget", "fit.prove", "fit.reserve"}
    words = [word for word in cfg.overrides if key_of(word) not in dropped]
    words += [f"{key}={value}".lower().replace(" ", "") for key, value in keys.items()]
    return "  " + train_line(*words)
