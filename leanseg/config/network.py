"""Makes the user's own network, from `model.network` or from the object given in Python."""

import os
import sys

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import Tensor, nn

from leanseg.config.schema import Config
from leanseg.errors import UserError
from leanseg.models.external.copies import copy_of


def custom_network(cfg: Config) -> nn.Module | None:
    """Makes the user's own network, or returns None if the model is one of leanseg's.

    `cfg.model.network` must come from the user's own command, and never from a run's files.
    """
    if not cfg.model.network:
        return None
    with torch.device("cpu"):  # also for an estimate: it may read values, or load weights
        network = _given_network(cfg) if "network" in cfg.from_python else _named_network(cfg)
    return _without_values(network) if torch.get_default_device().type == "meta" else network


def _given_network(cfg: Config) -> nn.Module:
    if cfg.given is None or cfg.given.network is None:
        raise UserError("This network was an object in Python: give it again, as network=.")
    return copy_of(cfg.given.network).cpu()  # the twin starts from the same weights


def _named_network(cfg: Config) -> nn.Module:
    if os.getcwd() not in sys.path:  # where a user's own module is, as for `python script.py`
        sys.path.append(os.getcwd())
    target = cfg.model.network["_target_"]
    try:
        network = instantiate(cfg.model.network, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise UserError(
            f"model.network: {target} could not be made ({' '.join(str(cause).split())}). Check "
            "its arguments, and that Python can import it from this folder."
        ) from error
    if not isinstance(network, nn.Module):
        raise UserError(f"{target} gives a {type(network).__name__}: name a torch.nn.Module.")
    return network


def _without_values(network: nn.Module) -> nn.Module:
    """Moves a network to the meta device. `to` alone unties weights, and leaves plain tensors."""
    moved: dict[Tensor, Tensor] = {}
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not nn.parameter.is_lazy(weight):
                empty = nn.Parameter(weight.to("meta"), weight.requires_grad)
                setattr(module, name, moved.setdefault(weight, empty))
        vars(module).update({k: v.to("meta") for k, v in vars(module).items() if type(v) is Tensor})
    return network.to("meta")
