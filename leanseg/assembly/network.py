"""From the config to a model with its random start."""

import os
import sys

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import Tensor, nn

from leanseg.choices import CUSTOM, SMP, TIMM
from leanseg.config.schema import Config
from leanseg.errors import UserError
from leanseg.models.external.copies import copy_of
from leanseg.models.external.margins import margins_in
from leanseg.models.external.timm_backbone import TimmBackbone
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.segmenter import Model


def names_in_spec(cfg: Config) -> tuple[str, str]:
    """The head's and the backbone's."""
    if cfg.model.name == CUSTOM:
        return CUSTOM, CUSTOM
    head = f"{SMP}:{cfg.model.arch}" if cfg.model.name == SMP else cfg.model.name
    if cfg.backbone.source != TIMM:
        return head, cfg.backbone.name
    name, weights = cfg.backbone.name, str(cfg.model.pretrained).removeprefix("timm/")
    if weights.startswith(f"{name.partition('.')[0]}.") and not os.path.exists(weights):
        name = weights  # its tag decides the size that it is built for
    return head, f"{TIMM}:{name}"


def custom_network(cfg: Config) -> nn.Module | None:
    """`cfg.model.network` must come from the user's own command, and never from a run's files."""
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
    """As if made on the meta device: `to` alone unties weights, and leaves plain tensors behind."""
    moved: dict[Tensor, Tensor] = {}
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not nn.parameter.is_lazy(weight):
                empty = nn.Parameter(weight.to("meta"), weight.requires_grad)
                setattr(module, name, moved.setdefault(weight, empty))
        vars(module).update({k: v.to("meta") for k, v in vars(module).items() if type(v) is Tensor})
    return network.to("meta")


def describe_intake(model: Model) -> str:
    """Where a network from elsewhere does not run as asked."""
    spec, notes = model.spec, []
    if isinstance(model.backbone, TimmBackbone):
        if (stride := model.backbone.stride) != spec.output_stride:
            notes.append(f"it cannot run at stride {spec.output_stride}, so it uses {stride}")
        notes.append(str(model.backbone.intake))
    elif isinstance(model, WholeNetwork):
        notes.append(str(model.intake))
    if padding := getattr(model, "padding", None):
        notes.append(f"images are padded to a multiple of {padding.multiple} for it")
    for margin in margins_in(model).values():
        if (border := max(*margin.down.borders, *margin.across.borders)) > 1:
            notes.append(f"it loses a border, so images get a margin of {border // 2} pixels")
    text = "; ".join(filter(None, notes))
    return text and f"{spec.timm_name or 'Your network'}: {text}."
