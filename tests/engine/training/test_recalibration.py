import pytest
import safetensors.torch
import torch

from leanseg.engine.training.loader import Loader
from leanseg.errors import UserError
from tests.commands.training import losses
from tests.engine.toy import Samples, Toy, batch, saved_miou, toy_step, toy_trainer


def state_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def test_statistics_are_the_batches_mean_and_then_the_models_own_again():
    step = toy_step(Toy(dropout=0.5))
    step([batch([0, 1])])
    conv, norm, _ = step.model.backbone
    batches, before = [batch([k, k + 1])[0] for k in (2, 4, 6)], state_of(step.model)
    inputs = torch.stack([conv(step.normalise(images)).double() for images in batches])
    with step.scored_weights():
        step.recalibrate(batches)
        torch.testing.assert_close(norm.running_mean, inputs.mean((0, 1, 3, 4)).float())
        torch.testing.assert_close(norm.running_var, inputs.var((1, 3, 4)).mean(0).float())
        assert norm.num_batches_tracked == 1
    torch.testing.assert_close(state_of(step.model), before, rtol=0, atol=0)
    assert norm.momentum == 0.1
    assert all(module.training for module in step.model.modules())


def test_frozen_norms_and_overflow_change_nothing():
    step, images = toy_step(), batch([0, 1])[0]
    before = state_of(step.model)
    step.recalibrate([images * torch.inf])
    torch.testing.assert_close(state_of(step.model), before, rtol=0, atol=0)
    step.model.backbone.eval()
    step.recalibrate([images])
    torch.testing.assert_close(state_of(step.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("ema", [0.0, 0.9])
def test_the_saved_weights_have_the_new_statistics_and_training_is_the_same(tmp_path, ema):
    saved = []
    for count in (0, 2):
        (run := tmp_path / str(count)).mkdir()
        history = toy_trainer(run, ema=ema, batch=3, recalibrate=count).fit()
        assert saved_miou(run, Samples()) == pytest.approx(history.best["val_miou"])
        saved.append(safetensors.torch.load_file(run / "model.safetensors"))
    assert losses(tmp_path / "0") == losses(tmp_path / "2")
    images = toy_step().normalise(batch(range(6))[0])
    inputs = torch.conv2d(images, saved[1]["backbone.0.weight"], stride=2, padding=1)
    torch.testing.assert_close(saved[1]["backbone.1.running_mean"], inputs.mean((0, 2, 3)))


def test_a_file_that_goes_bad_is_named_and_the_run_is_saved(tmp_path):
    trainer = toy_trainer(tmp_path, recalibrate=2, checkpoint_every=0)
    trainer.scorer.loader = Loader(Samples(unreadable=(3,)), Samples().name, 2)
    with pytest.raises(UserError, match=r"sample-3\.png"):
        trainer.fit()
    (tmp_path / "plain").mkdir()
    plain = toy_trainer(tmp_path / "plain")
    plain.fit(trial=4)
    (file,) = (tmp_path / "checkpoints").iterdir()
    torch.testing.assert_close(torch.load(file)["state"]["model"], plain.step.model.state_dict())
