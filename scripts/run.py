"""Sets up .venv in the checkout if it needs it, then runs a leanseg command or the tests.

    python3 scripts/run.py train model=deeplab bn=inplace
    python3 scripts/run.py test [pytest's arguments]
    python3 scripts/run.py test --quick     # a spread of them, in under a minute
    python3 scripts/run.py test -m long     # the long ones, which are otherwise left out

Uses the standard library only, since it runs before anything is installed.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extra: str) -> None:
    """Installs leanseg into .venv. It needs no network again until pyproject.toml changes."""
    stamp = ENVIRONMENT / f"installed-{extra}"
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing leanseg[{extra}] into {ENVIRONMENT}. This takes minutes, once.", flush=True)
    if not (ENVIRONMENT / "made").exists():  # an interrupted venv has a python but no pip
        if subprocess.call([sys.executable, "-m", "venv", str(ENVIRONMENT)]):
            sys.exit("Could not make a virtual environment. On Debian, install python3-venv.")
        (ENVIRONMENT / "made").touch()
    if subprocess.call([str(PYTHON), "-m", "pip", "install", "-q", "-e", f".[{extra}]"], cwd=ROOT):
        sys.exit("pip failed: see its message above, then run this command again.")
    stamp.write_text(digest)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("leanseg needs Python 3.11 or later.")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] == "test":
        install("dev")
        os.chdir(ROOT)
        workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadfile"]
        workers.append("--no-loadscope-reorder")  # or the files of a few long tests would come last
        command = [str(PYTHON), "-m", "pytest", *workers, *arguments[1:]]
    else:
        install("export")
        command = [str(PYTHON), "-m", "leanseg", *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # so that signals reach the run itself


if __name__ == "__main__":
    main(sys.argv[1:])
