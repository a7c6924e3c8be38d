"""A run that does not fit: how to foresee it, and what to advise."""

from contextlib import suppress

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.memory.budget import Budget, choose_budget, free_bytes, own_bytes
from leanseg.engine.memory.estimate.estimator import CannotEstimate, Footprint, can_estimate
from leanseg.engine.memory.planning.fit_table import (
    best_row,
    command_line,
    command_lines,
    fit_rows,
    table_lines,
    why_nothing_fits,
)
from leanseg.engine.memory.planning.planner import Planner, asked_plan, describe
from leanseg.sizes import format_size, parse_size

AFTER_SURPRISE = 0.85  # of an estimate that should have fitted, and did not


def estimate_memory(cfg: Config, data_set: DataSet) -> Footprint:
    """Of a step of this config, from shapes."""
    plan = asked_plan(cfg)
    return Planner(cfg, data_set).step(plan)


def surely_too_large(cfg: Config, data_set: DataSet) -> bool:
    """Ask before training on a CPU, where the system kills a process that takes too much.

    A memory.budget above the free memory is the user's word that there is more, such as swap.
    """
    planner, plan = Planner(cfg, data_set), asked_plan(cfg)
    if planner.device.type != "cpu":  # a GPU's allocator raises an error, which can be caught
        return False
    if not can_estimate():
        return False
    promised = parse_size(cfg.memory.budget) if cfg.memory.budget else 0
    free = max(free_bytes(planner.device), promised)
    with suppress(CannotEstimate):
        return not planner.fits_with_ease(plan, free) and planner.step(plan).peak_bytes > free
    return False


def out_of_memory_advice(cfg: Config, data_set: DataSet) -> str:
    """It allocates nothing on the device, which may still be full."""
    if can_estimate():
        with suppress(CannotEstimate):
            return _advice_from_estimates(cfg, data_set)
    return "Out of memory. Lower data.batch or data.crop."


def _advice_from_estimates(cfg: Config, data_set: DataSet) -> str:
    planner, asked = Planner(cfg, data_set), asked_plan(cfg)
    room = free_bytes(planner.device) + own_bytes(planner.device)
    budget, needed = choose_budget(planner.device, None, free=room), planner.peak(asked)
    lines = [
        f"Out of memory on {planner.device}: {describe(asked)} needs about {format_size(needed)}, "
        f"and there is {budget}."
    ]
    if reason := planner.refusal(asked):
        lines = [f"Too large for {planner.device}: {reason}, as {describe(asked)} has."]
    elif needed <= budget.tensors:
        budget = Budget(int(needed * AFTER_SURPRISE), 0, is_free_memory=False)
        lines.append(f"That should fit, so something else took memory. This is for {budget}.")
        if planner.device.type == "cuda":
            lines.append(
                f"If no size fits, cuDNN may have no {planner.precision} convolution for this "
                "card, which it reports in the same words. Try another train.precision."
            )
    rows = fit_rows(planner, asked, budget.tensors)
    lines += ["", *table_lines(planner, rows), *planner.notes, ""]
    best = best_row(rows, planner, budget.tensors)
    if best is None:
        return "\n".join([*lines, why_nothing_fits(planner, budget)])
    if planner.fits(best.asked, budget.tensors):
        lines += [f"To keep this batch and crop ({best.name}):", command_line(cfg, best.asked)]
    else:
        lines += command_lines(cfg, best)
    return "\n".join([*lines, "`leanseg fit` with the same keys proves a size with real steps."])
