"""The planner against an exhaustive search, on random chains."""

import itertools
import random

import pytest

from leanseg.models.recompute.plan import HoldSchedule, TensorSizes, plan
from leanseg.ops.recompute.tape import ALWAYS


def peak(steps, head, schedules):
    """Follows backward: at each position, the tensors up to there that are held by then."""
    worst = 0
    for now in range(len(steps) + 1):
        alive = steps[now].work if now < len(steps) else head
        for step, schedule in zip(steps[: now + 1], schedules, strict=False):
            for kind in ("narrow", "wide", "output"):
                alive += getattr(step, kind) * (now <= getattr(schedule, kind))
        worst = max(worst, alive)
    return worst


def every_plan(length, cuts):
    """After each step: no cut (0), the end of a run (1), or the end of a segment (2)."""
    for chosen in itertools.product(cuts, repeat=length):

        def next_cut(start, level, chosen=chosen):
            return next((at for at in range(start, length) if chosen[at] >= level), ALWAYS)

        yield [
            HoldSchedule(
                narrow=next_cut(at, 2),
                wide=next_cut(at, 1),
                output=(next_cut(at, 1), next_cut(at, 2), ALWAYS)[chosen[at]],
            )
            for at in range(length)
        ]


@pytest.mark.parametrize(("recompute", "cuts"), [("light", (0, 1)), ("max", (0, 1, 2))])
@pytest.mark.parametrize("seed", range(8))
def test_no_segments_have_a_lower_peak(seed, recompute, cuts):
    draw = random.Random(seed).randint
    steps = tuple(TensorSizes(1, draw(0, 9), draw(0, 5), draw(1, 9), draw(0, 9)) for _ in range(6))
    head, taps = draw(0, 20), frozenset({draw(0, 5), 5})
    schedules = plan(steps, head, taps, recompute)
    assert [schedule.position for schedule in schedules] == list(range(7))
    assert all(schedules[tap].output == ALWAYS for tap in taps)
    allowed = (p for p in every_plan(6, cuts) if all(p[tap].output == ALWAYS for tap in taps))
    assert peak(steps, head, schedules) == min(peak(steps, head, p) for p in allowed)
