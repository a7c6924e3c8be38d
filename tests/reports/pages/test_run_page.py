"""A run's report.html, against its predictions counted with NumPy."""

import json
import shlex
import shutil

import numpy as np
import PIL.Image
import pytest
import torch

import leanseg
from leanseg.cli import main
from leanseg.commands import train
from leanseg.config.saved import read_config
from leanseg.data.palette import default_colours
from leanseg.engine.records.summary import read_summary
from leanseg.reports.pages import run as run_page
from leanseg.reports.pages.outcome import next_steps, outcome
from leanseg.reports.pages.repeat import follow_up
from leanseg.reports.twin import DOES_NOT_FIT, GPU_IS_BUSY
from tests.commands.training import end_twins_with, losses, relabel, write_export
from tests.reports.pages.reading import NAMES, Page


class Net(torch.nn.Sequential):
    def __init__(self, width=4, note=None):
        norm = torch.nn.BatchNorm2d(width), torch.nn.ReLU()
        super().__init__(torch.nn.Conv2d(3, width, 1), *norm, torch.nn.Conv2d(width, 3, 1))


NETWORK = ["model=custom", f"+model.network._target_={__name__}.Net", "+model.network.width=6"]
NETWORK += ["+model.network.note=['a b, c',null,0.5]"]


