"""Builds the model that a run trains, and describes it."""

import os

from leanseg.choices import CUSTOM, SMP, TIMM
from leanseg.config.data import CustomDataConfig, crop_size
from leanseg.config.network import custom_network
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.records.weights import ModelInfo
from leanseg.engine.training.loader_settings import scale_of
from leanseg.engine.training.optimiser import optim_number
from leanseg.models.build import build_model
from leanseg.models.external.margins import margins_in
from leanseg.models.external.timm_backbone import TimmBackbone
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.heads.base import classifiers
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec


def model_spec(cfg: Config, data_set: DataSet) -> ModelSpec:
    head, backbone = names_in_spec(cfg)
    return ModelSpec(
        head=head,
        backbone=backbone,
        classes=len(data_set.classes),
        output_stride=cfg.model.output_stride,
        aux=cfg.model.aux,
        bands=len(data_set.mean),
        activation=cfg.bn.activation,
        activation_param=cfg.bn.activation_param,
        dropout=cfg.model.dropout,
        head_channels=cfg.model.head_channels,
        pooling_size=cfg.model.pooling_size,
    )


def names_in_spec(cfg: Config) -> tuple[str, str]:
    """Returns the names of the head and the backbone, as a weights file stores them."""
    if cfg.model.name == CUSTOM:
        return CUSTOM, CUSTOM
    head = f"{SMP}:{cfg.model.arch}" if cfg.model.name == SMP else cfg.model.name
    if cfg.backbone.source != TIMM:
        return head, cfg.backbone.name
    name, weights = cfg.backbone.name, str(cfg.model.pretrained).removeprefix("timm/")
    if weights.startswith(f"{name.partition('.')[0]}.") and not os.path.exists(weights):
        name = weights  # its tag decides the size that it is built for
    return head, f"{TIMM}:{name}"


def make_model(cfg: Config, spec: ModelSpec) -> Model:
    """Builds the model with random weights, drawn from torch's global generator."""
    model = build_model(
        spec,
        norm=cfg.bn.name,
        frozen_statistics=cfg.bn.frozen,
        frozen_backbone=cfg.backbone.frozen,
        lean=cfg.memory.lean,
        recompute=cfg.memory.level,
        network=custom_network(cfg),
    )
    for layer in classifiers(model):
        layer.weight.data *= optim_number(cfg.optim, "classifier_gain")
    return model


def model_info(cfg: Config, model: Model, data_set: DataSet) -> ModelInfo:
    """Collects what is saved beside the weights, for prediction."""
    data = cfg.data
    bands = data.bands if isinstance(data, CustomDataConfig) else None
    return ModelInfo(
        *(model.spec, data_set.classes, data_set.colours, data_set.mean, data_set.std),
        crop=crop_size(data.crop),
        bands=bands and tuple(bands),
        longer_side=data.longer_side,
        image_scale=None if scale_of(data) == 1 else scale_of(data),
        antialias=data.antialias,
        levels=data_set.levels,
        deep=data_set.deep,
        no_data=data_set.no_data,
    )


def conversion_notes(model: Model) -> str:
    """Says where another library's network does not run as asked. Empty if it does."""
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
