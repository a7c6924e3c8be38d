import numpy as np
import pytest
import torch

from leanseg.data.demo import CLASSES, open_demo
from leanseg.engine.inference.metrics import Confusion


@pytest.mark.parametrize("size", [(16, 16), (65, 97), (300, 40)])
def test_scenes_come_at_any_size_and_repeat(size):
    demo = open_demo(size)
    image, mask = demo.train.load(5)
    assert (image.shape, image.dtype, mask.shape) == ((*size, 3), np.uint8, size)
    np.testing.assert_equal(open_demo(size).train.load(5), (image, mask))
    assert not np.array_equal(demo.val.load(5)[0], image)


def test_colour_alone_does_not_solve_it():
    demo = open_demo((64, 64))

    def pixels(source, count):
        images, masks = zip(*(source.load(index) for index in range(count)), strict=True)
        return (np.stack(images) // 32 @ (64, 8, 1)).ravel(), np.stack(masks).ravel()

    votes = np.zeros((512, len(CLASSES)))
    np.add.at(votes, pixels(demo.train, 300), 1)
    colours, labels = pixels(demo.val, len(demo.val))
    confusion = Confusion(len(CLASSES))
    confusion.add(torch.tensor(votes.argmax(axis=1)[colours]), torch.tensor(labels))
    assert np.bincount(labels).min() > 0.05 * len(labels)
    assert 0.3 < confusion.miou() < 0.5
