"""From a spec to a model."""

import torch

from leanseg import choices
from leanseg.models.heads.auxiliary import AuxiliaryHead
from leanseg.models.layers import Norms
from leanseg.models.recompute.plan import RECOMPUTE
from leanseg.models.segmenter import Segmenter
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
) -> Segmenter:
    """A channels_last model with random weights, which depend on the seed and the spec alone.

    `lean` drops the saved tensors that cost next to nothing to rebuild. Without it, and with the
    standard norm, the model is plain PyTorch. `recompute` drops more, and implies `lean`.
    """
    check_choice("bn", norm, tuple(NORMS))
    check_choice("memory.recompute", recompute, RECOMPUTE)
    norms = Norms(NORMS[norm], spec.activation, spec.activation_param)
    make_backbone = choices.BACKBONES[spec.backbone]
    backbone = make_backbone(output_stride=spec.output_stride, bands=spec.bands, norms=norms)
    head = choices.HEADS[spec.head](spec, backbone, norms)
    aux_head = None
    if spec.aux:
        inputs = backbone.middle.channels
        aux_head = AuxiliaryHead(inputs, classes=spec.classes, dropout=spec.dropout, norms=norms)
    model = Segmenter(
        spec,
        backbone,
        head,
        aux_head,
        frozen_statistics=frozen_statistics,
        frozen_backbone=frozen_backbone,
        lean=lean,
        recompute=recompute,
    )
    model.to(memory_format=torch.channels_last)
    return model
