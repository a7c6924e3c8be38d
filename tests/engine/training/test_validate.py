"""Validation in batches, against one image at a time counted with NumPy."""

import numpy as np
import pytest
import torch

from leanseg.engine.inference import predictor
from leanseg.engine.memory.measure import PeakMemory
from leanseg.engine.memory.storages import StorageCounter
from leanseg.engine.training.validate import validate
from leanseg.engine.training.world import World
from leanseg.signals import StopRequest
from tests.engine.toy import INFO, Toy, toy_step

SIZES = [(96, 128), (128, 96), (96, 128), (96, 128), (64, 64), (96, 128), (200, 160)] * 3
CPU = torch.device("cpu")


class MixedSizes:
    def __len__(self):
        return len(SIZES)

    def name(self, index):
        return f"image {index}"

    def load(self, index):
        rng = np.random.default_rng(index)
        image = rng.integers(0, 256, (*SIZES[index], 3), dtype=np.uint8)
        return image, rng.choice(np.uint8([0, 1, 2, 255]), SIZES[index])


def validated(step, room):
    batches = []
    with step.model.register_forward_pre_hook(lambda _, given: batches.append(len(given[0]))):
        outcome = validate(step, MixedSizes(), INFO, World(), StopRequest(), workers=0, room=room)
    return *outcome, batches


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_give_the_score_and_the_picture_of_single_images(monkeypatch, device):
    monkeypatch.setattr(predictor, "WHOLE_PIXELS", 128 * 128)  # the largest go in tiles
    monkeypatch.setattr(predictor, "TILE", 128)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    step = toy_step(Toy().to(device))
    predict, counts = predictor.Predictor(step.model.eval(), step.normalise), np.zeros((256, 3))
    for image, mask in map(MixedSizes().load, range(len(SIZES))):
        np.add.at(counts, (mask, predict(image)), 1)
    _, alone, singles = validated(step, room=0)
    confusion, picture, batches = validated(step, room=2**30)
    assert max(singles) == 1 and max(batches) == 11  # of 12: the first went alone
    assert confusion.counts.device.type == device
    assert np.abs(confusion.counts.cpu().numpy() - counts[:3]).sum() <= 2  # a tie may turn
    assert picture[1:] == alone[1:] and abs(len(picture[0]) - len(alone[0])) < 50


def test_batches_stay_within_the_room():
    step, room = toy_step(), 2_000_000
    with PeakMemory(CPU, meter=lambda held: StorageCounter(CPU, held)) as memory:
        *_, batches = validated(step, room)
    assert max(batches) > 2 and room / 2 < memory.added_bytes <= room
