"""Proves an estimated plan with real steps."""

from collections.abc import Callable

from leanseg.commands.planner import Planner
from leanseg.commands.plans import Plan, describe
from leanseg.engine.sizes import format_size

TRIALS = 8
AFTER_OUT_OF_MEMORY = 0.93  # of the estimate, for the next trial

# From a plan that gives the starting point and a number of bytes, to the best that fits them.
Search = Callable[[Plan, int], Plan | None]


def prove(planner: Planner, name: str, plan: Plan, search: Search, budget: int) -> Plan | None:
    """Runs real steps, and prints each. After one that does not fit, it searches lower."""
    found: Plan | None = plan
    for _ in range(TRIALS):
        if found is None or not planner.present:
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
