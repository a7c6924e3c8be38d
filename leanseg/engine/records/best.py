"""The best weights of a stopped run. A kill can leave them ahead of its checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from leanseg.engine.migrations.stored import logged_step
from leanseg.engine.records.scores import MIOU, Monitor
from leanseg.engine.records.weights import FILE_NAME, ModelInfo, read_info, saved_step
from leanseg.errors import UserError


class BestWeights(NamedTuple):
    tensors: dict[str, Tensor]
    step: int


def read_best(
    run: Path, info: ModelInfo, best: dict[str, Any], monitor: Monitor = MIOU
) -> BestWeights | None:
    """Reads the weights that the checkpoint's `best` record names. None if they are deleted."""
    path = run / FILE_NAME
    if not path.exists():
        return None
    try:
        # Those that follow the data may change while a run is stopped.
        loose = {key: getattr(info, key) for key in ("colours", "levels", "deep", "no_data")}
        is_ours = replace(read_info(path), **loose) == info
    except UserError:
        is_ours = False
    if not is_ours:
        raise UserError(
            f"{path} cannot be read, or is not this run's. Restore it, or move it away to go on "
            "without the best weights so far."
        )
    tensors = safetensors.torch.load(path.read_bytes())  # not mapped: the file may be replaced
    return BestWeights(tensors, saved_step(path) or logged_step(run, best, monitor))
