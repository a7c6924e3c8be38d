"""train.time, on a clock that only the run's own work moves."""

import json
import os
import signal
import socket
from types import SimpleNamespace

import pytest

import leanseg
from leanseg import clock
from leanseg.cli import main
from leanseg.commands import train
from leanseg.config.load import load_config
from leanseg.config.saved import read_config
from leanseg.engine.records.log import read_records
from leanseg.engine.records.summary import read_summary
from leanseg.engine.training import scorer
from leanseg.engine.training.step import TrainStep
from leanseg.errors import UserError
from leanseg.reports.twin import GPU_IS_BUSY
from tests.commands import training
from tests.commands.training import end_twins_with, losses, posix_only, small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")


def slow_down(patch):
    """The check takes 5 s, a step 2 s, and a validation image 1 s, all times `factor`."""
    time = SimpleNamespace(now=0.0, factor=1, steps=0, image=1, after={})
    time.perf_counter = lambda: time.now

    def costing(owner, name, seconds):
        def timed(*args, work=getattr(owner, name), **keys):  # noqa: B008
            time.now += time.factor * seconds(*args)
            return work(*args, **keys)

        patch(owner, name, timed)

    def step(*_):
        time.after.pop(time.steps, lambda: None)()
        time.steps += 1
        return 2

    patch(clock, "time", time)
    costing(train, "training_data", lambda *_: 5)
    costing(TrainStep, "__call__", step)
    costing(scorer, "validate", lambda _, images, *__: time.image * len(images))
    return time


@pytest.fixture
def time(monkeypatch):
    return slow_down(monkeypatch.setattr)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"), val=4)


def words(data, out, *more):
    linear = ("optim.lr=0.001", "optim.power=1", "train.recalibrate=0")
    return small(data, out, "model=deeplab", "train.steps=auto", *linear, *more)


def column(run, key):
    return [record[key] for record in read_records(run) if key in record]


def assert_whole_schedule(run, most=0.1):
    """The learning rate only falls once it is warm, and nearly to 0."""
    rates = column(run, "lr")
    assert rates[3:] == sorted(rates[3:], reverse=True)
    assert max(rates) > 0.0008 and 0 < rates[-1] < most * 0.001
    summary = read_summary(run)
    assert column(run, "val_step")[-1] == len(rates) == summary["steps"] == summary["planned_steps"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("45m", 2700), ("8H", 28800), ("1h30m", 5400), ("1.5d", 129600), ("null", None)],
)
def test_a_time_is_read(text, seconds):
    assert load_config([f"train.time={text}"]).train.seconds == seconds


@pytest.mark.parametrize("text", ["90", "0s", "-1h", "1:30", "30m1h", "5ms", "h", "auto"])
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="such as 90s"):
        load_config([f"train.time={text}"])


@pytest.mark.long
def test_a_run_fills_its_time_and_a_repeat_or_a_resume_fills_another(data, tmp_path, time):
    run, again = tmp_path / "run", tmp_path / "again"
    time.now = 1000  # of the calling program's own
    leanseg.train(words(data, run, "train.time=1m"))
    assert 54 <= time.now - 1000 <= 60
    assert_whole_schedule(run)
    assert len(column(run, "val_step")) == 1
    assert read_config(run / "config.yaml").train.steps == "auto"

    time.now, time.factor = 0, 0.5
    assert main(["train", "--config-path", str(run), f"out={again}"]) == 0
    assert 55 <= time.now <= 60 and len(losses(again)) > 2 * len(losses(run))

    time.now, time.factor, first = 0, 1, losses(run)
    assert main(["train", f"resume={run}", "train.time=100s"]) == 0
    assert 37 <= time.now <= 46 and losses(run)[: len(first)] == first != losses(run)


def test_a_guess_at_the_steps_is_no_limit(data, tmp_path, time, monkeypatch):
    monkeypatch.setattr("leanseg.engine.memory.planning.resolve.run_length", lambda *_: 2)
    time.after[10] = lambda: signal.raise_signal(signal.SIGINT)
    assert main(["train", *words(data, tmp_path, "train.time=90s")]) == 130
    time.now += 5000  # between the processes
    assert main(["train", f"resume={tmp_path}"]) == 0
    assert 84 <= time.now - 5000 <= 90
    assert_whole_schedule(tmp_path)


