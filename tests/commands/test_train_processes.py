"""`python train.py` as a process that gets signalled and killed, with its workers and its twin."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from leanseg.cli import main
from leanseg.engine.records.checkpoints import checkpoint_files
from leanseg.engine.records.summary import SHARED_KEYS, read_summary
from leanseg.processes import python_environment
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

pytestmark = posix_only
LONG = ("train.steps=10", "model.dropout=0.1")

# Every Python process of a run imports this, the twin too. It notes and stops any use of the net.
WATCHMAN = """
import os, sys

def watch(event, arguments):
    looks_up = event.startswith(("socket.getaddrinfo", "socket.gethostby"))
    sends = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if looks_up or sends:
        with open(os.environ["NETWORK_LOG"], "a") as log:
            print(event, arguments, file=log)
        raise OSError("no network in this test")

sys.addaudithook(watch)
"""

# `ulimit -v`, set to what the imports took and a little more. Each line of input is a command.
LIMITED = """
import json, resource, sys, psutil
from leanseg.cli import main
from leanseg.commands import train

limit = psutil.Process().memory_info().vms + 1700 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
train.surely_too_large = lambda *_: False  # so that the allocator itself fails
sys.stderr = sys.stdout
for line in sys.stdin:
    print("status", main(json.loads(line)), flush=True)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert main(["train", *small(data, out, *LONG)]) == 0
    return losses(out)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "a run"
    shutil.rmtree(tmp_path)  # a run is 200 MB


@pytest.fixture
def offline(tmp_path):
    """The environment of a watched process."""
    (tmp_path / "sitecustomize.py").write_text(WATCHMAN)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    return {"PYTHONPATH": path, "NETWORK_LOG": str(tmp_path / "network.log")}


def test_the_watchman_notices_a_connection(offline):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.socket().connect({server.getsockname()})"
        done = subprocess.run([sys.executable, "-c", code], env=os.environ | offline)
    assert done.returncode and os.path.exists(offline["NETWORK_LOG"])


@pytest.mark.long
def test_a_run_without_a_compiler_or_a_cache_trains_alike(data, alone, out, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    broken = {"CXX": "no-such-compiler", "LEANSEG_CACHE": str(tmp_path / "cache")}
    with started(small(data, out, *LONG), environment=broken) as process:
        status, output = ended(process)
    assert status == 0 and "no-such-compiler" in output, output
    assert read_summary(out)["backend"] == "torch"
    assert losses(out)[:2] == pytest.approx(alone[:2], rel=1e-3)  # rounding grows from there


@pytest.mark.long
def test_a_kill_in_the_middle_of_a_save_resumes_from_the_last_whole_one(data, alone, out):
    def is_saving():
        return checkpoint_files(out) and list(out.glob("checkpoints/*.partial"))

    with started(small(data, out, *LONG, "train.checkpoint_every=2", "data.workers=2")) as process:
        while True:
            wait_for(process, is_saving)
            process.suspend()
            wait_for(process, lambda: process.status() == psutil.STATUS_STOPPED)
            if is_saving():
                break
            process.resume()
        workers = process.children()
        process.kill()  # the main process alone: its orphans must not keep the folder locked
        process.wait()
        assert workers and len(losses(out)) > max(checkpoint_files(out))
        assert main(["train", f"resume={out}", "train.checkpoint_every=0"]) == 0
        ended(process)
    assert losses(out) == alone
    assert not list(out.rglob("*.partial"))


@pytest.mark.long
def test_signals_stop_the_run_and_then_its_twin_and_both_resume_offline(data, alone, out, offline):
    overrides = small(data, out, *LONG, "data.workers=2", "baseline=train")
    for arguments, number, watched in (
        (overrides, signal.SIGTERM, out),
        ([f"resume={out}"], signal.SIGINT, out / "baseline"),
    ):
        with started(arguments, environment=offline, fresh=True) as process:
            wait_for(process, has_steps(watched, 1))
            family = process.children(recursive=True)
            # Python 3.14 starts a helper of its own, which ends just after its parent.
            family = [each for each in family if "resource_tracker" not in str(each.cmdline())]
            os.killpg(process.pid, number)  # as a terminal or a scheduler does
            status, output = ended(process)
        assert status == 128 + number, output
        assert f"train.py 'resume={out}'" in output and "Traceback" not in output
        assert family and not any(member.is_running() for member in family)
        assert list(checkpoint_files(watched)) == [len(losses(watched))] != [10]
    assert not os.path.exists(offline["NETWORK_LOG"])

    assert main(["train", f"resume={out}"]) == 0
    assert losses(out) == alone
    # The same first weights, samples, augmentations and dropout.
    twin = losses(out / "baseline")
    assert len(twin) == 10 and twin[:2] == pytest.approx(alone[:2], rel=1e-3)
    summary = json.loads((out / "summary.json").read_text())
    assert all(summary["baseline"][key] is not None for key in SHARED_KEYS)
    assert summary["baseline"]["bn"] == "standard"
    assert len(list(out.glob("**/tensorboard/*"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.long
def test_the_advice_under_a_real_limit_runs_as_pasted(data, out):
    def answer(words):
        print(json.dumps(words), file=process.stdin, flush=True)
        lines = []
        for line in process.stdout:
            lines.append(line.rstrip())
            if line.startswith("status"):
                break
        print("\n".join(lines))
        return lines

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    environment = python_environment() | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", LIMITED], env=environment, **pipes) as process:
        large = ("data.batch=512", "data.crop=128", "train.steps=1")
        lines = answer(["train", *small(data, out, *large)])
        assert lines[-1] == "status 2" and any("Out of memory on cpu" in line for line in lines)
        pasted = next(line for line in lines if line.startswith("  leanseg train"))
        assert answer(shlex.split(pasted)[1:])[-1] == "status 0"
    assert len(losses(out)) == 1


@pytest.mark.long
def test_the_demo_measures_its_twins_step_offline(out, offline):
    overrides = ["data.crop=32", "data.batch=2", "train.steps=2", "model.head_channels=8"]
    with started(
        [*overrides, "baseline=memory", f"out={out}"], environment=offline, fresh=True
    ) as process:
        status, output = ended(process)
    assert status == 0 and "activation memory" in output and "back end" in output, output
    assert "Warning" not in output and not os.path.exists(offline["NETWORK_LOG"])
    twin = read_summary(out)["baseline"]
    assert twin["miou"] is None and twin["peak_bytes"] > 0 and not twin["estimated"]
    assert not (out / "baseline_step" / "checkpoints").exists()
