"""Chooses data.batch, data.crop and memory.recompute where they are `auto`, and proves them."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace

from leanseg.choices import RECOMPUTE
from leanseg.config.data import LARGEST_CROP
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.memory.budget import Budget, choose_budget
from leanseg.engine.memory.estimate.estimator import CannotEstimate, can_estimate
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.memory.planning.planner import (
    SMALLEST_CROP,
    FitPlan,
    Planner,
    asked_plan,
    crop_value,
    describe,
    image_sizes,
)
from leanseg.errors import UserError
from leanseg.sizes import format_size, parse_size

TRIALS = 8
AFTER_OUT_OF_MEMORY = 0.93  # of the estimate, for the next trial
CLOSE_CALL = 0.9  # of the budget: above it, only a real step can tell whether a level fits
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
    if keys == ["memory.recompute"]:
        return replace(cfg, memory=replace(cfg.memory, recompute=_choose_level(cfg, data_set)))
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


def _choose_level(cfg: Config, data_set: DataSet) -> str:
    """For a given batch and crop. It is the default, so it never refuses a run."""
    if not can_estimate():
        return "none"
    try:
        with redirect_stdout(io.StringIO()):  # a user's network may print while it is made
            level, line = _level_and_reason(Planner(cfg, data_set))
    except Exception:  # on shapes alone a network may raise anything; training meets real faults
        return "none"
    if line:
        print(line)
    return level


def _level_and_reason(planner: Planner) -> tuple[str, str]:
    """The first level that fits, or else the one that needs least, and what to tell the user."""
    cfg, asked = planner.cfg, asked_plan(planner.cfg)
    given = parse_size(cfg.memory.budget) if cfg.memory.budget else None
    budget = choose_budget(planner.device, given, cfg.fit.reserve_bytes())
    plans = [asked._replace(arm=asked.arm._replace(recompute=level)) for level in RECOMPUTE]

    def needs(plan: FitPlan) -> int:
        return planner.step(plan).peak_bytes

    def step_fits(plan: FitPlan) -> bool:
        is_close = CLOSE_CALL * budget.tensors < needs(plan) <= budget.tensors
        if is_close and cfg.fit.prove is not False and can_measure(planner.device):
            measured = planner.measure(plan)
            return measured is not None and measured.peak_bytes <= budget.tensors
        return needs(plan) <= budget.tensors

    with warnings.catch_warnings(action="ignore"):  # the real network gives those that matter
        is_easy = planner.fits_with_ease(asked, budget.tensors)
    chosen = asked if is_easy else next(filter(step_fits, plans), None)
    if chosen is None:
        least = min(plans, key=needs)
        return least.arm.recompute, (
            f"warning: this run may not fit in {budget}. It needs about "
            f"{format_size(needs(least))} with memory.recompute={least.arm.recompute}, which it "
            "uses. Lower data.batch or data.crop, or set one to auto."
        )
    level = chosen.arm.recompute
    if given and (validation := planner.validation(chosen.arm)) > budget.tensors:
        return level, (
            f"warning: validation needs about {format_size(validation)}, more than memory.budget "
            f"({budget}). Training uses memory.recompute={level}, which cannot lower that."
        )
    if chosen == asked:
        return level, ""
    return level, (
        f"To fit in {budget}, this run uses memory.recompute={level}: about "
        f"{format_size(needs(chosen))} in place of {format_size(needs(asked))}, in slower steps."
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
        first = None
        for level in levels:
            plan = sized(asked._replace(arm=asked.arm._replace(recompute=level)), budget)
            # Recomputation is cheaper than the poor statistics of a single image.
            if plan and (plan.batch > 1 or cfg.data.batch != "auto"):
                return plan
            first = first or plan
        return first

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
