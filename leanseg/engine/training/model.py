"""Builds the model that a run trains, loads its first weights, and describes it."""

import os
from collections.abc import Callable
from pathlib import Path

from leanseg.choices import CUSTOM, SMP, TIMM
from leanseg.config.data import crop_size
from leanseg.config.network import custom_network
from leanseg.config.schema import Config
from leanseg.data.source import DataSet
from leanseg.engine.records.published import trained_as
from leanseg.engine.records.weights import FILE_NAME, ModelInfo, is_leanseg_model, read_info
from leanseg.engine.training.loader_settings import scale_of
from leanseg.engine.training.optimiser import optim_number
from leanseg.models.build import build_model
from leanseg.models.external.margins import margins_in
from leanseg.models.external.timm_backbone import TimmBackbone
from leanseg.models.external.timm_models import normalisation
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.heads.base import classifiers
from leanseg.models.pretrained import file_of, load_initial, load_pretrained, record_of, source_of
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from leanseg.ops.conversion.model import few_norms
from leanseg.wording import printable


def model_spec(cfg: Config, data_set: DataSet) -> ModelSpec:
    """Describes the network by the names and numbers that its weights file will store."""
    model, backbone = cfg.model, cfg.backbone.name
    if model.name == CUSTOM:
        backbone = CUSTOM
    elif cfg.backbone.source == TIMM:
        # The tag in the name of timm's weights decides the size that the network is built for.
        tagged = str(model.pretrained).removeprefix("timm/")
        is_tag = tagged.startswith(f"{backbone.partition('.')[0]}.") and not os.path.exists(tagged)
        backbone = f"{TIMM}:{tagged if is_tag else backbone}"
    keys = "output_stride", "aux", "dropout", "head_channels", "pooling_size"
    return ModelSpec(
        head=f"{SMP}:{model.arch}" if model.name == SMP else model.name,
        backbone=backbone,
        classes=len(data_set.classes),
        bands=len(data_set.mean),
        activation=cfg.bn.activation,
        activation_param=cfg.bn.activation_param,
        **{key: getattr(model, key) for key in keys},
    )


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


def load_first_weights(
    cfg: Config,
    model: Model,
    data_set: DataSet,
    twin_of: Path | None = None,
    say: Callable[[str], None] = print,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Loads a new run's first weights, and returns the mean and deviation to train them with."""
    spec, source, first = model.spec, "", None
    if cfg.init:
        source, first = cfg.init, trained_as(Path(cfg.init))
        # torchvision's models have VOC's classes.
        same = first.classes == data_set.classes if first else cfg.data.name == "voc"
        say(f"Start:   {load_initial(model, source, same_classes=same)}")
    elif cfg.model.pretrained:
        say(f"Start:   {load_pretrained(model, cfg.model.pretrained)}")
        if spec.head != CUSTOM:
            source = source_of(spec, cfg.model.pretrained)
            first = trained_as(file_of(source))
    else:
        say("Start:   random weights, since model.pretrained=false")
    if notes := _conversion_notes(model):
        say(f"Note:    {spec.timm_name or 'Your network'}: {notes}.")
    if counts := few_norms(model if isinstance(model, WholeNetwork) else model.backbone):
        part = "network" if isinstance(model, WholeNetwork) else "backbone"
        say(f"Note:    The {part} has {counts}, so bn= does little. memory.recompute saves more.")
    if twin_of and is_leanseg_model(twin_of / FILE_NAME):
        run = read_info(twin_of)
        return run.mean, run.std

    expected = normalisation(spec.timm_name) if spec.timm_name else None
    if first:
        expected = (first.mean, first.std) if first.levels is None else expected
    elif record := source and record_of(spec, source):
        expected, licence = (record.mean, record.std), printable(record.licence)
        if record.is_non_commercial:
            say(f"Note:    The licence of these weights, {licence}, is non-commercial.")
    elif source and not cfg.init:
        say("Note:    No config.json of timm's was found to give these weights' normalisation.")
    # The weights' own numbers suit 8-bit colour alone, and the user's numbers win over them.
    mean, std = own = data_set.mean, data_set.std
    if expected and len(expected[0]) == len(mean) and not data_set.levels:
        mean = mean if getattr(cfg.data, "mean", None) else expected[0]
        std = std if getattr(cfg.data, "std", None) else expected[1]
    if (mean, std) != own:
        numbers = [", ".join(f"{value:.4g}" for value in each) for each in (mean, std)]
        say("Note:    To suit the network, the mean is {} and the deviation {}.".format(*numbers))
    return mean, std


def model_info(cfg: Config, model: Model, data_set: DataSet) -> ModelInfo:
    """Collects what is saved beside the weights, for prediction."""
    data, bands = cfg.data, getattr(cfg.data, "bands", None)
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
        precision=cfg.train.precision,
    )


def _conversion_notes(model: Model) -> str:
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
    return "; ".join(filter(None, notes))
