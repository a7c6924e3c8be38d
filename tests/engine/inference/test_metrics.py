import numpy as np
import pytest
import torch

from leanseg.engine.inference import metrics
from leanseg.engine.inference.metrics import Confusion


@pytest.mark.parametrize("classes", [2, 19, 255])
def test_iou_is_counted_over_the_whole_set(classes, monkeypatch):
    monkeypatch.setattr(metrics, "CHUNK", 1000)
    rng = np.random.default_rng(0)
    truth = rng.integers(0, classes, (3, 50, 60), dtype=np.uint8)
    guess = np.where(rng.random(truth.shape) < 0.6, truth, truth[::-1, ::-1])
    truth[0, :40] = 255
    confusion = Confusion(classes)
    for predicted, target in zip(guess, truth, strict=True):
        confusion.add(torch.from_numpy(predicted), torch.from_numpy(target))
    truth, guess = truth[truth != 255], guess[truth != 255]
    expected = [
        ((truth == c) & (guess == c)).sum() / ((truth == c) | (guess == c)).sum()
        for c in range(classes)
    ]
    assert confusion.class_iou() == pytest.approx(expected)
    assert confusion.miou() == pytest.approx(np.mean(expected))
    assert confusion.pixel_accuracy() == pytest.approx((truth == guess).mean())
    precision = np.array([(truth[guess == c] == c).mean() for c in range(classes)])
    recall = np.array([(guess[truth == c] == c).mean() for c in range(classes)])
    f1 = 2 / (1 / precision + 1 / recall)
    scores = confusion.scores(range(classes))
    for key, values in (("precision", precision), ("recall", recall), ("dice", f1)):
        assert scores[f"class_{key}"] == pytest.approx(dict(enumerate(values)))
    assert scores["dice"] == pytest.approx(f1.mean())


def test_an_absent_class_is_left_out_unless_it_is_predicted():
    confusion = Confusion(4)
    confusion.add(torch.tensor([0, 0, 1, 2, 3]), torch.tensor([0, 0, 1, 1, 255]))
    assert confusion.class_iou() == [1.0, 0.5, 0.0, None]
    assert confusion.miou() == 0.5
    assert confusion.class_precision() == [1.0, 1.0, 0.0, None]
    assert confusion.class_recall() == [1.0, 0.5, None, None]
    assert confusion.dice() == pytest.approx((1 + 2 / 3 + 0) / 3)
