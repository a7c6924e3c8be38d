"""--multirun, with Hydra's plugins. Most jobs here are a stand-in for `leanseg train`."""

import csv
import json
import signal
from pathlib import Path

import pytest
import yaml

from leanseg.assembly import processes
from leanseg.cli import main
from leanseg.config.saved import config_for, evaluation_config
from tests.commands.training import (
    ended,
    has_steps,
    posix_only,
    small,
    started,
    wait_for,
    write_export,
)


def table(folder):
    with Path(folder, "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """The configs of the jobs. Each scores its rate, and one with seed 13 fails."""
    configs = []

    def run(command, stop):
        configs.append(cfg := config_for(command[command.index("train") + 1 :]))
        if cfg.seed == 13:
            return 3
        folder = Path(cfg.out)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "summary.json").write_text(json.dumps({"miou": 0.5, "score": cfg.optim.lr}))
        return 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "run_child", run)
    return configs


def test_a_failed_run_loses_no_other_and_fails_the_sweep(jobs, capsys):
    words = ["train", "-m", "seed=13,5", "optim.lr=${seed}", "out=é (1)"]
    assert main([*words, "hydra.sweeper.max_batch_size=1"]) == 3
    assert [cfg.out for cfg in jobs] == [str(Path("é (1)", name)) for name in "01"]
    rows = [(row["seed"], row["status"], row["score"]) for row in table("é (1)")]
    assert rows == [("13", "failed (3)", ""), ("5", "done", "5.0")]
    assert "5.0000" in capsys.readouterr().out
    files = {path.relative_to("é (1)").as_posix() for path in Path().glob("*/**/*")}
    assert files == {"1", "1/summary.json", "multirun.yaml", "sweep.csv"}
    assert main(["train", "-m", "seed=13", "out=é (1)"]) == 3 and len(table("é (1)")) == 2


def test_hydras_keys_name_the_folders(jobs):
    folders = "hydra.sweep.dir=2024_01", "hydra.sweep.subdir=${hydra.job.override_dirname}"
    assert main(["train", "-m", "optim=glob(*)", *folders]) == 0
    assert [Path(cfg.out).parts for cfg in jobs] == [
        ("2024_01", f"optim={name}") for name in ("adamw", "sgd")
    ]
    assert main(["train", "-m", "+trial=a,b", "seed=${hydra:job.num}"]) == 0
    (folder,) = Path("runs").iterdir()
    assert [(cfg.seed, Path(cfg.out)) for cfg in jobs[2:]] == [(n, folder / str(n)) for n in (0, 1)]


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_sweep_of_evaluations_has_their_scores(launcher, tmp_path, monkeypatch):
    def run(command, stop):
        cfg = evaluation_config(command[command.index("evaluate") + 1 :])
        folder = Path(cfg.out or Path(cfg.weights, "evaluation"))
        folder.mkdir(parents=True)
        (folder / "evaluation.json").write_text(json.dumps({"miou": len(cfg.weights) / 10}))
        return 0

    words = ["evaluate", "-m", "weights=a,bb", f"hydra/launcher={launcher}"]
    if launcher == "joblib":
        pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
        words.append("hydra.launcher.n_jobs=1")  # in this process, which has the stand-in
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "run_child", run)
    for name in ("a", "bb"):
        Path(name).mkdir()
    assert main(words) == 0
    (folder,) = Path("runs").iterdir()
    assert [row["score"] for row in table(folder)] == ["0.1", "0.2"]
    first = Path("a/evaluation") if launcher == "basic" else folder / "0"
    assert Path(table(folder)[0]["folder"]) == first


def test_a_config_file_can_ask_for_the_sweep(jobs, tmp_path):
    hydra = {"mode": "MULTIRUN", "sweep": {"dir": "s"}, "sweeper": {"params": {"seed": "1,2"}}}
    mine = {"defaults": ["base_config", "_self_"], "optim": {"lr": 0.25}, "hydra": hydra}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(mine))
    assert main(["train", "--config-dir", ".", "--config-name", "mine"]) == 0
    assert [(row["seed"], row["score"]) for row in table("s")] == [("1", "0.25"), ("2", "0.25")]
    assert all("hydra.mode=RUN" in cfg.overrides for cfg in jobs)  # or each would sweep again


def test_optuna_seeks_the_highest_score_and_outlives_a_failed_trial(jobs):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"
    assert main(["train", "-m", *search, "optim.lr=interval(0.1,0.9)", "seed=13,0", "out=s"]) == 3
    scores = [cfg.optim.lr for cfg in jobs if cfg.seed != 13]
    assert len(table("s")) == 6 and 1 < len(scores) < 6
    best = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    assert best["best_value"] == max(scores)


@posix_only
def test_submitit_runs_real_jobs(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    words = small(write_export(tmp_path / "data"), tmp_path / "s", "train.steps=1")
    words += ["-m", "model.pretrained=missing.pt,false", "hydra/launcher=submitit_local"]
    assert main(["train", *words]) == 2
    failed, done = table(tmp_path / "s")
    summary = json.loads((tmp_path / "s/1/summary.json").read_text())
    assert failed["status"] == "failed (2)" and float(done["score"]) == summary["miou"]


@posix_only
def test_joblibs_jobs_save_when_the_sweep_is_stopped(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    out = tmp_path / "s"
    words = small(write_export(tmp_path / "data"), out, "train.steps=100000", "seed=0,1,2")
    with started([*words, "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]) as process:
        for job in "01":
            wait_for(process, has_steps(out / job, 1))
        process.terminate()
        status, output = ended(process)
    assert status == 128 + signal.SIGTERM, output
    assert [row["status"] for row in table(out)] == ["stopped"] * 2
    assert sorted(path.parents[1].name for path in out.glob("*/checkpoints/*.pt")) == ["0", "1"]
