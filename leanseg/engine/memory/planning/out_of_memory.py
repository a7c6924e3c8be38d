"""Foresees that a run will not fit in memory, and advises after one has not."""

from contextlib import suppress

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.memory.budget import Budget, choose_budget, free_bytes, own_bytes
from leanseg.engine.memory.estimate.estimator import CannotEstimate
from leanseg.engine.memory.planning.fit_table import command_line, fit_table, why_nothing_fits
from leanseg.engine.memory.planning.planner import Planner
from leanseg.sizes import format_size

AFTER_SURPRISE = 0.85  # of an estimate that should have fitted, and did not


def surely_too_large(cfg: Config, data_set: DataSet) -> bool:
    """Whether a CPU run would exceed free memory, and so be killed by the system.

    A memory.budget above the free memory is the user's word that there is more, such as swap.
    """
    planner = Planner(cfg, data_set)
    if planner.device.type == "cpu":  # a GPU's allocator raises an error, which can be caught
        plan, free = planner.asked, max(free_bytes(planner.device), planner.given_budget or 0)
        with suppress(CannotEstimate):
            return not planner.fits_with_ease(plan, free) and planner.step(plan).peak_bytes > free
    return False


def out_of_memory_advice(cfg: Config, data_set: DataSet) -> str:
    """Says which commands would fit. It allocates nothing on the device, which may be full."""
    with suppress(CannotEstimate):
        return "\n".join(_advice(Planner(cfg, data_set)))
    return "Out of memory. Lower data.batch or data.crop."


def _advice(planner: Planner) -> list[str]:
    device, asked = planner.device, planner.asked
    budget = choose_budget(device, None, free=free_bytes(device) + own_bytes(device))
    needed = planner.peak(asked)
    lines = [
        f"Out of memory on {device}: {asked} needs about {format_size(needed)}, "
        f"and there is {budget}."
    ]
    if reason := planner.refusal(asked):
        lines = [f"Too large for {device}: {reason}, as {asked} has."]
    elif needed <= budget.tensors:
        budget = Budget(int(needed * AFTER_SURPRISE), 0, is_free_memory=False)
        lines.append(f"That should fit, so something else took memory. This is for {budget}.")
        if device.type == "cuda":
            lines.append(
                f"If no size fits, cuDNN may have no {planner.precision} convolution for this "
                "card, which it reports in the same words. Try another train.precision."
            )
    table, _, best = fit_table(planner, budget)
    lines += ["", table, *planner.notes, ""]
    if not (best.by_batch or best.by_crop):
        return [*lines, why_nothing_fits(planner, best.asked, budget)]
    commands = best.commands(planner.cfg)
    if planner.fits(best.asked, budget.tensors):
        line = command_line(planner.cfg, best.asked)
        commands = f"To keep this batch and crop ({best.name}):\n{line}"
    return [*lines, commands, "`leanseg fit` with the same keys proves a size with real steps."]
