"""A finished run, its twin and its earlier baseline, resumed on data that has changed."""

import os
import shutil

import pytest

from leanseg.cli import main
from leanseg.engine.records.summary import read_summary
from leanseg.reports.twin import GPU_IS_BUSY
from tests.commands.training import end_twins_with, evaluated, relabel, small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    settings = small(write_export(folder / "data"), folder / "run", "train.steps=1")
    with pytest.MonkeyPatch.context() as patch:
        end_twins_with(patch, GPU_IS_BUSY)
        assert main(["train", *settings, "baseline=train"]) == 0
        yield folder
    shutil.rmtree(folder)


@pytest.fixture
def data(finished):
    shutil.rmtree(finished / "data", ignore_errors=True)
    return write_export(finished / "data")


@pytest.fixture
def run(finished, tmp_path):
    def copy(source, target):  # the large files are only ever replaced whole
        (os.link if source.endswith((".pt", ".safetensors")) else shutil.copy)(source, target)

    yield shutil.copytree(finished / "run", tmp_path / "run", copy_function=copy)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("moved", "deleted"),
    [(False, []), (True, ["baseline/checkpoints"]), (True, ["checkpoints"])],
)
@pytest.mark.long
def test_the_run_and_its_twin_are_scored_on_the_present_data(
    run, data, tmp_path, capsys, moved, deleted
):
    old = read_summary(run)
    if moved:
        data = write_export(tmp_path / "fewer", val=2)
    else:
        relabel(data / "val" / "masks")
    for name in deleted:
        shutil.rmtree(run / name)
    assert main(["train", f"resume={run}", f"data.root={data}"]) == 0
    out, new = capsys.readouterr().out, read_summary(run)
    assert out.count("the best mIoU changes") == 2 and "1/1: loss" not in out
    assert old["miou"] != new["miou"] == new["final_miou"] == pytest.approx(evaluated(run))
    twin = run / "baseline"
    assert new["baseline"]["miou"] == read_summary(twin)["miou"] == pytest.approx(evaluated(twin))
    assert new["finished"] and new["step_seconds"] == old["step_seconds"]


def test_an_earlier_run_is_scored_on_this_runs_data(run, data, tmp_path, capsys):
    earlier = (run / "baseline").rename(tmp_path / "earlier")
    recorded = read_summary(earlier)
    relabel(data / "val" / "masks")
    assert main(["train", f"resume={run}", f"baseline={earlier}"]) == 0
    scored = read_summary(run)["baseline"]["miou"]
    assert recorded["miou"] != scored == pytest.approx(evaluated(earlier))
    assert read_summary(earlier) == recorded
    shutil.rmtree(earlier)
    assert main(["train", f"resume={run}"]) == 0
    assert "its mIoU is as recorded" in capsys.readouterr().out


def test_a_finished_run_without_its_data_says_that_nothing_was_scored(run, data, capsys):
    shutil.rmtree(data)
    assert main(["train", f"resume={run}"]) == 0
    assert "its scores are as recorded" in capsys.readouterr().out
