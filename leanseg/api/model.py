"""`leanseg.load`, and the trained model that it returns for prediction from Python."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from itertools import starmap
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
from leanseg.engine.device import DTYPES
from leanseg.engine.gpu import allow_tf32, require_usable
from leanseg.engine.inference.batches import Piece
from leanseg.engine.inference.objects import cleaned
from leanseg.engine.inference.predictor import Predictor, ensemble
from leanseg.engine.inference.trained import (
    make_predictor,
    open_input,
    read_model,
    require_alike,
    uses_tf32,
    within_memory,
)
from leanseg.engine.inference.units import require_units
from leanseg.engine.records.weights import ModelInfo, is_leanseg_model, read_info, weights_file
from leanseg.errors import UserError, first_line
from leanseg.models.external.copies import copy_of
from leanseg.models.external.whole import WholeNetwork
from leanseg.models.segmenter import Model
from leanseg.models.spec import check_choice

OPTIONS = tuple(field.name for field in fields(ViewsConfig))
Array = NDArray[Any]
Images = list[Any] | tuple[Any, ...]
UNDOING = {6: 8, 8: 6}  # of EXIF's orientations; each of the others undoes itself


class TrainedModel:
    """A trained model that predicts masks for paths, PIL images and arrays.

    `classes` has the names by id. In an ensemble, whose `others` are the models after the first,
    `network`, `mean` and `std` are the first's.
    """

    def __init__(
        self,
        model: Model,
        info: ModelInfo,
        *others: tuple[Model, ModelInfo],
        precision: str = "auto",
    ) -> None:
        self._model, self._info, self._members = model, info, [(model, info), *others]
        self._latest: tuple[ViewsConfig, Predictor] | None = None  # making one costs a pass
        self.classes, self.colours = list(info.classes), list(info.colours)
        self.mean, self.std = info.mean, info.std
        self.bands, self.longer_side = info.bands, info.longer_side  # None unless training set them
        self.image_scale = info.image_scale
        self._precision, self._folds = precision, True

    @property
    def network(self) -> nn.Module:
        """The torch module, which takes (pixels − mean) / std.

        Whoever has it may change or hook it, so from then on predictions run that very module.
        """
        if self._folds:
            self._folds, self._latest = False, None
        return self._model.network if isinstance(self._model, WholeNetwork) else self._model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}  # its prepared weights are quickly made again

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

        return self._each(image, options, min_area=int(min_area))

    @overload
    def probabilities(self, image: Images, **options: Any) -> list[NDArray[np.float32]]: ...
    @overload
    def probabilities(self, image: Any, **options: Any) -> NDArray[np.float32]: ...
    def probabilities(self, image: Any, **options: Any) -> Array | list[Array]:
        """Predicts classes × height × width probabilities, with the options of `predict`."""
        return self._each(image, options, probabilities=True)

    def _each(
        self, given: Any, options: dict[str, Any], probabilities: bool = False, min_area: int = 0
    ) -> Array | list[Array]:
        # Nested lists are the rows of one image.
        is_list = isinstance(given, list | tuple) and not (
            given and isinstance(given[0], list | tuple)
        )
        views = _views(options)
        results: list[Array] = []

        def named(number: int) -> AbstractContextManager[None]:
            return naming(f"item {number} of the list") if is_list else nullcontext()

        def read(number: int, image: Any) -> tuple[tuple[Raster, int], Piece | None]:
            with named(number):
                pixels, tag = self._pixels(image, views)
                return (pixels, tag), predictor.piece(pixels) if batches else None

        batches = is_list and not probabilities
        with inference_settings(), within_memory(views, ""):
            predictor = self._predictor(views)
            items = starmap(read, enumerate(given if is_list else [given]))
            for (pixels, tag), parts in predictor.each(items):
                with named(len(results)):
                    if probabilities:
                        result: Array = predictor.probabilities(pixels)
                    else:
                        mask = next(parts).mask if parts else predictor(pixels)
                        ((_, result),) = cleaned([(EVERYTHING, mask)], mask.shape, min_area)
                # The network saw the picture upright. The result lies on the pixels as given.
                turned = upright(np.moveaxis(result, (-2, -1), (0, 1)), UNDOING.get(tag, tag))
                results.append(np.ascontiguousarray(np.moveaxis(turned, (0, 1), (-2, -1))))
        return results if is_list else results[0]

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
            options = views, self._precision, self._folds
            each = [make_predictor(m.to(device), info, *options) for m, info in self._members]
            self._latest = views, ensemble(each)
        allow_tf32(uses_tf32(self._info, self._precision))
        return self._latest[1]


def load(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    device: str | torch.device = "auto",
    network: nn.Module | None = None,
    precision: str = "auto",
) -> TrainedModel:
    """Loads a trained model from a run's folder or a weights file.

    A list of them, or a sweep's folder, gives an ensemble, whose probabilities are averaged.

    A model that was trained with a network of your own needs that `network` again, with any
    weights. The trained ones go into a copy of it. `precision` is as `train.precision`.
    """
    check_choice("precision", precision, ("auto", *DTYPES))
    require_module(network)
    named = as_paths(os.path.expanduser(path) if isinstance(path, str | os.PathLike) else [*path])
    files = list(map(weights_file, members(named)))
    (model, info), *others = models = [_read(file, network) for file in files]
    require_alike(files, [info for _, info in models])
    return TrainedModel(model.to(_device(device)), info, *others, precision=precision)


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
