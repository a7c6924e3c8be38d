"""The monitor and the patience, on a toy network whose scores are scripted."""

import pytest
import torch

from leanseg.engine.inference.findings import Findings
from leanseg.engine.inference.metrics import Confusion
from leanseg.engine.records.checkpoints import read_checkpoint
from leanseg.engine.records.weights import FILE_NAME, saved_step
from leanseg.engine.training import scorer
from tests.engine.toy import INFO, toy_trainer
from tests.engine.training.test_resumed_scores import killed_runs, outcome, resumed
from tests.engine.training.test_trainer import FIRST_VERSION

OPTIONS = {"validate_every": 1, "monitor": "b"}


@pytest.fixture
def script(monkeypatch):
    """Sets the IoU of class b at each step, in %. The mIoU rises throughout."""

    def set_scores(*hits):
        def validate(step, *_, **__):
            number = int(step.model.backbone[1].num_batches_tracked)  # travels with the weights
            confusion, hit = Confusion(3), hits[number - 1]
            confusion.counts = torch.tensor([[20 * number, 0, 0], [100 - hit, hit, 0], [0, 0, 0]])
            return Findings(INFO.classes, INFO.colours, confusion, [], []), None

        monkeypatch.setattr(scorer, "validate", validate)

    return set_scores


@pytest.mark.parametrize(
    ("patience", "done", "best"), [(1, 2, 1), (2, 5, 5), (3, 6, 5), (4, 8, 7), (0, 8, 7)]
)
def test_the_monitor_chooses_and_a_tie_is_no_gain(script, tmp_path, capsys, patience, done, best):
    script(50, 49, 52, 51, 52, 51, 53, 52)
    history = resumed(tmp_path, 8, patience=patience, **OPTIONS).fit()
    assert (history.done, saved_step(tmp_path / FILE_NAME)) == (done, best)
    assert history.peak_bytes and history.step_seconds  # however soon it stops
    why = f"stopped early, after step {done} of 8: no gain in IoU of b for {patience} validation"
    assert (why in capsys.readouterr().out) == (done < 8)


def test_a_kill_at_any_write_changes_no_count(script, tmp_path, monkeypatch):
    script(50, 49, 52, 52, 51, 60, 60)
    options = {"steps": 7, "patience": 2, **OPTIONS}
    copies, expected = killed_runs(tmp_path, monkeypatch, tmp_path / "run", **options)
    assert expected[1]["val_step"] == 5 and len(copies) == 22
    for folder in copies:
        assert outcome(folder, resumed(folder, **options).fit()) == expected


def test_a_stopped_run_goes_on_only_with_more_patience(script, tmp_path, capsys):
    script(50, 49, 48, 47, 46, 45)

    def end(patience, steps=6):
        return resumed(tmp_path, steps, patience=patience, **OPTIONS).fit().done

    assert end(2) == 3 and "further" not in capsys.readouterr().out
    assert (end(2), end(1), end(2, steps=9)) == (3, 3, 3)
    assert capsys.readouterr().out.count("set train.patience above 2") == 3
    assert (end(3), end(0)) == (4, 6)


def test_on_other_data_a_gain_is_over_the_new_score(script, tmp_path, capsys):
    script(90, 80)
    resumed(tmp_path, 2, patience=2, **OPTIONS).fit()
    script(30, 20, 31, 25, 26, 27, 28)
    assert resumed(tmp_path, 7, patience=2, **OPTIONS).fit().done == 5
    assert "best IoU of b changes from 90.00 (step 1) to 30.00" in capsys.readouterr().out


def test_a_stopped_run_on_other_data_saves_its_last_weights_if_they_are_best(script, tmp_path):
    script(90, 80)
    resumed(tmp_path, 7, patience=1, **OPTIONS).fit()
    script(90, 95)
    history = resumed(tmp_path, 7, patience=1, **OPTIONS).fit()
    assert history.done == saved_step(tmp_path / FILE_NAME) == 2


def test_the_first_format_version_counts_from_its_best_score(tmp_path):
    trainer = toy_trainer(tmp_path, validate_every=1, patience=2)
    checkpoint = read_checkpoint(FIRST_VERSION)
    trainer.restore(checkpoint)
    assert trainer.history.to_beat == checkpoint["history"]["best"]["val_miou"]
    assert trainer.history.without_gain == 0


def test_an_older_best_record_gains_the_scores_that_it_lacks(tmp_path):
    best = resumed(tmp_path, 4).fit().best
    trainer = resumed(tmp_path, 4)
    old = {key: best[key] for key in ("val_step", "val_miou", "val_class_iou")}
    trainer.history.best = trainer.history.latest = old
    assert trainer.fit().best == best
