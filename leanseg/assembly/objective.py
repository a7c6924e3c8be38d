"""From the config to the training loss."""

import torch

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.training.objective import Objective
from leanseg.errors import UserError


def make_objective(cfg: Config, data_set: DataSet, device: torch.device) -> Objective:
    weights = cfg.loss.class_weights
    if weights == "balanced":  # training has put the numbers here; other commands only need shapes
        weights = [1.0] * len(data_set.classes)
    if weights is not None and len(weights) != len(data_set.classes):
        raise UserError(
            f"loss.class_weights has {len(weights)} numbers for {len(data_set.classes)} classes. "
            "Give one for each class, or use loss.class_weights=balanced."
        )
    return Objective(
        fused=cfg.loss.fused,
        class_weights=weights,
        smoothing=cfg.loss.smoothing,
        dice=cfg.loss.dice,
        aux_weight=cfg.loss.aux_weight,
    )
