"""Builds the albumentations pipeline of `data.augment`, and keeps it from inventing labels."""

import difflib
import inspect
import os
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from leanseg.data.source import IGNORE, Image, Mask
from leanseg.errors import UserError

TransformSpec = Mapping[str, Any]  # {"name": a transform's class, and its arguments}

# These call cv2.resize, whose plain INTER_NEAREST shifts a mask against its image.
RESIZING = (
    "LongestMaxSize",
    "RandomResizedCrop",
    "RandomScale",
    "RandomSizedCrop",
    "Resize",
    "SmallestMaxSize",
)


class Augmentation:
    """Changes a crop and its mask, and keeps their size, bands and units."""

    def __init__(
        self, steps: Sequence[TransformSpec], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self.pipeline: Any = None
        if steps:
            self.pipeline = _library().Compose([_transform(step) for step in steps], strict=True)
        self.low = (np.array(mean) - 3 * np.array(std)).astype(np.float32)
        self.high = (np.array(mean) + 3 * np.array(std)).astype(np.float32)

    def __call__(self, image: Image, mask: Mask, rng: np.random.Generator) -> tuple[Image, Mask]:
        if self.pipeline is None:
            return image, mask
        if image.dtype == np.uint8:
            return self._apply(image, mask, rng)
        # albumentations clips floats to 0..1, so go there and back by a range that holds them all.
        low = np.minimum(self.low, image.min(axis=(0, 1)))
        span = np.maximum(self.high, image.max(axis=(0, 1))) - low
        span[span == 0] = 1
        image, mask = self._apply((image - low) / span, mask, rng)
        return image * span + low, mask

    def dry_run(self, crop: tuple[int, int]) -> None:
        """Tries the pipeline on noise, so that a mistake shows before training starts."""
        rng = np.random.default_rng(0)
        image = rng.integers(0, 256, (*crop, len(self.low)), np.uint8)
        for _ in range(8):
            self(image.copy(), np.zeros(crop, np.uint8), rng)

    def _apply(self, image: Image, mask: Mask, rng: np.random.Generator) -> tuple[Image, Mask]:
        # One shared stream: seeding the pipeline instead gives every transform the same coin flips.
        self.pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        try:
            result = self.pipeline(image=image, mask=mask)
        except Exception as error:
            raise UserError(
                f"data.augment failed on a {_describe(image)} crop: {_one_line(error)} "
                "Change or remove that transform."
            ) from error
        changed = np.atleast_3d(result["image"])
        if changed.shape != image.shape or changed.dtype != image.dtype:
            raise UserError(
                f"data.augment turned a {_describe(image)} crop into {_describe(changed)}. "
                "Remove the transform that does so: data.scale and data.crop set the size, "
                "and the trainer normalises."
            )
        return np.ascontiguousarray(changed), np.ascontiguousarray(result["mask"])


def _library() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network for a version
    import albumentations

    return albumentations


def _transform(step: TransformSpec) -> Any:
    if not isinstance(step, Mapping) or "name" not in step:
        raise UserError(
            f"data.augment has the entry {step!r}. Write each as {{name: HorizontalFlip, p: 0.5}}."
        )
    library = _library()
    arguments = dict(step)
    name = str(arguments.pop("name"))
    classes = {key: value for key, value in vars(library).items() if isinstance(value, type)}
    bases = library.BasicTransform, library.BaseCompose
    known: dict[str, Any] = {key: one for key, one in classes.items() if issubclass(one, bases)}
    if name not in known:
        raise UserError(f"data.augment: albumentations has no {name}. {_nearest(name, [*known])}")
    if name in ("Normalize", "ToFloat", "FromFloat") or name.startswith("ToTensor"):
        raise UserError(f"data.augment: remove {name}. The trainer converts and normalises.")

    accepted = dict(inspect.signature(known[name].__init__).parameters)
    del accepted["self"]
    for key in arguments.keys() - accepted.keys():
        raise UserError(f"data.augment: {name} has no argument {key}. {_nearest(key, [*accepted])}")
    if "transforms" in arguments:
        arguments["transforms"] = [_transform(inner) for inner in arguments["transforms"]]
    for key in arguments.keys() & {"first", "second"}:  # OneOrOther's
        arguments[key] = _transform(arguments[key])
    if "fill_mask" in accepted and accepted["fill_mask"].default is not None:
        arguments.setdefault("fill_mask", IGNORE)  # the library's 0 would label borders as class 0
    if name in RESIZING:
        arguments.setdefault("mask_interpolation", cv2.INTER_NEAREST_EXACT)
    if arguments.get("mask_interpolation", 0) not in (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
        raise UserError(
            f"data.augment: {name}'s mask_interpolation would blend class ids. Remove it."
        )
    if "InitSchema" in vars(known[name]):
        arguments["strict"] = True  # or some bad values give a warning and the defaults
    try:
        transform = known[name](**arguments)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UserError(f"data.augment: {name} refused its arguments: {_one_line(error)}") from None
    _protect_labels(name, transform)
    return transform


def _protect_labels(name: str, transform: Any) -> None:
    """Corrects the transforms that write false labels, and have no argument to prevent it."""
    if name in ("FrequencyMasking", "TimeMasking"):
        transform.fill_mask = IGNORE
    elif name == "GridElasticDeform":  # it draws its warped tiles on zeros
        transform._key2func["mask"] = partial(_with_gaps_ignored, transform.apply_to_mask)
    elif name == "Morphological":  # it would spread the lowest or highest id over its neighbours
        transform._key2func["mask"] = _unchanged


def _with_gaps_ignored(warp: Callable[..., Mask], mask: Mask, **settings: Any) -> Mask:
    return np.uint8(IGNORE) - warp(np.uint8(IGNORE) - mask, **settings)


def _unchanged(mask: Mask, **_: Any) -> Mask:
    return mask


def _nearest(word: str, choices: list[str]) -> str:
    return f"The nearest is {difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]}."


def _describe(image: Image) -> str:
    return f"{'×'.join(map(str, image.shape))} {image.dtype}"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split(" [type=")[0].split()).rstrip(".") + "."
