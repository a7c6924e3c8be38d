"""`leanseg predict`: a mask and an overlay for each image."""

import sys
import textwrap
from pathlib import Path

from tqdm import tqdm

from leanseg.assembly.predictor import Predict, load_predictor, made_folder, read_input
from leanseg.config.commands import PredictConfig
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted, some
from leanseg.data.io.text import printable
from leanseg.data.official import cityscapes
from leanseg.data.source import Image, Mask
from leanseg.engine.inference.predictions import (
    find_images,
    is_prediction,
    output_stems,
    write_mask,
    write_overlay,
)
from leanseg.engine.inference.units import other_units
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError


def run(cfg: Config) -> None:
    if cfg.input is None:
        raise UserError("Name an image or a folder of them, as in input=photos/.")
    source, out = Path(cfg.input), Path(cfg.out or "predictions")
    images, others = find_images(source, out)
    predictor, info = load_predictor(cfg, cfg.predict)
    if cfg.predict.ids == "cityscapes" and info.classes != cityscapes.CLASSES:
        raise UserError(
            "predict.ids=cityscapes needs a model with the 19 classes of data=cityscapes. "
            "Leave it out for this one."
        )
    made_folder(out)
    if others:
        names = some(file.name for file in others)
        print(printable(f"Left out {counted(len(others), 'file')} of other kinds: {names}"))

    top = source if source.is_dir() else source.parent
    stems = output_stems([image.relative_to(top) for image in images])
    inputs = {image.resolve() for image in images}
    failed = 0
    pairs = zip(images, stems, strict=True)
    for path, stem in tqdm(pairs, "Predicting", len(images), unit="image", disable=None):
        files = [out / f"{stem}.png"] + [out / "overlays" / f"{stem}.jpg"] * cfg.predict.overlays
        try:
            _protect(files, inputs, cfg.predict.overwrite)
            image, mask = _predict(predictor, path, info)
        except UserError as error:
            failed += 1
            tqdm.write(printable(f"error: {error}"), file=sys.stderr)
            continue
        if doubt := other_units(image, info):
            tqdm.write(printable(f"warning: {path}: {doubt}"), file=sys.stderr)
        _write(files, image, mask, info, cfg.predict)  # a full disk does stop the rest
        del image, mask  # before the next one is read
        if files[0].stem != path.stem:
            tqdm.write(printable(f"{path} shares its stem with another: its mask is {files[0]}"))

    print(printable(f"Wrote {counted(len(images) - failed, 'mask')} to {out}"))
    if cfg.predict.ids == "classes":
        ids = ", ".join(f"{i}={name}" for i, name in enumerate(info.classes))
        print(textwrap.fill(printable(f"Ids: {ids}"), 100, subsequent_indent="     "))
    if failed:
        raise UserError(f"{failed} of {counted(len(images), 'image')} got no mask: see above.")


def _protect(files: list[Path], inputs: set[Path], overwrite: bool) -> None:
    """`out` may well be a folder of labels that somebody drew."""
    for file in files:
        if file.resolve() in inputs:
            raise UserError(f"{file}: is an input, and would be replaced. Name another out=.")
        if file.exists() and not overwrite and not is_prediction(file):
            raise UserError(
                f"{file}: exists, and is not an earlier prediction. "
                "Name another out=, or replace it with predict.overwrite=true."
            )


def _predict(predictor: Predict, path: Path, info: ModelInfo) -> tuple[Image, Mask]:
    try:
        image = read_input(path, info)
    except MemoryError:
        raise UserError(f"{path}: does not fit in memory. Cut it into parts.") from None
    try:
        return image, predictor(image)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _write(
    files: list[Path], image: Image, mask: Mask, info: ModelInfo, options: PredictConfig
) -> None:
    if options.ids == "cityscapes":
        write_mask(files[0], cityscapes.to_label_ids(mask), None)
    else:
        write_mask(files[0], mask, info.colours)
    if options.overlays:
        write_overlay(files[1], image, mask, info.colours)
