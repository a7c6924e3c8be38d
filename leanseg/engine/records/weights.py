"""Writes and reads model.safetensors: the weights, and all else that prediction needs."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from operator import index
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from leanseg.choices import CUSTOM
from leanseg.data.source import Colour
from leanseg.engine.migrations.stored import completed_info
from leanseg.errors import UserError
from leanseg.files import atomic_file
from leanseg.models.build import build_model
from leanseg.models.external.marks import trained_at
from leanseg.models.segmenter import Model
from leanseg.models.spec import ModelSpec
from leanseg.models.weights.foreign import State

FORMAT_VERSION = 3
FILE_NAME = "model.safetensors"
FIX = f"Give the {FILE_NAME} that `leanseg train` wrote in its run's folder."


@dataclass(frozen=True)
class ModelInfo:
    """The network's design, its classes, and how images have to be prepared for it."""

    spec: ModelSpec
    classes: tuple[str, ...]
    colours: tuple[Colour, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: tuple[int, int]  # height and width in training
    bands: tuple[int, ...] | None = None  # those of an image that the model takes, counted from 1
    longer_side: int | None = None  # what the training images were scaled to
    image_scale: float | None = None  # or what they were scaled by
    antialias: bool = False  # how; see `scaling`
    levels: tuple[float, float] | None = None  # of the training images, unless they are 8-bit RGB
    deep: bool = False  # they have more than 8 bits
    no_data: float | None = None  # the value that marks it in all of them
    uncertainty: float | None = field(default=None, compare=False)  # the mean of val's images
    precision: str | None = field(default=None, compare=False)  # of training


def state_on_cpu(model: nn.Module) -> dict[str, torch.Tensor]:
    """Copies a model's state. safetensors refuses channels_last, and two names for one tensor."""
    layout, state = torch.contiguous_format, model.state_dict()
    made = (key for key in state if not nn.parameter.is_lazy(state[key]))
    return {key: state[key].to("cpu", memory_format=layout, copy=True) for key in made}


def first_difference(given: State, wanted: State) -> str | None:
    """Words the first difference in keys or shapes between two models' states, if there is one."""
    for key, value in given.items():
        if key not in wanted:
            return f"{key} is extra"
        if value.shape != wanted[key].shape:
            return f"{key} has shape {tuple(value.shape)}, not {tuple(wanted[key].shape)}"
    return next((f"{key} is missing" for key in wanted if key not in given), None)


def save_weights(path: Path, model: nn.Module, info: ModelInfo, step: int | None = None) -> None:
    metadata = {key: json.dumps(value) for key, value in asdict(info).items() if value is not None}
    metadata |= {"format": "leanseg", "format_version": str(FORMAT_VERSION)}
    if step is not None:  # here, since a kill can come before any other file has it
        metadata["step"] = str(step)
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(state_on_cpu(model), metadata))


def load_weights(
    path: str | Path, *, norm: str = "inplace", network: nn.Module | None = None
) -> tuple[Model, ModelInfo]:
    """Loads a model, on the CPU and in eval mode, from its file or its run's folder.

    `network` is the module of a custom model, since the file cannot name its class.
    """
    path = weights_file(path)
    info = read_info(path)
    try:
        model = build_model(info.spec, norm=norm, network=network)
        model.load_state_dict(safetensors.torch.load_file(path))
    except (RuntimeError, ValueError, TypeError):
        what, fix = "the model that it describes", FIX
        if info.spec.head == CUSTOM:
            what = type(network).__name__
            fix = "Make it with the class and arguments that it was trained with."
        raise UserError(f"The tensors in {path} do not fit {what}. {fix}") from None
    trained_at(model, info.crop)
    return model.eval(), info


def weights_file(path: str | Path) -> Path:
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def saved_step(path: Path) -> int | None:
    """The training step of a file's weights. Older files do not have it."""
    step = _metadata(path).get("step", "")
    return int(step) if step.isdecimal() else None


def is_leanseg_model(path: Path) -> bool:
    try:
        return bool(_metadata(path))
    except UserError:
        return False


def read_info(path: str | Path) -> ModelInfo:
    """Reads what a model's file says of it, and refuses a file that is damaged or too new."""
    metadata = _metadata(path := weights_file(path))
    try:
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format version {version}. Upgrade leanseg.")
        values = {key: json.loads(metadata.get(key, "null")) for key in _READERS}
        info = ModelInfo(**{k: _READERS[k](v) for k, v in values.items() if v is not None})
        bands = {len(info.mean), len(info.std), info.spec.bands, len(info.bands or info.mean)}
        if len(bands) > 1 or not len(info.classes) == len(info.colours) == info.spec.classes:
            raise ValueError("the counts of bands or classes differ")
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"The metadata in {path} is damaged ({error}). {FIX}") from None
    return info if version >= 3 else completed_info(info)


def _metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. {FIX}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut off, or is no safetensors file ({error}). {FIX}") from None
    if metadata.get("format") != "leanseg":
        raise UserError(f"{path} is not a leanseg model. {FIX}")
    return metadata


def _within(number: Any, least: float = 1, most: float = 2**16) -> Any:
    if not least <= number <= most:
        raise ValueError(f"{number!r} is out of range")
    return number


_READERS: dict[str, Callable[[Any], Any]] = {  # from JSON to each field of ModelInfo
    "spec": lambda values: ModelSpec(**values),
    "classes": lambda names: tuple(map(str, names)),
    "colours": lambda colours: tuple((int(r), int(g), int(b)) for r, g, b in colours),
    "crop": lambda sides: (int(sides[0]), int(sides[1])),
    "precision": str,
    "levels": lambda ends: (float(ends[0]), float(ends[1])),
    "bands": lambda numbers: tuple(_within(index(number)) for number in numbers),
    "longer_side": lambda side: _within(index(side)),
    "image_scale": lambda scale: _within(scale, 0.01, 100),
    **dict.fromkeys(("no_data", "uncertainty"), float),
    **dict.fromkeys(("mean", "std"), lambda numbers: tuple(map(float, numbers))),
    **dict.fromkeys(("antialias", "deep"), bool),
}
