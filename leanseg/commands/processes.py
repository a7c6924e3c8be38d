"""Starting this same leanseg in another process, installed or from a bare checkout."""

import os
import sys
from pathlib import Path

import leanseg


def python_command(module: str, *arguments: str) -> list[str]:
    # -P: a file in the user's working folder must not shadow a package.
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    environment = dict(os.environ)
    root = Path(leanseg.__file__).parent.parent
    if (root / "train.py").is_file():  # a checkout
        paths = [str(root), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
