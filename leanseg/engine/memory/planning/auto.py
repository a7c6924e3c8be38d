"""Chooses data.batch, data.crop and memory.recompute where they are `auto`."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace

from leanseg.choices import RECOMPUTE
from leanseg.config.data import LARGEST_CROP
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.memory.budget import choose_budget
from leanseg.engine.memory.estimate.shapes import META
from leanseg.engine.memory.meters import can_measure
from leanseg.engine.memory.planning.fit_table import why_nothing_fits
from leanseg.engine.memory.planning.planner import SMALLEST_CROP, FitPlan, Planner, image_sizes
from leanseg.errors import UserError
from leanseg.sizes import format_size

TRIALS = 8
AFTER_OUT_OF_MEMORY = 0.93  # of the estimate, for the next trial
CLOSE_CALL = 0.9  # of the budget: above it, only a real step can tell whether a level fits
# From a plan that gives the starting point and a number of bytes, to the best that fits them.
Search = Callable[[FitPlan, int], FitPlan | None]


def resolve_auto(cfg: Config, data_set: DataSet) -> Config:
    """Returns the config with those keys chosen, and prints them. Torch's seed is left alone."""
    data, level, remark = cfg.data, cfg.memory.level, ""
    if "auto" in (data.batch, data.crop):
        plan = _choose_size(Planner(cfg, data_set))
        crop = plan.crop_value if data.crop == "auto" else data.crop
        data, level = replace(data, batch=plan.batch, crop=crop), plan.arm.recompute
        remark = f"Chose data.batch={plan.batch} data.crop={crop} memory.recompute={level}"
    elif (cfg.memory.recompute == "auto" or cfg.memory.budget) and can_measure(META):
        # This is the default, so it never refuses a run. A user's network may print while it is
        # made, and raise anything on shapes alone. If that is a real fault, training meets it.
        with suppress(Exception), redirect_stdout(io.StringIO()):
            level, remark = _choose_level(Planner(cfg, data_set))
    if remark:
        print(remark)
    return replace(cfg, data=data, memory=replace(cfg.memory, recompute=level))


def _at_each_level(planner: Planner) -> list[FitPlan]:
    """Lists the config's plan at each level of recomputation that it allows, the least first."""
    asked, given = planner.asked, planner.cfg.memory.recompute
    levels = RECOMPUTE if given == "auto" else [given]
    return [asked._replace(arm=asked.arm._replace(recompute=level)) for level in levels]


def _choose_level(planner: Planner) -> tuple[str, str]:
    """Finds the first level that fits, or else the one that needs least, and a remark on it."""
    asked, plans, fit = planner.asked, _at_each_level(planner), planner.cfg.fit
    budget = choose_budget(planner.device, planner.given_budget, fit.reserve_bytes())
    room, may_prove = budget.tensors, len(plans) > 1 and fit.prove is not False

    def needs(plan: FitPlan) -> int:
        return planner.step(plan).peak_bytes

    def step_fits(plan: FitPlan) -> bool:
        if may_prove and CLOSE_CALL * room < needs(plan) <= room and can_measure(planner.device):
            measured = planner.measure(plan)
            return measured is not None and measured.peak_bytes <= room
        return needs(plan) <= room

    with warnings.catch_warnings(action="ignore"):  # the real network gives those that matter
        is_easy = planner.fits_with_ease(asked, room)
    fitting = asked if is_easy else next(filter(step_fits, plans), None)
    plan = fitting or min(plans, key=needs)
    level = plan.arm.recompute
    if not fitting:
        return level, (
            f"warning: this run may not fit in {budget}. It needs about {format_size(needs(plan))} "
            f"with memory.recompute={level}. Lower data.batch or data.crop, or set one to auto."
        )
    if planner.given_budget and (validation := planner.validation(plan.arm)) > room:
        return level, (
            f"warning: validation needs about {format_size(validation)}, more than memory.budget "
            f"({budget}). Training uses memory.recompute={level}, which cannot lower that."
        )
    if plan == asked:
        return level, ""
    return level, (
        f"To fit in {budget}, this run uses memory.recompute={level}: about "
        f"{format_size(needs(plan))} in place of {format_size(needs(asked))}, in slower steps."
    )


def _choose_size(planner: Planner) -> FitPlan:
    """Takes the least recomputation at which anything fits, then the crop, then the batch."""
    data, train, plans = planner.cfg.data, planner.data_set.train, _at_each_level(planner)
    most, smallest = LARGEST_CROP, (SMALLEST_CROP, SMALLEST_CROP)
    if data.crop == "auto" and data.name != "demo":  # the demo draws scenes of any size
        sides = sorted(min(size) for size in image_sizes(train))
        most = sides[len(sides) // 2]  # a larger crop would mostly add padding

    def search(_: FitPlan, room: int) -> FitPlan | None:
        single = None
        for plan in plans:
            if data.crop == "auto":
                plan = planner.largest_crop(plan, room, most) or plan._replace(crop=smallest)
            if data.batch != "auto":
                if planner.fits(plan, room):
                    return plan
            elif found := planner.largest_batch(plan, room, len(train)):
                if found.batch > 1:  # recomputing is cheaper than a single image's poor statistics
                    return found
                single = single or found
        return single

    budget = planner.budget()
    print(f"Choosing a size for {budget}.")
    chosen = search(planner.asked, budget.tensors)
    if chosen and planner.cfg.fit.prove is not False:
        chosen = prove(planner, "a real step", chosen, search, budget.tensors)
    if chosen is None:
        least = plans[-1]._replace(batch=1) if data.batch == "auto" else plans[-1]
        least = least._replace(crop=smallest) if data.crop == "auto" else least
        raise UserError(why_nothing_fits(planner, least, budget))
    for note in planner.notes:
        print(note)
    return chosen


def prove(
    planner: Planner, name: str, plan: FitPlan | None, search: Search, budget: int
) -> FitPlan | None:
    """Checks a plan with a real step, and prints it. While that does not fit, it searches lower."""
    for _ in range(TRIALS):
        if plan is None or not (planner.present and can_measure(planner.device)):
            return plan
        estimate, measured = planner.step(plan).peak_bytes, planner.measure(plan)
        if measured is None:
            print(f"  {name}, {plan}: out of memory")
            share = AFTER_OUT_OF_MEMORY
        else:
            peak = measured.peak_bytes
            print(
                f"  {name}, {plan}: measured {format_size(peak)}, estimated {format_size(estimate)}"
                f" ({estimate / peak - 1:+.1%}){'' if peak <= budget else ', over the budget'}"
            )
            if peak <= budget:
                return plan
            share = budget / peak
        plan = search(plan, min(int(estimate * share), estimate - 1))
    return None
