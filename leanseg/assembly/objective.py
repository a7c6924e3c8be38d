"""From the config to the training loss."""

import torch

from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.training.objective import Objective
from leanseg.engine.training.own_loss import OwnLoss
from leanseg.errors import UserError
from leanseg.models.external.copies import copy_of


def make_objective(
    cfg: Config, data_set: DataSet, device: torch.device, ranks: int = 1
) -> Objective:
    if "loss" in cfg.from_python:
        return _own_loss(cfg, device)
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
        dice=1.0 if cfg.loss.dice == "auto" else cfg.loss.dice,  # as with the weights
        aux_weight=cfg.loss.aux_weight,
        focal=cfg.loss.focal,
        ohem=cfg.loss.ohem,
        joint_ranks=ranks if cfg.bn.name.endswith("_sync") else 1,
    )


def _own_loss(cfg: Config, device: torch.device) -> Objective:
    if device.type == "meta":  # the user's code may read values, so PyTorch's loss stands in
        return Objective(fused=False, aux_weight=cfg.loss.aux_weight)
    if cfg.given is None or (loss := cfg.given.loss) is None:
        raise UserError("This run's loss was a function in Python: give it again, as loss=.")
    if isinstance(loss, torch.nn.Module) and loss.state_dict():  # its tensors go to the device
        loss = copy_of(loss)
    return OwnLoss(loss, cfg.loss.aux_weight)
