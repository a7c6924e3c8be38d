"""memory.recompute=auto, the default: a run that would not fit saves more, and none is refused."""

import warnings
from dataclasses import replace
from itertools import chain

import pytest
import torch
from torch import nn

import leanseg
from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.config.saved import CONFIG_FILE, read_config
from leanseg.data.demo import Scenes, open_demo
from leanseg.engine.memory.estimate.estimator import Footprint
from leanseg.engine.memory.planning.auto import resolve_auto
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, Planner
from leanseg.engine.records.summary import read_summary
from leanseg.sizes import GIB, MIB
from tests.commands.training import posix_only, small, train_on_two_ranks, write_export

NETWORK = ["backbone=resnet101", "model.output_stride=8", "optim=sgd", "train.precision=fp32"]
SIZE = ["data.batch=8", "data.crop=512", "train.device=cpu"]
MODULE = "tests.commands.test_auto_level"
SCENES = open_demo((64, 64))
TIGHT = 4 * MIB  # less than `deep` needs at any level


def level(*overrides, data_set=SCENES):
    return resolve_auto(load_config([*NETWORK, *SIZE, *overrides]), data_set).memory.recompute


def stored_level(run):
    return read_config(run / CONFIG_FILE).memory.recompute


@pytest.fixture(scope="module")
def peaks():
    planner = Planner(load_config([*NETWORK, *SIZE]), SCENES)
    arms = [ARMS[name] for name in ("in-place", "light", "max")]
    return {arm.recompute: planner.peak(FitPlan(arm, 8, (512, 512))) for arm in arms}


@pytest.fixture
def no_real_step(monkeypatch):
    monkeypatch.setattr(Planner, "measure", lambda *_: pytest.fail("a real step was run"))


@pytest.fixture
def free(monkeypatch):
    def set_to(size):
        monkeypatch.setattr("leanseg.engine.memory.budget.free_bytes", lambda _: size)

    return set_to


@pytest.fixture
def data(tmp_path):
    return write_export(tmp_path / "data")


@pytest.mark.parametrize("size", [48 * GIB, 1024 * GIB])
@pytest.mark.parametrize("typed", [[], ["memory.recompute=auto"], ["train.compile=true"]])
def test_a_run_that_fits_with_ease_hears_nothing(typed, size, free, no_real_step, capsys):
    free(size)
    state = torch.get_rng_state()
    assert level(*typed) == "none"
    assert capsys.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state)


def test_it_takes_the_first_level_that_fits_and_says_so_in_one_line(peaks, no_real_step, capsys):
    for budget in (peak + MIB for peak in peaks.values()):
        expected = next(name for name, peak in peaks.items() if peak <= budget)
        assert level(f"memory.budget={budget}", "fit.prove=false") == expected
        said = [f"memory.recompute={expected}" in x for x in capsys.readouterr().out.splitlines()]
        assert said == ([] if expected == "none" else [True])
    assert expected != "none"


def test_without_a_budget_it_keeps_to_the_free_memory(peaks, free, capsys):
    free(peaks["max"] + MIB)
    assert peaks[level("fit.reserve=1KiB", "fit.prove=false")] <= peaks["max"] + MIB
    assert "of free memory" in capsys.readouterr().out


@pytest.mark.parametrize("measured", [None, Footprint(GIB * 100, GIB)])
def test_a_real_step_decides_a_close_call(peaks, measured, monkeypatch):
    def measure(_, plan):
        return measured if plan.arm.recompute == "none" else Footprint(MIB, MIB)

    monkeypatch.setattr(Planner, "measure", measure)
    assert level(f"memory.budget={peaks['none'] + MIB}") != "none"


@pytest.mark.parametrize("keys", [["memory.budget=20MiB"], ["fit.reserve=1TiB"]])
def test_a_run_that_nothing_fits_is_warned_and_not_refused(peaks, keys, free, capsys):
    free(GIB)
    assert peaks[level(*keys)] == min(peaks.values())
    assert "may not fit" in capsys.readouterr().out


