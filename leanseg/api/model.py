"""`leanseg.load`, and the trained model that it returns for prediction from Python."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from leanseg.api.objects import require_module
from leanseg.api.state import as_it_was, inference_settings
from leanseg.choices import CUSTOM
from leanseg.config.commands import ViewsConfig
from leanseg.config.members import as_paths, members
from leanseg.config.values import no_sense
from leanseg.data.io.arrays import raster_of
from leanseg.data.io.images import naming, reading, upright
from leanseg.data.io.pictures import rotation_tag
from leanseg.data.source import EVERYTHING, Mask, Raster
from leanseg.engine.gpu import allow_tf32, require_usable
from leanseg.engine.inference.objects import cleaned
from leanseg.engine.inference.predictor import Predictor, ensemble
from leanseg.engine.inference.trained import (
    make_predictor,
    open_input,
    read_model,
    require_alike,
    within_memory,
)
from leanseg.engine.inference.units import require_units
from leanseg.engine.records.weights import ModelInfo, is_leanseg_model, read_info, weights_file
from leanseg.errors import UserError, first_line
from leanseg.models.external.copies import copy_of
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.segmenter import Model

OPTIONS = tuple(field.name for field in fields(ViewsConfig))
Array = NDArray[Any]
Images = list[Any] | tuple[Any, ...]
UNDOING = {6: 8, 8: 6}  # of EXIF's orientations; each of the others undoes itself


class TrainedModel:
    """A trained model that predicts masks for paths, PIL images and arrays.

    `classes` has the names by id. `network` is the torch module, and takes (pixels − mean) / std.
    In an ensemble, whose `others` are the models after the first, those three are the first's.
    """

    def __init__(self, model: Model, info: ModelInfo, *others: tuple[Model, ModelInfo]) -> None:
        self._model, self._info, self._members = model, info, [(model, info), *others]
        self._latest: tuple[ViewsConfig, Predictor] | None = None  # making one costs a pass
        self.classes, self.colours = list(info.classes), list(info.colours)
        self.mean, self.std = info.mean, info.std
        self.bands, self.longer_side = info.bands, info.longer_side  # None unless training set them
        self.image_scale = info.image_scale
        self.network: nn.Module = model.network if isinstance(model, WholeNetwork) else model

    def __repr__(self) -> str:
        titles = " + ".join(info.spec.title for _, info in self._members)
        return f"<TrainedModel: {titles}, {len(self.classes)} classes>"

    @overload
    def predict(self, image: Images, *, min_area: int = 0, **options: Any) -> list[Mask]: ...
    @overload
    def predict(self, image: Any, *, min_area: int = 0, **options: Any) -> Mask: ...
    def predict(self, image: Any, *, min_area: int = 0, **options: Any) -> Mask | list[Mask]:
        """Predicts the class ids of a path, a PIL image or an array, as height × width uint8.

        A list of them gives a list. The options are those of `leanseg predict`: scales, flip,
        longer_side, tile, overlap, check_units and min_area.
        """
        if not isinstance(min_area, Integral) or min_area < 0:
            raise no_sense("min_area", min_area, "a whole number of pixels, from 0 up")

        def mask(predictor: Predictor, pixels: Raster) -> Mask:
            ((_, ids),) = cleaned([(EVERYTHING, predictor(pixels))], pixels.shape, min_area)
            return ids

        return self._each(mask, image, options)

    @overload
    def probabilities(self, image: Images, **options: Any) -> list[NDArray[np.float32]]: ...
    @overload
    def probabilities(self, image: Any, **options: Any) -> NDArray[np.float32]: ...
    def probabilities(self, image: Any, **options: Any) -> Array | list[Array]:
        """Predicts classes × height × width probabilities, with the options of `predict`."""
        return self._each(Predictor.probabilities, image, options)

    def _each(
        self, method: Callable[..., Any], images: Any, options: dict[str, Any]
    ) -> Array | list[Array]:
        # Nested lists are the rows of one image.
        if not isinstance(images, list | tuple) or (images and isinstance(images[0], list | tuple)):
            return self._apply(method, images, options)
        results = []
        for number, image in enumerate(images):
            with naming(f"item {number} of the list"):
                results.append(self._apply(method, image, options))
        return results

    def _apply(self, method: Callable[..., Any], image: Any, options: dict[str, Any]) -> Array:
        views = _views(options)
        with inference_settings():
            pixels, tag = self._pixels(image, views)
            predictor = self._predictor(views)
            with within_memory(views, ""):
                result = method(predictor, pixels)
        # The network saw the picture upright, and the result lies on the pixels as they were given.
        turned = upright(np.moveaxis(result, (-2, -1), (0, 1)), UNDOING.get(tag, tag))
        return np.ascontiguousarray(np.moveaxis(turned, (0, 1), (-2, -1)))

    def _pixels(self, image: Any, views: ViewsConfig) -> tuple[Raster, int]:
        """Reads the image upright. Also returns the EXIF orientation of a PIL image."""
        bands, name, tag = self._info.spec.bands, "the image", 1
        if isinstance(image, str | os.PathLike):
            name = os.path.expanduser(image)
            if os.path.isdir(name):
                example = f"sorted(Path({name!r}).glob('*.png'))"
                raise UserError(f"{name}: is a folder. Give a list of its images, as in {example}.")
            pixels = open_input(name, self._info)
        else:
            if isinstance(image, PIL.Image.Image):
                with reading(Path(getattr(image, "filename", "") or name)):
                    image.load()
                tag = rotation_tag(image)
            pixels = raster_of(image, name, bands, self.bands, tag, self._info.no_data)
        if views.check_units:
            with naming(name):
                require_units(pixels, self._info, "")
        return pixels, tag

    def _predictor(self, views: ViewsConfig) -> Predictor:
        self._model.eval()  # the user has the network too, and may have trained or moved it
        device = next(self._model.parameters()).device
        if not self._latest or (self._latest[0], self._latest[1].device) != (views, device):
            each = [make_predictor(m.to(device), info, views, "fp32") for m, info in self._members]
            self._latest = views, ensemble(each)
        allow_tf32(False)
        return self._latest[1]


def load(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    device: str | torch.device = "auto",
    network: nn.Module | None = None,
) -> TrainedModel:
    """Loads a trained model from a run's folder or a weights file.

    A list of them, or a sweep's folder, gives an ensemble, whose probabilities are averaged.

    A model that was trained with a network of your own needs that `network` again, with any
    weights. The trained ones go into a copy of it.
    """
    require_module(network)
    named = as_paths(os.path.expanduser(path) if isinstance(path, str | os.PathLike) else [*path])
    files = list(map(weights_file, members(named)))
    (model, info), *others = models = [_read(file, network) for file in files]
    require_alike(files, [info for _, info in models])
    return TrainedModel(model.to(_device(device)), info, *others)


def _read(file: Path, network: nn.Module | None) -> tuple[Model, ModelInfo]:
    is_custom = is_leanseg_model(file) and read_info(file).spec.head == CUSTOM
    if is_custom and network is None:
        raise UserError(
            f"{file} is a network of your own, and no file may name code to run. Make it as for "
            "training, and give it: leanseg.load(path, network=...)."
        )
    with as_it_was():
        own = copy_of(network) if is_custom and network is not None else None
        model, info = read_model(file, own)
        if network is not None and not is_custom:
            raise UserError(f"{file} is leanseg's own {info.spec.title}. Leave out network=.")
        return model, info


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index or "0") not in map(str, range(gpus)):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{number}" for number in range(gpus))])
        raise UserError(f"device={name!r} is not one that PyTorch sees here. Choices: {choices}.")
    require_usable(torch.device(name))
    return torch.device(name)


def _views(options: dict[str, Any]) -> ViewsConfig:
    if unknown := [name for name in options if name not in OPTIONS]:
        raise UserError(f"There is no option {unknown[0]}. Options: {', '.join(OPTIONS)}.")
    plain = {name: np.asarray(value).tolist() for name, value in options.items()}  # NumPy's too
    if isinstance(plain.get("scales"), Real):
        plain["scales"] = [plain["scales"]]
    try:
        views = OmegaConf.to_object(OmegaConf.merge(ViewsConfig, plain)) if plain else ViewsConfig()
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    return cast(ViewsConfig, views)
