"""What `evaluate`, `predict` and `export` share: from `weights=` to a model that is ready."""

from collections.abc import Callable
from pathlib import Path

import torch

from leanseg.assembly.network import custom_network
from leanseg.assembly.published import load_published
from leanseg.assembly.step import pick_device
from leanseg.config.commands import ViewsConfig
from leanseg.config.schema import Config
from leanseg.data.source import Image, Mask
from leanseg.engine.gpu import allow_tf32
from leanseg.engine.inference.normalise import Normalise
from leanseg.engine.inference.predictor import TILE, Predictor
from leanseg.engine.memory.budget import suppress_out_of_memory
from leanseg.engine.records.weights import ModelInfo, load_weights, weights_file
from leanseg.engine.training.step import DTYPES
from leanseg.errors import UserError
from leanseg.files import writing
from leanseg.models.segmenter import Model

Predict = Callable[[Image], Mask]


def weights_path(cfg: Config) -> Path:
    if cfg.weights is None:
        raise UserError("Name the trained model, as in weights=runs/my_run/model.safetensors.")
    return weights_file(cfg.weights)


def made_folder(out: Path) -> Path:
    """Made before the work starts, so that a wrong `out` costs no time."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    return out


def load_model(cfg: Config) -> tuple[Model, ModelInfo]:
    """Nothing is kept for backward here, so stock operators do as well."""
    path = weights_path(cfg)
    return load_published(path) or load_weights(path, norm="standard", network=custom_network(cfg))


def load_predictor(cfg: Config, views: ViewsConfig) -> tuple[Predict, ModelInfo]:
    model, info = load_model(cfg)
    allow_tf32(cfg.train.precision == "tf32")
    predictor = Predictor(
        model.to(pick_device(cfg)),
        Normalise(info.mean, info.std),
        # `auto` is float32 here, as in training's validation, so that the scores agree.
        dtype=DTYPES.get(cfg.train.precision, torch.float32),
        scales=views.scales,
        flip=views.flip,
        longer_side=views.longer_side,
        tile=views.tile,
        overlap=views.overlap,
    )

    def predict(image: Image) -> Mask:
        with suppress_out_of_memory():
            return predictor(image)
        section = "predict" if views is cfg.predict else "evaluate"
        raise UserError(
            f"out of memory. Use smaller tiles, as in {section}.tile={(views.tile or TILE) // 2}, "
            "or fewer scales."
        )

    return predict, info
