"""Loads the model that `weights=` names, for `evaluate`, `predict` and `export`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

import torch
from torch import nn

from leanseg.config.commands import PredictConfig, ViewsConfig
from leanseg.config.members import members
from leanseg.config.network import custom_network
from leanseg.config.schema import Config
from leanseg.data.io.rasters import open_raster
from leanseg.data.source import Raster
from leanseg.engine.device import DTYPES, inference_dtype, pick_device, quickest_precision
from leanseg.engine.gpu import allow_tf32
from leanseg.engine.inference.predictor import TILE, Predictor, ensemble
from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.normalise import Normalise
from leanseg.engine.records.published import load_published
from leanseg.engine.records.weights import ModelInfo, load_weights, weights_file
from leanseg.errors import UserError
from leanseg.files import writing
from leanseg.models.segmenter import Model
from leanseg.wording import printable, some


def weights_path(cfg: Config) -> Path:
    """Finds the model's file. An ensemble's first model speaks for all."""
    return weights_paths(cfg)[0]


def weights_paths(cfg: Config) -> list[Path]:
    if cfg.weights is None:
        raise UserError("Name the trained model, as in weights=runs/my_run/model.safetensors.")
    return list(map(weights_file, members(cfg.weights)))


def open_input(path: Path | str, info: ModelInfo) -> Raster:
    """Opens an image with the bands and the no-data value that the model was trained on."""
    return open_raster(path, info.spec.bands, info.bands, info.no_data)


def made_folder(out: Path) -> Path:
    """Makes the output folder. Call it first, so that a wrong `out` costs no time."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    return out


def load_model(cfg: Config) -> tuple[Model, ModelInfo]:
    first, *others = weights_paths(cfg)
    if others:
        raise UserError(f"An ensemble cannot be exported. Name one model, as in weights={first}.")
    return read_model(first, custom_network(cfg))


def read_model(path: Path, network: nn.Module | None) -> tuple[Model, ModelInfo]:
    """Reads a model with standard norms, which do as well where nothing is kept for backward."""
    return load_published(path) or load_weights(path, norm="standard", network=network)


def load_predictor(cfg: Config, views: ViewsConfig) -> tuple[Predictor, ModelInfo]:
    paths, device = weights_paths(cfg), pick_device(cfg)
    models = [read_model(path, custom_network(cfg)) for path in paths]
    require_alike(paths, [info for _, info in models])
    if paths[1:]:
        print(printable(f"An ensemble of {len(paths)} models: {some(paths)}"))
    each = [make_predictor(m.to(device), info, views, cfg.train.precision) for m, info in models]
    return ensemble(each), models[0][1]


def require_alike(paths: Sequence[Path], infos: Sequence[ModelInfo]) -> None:
    """Refuses an ensemble whose models read other pixels, or give other classes."""
    for key in ("classes", "bands", "spec.bands", "deep", "no_data", "longer_side"):
        values = [str(attrgetter(key)(info)) for info in infos]  # as text, since NaN is a value
        if others := [at for at, value in enumerate(values) if value != values[0]]:
            both = " and ".join(f"{paths[at]} has {key} {values[at]}" for at in (0, others[0]))
            raise UserError(printable(f"An ensemble's models must agree, but {both}. Drop one."))


def make_predictor(
    model: Model, info: ModelInfo, views: ViewsConfig, precision: str, fold: bool = True
) -> Predictor:
    allow_tf32(uses_tf32(info, precision))
    if precision != "auto":
        dtype = DTYPES[precision]
    elif info.precision in (None, "bf16"):
        dtype = inference_dtype(DTYPES[quickest_precision(next(model.parameters()).device)])
    else:  # it was validated in float32, and may not bear rounding
        dtype = torch.float32
    return Predictor(
        model,
        Normalise(info.mean, info.std),
        dtype=dtype,
        fold=fold,
        scales=views.scales,
        flip=views.flip,
        longer_side=info.longer_side if views.longer_side is None else views.longer_side,
        image_scale=info.image_scale if views.longer_side is None else None,
        antialias=info.antialias,
        tile=views.tile,
        overlap=views.overlap,
        threshold=views.threshold if isinstance(views, PredictConfig) else None,
    )


def uses_tf32(info: ModelInfo, precision: str) -> bool:
    return (info.precision if precision == "auto" else precision) == "tf32"


@contextmanager
def within_memory(views: ViewsConfig, prefix: str) -> Iterator[None]:
    """Turns a lack of memory into advice. `prefix` stands before the names of `views`."""
    with suppress_out_of_memory():
        yield
        return
    raise UserError(
        f"out of memory. Use smaller tiles, as in {prefix}tile={(views.tile or TILE) // 2}, "
        "or fewer scales."
    )
