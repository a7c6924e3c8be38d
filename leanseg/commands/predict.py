"""`leanseg predict`: a mask and an overlay for each image."""

import sys
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from leanseg.assembly.predictor import (
    load_model,
    made_folder,
    make_predictor,
    open_input,
    within_memory,
)
from leanseg.assembly.step import pick_device
from leanseg.config.commands import PredictConfig
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted, some
from leanseg.data.io.images import MAX_PIXELS
from leanseg.data.io.rasters import Raster
from leanseg.data.io.text import printable
from leanseg.data.official import cityscapes
from leanseg.engine.inference import geotiff
from leanseg.engine.inference.predictions import (
    Thinned,
    Write,
    array_file,
    find_images,
    is_prediction,
    output_stems,
    overlay_step,
    png_file,
    thinned,
    write_overlay,
)
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.inference.units import other_units, units_sample
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.files import WriteFailed


class Files(NamedTuple):
    mask: Path
    overlay: Path | None
    probabilities: Path | None


def run(cfg: Config) -> None:
    if cfg.input is None:
        raise UserError("Name an image or a folder of them, as in input=photos/.")
    source, out = Path(cfg.input), Path(cfg.out or "predictions")
    images, others = find_images(source, out)
    options = cfg.predict
    if options.format == "geotiff":
        geotiff.require_rasterio()
    model, info = load_model(cfg)
    _require_fitting_classes(options, info)
    predictor = make_predictor(model.to(pick_device(cfg)), info, options, cfg.train.precision)
    made_folder(out)
    if others:
        names = some(file.name for file in others)
        print(printable(f"Left out {counted(len(others), 'file')} of other kinds: {names}"))

    top = source if source.is_dir() else source.parent
    stems = output_stems([image.relative_to(top) for image in images])
    inputs = {image.resolve() for image in images}
    failed, loses_place = 0, False
    pairs = zip(images, stems, strict=True)
    for path, stem in tqdm(pairs, "Predicting", len(images), unit="image", disable=None):
        files = _files(out, stem, options)
        try:
            _protect(list(filter(None, files)), inputs, options.overwrite)
            _predict(predictor, path, files, info, options)
        except WriteFailed:  # a full disk does stop the rest
            raise
        except UserError as error:
            failed += 1
            tqdm.write(printable(f"error: {error}"), file=sys.stderr)
            continue
        loses_place = loses_place or (options.format == "png" and geotiff.is_georeferenced(path))
        if files.mask.stem != path.stem:
            tqdm.write(printable(f"{path} shares its stem with another: its mask is {files.mask}"))

    if loses_place:
        print("A PNG has no coordinates. predict.format=geotiff gives each mask its image's.")
    print(printable(f"Wrote {counted(len(images) - failed, 'mask')} to {out}"))
    if cfg.predict.ids == "classes":
        ids = ", ".join(f"{i}={name}" for i, name in enumerate(info.classes))
        print(textwrap.fill(printable(f"Ids: {ids}"), 100, subsequent_indent="     "))
    if failed:
        raise UserError(f"{failed} of {counted(len(images), 'image')} got no mask: see above.")


def _require_fitting_classes(options: PredictConfig, info: ModelInfo) -> None:
    if options.ids == "cityscapes" and info.classes != cityscapes.CLASSES:
        raise UserError(
            "predict.ids=cityscapes needs a model with the 19 classes of data=cityscapes. "
            "Leave it out for this one."
        )
    if options.threshold is not None and len(info.classes) != 2:
        raise UserError(
            f"predict.threshold is for two classes, and this model has {len(info.classes)}. "
            "Leave it out, or apply your own rule to predict.probabilities=true."
        )


def _files(out: Path, stem: str, options: PredictConfig) -> Files:
    mask, array = (".tif", ".tif") if options.format == "geotiff" else (".png", ".npy")
    return Files(
        out / f"{stem}{mask}",
        out / "overlays" / f"{stem}.jpg" if options.overlays else None,
        out / "probabilities" / f"{stem}{array}" if options.probabilities else None,
    )


def _protect(files: list[Path], inputs: set[Path], overwrite: bool) -> None:
    """`out` may well be a folder of labels that somebody drew."""
    for file in files:
        if file.resolve() in inputs:
            raise UserError(f"{file}: is an input, and would be replaced. Name another out=.")
        if file.exists() and not overwrite and not is_prediction(file):
            raise UserError(
                f"{file}: exists, and is not an earlier prediction, or was edited since. "
                "Name another out=, or replace it with predict.overwrite=true."
            )


def _predict(
    predictor: Predictor, path: Path, files: Files, info: ModelInfo, options: PredictConfig
) -> None:
    def work(image: Raster) -> None:
        if options.format == "png" and image.shape[0] * image.shape[1] > MAX_PIXELS:
            raise UserError(
                f"is over the limit of {MAX_PIXELS // 10**6} megapixels for a PNG mask. "
                "Pass predict.format=geotiff."
            )
        # The sample is read first, so that a doubt or a damaged file shows before the long part.
        if doubt := other_units(units_sample(image), info):
            tqdm.write(printable(f"warning: {path}: {doubt}"), file=sys.stderr)
        step = overlay_step(image.shape)
        small = Thinned(image.shape, step)
        with ExitStack() as stack:
            to_mask, to_probabilities = _writers(stack, path, image.shape, files, info, options)
            bar = tqdm(total=max(image.shape[:2]), unit="px", delay=5, leave=False, disable=None)
            stack.enter_context(bar)
            for window, mask, shares in predictor.parts(image, options.probabilities):
                ids = cityscapes.to_label_ids(mask) if options.ids == "cityscapes" else mask
                to_mask(window, ids)
                if to_probabilities and shares is not None:
                    to_probabilities(window, shares)
                if files.overlay:
                    small.write(window, mask)
                bar.update(min(mask.shape))
        if files.overlay:
            write_overlay(files.overlay, thinned(image, step, bands=3), small.values, info.colours)

    try:
        with open_input(path, info) as image:
            within_memory(work, options, "predict.")(image)
    except MemoryError:
        raise UserError(f"{path}: does not fit in memory. Save it as a tiled TIFF.") from None
    except UserError as error:
        if isinstance(error, WriteFailed) or str(error).startswith(str(path)):
            raise
        raise UserError(f"{path}: {error}") from None


def _writers(
    stack: ExitStack,
    path: Path,
    size: Sequence[int],
    files: Files,
    info: ModelInfo,
    options: PredictConfig,
) -> tuple[Write, Write | None]:
    """For the mask and the probabilities. Each file gets its name when the stack closes."""
    classes, colours = (info.classes, info.colours) if options.ids == "classes" else ((), ())
    if options.format == "geotiff":
        place = geotiff.place_of(path)
        mask = geotiff.mask_file(files.mask, size, place, classes, colours)
        shares = partial(geotiff.probabilities_file, size=size, place=place, classes=info.classes)
    else:
        mask = png_file(files.mask, size, colours or None)
        shares = partial(array_file, classes=len(info.classes), size=size)
    to_mask = stack.enter_context(mask)
    if files.probabilities is None:
        return to_mask, None
    return to_mask, stack.enter_context(shares(files.probabilities))
