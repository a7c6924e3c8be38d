"""From a spec to a model."""

import torch

from leanseg.models.backbones.base import Backbone
from leanseg.models.backbones.preactivation import (
    RESNEXT_DEPTHS,
    PreactivationResNeXt,
    WideResNet38,
)
from leanseg.models.backbones.resnet import DESIGNS, ResNet
from leanseg.models.heads.aspp import ASPP
from leanseg.models.heads.auxiliary import AuxiliaryHead
from leanseg.models.heads.base import Head
from leanseg.models.heads.deeplab import DeepLabV3, DeepLabV3Plus
from leanseg.models.heads.mapillary import MapillaryHead
from leanseg.models.layers import Norms
from leanseg.models.recompute.plan import RECOMPUTE
from leanseg.models.segmenter import Segmenter
from leanseg.models.spec import ModelSpec, check_choice
from leanseg.ops.modules import ABN, ABNSync, InPlaceABN, InPlaceABNSync

NORMS: dict[str, type[ABN]] = {
    "inplace": InPlaceABN,
    "inplace_sync": InPlaceABNSync,
    "standard": ABN,
    "standard_sync": ABNSync,
}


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
    backbone = _backbone(spec, norms)
    head = _head(spec, backbone, norms)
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


def _backbone(spec: ModelSpec, norms: Norms) -> Backbone:
    name, stride, bands = spec.backbone, spec.output_stride, spec.bands
    if name in DESIGNS:
        return ResNet(DESIGNS[name], output_stride=stride, bands=bands, norms=norms)
    if name in RESNEXT_DEPTHS:
        depths = RESNEXT_DEPTHS[name]
        return PreactivationResNeXt(depths, output_stride=stride, bands=bands, norms=norms)
    return WideResNet38(output_stride=stride, bands=bands, norms=norms)


def _head(spec: ModelSpec, backbone: Backbone, norms: Norms) -> Head:
    inputs, channels, classes = backbone.high.channels, spec.head_channels, spec.classes
    if spec.head == "deeplab_mapillary":
        return MapillaryHead(
            inputs,
            channels=channels,
            classes=classes,
            output_stride=spec.output_stride,
            pooling_size=spec.pooling_size,
            norms=norms,
        )
    aspp = ASPP(inputs, channels, spec.output_stride, norms)
    if spec.head == "deeplab":
        return DeepLabV3(
            aspp, channels=channels, classes=classes, dropout=spec.dropout, norms=norms
        )
    low = backbone.low.channels
    return DeepLabV3Plus(
        aspp, low=low, channels=channels, classes=classes, dropout=spec.dropout, norms=norms
    )
