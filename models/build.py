"""From a spec to a model."""

from typing import Any

import torch
from torch import nn

from leanseg import choices
from leanseg.errors import UserError
from leanseg.models.external.timm_backbone import TimmBackbone, TimmSegmenter
from leanseg.models.external.whole import WholeNetwork, smp_network
from leanseg.models.heads.base import AuxiliaryHead
from leanseg.models.layers import Norms
from leanseg.models.segmenter import Model, Segmenter
from leanseg.models.spec import ModelSpec, check_choice
from leanseg.ops.modules import ABN

NORMS: dict[str, type[ABN]] = {name: norm.load() for name, norm in choices.NORMS.items()}


def build_model(
    spec: ModelSpec,
    *,
    norm: str = "inplace",
    frozen_statistics: bool = False,
    frozen_backbone: bool = False,
    lean: bool = True,
    recompute: str = "none",
    network: nn.Module | None = None,
) -> Model:
    """A channels_last model with random weights, which depend on the seed and the spec alone.

    `lean` drops the saved tensors that cost next to nothing to rebuild. Without it, and with the
    standard norm, the model is plain PyTorch. `recompute` drops more, and implies `lean`.
    `network` is the module of a custom model, which is taken over as it is.
    """
    check_choice("bn", norm, tuple(NORMS))
    check_choice("memory.recompute", recompute, choices.RECOMPUTE)
    norms = Norms(NORMS[norm], spec.activation, spec.activation_param)
    options = {
        "frozen_statistics": frozen_statistics,
        "frozen_backbone": frozen_backbone,
        "lean": lean,
        "recompute": recompute,
    }
    if spec.head in choices.HEADS:
        return _under_a_head(spec, norms, options)
    if spec.smp_arch is not None:
        network, make_timm = smp_network(spec)
        return WholeNetwork(spec, network, norms.layer, make_timm, **options)
    if network is None:
        raise UserError(
            "This model is a network of your own, and no file may name code to run. Name it as in "
            "training: model=custom +model.network._target_=package.Class, with its arguments. "
            "In Python, give it as network=."
        )
    return WholeNetwork(spec, network, norms.layer, None, **options)


def _under_a_head(spec: ModelSpec, norms: Norms, options: dict[str, Any]) -> Segmenter:
    sizes = {"output_stride": spec.output_stride, "bands": spec.bands}
    if spec.timm_name is None:
        backbone = choices.BACKBONES[spec.backbone](**sizes, norms=norms)
    else:
        backbone = TimmBackbone(spec.timm_name, **sizes)
    head = choices.HEADS[spec.head](spec, backbone, norms)
    aux_head = None
    if spec.aux:
        inputs = backbone.channels.middle
        aux_head = AuxiliaryHead(inputs, classes=spec.classes, dropout=spec.dropout, norms=norms)
        aux_head.drops_channels = head.drops_channels
    if isinstance(backbone, TimmBackbone):  # it has chosen its own layout
        backbone.prepare(norms, low=head.reads_low, middle=head.reads_middle or spec.aux)
        nn.ModuleList(filter(None, (head, aux_head))).to(memory_format=torch.channels_last)
        return TimmSegmenter(spec, backbone, head, aux_head, **options)
    model = Segmenter(spec, backbone, head, aux_head, **options)
    model.to(memory_format=torch.channels_last)
    return model
