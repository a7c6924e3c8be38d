"""Schedules, the average, the monitor and early stopping, through `leanseg train`."""

import csv
import json
import math
import shutil

import pytest

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.planning.planner import Planner, asked_plan
from leanseg.engine.records.log import read_records
from leanseg.engine.records.scores import BY_CLASS, MEANS
from leanseg.engine.records.summary import how_to_go_on, read_summary
from leanseg.errors import UserError
from leanseg.reports.comparison.results import ArmResult, read_run
from leanseg.reports.twin import GPU_IS_BUSY
from tests.commands.training import end_twins_with, evaluated, losses, relabel, small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")
CLASSES = "data.classes=[ground,'Tall Grass','7']"
RECIPE = (
    *(CLASSES, "optim.schedule=cosine", "train.ema=0.9", "train.monitor=tall grass"),
    *("train.patience=1", "train.validate_every=1", "train.steps=20", "baseline=train"),
    "seed=1",  # with some first weights, other labels leave the monitored IoU as it is
)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    with pytest.MonkeyPatch.context() as patch:
        end_twins_with(patch, GPU_IS_BUSY)
        settings = small(write_export(folder / "data"), folder / "run", *RECIPE)
        settings.remove("baseline=none")  # so that it is news to a resume
        assert main(["train", *settings]) == 0
        yield folder / "run"
    shutil.rmtree(folder)


def without_checkpoints(run, target):
    return shutil.copytree(run, target, ignore=shutil.ignore_patterns("checkpoints"))


def evaluation(run):
    evaluated(run)
    return json.loads((run / "evaluation" / "evaluation.json").read_text())


def test_the_run_and_its_twin_each_stop_at_their_first_validation_without_a_gain(stopped):
    for run in (stopped, stopped / "baseline"):
        summary, records = read_summary(run), read_records(run)
        scores = [r["val_class_iou"]["Tall Grass"] for r in records if "val_step" in r]
        assert scores[:-1] == sorted(set(scores[:-1])) and scores[-1] <= scores[-2]
        assert (summary["monitor"], summary["score"]) == ("Tall Grass", max(scores))
        assert summary["stopped_early"] and summary["finished"] and summary["step_seconds"]
        assert summary["steps"] == len(scores) < summary["planned_steps"]
        first, *_, last = (r["lr"] for r in records if "lr" in r)  # a warm-up of one step
        assert last == pytest.approx(first * (1 + math.cos(math.pi * (len(scores) - 1) / 20)))


def test_evaluate_and_compare_give_the_scores_of_the_summary(stopped, capsys):
    summary, report = read_summary(stopped), evaluation(stopped)
    for key in (*MEANS, *BY_CLASS):
        assert report[key] == pytest.approx(summary[key], abs=1e-3)
    assert f"mean Dice {100 * report['dice']:.1f}" in capsys.readouterr().out
    table = (stopped / "evaluation" / "class_iou.csv").read_text("utf-8-sig")
    titles, ground, *_ = csv.reader(table.splitlines())
    assert titles[:7] == ["name", "iou", "precision", "recall", "pixels", "taken_for", "dice"]
    assert titles[7:] == ["area_error", "count_error", "split"]
    assert float(ground[6]) == report["class_dice"]["ground"]
    arm = ArmResult("a", "", 2, (32, 32), [read_run(stopped, 0)])
    assert arm.points(arm.monitor) == [100 * summary["score"]] and all(arm.each("stopped_early"))
    assert arm.each("class_recall", "ground") == [summary["class_recall"]["ground"]]


def test_a_resume_trains_only_with_more_patience(stopped, tmp_path, capsys):
    run, before = shutil.copytree(stopped, tmp_path / "run"), read_summary(stopped)
    resume = ["train", f"resume={run}", "baseline=none"]
    assert main([*resume, "memory.recompute=max"]) == 0
    assert "set train.patience above 1" in capsys.readouterr().out
    assert read_summary(run) == before | {"baseline": None, "recompute": "max", "old_costs": True}
    assert "train.patience" in how_to_go_on(before)

    assert main([*resume, "train.patience=null", f"train.steps={before['steps'] + 1}"]) == 0
    assert losses(run)[:-1] == losses(stopped) and not read_summary(run)["stopped_early"]
    assert "train.steps" in how_to_go_on(read_summary(run))

    config = run / "config.yaml"
    config.write_text(config.read_text().replace("ema: 0.9", "ema: 0.5"))
    assert main([*resume, "train.steps=30"]) == 2
    assert "checkpoint has train.ema=0.9" in capsys.readouterr().err


def test_a_finished_run_is_scored_again_by_its_monitor(stopped, tmp_path, capsys):
    run, data = without_checkpoints(stopped, tmp_path / "run"), write_export(tmp_path / "data")
    relabel(data / "val" / "masks")
    assert main(["train", f"resume={run}", f"data.root={data}"]) == 0
    assert capsys.readouterr().out.count("the best IoU of Tall Grass changes") == 2
    summary, report = read_summary(run), evaluation(run)
    assert read_summary(stopped)["score"] != summary["score"] == report["class_iou"]["Tall Grass"]
    assert all(summary[key] == report[key] for key in (*MEANS, *BY_CLASS))


def test_a_summary_of_the_first_release_still_reports(stopped, tmp_path, capsys):
    run, new = without_checkpoints(stopped, tmp_path / "run"), read_summary(stopped)
    later = ("monitor", "score", "dice", "class_dice", "class_precision", "class_recall", "ema")
    later += ("stopped_early", "planned_steps", "without_gain")
    for path in (run / "baseline" / "summary.json", run / "summary.json"):
        old = json.loads(
            path.read_text(), object_pairs_hook=lambda ps: {k: v for k, v in ps if k not in later}
        )
        path.write_text(text := json.dumps(old))
    assert main(["train", f"resume={run}"]) == 0
    assert f"{100 * new['dice']:.1f}" in capsys.readouterr().out
    assert (run / "summary.json").read_text() == text
    assert read_summary(run)["score"] == new["miou"]
    assert not read_run(run, 0).summary["class_recall"]


@pytest.mark.parametrize(
    ("monitor", "words"), [("grund", "Did you mean 'ground'"), ("8", "no pixel of the validation")]
)
def test_a_monitor_that_cannot_be_scored_is_refused_before_training(
    tmp_path, capsys, monitor, words
):
    settings = small(write_export(tmp_path / "data"), tmp_path / "run", f"train.monitor={monitor}")
    assert main(["train", *settings, CLASSES.replace("]", ",'8']")]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", ["ema=1", "ema=-0.1", "ema=nan", "patience=-1"])
def test_senseless_values_are_refused(setting):
    with pytest.raises(UserError, match="makes no sense"):
        load_config([f"train.{setting}"])


def test_the_estimate_and_the_meter_count_the_average_and_not_as_activations(stopped):
    weights = (stopped / "model.safetensors").stat().st_size
    summary = read_summary(stopped)  # weights, momentum, the average, and some gradients
    assert 3 * weights < summary["peak_bytes"] - summary["activation_bytes"] < 4 * weights

    def footprints(ema):
        cfg = load_config(["model.head_channels=8", "data.crop=32", "data.batch=2", ema])
        planner = Planner(cfg, open_demo((32, 32)))
        return planner.step(asked_plan(cfg)), planner.measure(asked_plan(cfg))

    for plain, averaged in zip(*map(footprints, ("train.ema=0", "train.ema=0.9")), strict=True):
        assert averaged.peak_bytes - plain.peak_bytes == pytest.approx(weights, rel=0.03)
        assert averaged.activation_bytes == pytest.approx(plain.activation_bytes, rel=1e-3)
