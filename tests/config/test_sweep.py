"""--multirun, with Hydra's plugins. Most jobs here are a stand-in for `leanseg train`."""

import csv
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from leanseg import processes
from leanseg.cli import main
from leanseg.config.hydra_state import own_hydra
from leanseg.config.saved import as_yaml, config_for, evaluation_config
from leanseg.config.sweep.ledger import Ledger
from leanseg.config.sweep.plan import Plan
from tests.commands.training import (
    ended,
    has_steps,
    losses,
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
    assert "500.0" in capsys.readouterr().out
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


def test_a_job_that_was_stopped_alone_leaves_the_others_to_run(jobs, monkeypatch):
    monkeypatch.setattr(processes, "run_child", lambda command, stop: 143 * ("seed=0" in command))
    assert main(["train", "-m", "seed=0,1", "out=s"]) == 143
    assert [row["status"] for row in table("s")] == ["stopped", "done"]


@pytest.mark.long
def test_the_same_sweep_picks_up_its_runs_and_another_does_not(jobs):
    def resumed(*words):
        jobs.clear()
        assert main(["train", "-m", "--config-dir", ".", "experiment=mine", *words, "out=é"]) == 0
        return [bool(cfg.resume) for cfg in jobs]

    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text("# @package _global_\noptim: {lr: 0.1}")
    assert resumed("seed=0") == [False]
    Path("é/0/config.yaml").write_text(as_yaml(jobs[0]), "utf-8")
    assert resumed("seed=0,1") == [True, False]
    assert resumed("seed=2") == [False]
    Path("experiment/mine.yaml").write_text("# @package _global_\noptim: {lr: 0.2}")
    assert resumed("seed=0") == [False]


@posix_only
@pytest.mark.long
def test_submitit_requeues_a_job_that_saved_and_outlives_one_that_died(tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)  # its patience with a dead job
    out = tmp_path / "s"
    words = small(write_export(tmp_path / "data"), out, "train.steps=12", "seed=0,1", "-m")
    words += ["hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=1"]

    def job_of(seed):
        """The process that submitit signals, which is the parent of the command."""
        for each in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if f"seed={seed}" in each.cmdline():
                    return each.parent()

    def disturb():
        sweep = SimpleNamespace(poll=lambda: None)
        wait_for(sweep, lambda: job_of(0))
        job_of(0).kill()
        wait_for(sweep, has_steps(out / "1", 1))
        job_of(1).send_signal(signal.SIGUSR2)

    with ThreadPoolExecutor(1) as thread:
        disturbance = thread.submit(disturb)
        assert main(["train", *words]) == 1
        disturbance.result()
    died, done = table(out)
    summary = json.loads((out / "1/summary.json").read_text())
    assert died["status"] == "unfinished" and float(done["score"]) == summary["miou"]
    log = "".join(path.read_text("utf-8") for path in out.glob(".submitit/*/*.out"))
    assert "Resuming after step" in log and len(losses(out / "1")) == 12


@posix_only
@pytest.mark.long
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


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local", "submitit_slurm"])
def test_only_a_clusters_jobs_outlive_their_sweep(launcher, tmp_path, monkeypatch):
    if launcher != "basic":
        pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    with own_hydra():
        ledger = Ledger(tmp_path, on_cluster=Plan([f"hydra/launcher={launcher}"]).on_cluster)
    assert ledger.is_open()
    monkeypatch.setattr("leanseg.config.sweep.ledger.is_alive", lambda _: False)
    assert ledger.is_open() == (launcher == "submitit_slurm")
