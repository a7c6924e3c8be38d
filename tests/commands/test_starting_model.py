"""With init=, the starting model is scored on the new run's val."""

import html
import shutil

import pytest

import leanseg
from leanseg.cli import main
from leanseg.engine.records.summary import read_summary
from leanseg.reports import starting_model
from tests.commands.test_train_time import slow_down
from tests.commands.training import (
    evaluated,
    losses,
    posix_only,
    relabel,
    small,
    train_on_two_ranks,
    write_export,
)

pytestmark = pytest.mark.usefixtures("thin_resnet18")


@pytest.fixture(scope="module")
def first(tmp_path_factory, thin_resnet18):
    """A run with a scale and a normalisation of its own."""
    home = tmp_path_factory.mktemp("first")
    own = "data.image_scale=0.5", "data.mean=[90,100,110]", "train.steps=2"
    return leanseg.train(small(write_export(home / "data"), home / "run", *own)).folder


@pytest.fixture
def data(tmp_path):
    return write_export(tmp_path / "data")


def words(data, init, *more):
    own = "data.image_scale=1", "data.mean=[128,128,128]", "train.steps=2"
    return small(data, data.parent / "second", f"init={init}", *own, *more)


def test_the_score_is_that_of_evaluate_and_follows_the_data(first, data, capsys):
    run = leanseg.train(words(data, first))
    was, now = evaluated(first), run.summary["miou"]
    assert run.summary["init"]["miou"] == pytest.approx(was) and was != now
    change = f"gained {100 * (now - was):.1f}" if now > was else f"lost {100 * (was - now):.1f}"
    line, out = f"model's mIoU is {was:.1%}, so this run {change} points.", capsys.readouterr().out
    assert line in out and "trained on" not in out
    assert line in html.unescape((run.folder / "report.html").read_text("utf-8"))

    relabel(data / "val/masks")
    shutil.rmtree(run.folder / "checkpoints")
    again = leanseg.train([f"resume={run.folder}"]).summary["init"]["miou"]
    assert again == pytest.approx(evaluated(first, f"data.root={data}")) and again != was


def test_scoring_changes_no_step(first, data, monkeypatch):
    scored = losses(leanseg.train(words(data, first)).folder)
    monkeypatch.setattr(starting_model, "is_leanseg_model", lambda _: False)
    plain = leanseg.train(words(data, first, f"out={data.parent}/plain"))
    assert "init" not in plain.summary and losses(plain.folder) == scored


def test_the_score_outlives_the_file(first, data, capsys):
    lone = shutil.copy(first / "model.safetensors", data.parent / "lone.safetensors")
    run = leanseg.train(words(data, lone))
    assert "It may have trained on images of val" in capsys.readouterr().out
    shutil.copy(run.folder / "model.safetensors", lone)  # first replaced, and then gone
    for steps in (3, 4):
        summary = leanseg.train([f"resume={run.folder}", f"train.steps={steps}"]).summary
        assert summary["init"]["class_iou"] == run.summary["init"]["class_iou"]
        assert "That is as recorded" in capsys.readouterr().out
        lone.unlink(missing_ok=True)


def test_val_images_that_it_trained_on_are_told(first, data, capsys):
    for kind in ("images", "masks"):
        (data / f"train/{kind}/train0.png").rename(data / f"val/{kind}/moved.png")
    assert leanseg.train(words(data, first)).summary["leaked_images"] == 1
    assert "Images of val that it trained on flatter it" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["data.classes=[a,b,c]", "data.bands=[3,2,1]"])
def test_a_model_of_other_data_is_not_scored(first, data, key, capsys):
    assert "init" not in leanseg.train(words(data, first, key)).summary
    assert "The starting model is not scored" in capsys.readouterr().out


def test_its_time_counts(first, data, monkeypatch):
    time, score = slow_down(monkeypatch.setattr), starting_model.on_val

    def slowly(*arguments):
        time.now += 25
        return score(*arguments)

    monkeypatch.setattr(starting_model, "on_val", slowly)
    timed = "train.time=1m", "train.steps=auto", "train.recalibrate=0"
    assert main(["train", *words(data, first, *timed)]) == 0
    assert 50 <= time.now <= 60 and "init" in read_summary(data.parent / "second")


@posix_only
@pytest.mark.long
def test_two_ranks_give_the_same_score(data):
    first = data.parent / "first"  # the ranks have the whole ResNet
    train_on_two_ranks(small(data, first, "train.steps=1"))
    train_on_two_ranks(words(data, first))
    found = read_summary(data.parent / "second")["init"]["miou"]
    assert found == pytest.approx(read_summary(first)["miou"], abs=1e-3)
