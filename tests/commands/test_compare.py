import json
import os
import signal
import time

import pytest

from leanseg.cli import main
from leanseg.commands import compare
from leanseg.config.load import load_config
from leanseg.config.saved import changed_keys, read_config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.planning.planner import FitPlan, MemoryOptions, Planner
from leanseg.engine.records.log import read_records
from leanseg.engine.records.summary import read_summary
from leanseg.engine.records.weights import save_weights
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.reports.comparison.arms import asked_arms, same_memory_sizes, settled_arms
from tests.commands.training import evaluated, relabel
from tests.data.sources import save_camvid
from tests.engine.toy import INFO
from tests.forks import ended, python

SMALL = ["backbone=resnet18", "model.pretrained=false", "train.precision=fp32", "train.device=cpu"]


def arms_of(*overrides):
    return asked_arms(load_config(overrides))


@pytest.fixture
def tiny(tmp_path):
    save_camvid(tmp_path / "data")
    data = ["data=camvid", f"data.root={tmp_path / 'data'}", "data.workers=0", "data.augment=[]"]
    return [
        *SMALL,
        *data,
        "model.head_channels=16",
        "data.crop=32",
        "data.batch=2",
        f"out={tmp_path / 'out'}",
    ]


def test_the_papers_experiment_has_four_arms():
    arms = arms_of("experiment=paper/camvid_small", "out=x", "compare.seeds=[4]")
    assert [arm.name for arm in arms] == ["standard", "inplace", "inplace_batch", "inplace_crop"]
    assert arms[0].overrides == [
        "experiment=paper/camvid_small",
        "bn=standard",
        "memory.recompute=none",
    ]
    assert [arm.own for arm in arms_of("bn=inplace_sync")] == [
        ("bn=standard_sync",),
        ("bn=inplace_sync",),
    ]


def test_an_arms_own_settings_win():
    arms = arms_of(
        "data.crop=64", "compare.arms.a=''", "compare.arms.b=data.crop=[32,48] optim=sgd"
    )
    a, b = (load_config(arm.overrides) for arm in arms)
    assert (a.data.crop, b.data.crop, b.optim.name) == (64, [32, 48], "sgd")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compare.arms.a=bn=standard", "compare.arms.b=bn=inplce"], "arm b: .*bn=inplace"),
        (["compare.arms.a=bn=standard", "compare.arms.b=seed=3"], "whole comparison"),
        (["compare.arms.a=bn=standard"], "nothing to compare"),
        (["compare.arms.a/b=bn=standard"], "small letters"),
        (["compare.seeds=[1,1]"], "each seed once"),
        (["compare.mode=memory"], "same_memory"),
        (["data.batch=auto"], "leanseg fit"),
        (["seed=3"], "compare.seeds"),
    ],
)
def test_mistakes_stop_it_before_any_run(overrides, message):
    with pytest.raises(UserError, match=message):
        arms_of(*overrides)


@pytest.mark.parametrize(
    ("overrides", "level"),
    [
        ([], "none"),
        (["memory.recompute=auto"], "none"),
        (["memory.recompute=max"], "max"),
        (["memory.budget=1GiB"], "auto"),
        (["memory.budget=1GiB", "compare.mode=same_memory"], "none"),
    ],
)
def test_no_arm_chooses_its_level_by_the_memory_that_is_free(overrides, level):
    assert {load_config(arm.overrides).memory.recompute for arm in arms_of(*overrides)} == {level}


@pytest.mark.parametrize("budget", [[], ["memory.budget=1GiB"]])
def test_a_comparison_that_began_without_recomputing_goes_on_so(tmp_path, budget):
    for arm in settled_arms(arms_of(*budget, "memory.recompute=none"), 1, tmp_path):
        (tmp_path / arm.name).mkdir()
    arms = settled_arms(arms_of(*budget), 1, tmp_path)
    assert {load_config(arm.overrides).memory.recompute for arm in arms} == {"none"}


def test_the_grown_arms_fill_the_first_arms_memory():
    shared = [*SMALL, "model.output_stride=8", "data.batch=8", "data.crop=256"]
    first, _, *grown = arms_of(*shared, "compare.mode=same_memory")
    sizes = same_memory_sizes(first, grown)
    batch = load_config(sizes["inplace_batch"]).data.batch
    side = load_config(sizes["inplace_crop"]).data.crop
    assert batch > 8 and side > 256

    cfg = load_config(shared)
    planner, ours = Planner(cfg, open_demo((256, 256))), MemoryOptions.of(cfg)
    budget = planner.peak(FitPlan(ours._replace(inplace=False), 8, (256, 256)))
    for fits, too_much in (((batch, 256), (batch + 1, 256)), ((8, side), (8, side + 16))):
        low, high = (planner.peak(FitPlan(ours, n, (s, s))) for n, s in (fits, too_much))
        assert low <= budget < high


def test_the_sizes_are_planned_for_the_network_of_init(tmp_path, monkeypatch):
    def planner(cfg, data_set):
        raise LookupError(f"{cfg.model.head_channels} channels")

    save_weights(tmp_path / "model.safetensors", build_model(INFO.spec).head, INFO)
    monkeypatch.setattr("leanseg.reports.comparison.arms.Planner", planner)
    first, _, *grown = arms_of(f"init={tmp_path}", "compare.mode=same_memory")
    with pytest.raises(LookupError, match=r"^8 channels"):
        same_memory_sizes(first, grown)


