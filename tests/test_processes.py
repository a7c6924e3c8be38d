"""Child processes that must end in good order, and commands that must work as pasted."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from leanseg import processes
from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.engine.training import world
from leanseg.errors import Stopped
from leanseg.reports import baseline
from leanseg.reports.twin import DOES_NOT_FIT
from leanseg.signals import StopRequest
from tests.commands.training import ended, posix_only, wait_for
from tests.forks import python

# A job that has its parent signalled, and takes a while to save.
SLOW_SAVER = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getppid(), int(sys.argv[2]))
signal.sigwait([signal.SIGTERM])
time.sleep(0.4)
print("saved", file=open(sys.argv[1], "a"), flush=True)
"""


# A command that never ends by itself, and a sweep or a torchrun that has started it.
ENDLESS = """
import pathlib, signal, sys, time
from leanseg import cli
signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
cli._config = lambda *_: (pathlib.Path(sys.argv[1]).touch(), time.sleep(60))
cli.main(["train"])
"""
LAUNCHERS = {
    "sweep": "from leanseg.processes import run_child; run_child(command, None)",
    "torchrun": "subprocess.run(command, env=os.environ | {'TORCHELASTIC_RUN_ID': 'a'})",
}


@posix_only
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_command_saves_and_ends_when_its_launcher_is_killed(tmp_path, launcher):
    code = "import os, subprocess, sys; command = [sys.executable, '-c', *sys.argv[1:]]; "
    arguments = code + LAUNCHERS[launcher], ENDLESS, tmp_path / "begun"
    with python("-c", *arguments, environment=processes.python_environment()) as process:
        wait_for(process, (tmp_path / "begun").exists)
        process.kill()
        assert ended(process) == (-signal.SIGKILL, "saved\n")


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_multirun_lets_its_job_save_and_starts_no_other(tmp_path, monkeypatch, number):
    job = [sys.executable, "-c", SLOW_SAVER, str(tmp_path / "log"), str(int(number))]
    monkeypatch.setattr(processes, "python_command", lambda *_: job)
    assert main(["train", "-m", "seed=0,1", f"out={tmp_path}"]) == 128 + number
    assert "stopped" in (tmp_path / "sweep.csv").read_text("utf-8")
    assert (tmp_path / "log").read_text() == "saved\n"


def test_a_twin_that_waits_for_a_failed_peer_is_ended(monkeypatch):
    stuck = [sys.executable, "-c", "import time; time.sleep(60)"]
    monkeypatch.setattr(baseline, "python_command", lambda *_: stuck)
    monkeypatch.setattr(baseline, "GRACE_SECONDS", 0.1)
    ranks = SimpleNamespace(size=1, gather=lambda status: [status, DOES_NOT_FIT])
    assert baseline.run_twin_process(load_config([]), True, ranks, StopRequest()) == 1


@pytest.mark.parametrize(("error", "alone"), [(MemoryError(), True), (Stopped("", 143), False)])
def test_a_rank_that_fails_skips_the_orderly_end_of_nccl(monkeypatch, error, alone):
    skipped = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(world, "atexit", SimpleNamespace(unregister=skipped.append))
    with pytest.raises(type(error)), world.failing_alone():
        raise error
    assert skipped == [dist.destroy_process_group] * alone


@pytest.mark.skipif(os.name != "posix", reason="a POSIX shell's quotes")
@pytest.mark.parametrize(
    ("started", "ranks", "line"),
    [
        ("my code/train.py", "1", "/venv/python 'my code/train.py' seed=1"),
        ("/site/leanseg/__main__.py", "1", "/venv/python -m leanseg train seed=1"),
        ("/site/leanseg/__main__.py", "2", "torchrun --nproc-per-node 2 -m leanseg train seed=1"),
    ],
)
def test_a_pasted_command_needs_no_activated_environment(monkeypatch, started, ranks, line):
    monkeypatch.setattr(sys, "argv", [started])
    monkeypatch.setattr(sys, "executable", "/venv/python")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert processes.train_line("seed=1") == line
