"""Loads the weights that a new run starts from, and the normalisation that suits them."""

from collections.abc import Callable
from pathlib import Path

from leanseg.choices import CUSTOM
from leanseg.config.data import CustomDataConfig
from leanseg.config.schema import Config
from leanseg.data.io.text import printable
from leanseg.data.source import DataSet
from leanseg.engine.records.published import trained_as
from leanseg.engine.records.weights import FILE_NAME, is_leanseg_model, read_info
from leanseg.models.external.timm_models import normalisation
from leanseg.models.pretrained import file_of, load_initial, load_pretrained, record_of, source_of
from leanseg.models.segmenter import Model

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation


def load_first_weights(
    cfg: Config,
    model: Model,
    data_set: DataSet,
    twin_of: Path | None = None,
    say: Callable[[str], None] = print,
) -> Normalisation:
    """Loads a run's first weights, and chooses the mean and deviation to train them with."""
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
    if twin_of and is_leanseg_model(twin_of / FILE_NAME):
        run = read_info(twin_of)
        return run.mean, run.std

    expected = normalisation(spec.timm_name) if spec.timm_name else None
    if first:
        expected = (first.mean, first.std) if first.levels is None else expected
    elif record := source and record_of(spec, source):
        expected = record.mean, record.std
        if record.is_non_commercial:
            licence = printable(record.licence)
            say(f"Note:    The licence of these weights, {licence}, is non-commercial.")
    elif source and not cfg.init:
        say("Note:    No config.json of timm's was found to give these weights' normalisation.")
    mean, std = _normalisation(cfg, data_set, expected)
    if (mean, std) != (data_set.mean, data_set.std):
        numbers = [", ".join(f"{value:.4g}" for value in each) for each in (mean, std)]
        say("Note:    To suit the network, the mean is {} and the deviation {}.".format(*numbers))
    return mean, std


def _normalisation(cfg: Config, data_set: DataSet, expected: Normalisation | None) -> Normalisation:
    """Chooses the weights' own numbers for 8-bit colour, unless the user has given others."""
    if expected is None or len(expected[0]) != len(data_set.mean):
        return data_set.mean, data_set.std
    if not isinstance(data := cfg.data, CustomDataConfig):  # all built-in data is 8-bit colour
        return expected
    keeps_mean, keeps_std = data.mean or data_set.levels, data.std or data_set.levels
    return data_set.mean if keeps_mean else expected[0], data_set.std if keeps_std else expected[1]
