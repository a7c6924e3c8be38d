"""The average of the weights: its formula, what may not move it, and what a run saves."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from leanseg.engine.records.checkpoints import newest_checkpoint, read_checkpoint
from leanseg.engine.records.weights import FILE_NAME
from leanseg.engine.training import average
from tests.engine.toy import Samples, Toy, batch, saved_miou, toy_step, toy_trainer
from tests.engine.training.test_step import poisoned
from tests.engine.training.test_trainer import FIRST_VERSION, after_steps, crash, results

EXACT = {"atol": 0, "rtol": 0}
RUN = {"ema": 0.9, "steps": 16}


class Awkward(Toy):
    """Tied weights, two on one memory, a frozen one, and buffers of several kinds."""

    def __init__(self):
        super().__init__()
        self.tied, self.alias = nn.Conv2d(8, 3, 1), nn.Parameter(self.head.bias.data)
        self.tied.weight = self.head.weight
        self.backbone[1].bias.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))

    def forward(self, images):
        if self.training:
            self.level = self.level + 1  # a new tensor
        return super().forward(images)


def scored(step):
    with step.scored_weights():
        return copy.deepcopy(step.model.state_dict())


def test_it_follows_its_recurrence_in_float64_and_training_does_not_notice(monkeypatch):
    monkeypatch.setattr(average, "SMALL", 100)  # the convolution is then a large tensor
    model = Awkward()
    plain, step = toy_step(copy.deepcopy(model)), toy_step(model, ema=0.4)
    plain.model.alias.data = plain.model.head.bias.data
    expected = {key: value.double().clone() for key, value in model.state_dict().items()}
    for n in range(9):  # the warm-up ends at n = 5
        for each in (step, plain):
            each([batch([n, n + 3])])
        decay = min(0.4, (1 + n) / (10 + n))
        for key, value in plain.model.state_dict().items():
            share = decay if value.is_floating_point() else 0
            expected[key] = share * expected[key] + (1 - share) * value.double()
        torch.testing.assert_close(scored(step), expected, check_dtype=False, atol=1e-6, rtol=1e-6)
        torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), **EXACT)
    assert not {"tied.weight", "backbone.1.bias"} & step.average.tensors.keys()


def test_a_skipped_step_and_a_dry_run_move_neither_it_nor_its_warm_up():
    step, alone = toy_step(ema=0.9), toy_step(ema=0.9)
    for number in range(3):
        assert step([poisoned()]).skipped
        step([batch([5, 6])], dry_run=True)
        torch.testing.assert_close(scored(step), scored(alone), **EXACT)
        step([batch([number, 4])]), alone([batch([number, 4])])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    trainer = toy_trainer(folder, **RUN)
    assert trainer.fit().best["val_step"] == 16
    return trainer


def test_the_average_is_what_is_scored_and_saved(alone):
    saved = safetensors.torch.load_file(alone.folder / FILE_NAME)
    torch.testing.assert_close(saved, dict(scored(alone.step)), **EXACT)
    assert not torch.equal(saved["head.weight"], alone.step.model.head.weight)
    assert saved_miou(alone.folder, Samples()) == alone.history.best["val_miou"]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_resume_ends_with_the_same_average(alone, tmp_path, deleted):
    with pytest.raises(SystemExit):
        after_steps(toy_trainer(tmp_path, **RUN), 7, crash).fit()
    for _ in range(2):  # the second finds no step left
        if deleted:
            (tmp_path / FILE_NAME).unlink()
        trainer = toy_trainer(tmp_path, **RUN)
        trainer.restore(newest_checkpoint(tmp_path, print))
        trainer.fit()
        assert results(tmp_path) == results(alone.folder)
        saved = (safetensors.torch.load_file(run / FILE_NAME) for run in (tmp_path, alone.folder))
        torch.testing.assert_close(*saved, **EXACT)


def test_a_checkpoint_of_the_second_format_version_still_resumes(alone, tmp_path):
    trainer = toy_trainer(tmp_path, **RUN)
    trainer.restore(read_checkpoint(FIRST_VERSION.with_name("checkpoint-v2.pt")))
    assert trainer.step.average.updates == 4
    trainer.fit()
    torch.testing.assert_close(scored(trainer.step), scored(alone.step), atol=1e-3, rtol=1e-3)
