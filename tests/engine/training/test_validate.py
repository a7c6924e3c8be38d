"""Validation in batches, against one image at a time counted with NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from leanseg.engine.inference import predictor
from leanseg.engine.training.loader import Loader
from leanseg.engine.training.validate import validate
from leanseg.engine.training.world import RunContext, World
from leanseg.signals import StopRequest
from tests.engine.toy import INFO, Toy, toy_step

SIZES = [(96, 128), (128, 96), (96, 128), (96, 128), (96, 128), (64, 64), (200, 160)] * 3


class MixedSizes:
    def __len__(self):
        return len(SIZES)

    def name(self, index):
        return f"image {index}"

    def load(self, index):
        rng = np.random.default_rng(index)
        image = rng.integers(0, 256, (*SIZES[index], 3), dtype=np.uint8)
        return image, rng.choice(np.uint8([0, 1, 2, 255]), SIZES[index])


def validated(step, crop):
    """With training batches of two crops of this side."""
    batches, context = [], RunContext(None, World(), StopRequest())
    info, loader = replace(INFO, crop=(crop, crop)), Loader(None, None, batch=2)
    with step.model.register_forward_pre_hook(lambda _, given: batches.append(len(given[0]))):
        findings, sheet = validate(step, MixedSizes(), info, context, loader)
    return findings.confusion, np.asarray(sheet), batches


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_give_the_score_and_the_picture_of_single_images(monkeypatch, device):
    monkeypatch.setattr(predictor, "WHOLE_PIXELS", 128 * 128)  # the largest go in tiles
    monkeypatch.setattr(predictor, "TILE", 128)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    step = toy_step(Toy().to(device))
    predict, counts = predictor.Predictor(step.model.eval(), step.normalise), np.zeros((256, 3))
    for image, mask in map(MixedSizes().load, range(len(SIZES))):
        np.add.at(counts, (mask, predict(image)), 1)
    _, alone, singles = validated(step, crop=16)
    confusion, sheet, batches = validated(step, crop=160)
    assert max(singles) == 1 and max(batches) == 2  # three would outgrow half a training batch
    assert np.abs(confusion.counts.numpy() - counts[:3]).sum() <= 2  # a tie may turn
    assert (sheet != alone).any(2).sum() <= 2
