"""Finds the largest size that fits a budget, in few trials.

Memory is close to a straight line in the number of pixels, so two trials point at the answer and
two more confirm it, where bisection would need a dozen.
"""

from bisect import bisect_right
from collections.abc import Callable

GUESSES = 8  # after so many the cost is no straight line, and bisection takes over


def largest(
    cost: Callable[[int], int],
    budget: int,
    choices: range,
    start: int,
    pixels: Callable[[int], int] = int,
) -> int | None:
    """Finds the choice whose cost fits while the next one's does not, or None if none fits.

    `pixels(choice)` is what the cost grows with. The answer itself has always been tried.
    """
    low, high = -1, len(choices)  # positions known to fit, and not to
    position = bisect_right(choices, start) - 1
    trials: list[tuple[int, int]] = []
    while high - low > 1:
        position = min(max(position, low + 1), high - 1)
        choice = choices[position]
        trials.append((pixels(choice), cost(choice)))
        if trials[-1][1] <= budget:
            low = position
        else:
            high = position
        (x0, y0), (x1, y1) = [(0, 0), *trials][-2:]
        if len(trials) < GUESSES and (y1 - y0) * (x1 - x0) > 0:
            wanted = x1 + (budget - y1) * (x1 - x0) / (y1 - y0)
            position = bisect_right(choices, wanted, key=pixels) - 1
        else:
            position = (low + high) // 2
    return choices[low] if low >= 0 else None
