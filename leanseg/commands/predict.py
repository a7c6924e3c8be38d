"""`leanseg predict`: writes a mask and an overlay for each image, and measures the masks."""

import os
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from leanseg.config.commands import POLYGON_FORMATS, PixelSize, PredictConfig
from leanseg.config.schema import Config
from leanseg.data.io.images import MAX_PIXELS, naming, reading
from leanseg.data.io.masks import MaskReader
from leanseg.data.io.predicted import signature_of
from leanseg.data.io.predicted_shapes import signed_json, stated_digest
from leanseg.data.official import cityscapes
from leanseg.data.source import EVERYTHING, Raster
from leanseg.engine.inference import measurements
from leanseg.engine.inference.batches import Piece
from leanseg.engine.inference.geotiff import coordinates
from leanseg.engine.inference.inputs import find_images, output_stems
from leanseg.engine.inference.objects import Tally
from leanseg.engine.inference.polygon_files import COCO_FILE, coco
from leanseg.engine.inference.predictions import Files, write_prediction
from leanseg.engine.inference.predictor import Part, Predictor
from leanseg.engine.inference.trained import load_predictor, made_folder, open_input, within_memory
from leanseg.engine.inference.uncertainty import least_certain
from leanseg.engine.inference.units import require_units
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.files import WriteFailed
from leanseg.outputs import Outputs, file_digest, remove_abandoned
from leanseg.wording import counted, printable, some

FIX = "Move it away, name another out=, or replace it with predict.overwrite=true."
Measured = tuple[Tally, PixelSize | None]


def run(cfg: Config) -> None:
    if cfg.input is None:
        raise UserError("Name an image or a folder of them, as in input=photos/.")
    source, out, options = Path(cfg.input), Path(cfg.out or "predictions"), cfg.predict
    images, others = find_images(source, out)
    predictor, info = load_predictor(cfg, options)
    _require_fitting_classes(options, info)
    made_folder(out)
    if others:
        names = some(file.name for file in others)
        print(printable(f"Left out {counted(len(others), 'file')} of other kinds: {names}"))

    top = source if source.is_dir() else source.parent
    stems = output_stems([image.relative_to(top) for image in images])
    inputs = {image.resolve() for image in images}
    jobs = [Files(image, out, stem, options) for image, stem in zip(images, stems, strict=True)]
    remove_abandoned({path.parent for files in jobs for path in files.asked})
    shared = [out / name for name in measurements.COLUMNS][: 1 + options.objects]
    outputs = Outputs(overwrite=shared if options.overwrite else (), fix=FIX)
    outputs.claim(shared)
    polygons = [out / COCO_FILE] * (options.format == "coco")
    of_input = Outputs([str(source.resolve())], polygons if options.overwrite else (), FIX)
    of_input.claim(polygons)
    allowed = []
    for files in tqdm(jobs, "Checking out=", unit="image", delay=1, leave=False, disable=None):
        with _reported():  # every refusal is told before the first image takes its time
            if any(map(os.path.lexists, files.asked)):
                _claim(files, inputs)
            allowed.append(files)

    done: dict[str, float] = {}  # each image's uncertainty
    predictor.uncertainties, loses_place, started = [], False, time.perf_counter()
    with measurements.tables(out, outputs) as (by_class, by_object):
        progress = tqdm(allowed, "Predicting", unit="image", disable=None)
        for (files, own, image), parts in predictor.each(
            _opened(progress, predictor, info, inputs)
        ):
            with _reported():
                parts = parts or predictor.strips(image, options.probabilities)
                tally, size = _write(parts, image, info, files, own)
                name = files.image.relative_to(top).as_posix()
                done[name] = round(predictor.uncertainties.pop(), 4)
                rows = measurements.class_rows(tally, info.classes, size)
                by_class.add(name, (row | {"uncertainty": done[name]} for row in rows))
                by_object.add(name, measurements.object_rows(tally, info.classes, size))
                if options.format == "png":
                    loses_place = loses_place or bool(coordinates(files.image))
                if files.mask.stem != files.image.stem:
                    note = f"{files.image} shares its stem with another: its mask is {files.mask}"
                    tqdm.write(printable(note))
            del image, parts  # before the next is opened
        seconds = time.perf_counter() - started

    if polygons and done:
        paths = {files.image.relative_to(top).as_posix(): files.mask for files in allowed}
        masks = ((name, MaskReader(paths[name]).read(EVERYTHING).values) for name in done)
        of_input.write(polygons[0], signed_json(coco(masks, info.classes)))
    if loses_place:
        print("A PNG has no coordinates. predict.format=geotiff gives each mask its image's.")
    print(printable(f"Wrote {counted(len(done), 'mask')} to {out}"))
    if done:
        print(printable(f"Measurements: {', '.join(map(str, shared))}"))
    _say_how_to_read(options, info, polygons)
    for line in least_certain(done, info.uncertainty):
        print(printable(line))
    if done:
        print(f"Took {seconds:.1f} s, at {len(done) / seconds:.4g} images a second.")
    if failed := len(images) - len(done):
        raise UserError(f"{failed} of {counted(len(images), 'image')} got no mask: see above.")


