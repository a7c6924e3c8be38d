"""A single image is divided between train and val from its mask, which is read in blocks."""

import tracemalloc

import numpy as np
import pytest

from leanseg.data.check.hold_out import held_out_area
from leanseg.data.source import IGNORE, Area


class Map:
    """A mask that has labels in one patch, and makes each window when it is asked for."""

    def __init__(self, shape, patch, top, left):
        self.shape, self.patch, self.corner = shape, patch, (top, left)

    def __getitem__(self, window):
        lines = [
            np.arange(side)[part] - start
            for side, part, start in zip(self.shape, window, self.corner, strict=True)
        ]
        inside = [(at >= 0) & (at < side) for at, side in zip(lines, self.patch.shape, strict=True)]
        block = np.full([len(at) for at in lines], IGNORE, np.uint8)
        block[np.ix_(*inside)] = self.patch[np.ix_(lines[0][inside[0]], lines[1][inside[1]])]
        return block


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("share", [0.2, 0.4])
def test_the_strip_has_its_share_of_each_class_across_blocks(turns, share):
    mask = np.full((1500, 2300), IGNORE, np.uint8)
    mask[:1100, :2000], mask[1100:1200, :2000] = 0, 200  # the first block is all one class
    mask = np.rot90(mask, turns)
    train, val = (mask[area.window] for area in held_out_area(mask, share))
    assert train.size + val.size == mask.size
    assert [(val == label).sum() for label in (0, 200)] == [share * 2_200_000, share * 200_000]


def test_a_large_map_is_never_held_whole():
    patch = np.repeat(np.uint8([[0], [7]]), 500, axis=0).repeat(1000, axis=1)
    tracemalloc.start()
    areas = held_out_area(Map((20_000, 20_000), patch, 5000, 9000), 0.2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert areas == (Area(0, 0, 20_000, 9800), Area(0, 9800, 20_000, 20_000))
    assert peak < 20 * 2**20


@pytest.mark.parametrize("labels", [[[IGNORE, IGNORE]], [[IGNORE, 1]]])
def test_fewer_than_two_labelled_pixels_cannot_be_divided(labels):
    assert held_out_area(np.uint8(labels), 0.2) is None