def test_an_arm_named_baseline_can_be_picked_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare, "run_child", lambda command, stop: 1)
    words = ["compare", "compare.arms.baseline=bn=standard", "compare.arms.ours=bn=inplace"]
    for _ in range(2):
        assert main([*words, f"out={tmp_path}"]) == 2
        assert "baseline failed on seed 0" in capsys.readouterr().err
        (tmp_path / "baseline").mkdir(exist_ok=True)


def test_a_changed_setting_is_refused_once_the_arm_has_runs(tmp_path):
    settled_arms(arms_of("train.steps=5"), 1, tmp_path)
    settled_arms(arms_of("train.steps=6"), 1, tmp_path)
    (tmp_path / "inplace").mkdir()
    settled_arms(arms_of("train.steps=6", "data.workers=3", "compare.seeds=[7]"), 1, tmp_path)
    with pytest.raises(UserError, match=r"inplace with train\.steps=6, and now it is 7"):
        settled_arms(arms_of("train.steps=7"), 1, tmp_path)
    with pytest.raises(UserError, match=r"compare\.ranks=1"):
        settled_arms(arms_of("train.steps=6"), 2, tmp_path)


def test_a_comparison_from_before_the_planned_recipe_keeps_its_defaults(tmp_path):
    def settings(folder, *words):
        cfg = load_config(settled_arms(arms_of("data=custom", *words), 1, folder)[0].overrides)
        return cfg.data.scale, cfg.data.image_scale, cfg.loss.dice, cfg.optim.lr

    old = {"data.scale": [0.6, 1.5], "loss.dice": 0.0, "optim.lr": 0.003}
    (tmp_path / "standard").mkdir()
    (tmp_path / "arms.json").write_text(json.dumps({"standard": {"size": [], "settings": old}}))
    for _ in range(2):
        assert settings(tmp_path, "optim.lr=0.003") == ([0.6, 1.5], 1, 0, 0.003)
    with pytest.raises(UserError, match=r"optim\.lr=0\.003"):
        settings(tmp_path)
    (new := tmp_path / "new").mkdir()
    for _ in range(2):
        assert settings(new)[1:] == ("auto",) * 3
        (new / "standard").mkdir(exist_ok=True)


@pytest.mark.skipif(os.name == "nt", reason="needs SIGTERM")
@pytest.mark.long
def test_it_stops_on_a_signal_picks_up_and_reports(tiny, tmp_path, monkeypatch):
    words, out = ["compare", *tiny, "train.steps=12", "compare.seeds=[5]"], tmp_path / "out"
    standard, inplace = out / "standard/seed_5", out / "inplace/seed_5"
    with python("-m", "leanseg", *words) as process:
        log = standard / "metrics.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        process.terminate()
        status, output = ended(process)
    assert status == 128 + signal.SIGTERM, output
    assert not (standard / "summary.json").exists() and not inplace.exists()
    begun = read_records(standard)

    def run_here(command, stop):  # a process each costs seconds, and the first has shown that
        return main(command[command.index("train") :])

    monkeypatch.setattr(compare, "run_child", run_here)
    assert main(words) == 0
    records = read_records(standard)
    assert records[: len(begun)] == begun  # with their times: these steps were not made again
    assert [record["step"] for record in records if "step" in record] == list(range(1, 13))
    configs = [read_config(run / "config.yaml") for run in (standard, inplace)]
    assert changed_keys(*configs) == {"bn.name": ("standard", "inplace")} and configs[0].seed == 5
    report = (out / "report.md").read_text("utf-8")
    for run in (standard, inplace):
        assert f"| {100 * json.loads((run / 'summary.json').read_text())['miou']:.1f} " in report

    # Finished runs are only scored again, and a new arm that fails costs the others nothing.
    def run_or_fail(command, stop):
        return 1 if "bn=inplace_sync" in command else run_here(command, stop)

    monkeypatch.setattr(compare, "run_child", run_or_fail)
    old = read_summary(standard)["miou"]
    moved = (tmp_path / "data").rename(tmp_path / "moved data")
    relabel(moved / "valannot", classes=11)
    arms = [f"compare.arms.{name}=bn={name}" for name in ("standard", "inplace", "inplace_sync")]
    assert main([*words, *arms, f"data.root={moved}"]) == 2
    report = (out / "report.md").read_text("utf-8")
    assert "inplace_sync failed on seed 5" in report
    assert read_records(standard)[: len(records)] == records
    assert old != read_summary(standard)["miou"] == pytest.approx(evaluated(standard))
    assert f"| {100 * evaluated(inplace):.1f} " in report


@pytest.mark.slow
def test_same_memory_on_two_ranks(tiny, tmp_path):
    options = ["train.steps=3", "compare.seeds=[0]", "compare.mode=same_memory", "compare.ranks=2"]
    assert main(["compare", *tiny, *options]) == 0
    [size] = json.loads((tmp_path / "out/arms.json").read_text())["inplace_batch"]["size"]
    batch = read_config(tmp_path / "out/inplace_batch/seed_0/config.yaml").data.batch
    assert size == f"data.batch={batch}"
    assert f"| inplace_batch | {2 * batch} " in (tmp_path / "out/report.md").read_text("utf-8")
