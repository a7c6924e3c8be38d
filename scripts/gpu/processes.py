"""Runs the commands of the GPU check, each in a process of its own and against a deadline."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Result = dict[str, Any]


def run_together(
    commands: Sequence[Sequence[str]], deadline: float, environment: Mapping[str, str] | None = None
) -> list[Result]:
    """Runs Python with each list of arguments. A crash costs only its own process."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        logs = [Path(folder, f"{index}.log") for index in range(len(commands))]
        processes = []
        for command, log in zip(commands, logs, strict=True):
            with log.open("wb") as output:
                line = [sys.executable, "-u", "-X", "utf8", *command]
                processes.append(
                    subprocess.Popen(line, cwd=ROOT, env=environment, stdout=output, stderr=output)
                )
        results = []
        for process, log in zip(processes, logs, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            status = {0: "passed", None: "out of time"}.get(process.returncode, "failed")
            process.kill()
            process.wait()
            results.append({"status": status, "output": log.read_text("utf-8", "replace")})
    return results


def worst(results: Sequence[Result]) -> str:
    """Returns the first status that is not "passed", or else "passed"."""
    return next((str(each["status"]) for each in results if each["status"] != "passed"), "passed")
