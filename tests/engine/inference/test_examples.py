import pickle

import pytest
import torch

from leanseg.engine.inference.examples import Extremes
from leanseg.engine.inference.metrics import Confusion

# Wrong pixels of 100, by image. The last two have one class only, and no label at all.
COUNTS = [[[50, wrong], [0, 50 - wrong]] for wrong in (5, 40, 0, 40, 9, 30, 2)]
COUNTS += [[[100, 0], [0, 0]], [[0, 0], [0, 0]]]


def extremes_of(numbers, drawn):
    extremes = Extremes(2, 3)
    for number in numbers:
        own = Confusion(2)
        own.counts = torch.tensor(COUNTS[number])
        extremes.add(number, str(number), own, lambda: drawn.append(1) or (None,) * 3)
    return extremes


@pytest.mark.parametrize("shares", [[range(9)], [range(8, -1, -2), range(1, 9, 2)]])
def test_ranks_and_order_change_no_choice(shares):
    first, *others = (extremes_of(numbers, []) for numbers in shares)
    first.merge(pickle.loads(pickle.dumps(others)))
    assert [example.score.name for example in first.worst] == ["1", "3"]
    assert [example.score.name for example in first.best] == ["2", "6", "0"]


def test_only_an_image_that_is_kept_is_drawn():
    drawn = []
    extremes_of([1, 3, 2, 6, 0, 4, 5, 7, 8], drawn)
    assert len(drawn) == 5


def test_a_thin_class_that_is_missed_is_more_suspect_than_many_wrong_pixels_or_a_speck():
    counts = {
        "rough edges": [[4500, 500], [500, 4500]],
        "speck": [[9997, 3], [0, 0]],
        "emptied": [[9800, 200], [0, 0]],
    }
    extremes = Extremes(by_suspicion=True)
    for number, (name, matrix) in enumerate(counts.items()):
        own = Confusion(2)
        own.counts = torch.tensor(matrix)
        extremes.add(number, name, own, lambda: (None, None, None))
    assert [one.score.name for one in extremes.worst] == ["emptied", "rough edges", "speck"]
