"""Starts and watches child processes of leanseg, and spells commands for the user to paste."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from leanseg.signals import StopRequest

PARENT = "LEANSEG_PARENT"  # the id of the process that waits for this command


def python_command(module: str, *arguments: str) -> list[str]:
    # -P: a file in the user's working folder must not shadow a package.
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """Returns an environment in which a child imports this same leanseg."""
    environment = dict(os.environ)
    root = Path(__file__).parent.parent
    if (root / "train.py").is_file():  # a checkout
        paths = [str(root), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def run_child(command: list[str], stop: StopRequest) -> int:
    """Runs a command of leanseg's, and returns its exit status.

    A stop is passed on to the child, which then has the time that it needs to save.
    """
    with subprocess.Popen(command, env=python_environment() | {PARENT: str(os.getpid())}) as child:
        while not stop:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0.05)
        if os.name != "nt":  # there it would kill, and the console has sent Ctrl-C already
            child.terminate()
        return child.wait()


def is_alive(process: int) -> bool:
    """Whether a process runs. One that was killed does not, even before it is collected."""
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@cache
def end_with(*processes: int) -> None:
    """Sends this process SIGTERM once one of those has died, so that it saves and ends."""

    def watch() -> None:
        while all(map(is_alive, processes)):
            time.sleep(0.2)
        while True:  # the first may only stop the work in hand
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(2)

    if processes:
        threading.Thread(target=watch, daemon=True).start()


@cache  # under torchrun, a sweep's commands share their process
def end_with_launcher() -> None:
    """Makes a command end when the sweep, comparison or torchrun that started it dies.

    A launcher that is killed cannot stop its commands, and they would train on unseen.
    """
    torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
    end_with(*filter(None, (int(os.environ.pop(PARENT, "0")), torchrun)))


def shell_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def program(name: str) -> str:
    """Spells a program's name: as a whole path if it is in an environment that is not active."""
    beside = shutil.which(name, path=os.path.dirname(sys.executable))
    return beside if beside and beside != shutil.which(name) else name


def train_line(*overrides: str) -> str:
    """Spells a `leanseg train` command, in the way that this process was started."""
    started = Path(sys.argv[0])
    is_script = started.name == "train.py"
    words = [sys.argv[0]] if is_script else ["-m", "leanseg", "train"]
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        options = f"--nproc-per-node {here}" if here == ranks else "<the same options>"
        return f"{shell_line(program('torchrun'))} {options} {shell_line(*words, *overrides)}"
    is_ours = "leanseg" in (started.stem, started.parent.name)
    if is_script or (is_ours and not shutil.which("leanseg")):
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        return shell_line(python, *words, *overrides)
    return shell_line("leanseg", "train", *overrides)


def python_line(overrides: Sequence[str], names: Sequence[str], function: str = "train") -> str:
    """Spells a call of the Python API, for the user to paste."""
    arguments = [repr(list(overrides)) if overrides else "...", *(f"{name}=..." for name in names)]
    return f"leanseg.{function}({', '.join(arguments)})"
