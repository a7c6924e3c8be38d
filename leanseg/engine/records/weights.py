"""model.safetensors: the weights, and in the metadata all else that prediction needs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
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

FORMAT_VERSION = 3
FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class ModelInfo:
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


def save_weights(path: Path, model: nn.Module, info: ModelInfo, step: int | None = None) -> None:
    # safetensors refuses channels_last tensors, and two names for one tensor.
    layout = torch.contiguous_format
    tensors = {
        k: v.to("cpu", memory_format=layout, copy=True) for k, v in model.state_dict().items()
    }
    metadata = {key: json.dumps(value) for key, value in asdict(info).items() if value is not None}
    metadata |= {"format": "leanseg", "format_version": str(FORMAT_VERSION)}
    if step is not None:  # here, since a kill can come before any other file has it
        metadata["step"] = str(step)
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def load_weights(
    path: str | Path, *, norm: str = "inplace", network: nn.Module | None = None
) -> tuple[Model, ModelInfo]:
    """The model, on the CPU and in eval mode. `path` is the file or its run's folder.

    `network` is the module of a custom model, since the file cannot name its class.
    """
    path = weights_file(path)
    info = read_info(path)
    try:
        model = build_model(info.spec, norm=norm, network=network)
        model.load_state_dict(safetensors.torch.load_file(path))
    except (RuntimeError, ValueError, TypeError):
        if info.spec.head == CUSTOM:
            raise UserError(
                f"The tensors in {path} do not fit {type(network).__name__}. Name the network with "
                "the class and the arguments that it was trained with."
            ) from None
        raise UserError(
            f"The tensors in {path} do not fit the model that it describes. Use the "
            f"{FILE_NAME} that `leanseg train` wrote, unchanged."
        ) from None
    trained_at(model, info.crop)
    return model.eval(), info


def saved_step(path: Path) -> int | None:
    """The training step of a whole file's weights. Older files do not have it."""
    with safetensors.safe_open(path, "pt") as file:
        step = (file.metadata() or {}).get("step", "")
    return int(step) if step.isdecimal() else None


def weights_file(path: str | Path) -> Path:
    path = Path(path)
    return path / FILE_NAME if path.is_dir() else path


def is_leanseg_model(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return bool((file.metadata() or {}).get("format") == "leanseg")
    except (safetensors.SafetensorError, OSError):
        return False


def _positive(number: object) -> int:
    if type(number) is not int or not 1 <= number <= 2**16:
        raise ValueError(f"{number!r} is no band or size")
    return number


def read_info(path: str | Path) -> ModelInfo:
    path = weights_file(path)
    fix = f"Give the {FILE_NAME} that `leanseg train` wrote in its run's folder."
    if not path.is_file():
        raise UserError(f"There is no file {path}. {fix}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut off, or is no safetensors file ({error}). {fix}") from None
    if metadata.get("format") != "leanseg":
        raise UserError(f"{path} is not a leanseg model. {fix}")
    try:
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this leanseg reads up to "
                f"{FORMAT_VERSION}. Upgrade leanseg."
            )
        height, width = json.loads(metadata["crop"])
        optional = "bands", "longer_side", "image_scale", "antialias", "levels", "no_data"
        bands, side, scale, antialias, levels, no_data = (
            json.loads(metadata.get(key, "null")) for key in optional
        )
        if scale is not None and not 0.01 <= scale <= 100:
            raise ValueError(f"{scale!r} is no scale")
        info = ModelInfo(
            spec=ModelSpec(**json.loads(metadata["spec"])),
            classes=tuple(map(str, json.loads(metadata["classes"]))),
            colours=tuple((int(r), int(g), int(b)) for r, g, b in json.loads(metadata["colours"])),
            mean=tuple(map(float, json.loads(metadata["mean"]))),
            std=tuple(map(float, json.loads(metadata["std"]))),
            crop=(int(height), int(width)),
            bands=None if bands is None else tuple(map(_positive, bands)),
            longer_side=None if side is None else _positive(side),
            image_scale=scale,
            antialias=bool(antialias),
            levels=None if levels is None else (float(levels[0]), float(levels[1])),
            deep=metadata.get("deep") == "true",
            no_data=None if no_data is None else float(no_data),
        )
        if not len(info.classes) == len(info.colours) == info.spec.classes:
            raise ValueError("the counts of classes differ")
        taken = info.spec.bands if info.bands is None else len(info.bands)
        if not len(info.mean) == len(info.std) == info.spec.bands == taken:
            raise ValueError("the counts of bands differ")
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"The metadata in {path} is damaged ({error}). {fix}") from None
    return info if version >= 3 else completed_info(info)
