"""After any resume, the best score is that of the saved weights on the present data."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from leanseg.engine.records.checkpoints import checkpoint_files, newest_checkpoint
from leanseg.engine.records.log import read_records
from leanseg.engine.records.summary import same_scores
from leanseg.engine.records.weights import FILE_NAME, save_weights, saved_step
from leanseg.errors import UserError
from tests.engine.toy import INFO, Relabelled, Samples, Toy, saved_miou, toy_trainer


def resumed(folder, steps=12, **options):
    trainer = toy_trainer(folder, steps=steps, **options)
    if checkpoint := newest_checkpoint(folder, print):
        trainer.restore(checkpoint)
    return trainer


def outcome(folder, history):
    scores = [record for record in read_records(folder) if "val_step" in record]
    return history.best, history.latest, scores, saved_step(folder / FILE_NAME)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    history = resumed(folder).fit()
    assert history.best["val_step"] == 12
    return folder, history


@pytest.fixture
def run(alone, tmp_path):
    return shutil.copytree(alone[0], tmp_path / "run")


def killed_runs(folder, monkeypatch, start, **options):
    """A copy of the run from just before and just after each file that it puts in place."""
    copies, put = [], os.replace

    def copy_around(source, target):
        is_the_runs = Path(target).is_relative_to(start)  # and not a kernel for the cache
        if is_the_runs:
            copies.append(shutil.copytree(start, folder / str(len(copies))))
        put(source, target)
        if is_the_runs:
            copies.append(shutil.copytree(start, folder / str(len(copies))))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_around)
        history = resumed(start, **options).fit()
    return copies, outcome(start, history)


def test_a_kill_at_any_write_changes_no_result(tmp_path, monkeypatch):
    options = {"steps": 4, "validate_every": 2}
    copies, expected = killed_runs(tmp_path, monkeypatch, tmp_path / "run", **options)
    assert len(copies) == 16  # weights, findings, overlays and checkpoint, at two steps
    for folder in copies:
        assert outcome(folder, resumed(folder, **options).fit()) == expected
        assert saved_miou(folder, Samples()) == pytest.approx(expected[0]["val_miou"])


def test_a_kill_while_scoring_again_changes_no_result(run, tmp_path, monkeypatch):
    resumed(run, steps=16, val=Relabelled()).fit()  # the best stays behind the last step
    assert saved_step(run / FILE_NAME) == 12
    copies, expected = killed_runs(tmp_path, monkeypatch, run, steps=16)
    assert len(copies) == 10 and expected[-1] == 16
    for folder in copies:
        assert outcome(folder, resumed(folder, steps=16).fit()) == expected
        assert saved_miou(folder, Samples()) == pytest.approx(expected[0]["val_miou"])


@pytest.mark.parametrize("has_step", [True, False], ids=["present", "released"])
def test_weights_ahead_of_the_checkpoint_keep_their_own_score(run, alone, capsys, has_step):
    checkpoint_files(run)[12].unlink()
    if not has_step:
        model = Toy()
        model.load_state_dict(safetensors.torch.load_file(run / FILE_NAME))
        save_weights(run / FILE_NAME, model, INFO)
    assert resumed(run, steps=10).fit().best == alone[1].best  # step 12 is never made again
    assert saved_miou(run, Samples()) == pytest.approx(alone[1].best["val_miou"])
    assert capsys.readouterr().out.count("the best mIoU changes") == 1


@pytest.mark.parametrize("steps", [12, 16])
def test_new_labels_replace_the_old_score(run, alone, capsys, steps):
    history, old = resumed(run, steps=steps, val=Relabelled()).fit(), alone[1].best["val_miou"]
    assert old > history.best["val_miou"] == pytest.approx(saved_miou(run, Relabelled()))
    assert history.latest["val_miou"] <= history.best["val_miou"]
    assert read_records(run)[-1] == history.latest
    assert f"changes from {100 * old:.2f} (step 12) to" in capsys.readouterr().out
    assert resumed(run, steps=steps, val=Relabelled()).fit() == history
    assert "changes" not in capsys.readouterr().out


def test_an_old_score_does_not_keep_better_weights_out(run, alone):
    history = resumed(run, steps=24, val=Relabelled(), samples=Relabelled()).fit()
    assert history.best["val_step"] > 12 and history.best["val_miou"] < alone[1].best["val_miou"]
    assert history.best["val_miou"] == pytest.approx(saved_miou(run, Relabelled()))


def test_deleted_weights_are_replaced(run, alone):
    (run / FILE_NAME).unlink()
    assert outcome(run, resumed(run).fit()) == outcome(*alone)
    assert saved_miou(run, Samples()) == pytest.approx(alone[1].best["val_miou"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: os.truncate(path, 100),
        lambda path: save_weights(path, Toy(), replace(INFO, mean=(0.0, 0.0, 0.0))),
    ],
)
def test_damaged_or_foreign_weights_are_refused(run, spoil):
    spoil(run / FILE_NAME)
    with pytest.raises(UserError, match="is not this run's"):
        resumed(run)


def test_a_fault_while_scoring_again_leaves_the_runs_own_weights(run):
    trainer = resumed(run, steps=16, val=Samples(unreadable=(3,)))
    trainer.restore(torch.load(checkpoint_files(run)[10]))
    before = trainer.step.model.head.weight.clone()
    with pytest.raises(UserError, match="cut off"):
        trainer.fit()
    assert torch.equal(trainer.step.model.head.weight, before)


@pytest.mark.parametrize(
    ("new", "same"),
    [
        ({"a": np.nextafter(0.5, 1), "b": None}, True),
        ({"a": 0.5001, "b": None}, False),
        ({"a": 0.5, "b": 0.0}, False),
        ({"a": 0.5}, False),
    ],
)
def test_only_rounding_counts_as_the_same_score(new, same):
    assert same_scores({"a": 0.5, "b": None}, new) == same