def settings(data, out, *more):
    return [
        *("data=custom", f"data.root={data}", "data.crop=32", "data.batch=2", "data.workers=0"),
        *("train.steps=4", "train.validate_every=2", "train.precision=fp32", "optim.lr=0.02"),
        *(f"out={out}", *more),
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_export(tmp_path_factory.mktemp("export"), val=7)
    (root / "classes.json").write_text(json.dumps(NAMES))
    for path in list(root.glob("val/*/*")):
        path.rename(path.with_name(f"'$é&amp;{path.name}"))
    return root


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "it's a $run, é"
    with pytest.MonkeyPatch.context() as patch:
        end_twins_with(patch, GPU_IS_BUSY)
        assert main(["train", *settings(data, out, *NETWORK, "baseline=train")]) == 0
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(autouse=True)
def twin_here(monkeypatch):
    end_twins_with(monkeypatch, GPU_IS_BUSY)


def resumed(run, *more, status=0):
    assert main(["train", f"resume={run}", *NETWORK, *more]) == status
    return Page(run / "report.html")


def assert_shows_the_predictions(page, run, data):
    model, counts, images = leanseg.load(run, network=Net(6)), np.zeros((256, 3)), []
    for path in sorted((data / "val/images").iterdir()):
        truth = np.asarray(PIL.Image.open(data / "val/masks" / path.name))
        guess = model.predict(path)
        np.add.at(counts, (truth, guess), 1)
        images.append(((truth != guess)[truth != 255].mean(), path.name, guess))
    counts = counts[:3]
    iou = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    shown = [(row[1], row[3]) for row in page.rows["classes"][1:]]
    assert shown == [(name, f"{100 * x:.1f}") for name, x in zip(NAMES, iou, strict=True)]
    matrix = [[float(cell or 0) for cell in row[1:]] for row in page.rows["confusion"][1:4]]
    assert matrix == pytest.approx(100 * counts / counts.sum(1, keepdims=True), abs=0.51)
    images.sort(key=lambda image: image[0])
    for section, (wrong, name, guess) in (("best", images[0]), ("worst", images[-1])):
        assert page.text[section].split("images/")[1].startswith(f"{name} {wrong:.1%}")
        assert np.array_equal(page.pictures[section][2], np.uint8(default_colours(3))[guess])
        assert all(f"{label} {name}" in page.text[section] for label, name in enumerate(NAMES))
    assert images[3][1] not in page.text["best"] + page.text["worst"]


def test_the_page_shows_the_saved_weights_beside_the_twin(finished, data):
    page, summary = Page(finished / "report.html"), read_summary(finished)
    assert_shows_the_predictions(page, finished, data)
    assert (
        f"{summary['miou']:.1%} against {summary['baseline']['miou']:.1%}" in page.text["verdict"]
    )
    assert page.text["curves"].count("standard") == 3 and page.text["memory"].count("measured") == 2
    assert "resumed" not in page.text["verdict"] and "real-size" not in page.text
    assert not {"report.html", "best_validation.npz"} & {
        path.name for path in (finished / "baseline").iterdir()
    }


def test_the_page_opens_with_the_score_and_the_weakest_class(finished):
    page, summary = Page(finished / "report.html"), read_summary(finished)
    low, high = summary["miou_interval"]
    weakest = min(summary["class_iou"].values())
    assert [name for name in page.text if name][:3] == ["outcome", "next", "verdict"]
    assert f"mIoU is {summary['miou']:.1%}" in page.text["outcome"]
    assert "come from 7 images" in page.text["outcome"]
    assert f"{100 * low:.1f} to {100 * high:.1f}" in page.text["outcome"]
    assert "interval" not in page.text["verdict"]
    assert f"IoU of {weakest:.1%}" in page.text["outcome"]


def test_the_next_steps_follow_from_the_run_and_their_commands_work(run, data, monkeypatch):
    summary, cfg = read_summary(run), read_config(run / "config.yaml")
    good = summary | {"class_iou": dict.fromkeys(NAMES, 0.9), "groups": 99}
    assert not next_steps(good, cfg, run, {2: 0.9, 4: 0.9}, None)
    assert "made only" in next_steps(good, cfg, run, {4: 0.9}, None)[0].advice
    weak = good | {"class_iou": dict(zip(NAMES, (0.9, 0.9, 0.14), strict=True))}
    longer, label = next_steps(weak, cfg, run, {2: 0.5, 4: 0.6}, None)
    assert "10.0 points" in longer.advice and NAMES[2] in label.advice
    monkeypatch.chdir(run.parent)
    shutil.copytree(data / "val/images", "unlabelled")
    assert all(main(shlex.split(step.command)[1:]) == 0 for step in (longer, label))
    assert read_summary(run)["steps"] == 12
    assert len(list(run.parent.glob("predictions/*.json"))) == 7


def test_the_opening_suits_how_the_run_was_made(finished):
    summary, cfg = read_summary(finished), read_config(finished / "config.yaml")
    cfg.train.time = "10m"
    longer, *_ = next_steps(summary | {"ranks": 2}, cfg, finished, {2: 0.5, 4: 0.6}, None)
    assert longer.command.startswith("torchrun --nproc-per-node=2 -m leanseg train ")
    assert "train.steps=12 train.time=1800s" in longer.command
    cfg.from_python = ["train_set"]
    assert not follow_up("evaluate", cfg, f"weights={finished}")
    assert "chose" in outcome(summary, {2: 0.5, 4: 0.6}).details[-1]
    assert "chose" not in outcome(summary, {4: 0.6}).details[-1]


def test_the_command_repeats_the_run(finished, capsys):
    program, *words = shlex.split(Page(finished / "report.html").commands["repeat"][0])
    assert program == "leanseg" and main(words) == 0
    again = finished.with_name(f"{finished.name}_repeat")
    assert losses(again) == losses(finished)
    assert "a b, c" in (again / "config.yaml").read_text("utf-8")
    assert capsys.readouterr().out.endswith(f"Report:  {again / 'report.html'}\n")


def test_python_objects_are_left_for_the_reader_to_fill_in(data, tmp_path):
    network = Net()
    first = leanseg.train(settings(data, tmp_path / "run", "baseline=none"), network=network)
    page = Page(first.folder / "report.html")
    assert "no shell command" in page.text["repeat"] and "not compared" in page.text["verdict"]
    line = page.commands["repeat"][0].replace("network=...", "network=network")
    again = eval(line, {"leanseg": leanseg, "network": network})
    assert again.folder != first.folder and losses(again.folder) == losses(first.folder)


@pytest.mark.parametrize("gone", [[], ["checkpoints"]])
def test_a_run_from_before_reports_gets_one(run, data, gone):
    for name in ("report.html", "best_validation.npz"):
        (run / name).unlink()
    for name in gone:
        shutil.rmtree(run / name)
    assert_shows_the_predictions(resumed(run), run, data)


@pytest.mark.parametrize("more", [[], ["train.steps=6", "optim.lr=0"]])
def test_a_resume_on_other_data_shows_that_data(run, data, tmp_path, more):
    other = shutil.copytree(data, tmp_path / "other")
    relabel(other / "val/masks")
    assert_shows_the_predictions(resumed(run, f"data.root={other}", *more), run, other)


def test_findings_of_other_scores_or_damaged_ones_are_not_shown(run):
    summary, path = read_summary(run), run / "best_validation.npz"
    for changed in ({"best_step": 3}, {"class_iou": dict.fromkeys(NAMES, 0.123)}, {}):
        if not changed:
            path.write_bytes(path.read_bytes()[:999])
        page = Page(run_page.write_run_page(run, summary | changed))
        assert "confusion" not in page.text and "no record" in page.text[None]


def test_a_twin_that_fails_leaves_a_page_that_says_so(run, monkeypatch, capsys):
    end_twins_with(monkeypatch, 77)
    page = resumed(run, "baseline=memory", status=2)
    assert "has not finished" in page.text["verdict"] and "status 77" in page.text["verdict"]
    assert "worst" in page.text and "report.html" in capsys.readouterr().out


def test_the_figures_of_a_twin_that_did_not_fit_are_estimates(run, monkeypatch):
    end_twins_with(monkeypatch, DOES_NOT_FIT)
    page = resumed(run, "baseline=memory")
    assert "ran out of memory" in page.text["verdict"] and "% less" not in page.text["verdict"]
    assert "estimated from shapes" in page.text["memory"] and "standard" not in page.text["curves"]
    assert page.text["memory"].count("~") == 3


def test_an_earlier_run_and_new_settings_are_owned_up_to(run, finished):
    page = resumed(run, f"baseline={finished}", "memory.recompute=max")
    assert "no twin" in page.text["verdict"] and "old settings" in page.text["verdict"]
    assert "earlier run" in page.text["curves"] and "was resumed" in page.text["repeat"]


def test_a_page_that_fails_costs_no_result(run, monkeypatch, capsys):
    monkeypatch.setattr(run_page, "line_charts", lambda *_: 1 / 0)
    assert main(["train", f"resume={run}", *NETWORK, "train.steps=5", "baseline=none"]) == 0
    out, err = capsys.readouterr()
    assert "ZeroDivisionError" in err and "Weights:" in out and "Report:" not in out
    assert read_summary(run)["steps"] == 5 and not (run / "report.html").exists()


def test_the_demo_ends_with_the_batches_that_fit_finds(run, monkeypatch, capsys):
    monkeypatch.setattr(train, "is_the_demo", lambda *_: True)
    smaller = ("backbone=resnet18", "data.crop=512", "train.device=cuda", "memory.budget=2GiB")
    monkeypatch.setattr(
        "leanseg.engine.memory.planning.real_size.SETTINGS", (*smaller, "train.precision=fp32")
    )
    measured = "backbone=resnet18", "model=deeplab_plus", "data.crop=64", "data.batch=4"
    monkeypatch.setattr("leanseg.engine.memory.planning.real_size.MEASURED", measured)
    page = resumed(run)
    assert "Estimated from shapes, not measured" in capsys.readouterr().out
    stock, ours, most = (float(row[-1]) for row in page.rows["real-steps"][1:])
    assert stock == 1 > ours > most
    assert main(shlex.split(page.commands["real-size"][0])[1:]) == 0
    table = {row[0]: row for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    batches = [f"~{table[arm][3]}" for arm in ("stock", "in-place", "max")]
    assert [row[1] for row in page.rows["real-size"][1:]] == batches and len(set(batches)) == 3


def test_evaluate_writes_its_own_page_even_in_the_runs_folder(run, data):
    before = (run / "report.html").read_bytes()
    words = ["evaluate", f"weights={run}", *NETWORK, "evaluate.worst=1", f"out={run}"]
    assert main(words) == 0
    page = Page(run / "evaluation.html")
    assert_shows_the_predictions(page, run, data)
    assert shlex.split(page.commands["repeat"][0])[1:] == words
    assert (run / "report.html").read_bytes() == before