def _say_how_to_read(options: PredictConfig, info: ModelInfo, polygons: list[Path]) -> None:
    if options.format in POLYGON_FORMATS:
        where = polygons[0] if polygons else "A file of polygons"
        print(printable(f"{where} counts as labels once you have saved it in your own tool."))
    elif options.ids == "classes":
        ids = ", ".join(f"{i}={name}" for i, name in enumerate(info.classes))
        print(textwrap.fill(printable(f"Ids: {ids}"), 100, subsequent_indent="     "))


@contextmanager
def _reported() -> Iterator[None]:
    """Prints one image's error, so that the other images are still predicted."""
    try:
        yield
    except WriteFailed:  # a full disk does stop the rest
        raise
    except UserError as error:
        tqdm.write(printable(f"error: {error}"), file=sys.stderr)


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


def _claim(files: Files, inputs: set[Path]) -> Outputs:
    """Refuses an image whose results would replace a user's file, such as a corrected mask."""
    for path in files.asked:
        if path.resolve() in inputs:
            raise UserError(f"{path}: is an input, and would be replaced. Name another out=.")
    with reading(files.image):
        digest = file_digest(files.image)  # an image is known by its content, since it may move
    outputs = Outputs([digest], files.asked if files.options.overwrite else (), FIX)
    outputs.require(files.asked)
    return outputs


def _opened(
    jobs: Iterable[Files], predictor: Predictor, info: ModelInfo, inputs: set[Path]
) -> Iterator[tuple[tuple[Files, Outputs, Raster], Piece | None]]:
    """Opens each image that can be predicted, and reads it if it goes in one piece."""
    for files in jobs:
        options = files.options
        with _reported():
            outputs = _claim(files, inputs)
            with _working_on(files):
                image = open_input(files.image, info)
                if options.format != "geotiff" and image.shape[0] * image.shape[1] > MAX_PIXELS:
                    raise UserError(
                        f"is over the limit of {MAX_PIXELS // 10**6} megapixels for a PNG mask or "
                        "polygons. Pass predict.format=geotiff."
                    )
                if options.check_units:
                    require_units(image, info, "predict.")
                piece = None if options.probabilities else predictor.piece(image)
            yield (files, outputs, image), piece
            del image


def _write(
    parts: Iterable[Part], image: Raster, info: ModelInfo, files: Files, outputs: Outputs
) -> Measured:
    earlier = _signature(files.mask)
    try:
        with _working_on(files):
            size = files.options.size() or measurements.map_pixel_size(files.image, image.shape)
            return write_prediction(parts, image, info, files, outputs), size
    finally:
        if earlier != _signature(files.mask):  # these would show the earlier mask
            outputs.remove({files.overlay, files.probabilities}.difference(files.asked))


@contextmanager
def _working_on(files: Files) -> Iterator[None]:
    """Names the image in an error, and turns a lack of memory into advice."""
    try:
        with naming(files.image), within_memory(files.options, "predict."):
            yield
    except MemoryError:
        message = f"{files.image}: does not fit in memory. Save it as a tiled TIFF."
        raise UserError(message) from None


def _signature(mask: Path) -> object:
    return stated_digest(mask) or signature_of(mask)