def test_validation_that_does_not_fit_is_no_reason_to_recompute(capsys):
    large = replace(SCENES, val=Scenes("val", 1, (1024, 2048)))
    keys = "data=camvid", "backbone=resnet18", "data.crop=32", "memory.budget=300MiB"
    assert level(*keys, data_set=large) == "none"
    assert "validation needs" in capsys.readouterr().out


def test_a_torch_that_cannot_estimate_does_not_recompute(monkeypatch):
    monkeypatch.setattr("leanseg.engine.memory.planning.auto.can_measure", lambda _: False)
    assert level("memory.budget=20MiB") == "none"


def test_an_auto_batch_of_one_image_needs_no_recomputing():
    one = replace(SCENES, train=Scenes("train", 1, (64, 64)))
    assert level("data.batch=auto", "memory.budget=4GiB", "fit.prove=false", data_set=one) == "none"


class NeedsValues(nn.Conv2d):
    def __init__(self, error=RuntimeError):
        super().__init__(3, 3, 1)
        self.error = error

    def forward(self, x):
        if x.is_meta:
            raise self.error("no values")
        return super().forward(x)


def talkative():
    print("Loading")
    warnings.warn("Deprecated", stacklevel=1)
    return nn.Conv2d(3, 3, 1)


def test_what_a_network_says_when_it_is_made_is_not_repeated(free, capsys, recwarn):
    free(4 * GIB)
    words = ["model=custom", f"+model.network._target_={MODULE}.talkative", *SIZE]
    three = replace(SCENES, classes=SCENES.classes[:3])
    assert resolve_auto(load_config(words), three).memory.recompute == "none"
    assert not capsys.readouterr().out and not recwarn


@pytest.mark.parametrize("error", [RuntimeError, AssertionError])
@pytest.mark.long
def test_a_network_from_python_that_cannot_be_estimated_trains(data, tmp_path, error):
    words = small(data, tmp_path / "run", "memory.budget=1KiB")
    words = [word for word in words if not word.startswith(("backbone", "model"))]
    run = leanseg.train(words, network=NeedsValues(error))
    assert stored_level(run.folder) == "none"


def deep():
    """Its activations outweigh its weights, even at a size that trains at once."""
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(24)]
    return nn.Sequential(nn.Conv2d(3, 8, 1), *chain(*blocks), nn.Conv2d(8, 3, 1))


def deep_run(data, out, *more):
    words = small(data, out, "data.crop=128", "train.steps=2", *more)
    network = "model=custom", f"+model.network._target_={MODULE}.deep"
    return [*(word for word in words if not word.startswith("backbone")), *network]


@pytest.mark.long
def test_the_run_its_twin_and_its_resume_keep_the_chosen_level(data, tmp_path, free, capsys):
    run = tmp_path / "run"
    free(TIGHT)
    assert main(["train", *deep_run(data, run, "baseline=memory")]) == 0
    chosen = stored_level(run)
    assert chosen in ("light", "max") and f"memory.recompute={chosen}" in capsys.readouterr().out
    assert read_summary(run)["recompute"] == stored_level(run / "baseline_step") == chosen
    free(1024 * GIB)
    assert main(["train", *deep_run(data, run, "train.steps=3"), f"resume={run}"]) == 0
    assert stored_level(run) == chosen


def test_a_run_that_stored_none_resumes_with_none(data, tmp_path, free):
    run = tmp_path / "run"
    free(1024 * GIB)
    assert main(["train", *deep_run(data, run)]) == 0
    free(TIGHT)
    assert main(["train", *deep_run(data, run, "train.steps=3"), f"resume={run}"]) == 0
    assert stored_level(run) == "none"


@posix_only
@pytest.mark.long
def test_two_ranks_train_at_the_level_that_the_first_chose(data, tmp_path):
    run = tmp_path / "run"
    train_on_two_ranks(deep_run(data, run, f"memory.budget={TIGHT}", "bn=inplace_sync"))
    assert read_summary(run)["recompute"] in ("light", "max")
