"""Chooses data.batch, data.crop and memory.recompute where they are `auto`, and proves them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from leanseg.choices import RECOMPUTE
from leanseg.config.data import LARGEST_CROP
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.estimate.estimator import CannotEstimate, can_estimate
from leanseg.engine.memory.budget import Budget
from leanseg.engine.memory.meters import can_measure
from leanseg.errors import UserError
from leanseg.planning.planner import (
    SMALLEST_CROP,
    FitPlan,
    Planner,
    asked_plan,
    crop_value,
    describe,
    image_sizes,
)
from leanseg.sizes import format_size

TRIALS = 8
AFTER_OUT_OF_MEMORY = 0.93  # of the estimate, for the next trial
# From a plan that gives the starting point and a number of bytes, to the best that fits them.
Search = Callable[[FitPlan, int], FitPlan | None]


def resolve_auto(cfg: Config, data_set: DataSet) -> Config:
    """The config with numbers for `auto`. It prints the choice, and leaves torch's seed alone."""
    values = {
        "data.batch": cfg.data.batch,
        "data.crop": cfg.data.crop,
        "memory.recompute": cfg.memory.recompute,
    }
    keys = [key for key, value in values.items() if value == "auto"]
    if not keys:
        if cfg.memory.budget and can_estimate():
            with suppress(CannotEstimate):
                _warn_if_over(Planner(cfg, data_set))
        return cfg
    planner = Planner(cfg, data_set)
    budget, asked = planner.budget(), asked_plan(cfg)
    search = _auto_search(planner, asked)
    print(f"Choosing {' and '.join(keys)} for {budget}.")
    plan = search(asked, budget.tensors)
    if plan and cfg.fit.prove is not False:
        plan = prove(planner, "a real step", plan, search, budget.tensors)
    if plan is None:
        raise UserError(_nothing_fits(planner, asked, budget))
    crop = crop_value(plan.crop)
    chosen = dict(zip(values, (plan.batch, crop, plan.arm.recompute), strict=True))
    print("\n".join([*planner.notes, "Chose " + " ".join(f"{key}={chosen[key]}" for key in keys)]))
    return replace(
        cfg,
        data=replace(
            cfg.data, batch=plan.batch, crop=crop if "data.crop" in keys else cfg.data.crop
        ),
        memory=replace(cfg.memory, recompute=plan.arm.recompute),
    )


def _warn_if_over(planner: Planner) -> None:
    budget, needed = planner.budget(), planner.peak(asked_plan(planner.cfg))
    if needed > budget.tensors:
        print(
            f"warning: this run needs about {format_size(needed)}, more than memory.budget "
            f"({budget}). To keep to it, set memory.recompute, data.batch or data.crop to auto."
        )


def _auto_search(planner: Planner, asked: FitPlan) -> Search:
    """The least recomputation under which anything fits, then the crop, then the batch."""
    cfg, train = planner.cfg, planner.data_set.train
    levels = RECOMPUTE if cfg.memory.recompute == "auto" else (cfg.memory.recompute,)
    most = LARGEST_CROP
    if cfg.data.crop == "auto" and cfg.data.name != "demo":  # the demo draws scenes of any size
        sides = sorted(min(size) for size in image_sizes(train))
        most = sides[len(sides) // 2]  # a larger crop would mostly add padding

    def sized(plan: FitPlan, budget: int) -> FitPlan | None:
        if cfg.data.crop == "auto":
            plan = planner.largest_crop(plan, budget, most) or plan._replace(
                crop=(SMALLEST_CROP, SMALLEST_CROP)
            )
        if cfg.data.batch == "auto":
            return planner.largest_batch(plan, budget, len(train))
        return plan if planner.fits(plan, budget) else None

    def search(_: FitPlan, budget: int) -> FitPlan | None:
        for level in levels:
            plan = sized(asked._replace(arm=asked.arm._replace(recompute=level)), budget)
            # Recomputation is cheaper than the poor statistics of a single image.
            if plan and (plan.batch > 1 or cfg.data.batch != "auto"):
                break
        return plan

    return search


def _nothing_fits(planner: Planner, asked: FitPlan, budget: Budget) -> str:
    cfg = planner.cfg
    least = FitPlan(
        asked.arm._replace(recompute="max") if cfg.memory.recompute == "auto" else asked.arm,
        1 if cfg.data.batch == "auto" else asked.batch,
        (SMALLEST_CROP, SMALLEST_CROP) if cfg.data.crop == "auto" else asked.crop,
    )
    if reason := planner.refusal(least):
        return f"{reason}, as {describe(least)} has. Lower data.batch or data.crop."
    fixed, validation = planner.estimator(least.arm).fixed_bytes, planner.validation(least.arm)
    needed = planner.step(least).peak_bytes
    text = (
        f"Nothing fits in {budget}. By estimate, {describe(least)} with "
        f"memory.recompute={least.arm.recompute} needs {format_size(needed)}, "
        f"of which {planner.fixed_parts} are {format_size(fixed)}."
    )
    if validation > budget.tensors:
        text += f" Validation on whole images needs {format_size(validation)}."
    return (
        f"{text} Raise memory.budget or choose a smaller backbone; `leanseg fit` lists what fits."
    )


def prove(
    planner: Planner, name: str, plan: FitPlan, search: Search, budget: int
) -> FitPlan | None:
    """Runs real steps, and prints each. After one that does not fit, it searches lower."""
    found: FitPlan | None = plan
    for _ in range(TRIALS):
        if found is None or not planner.present:
            return found
        if not can_measure(planner.device):
            print(f"  {name}, {describe(found)}: not run, since memory cannot be measured")
            return found
        estimate, measured = planner.step(found).peak_bytes, planner.measure(found)
        line = f"  {name}, {describe(found)}:"
        if measured is None:
            print(f"{line} out of memory")
            share = AFTER_OUT_OF_MEMORY
        else:
            peak = measured.peak_bytes
            print(
                f"{line} measured {format_size(peak)}, estimated {format_size(estimate)} "
                f"({estimate / peak - 1:+.1%}){'' if peak <= budget else ', over the budget'}"
            )
            if peak <= budget:
                return found
            share = budget / peak
        found = search(found, min(int(estimate * share), estimate - 1))
    return None
