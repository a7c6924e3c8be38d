import random

import pytest

from leanseg.engine.memory.estimate.search import largest

SIDES = range(32, 4097, 16)
COSTS = {
    "straight": lambda side: 5000 + 3 * side**2,
    "flat at first": lambda side: max(2_000_000, 3 * side**2),
    "stairs": lambda side: 700_000 * (side // 256),
    "cubic": lambda side: side**3 // 1000,
}


@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_it_finds_what_trying_everything_finds(cost):
    chance = random.Random(0)
    for _ in range(200):
        budget, start = int(10 ** chance.uniform(2, 8)), chance.randrange(1, 5000)
        expected = max((side for side in SIDES if cost(side) <= budget), default=None)
        assert largest(cost, budget, SIDES, start, pixels=lambda side: side**2) == expected


def test_a_straight_line_takes_four_trials():
    tried = []
    found = largest(lambda n: tried.append(n) or 900 + 70 * n, 50_000, range(1, 65537), 8)
    assert found == 701
    assert len(tried) <= 4


def test_the_answer_fits_even_where_the_cost_falls_again():
    def cost(n):
        return 10 * n + (300 if n < 40 else 0)

    for budget in range(310, 900, 7):
        found = largest(cost, budget, range(1, 200), 8)
        assert cost(found) <= budget < cost(found + 1)
