"""Finds the models that `weights=` names: one, a list of them, or the runs of a sweep."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from leanseg.config.values import no_sense
from leanseg.errors import UserError

OF_A_RUN = ("model.safetensors", "config.yaml")


def as_paths(weights: Any) -> str | list[str]:
    """Reads a path or a list of them as text, since a folder may be called 2024_01 or [old]."""
    if isinstance(weights, str) and weights.startswith("[") and not os.path.exists(weights):
        with suppress(yaml.YAMLError):  # Hydra's grammar would make numbers, and refuse accents
            weights = yaml.load(weights, yaml.BaseLoader)
    if isinstance(weights, str) or not isinstance(weights, Sequence):
        return str(weights)
    if not weights or any(isinstance(item, list | dict) for item in weights):
        raise no_sense("weights", weights, "a path, or several: weights=[runs/a,runs/b]")
    return [os.path.expanduser(str(item)) for item in weights]


def members(weights: str | list[str]) -> list[Path]:
    """Lists the files or the run folders. A folder of runs stands for all of them."""
    paths = map(Path, [weights] if isinstance(weights, str) else weights)
    return [member for path in paths for member in _runs_in(path) or [path]]


def folder_of(weights: Path) -> Path:
    return weights if weights.is_dir() else weights.parent


def _runs_in(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in OF_A_RUN):
        return []
    runs = {file.parent for name in OF_A_RUN for file in folder.glob(f"*/{name}")}
    for run in sorted(runs):
        if (run / "metrics.jsonl").exists() and not (run / "summary.json").exists():
            raise UserError(
                f"{folder} holds a run that has not finished. Finish it with `leanseg train "
                f"resume={run}`, or list the other runs, as in weights=[runs/a,runs/b]."
            )
    return sorted(runs, key=lambda run: (len(run.name), run.name))