def test_a_slowdown_is_absorbed(data, tmp_path, time):
    time.after[15] = lambda: setattr(time, "factor", 3)
    assert main(["train", *words(data, tmp_path, "train.time=150s")]) == 0
    assert 135 <= time.now <= 150
    assert_whole_schedule(tmp_path)


@pytest.mark.parametrize("length", ["train.steps=21", "train.epochs=7"])
def test_steps_that_end_first_give_the_run_without_a_time(data, tmp_path, time, length):
    for name, more in (("timed", ["train.time=1h"]), ("plain", [])):
        assert main(["train", *words(data, tmp_path / name, length, *more)]) == 0
    for key, first in (("lr", 0), ("loss", 0), ("val_miou", -1)):  # a timed run validates less
        timed, plain = (column(tmp_path / name, key)[first:] for name in ("timed", "plain"))
        assert timed == pytest.approx(plain)


def test_time_that_ends_first_has_its_own_warm_up_and_asked_validations(data, tmp_path, time):
    more = ("train.time=90s", "train.steps=100000", "train.validate_every=5")
    assert main(["train", *words(data, tmp_path, *more)]) == 0
    assert 82 <= time.now <= 90 and column(tmp_path, "val_step")[:4] == [5, 10, 15, 20]
    assert_whole_schedule(tmp_path)
    assert read_config(tmp_path / "config.yaml").train.steps == 100000


@pytest.mark.parametrize(("image", "validated"), [(1, [100, 160]), (10, [160])])
@pytest.mark.long
def test_auto_validates_only_where_that_is_cheap(data, tmp_path, time, image, validated):
    time.image = image
    assert main(["train", *words(data, tmp_path, "train.time=1h", "train.steps=160")]) == 0
    assert column(tmp_path, "val_step") == validated


def test_time_is_kept_for_a_twin_only_if_it_is_short_or_asked_for(
    data, tmp_path, time, monkeypatch
):
    end_twins_with(monkeypatch, GPU_IS_BUSY)
    for name, more in (("asked", ["baseline=memory"]), ("default", [])):
        given = [w for w in words(data, tmp_path / name, "train.time=1m") if "baseline" not in w]
        time.now = 0
        assert main(["train", *given, *more]) == 0
        assert time.now <= 60 and bool(read_summary(tmp_path / name)["baseline"]) == bool(more)
    assert time.now >= 54 and "left out" in (tmp_path / name / "report.html").read_text("utf-8")


def test_too_short_a_time_is_refused(data, tmp_path, time, capsys):
    for text in ("6s", "18s"):  # known before the first step, and after the third
        assert main(["train", *words(data, tmp_path, f"train.time={text}")]) == 2
        assert f"train.time={text} leaves no time to train" in capsys.readouterr().err
    assert main(["train", f"resume={tmp_path}", "train.time=1m"]) == 0
    assert column(tmp_path, "lr")[-1] < 0.0001


@pytest.mark.parametrize("command", [["train", "baseline=train"], ["compare"]])
def test_comparisons_that_need_equal_steps_are_refused(tmp_path, capsys, command):
    assert main([*command, "train.time=1h", f"out={tmp_path / 'out'}"]) == 2
    error = capsys.readouterr().err
    assert "train.time" in error and "train.steps" in error


def train_as_rank(rank, port, arguments, out):
    time = slow_down(setattr)
    time.factor = 1 + 2 * rank
    try:
        training._train_as_rank(rank, port, arguments)
    finally:
        (out / f"{os.environ['RANK']}.json").write_text(json.dumps([time.steps, time.now]))


@posix_only
@pytest.mark.long
def test_ranks_whose_clocks_differ_make_the_same_steps(data, tmp_path):
    arguments = words(data, tmp_path / "run", "train.time=1m")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    training.on_ranks(train_as_rank, port, arguments, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first[0] == second[0] > 15 and first[1] <= 60
    assert_whole_schedule(tmp_path / "run")
