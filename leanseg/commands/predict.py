"""`leanseg predict`: a mask and an overlay for each image."""

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from leanseg.config.commands import PredictConfig
from leanseg.config.schema import Config
from leanseg.data.check.problems import counted, some
from leanseg.data.io.images import MAX_PIXELS, naming, reading
from leanseg.data.io.predicted import holds, is_corrected, signature_of
from leanseg.data.io.text import printable
from leanseg.data.io.windows import Thinned, thinned
from leanseg.data.official import cityscapes
from leanseg.data.source import Mask, Raster, Window
from leanseg.engine.inference import geotiff
from leanseg.engine.inference.predictions import (
    Write,
    array_file,
    find_images,
    output_stems,
    overlay_step,
    png_file,
    write_overlay,
)
from leanseg.engine.inference.predictor import Predictor
from leanseg.engine.inference.trained import load_predictor, made_folder, open_input, within_memory
from leanseg.engine.inference.units import require_units
from leanseg.engine.records.weights import ModelInfo
from leanseg.errors import UserError
from leanseg.files import WriteFailed
from leanseg.outputs import Outputs, file_digest, remove_abandoned, set_aside

FIX = "Move it away, name another out=, or replace it with predict.overwrite=true."


class Files(NamedTuple):
    """Where one image's results go."""

    folder: Path
    mask: Path
    overlay: Path | None
    probabilities: Path | None
    unasked: Sequence[Path]  # where an earlier command may have put those that are None

    @property
    def asked(self) -> list[Path]:
        return [path for path in (self.mask, self.overlay, self.probabilities) if path]


def run(cfg: Config) -> None:
    if cfg.input is None:
        raise UserError("Name an image or a folder of them, as in input=photos/.")
    source, out = Path(cfg.input), Path(cfg.out or "predictions")
    images, others = find_images(source, out)
    options = cfg.predict
    predictor, info = load_predictor(cfg, options)
    _require_fitting_classes(options, info)
    made_folder(out)
    if others:
        names = some(file.name for file in others)
        print(printable(f"Left out {counted(len(others), 'file')} of other kinds: {names}"))

    top = source if source.is_dir() else source.parent
    stems = output_stems([image.relative_to(top) for image in images])
    inputs = {image.resolve() for image in images}
    jobs = {path: _files(out, stem, options) for path, stem in zip(images, stems, strict=True)}
    remove_abandoned({file.parent for files in jobs.values() for file in files.asked})
    allowed = []
    for path in tqdm(images, "Checking out=", unit="image", delay=1, leave=False, disable=None):
        with _reported():  # every refusal is told before the first image takes its time
            if any(map(os.path.lexists, jobs[path].asked)):
                _claimed(path, jobs[path], inputs, options)
            allowed.append(path)

    done, loses_place = 0, False
    for path in tqdm(allowed, "Predicting", unit="image", disable=None):
        files = jobs[path]
        with _reported():
            outputs = _claimed(path, files, inputs, options)
            _predict(predictor, path, files, outputs, info, options)
            done += 1
            if options.format == "png":
                loses_place = loses_place or bool(geotiff.coordinates(path))
            if files.mask.stem != path.stem:
                note = f"{path} shares its stem with another: its mask is {files.mask}"
                tqdm.write(printable(note))

    if loses_place:
        print("A PNG has no coordinates. predict.format=geotiff gives each mask its image's.")
    print(printable(f"Wrote {counted(done, 'mask')} to {out}"))
    if cfg.predict.ids == "classes":
        ids = ", ".join(f"{i}={name}" for i, name in enumerate(info.classes))
        print(textwrap.fill(printable(f"Ids: {ids}"), 100, subsequent_indent="     "))
    if failed := len(images) - done:
        raise UserError(f"{failed} of {counted(len(images), 'image')} got no mask: see above.")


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


def _files(out: Path, stem: str, options: PredictConfig) -> Files:
    mask, array = (".tif", ".tif") if options.format == "geotiff" else (".png", ".npy")
    overlay, shares = out / "overlays" / f"{stem}.jpg", out / "probabilities" / f"{stem}{array}"
    return Files(
        out,
        out / f"{stem}{mask}",
        overlay if options.overlays else None,
        shares if options.probabilities else None,
        [overlay] * (not options.overlays) + [shares] * (not options.probabilities),
    )


def _claimed(image: Path, files: Files, inputs: set[Path], options: PredictConfig) -> Outputs:
    """Refuses an image whose results would cost a file: `out` may well hold somebody's labels."""
    for file in files.asked:
        if file.resolve() in inputs:
            raise UserError(f"{file}: is an input, and would be replaced. Name another out=.")
    with reading(image):  # it is known by its content, since it may have moved
        outputs = Outputs([file_digest(image)], files.asked if options.overwrite else (), FIX)
    outputs.require(file for file in files.asked if not _is_old(file))
    return outputs


def _is_old(file: Path) -> bool:
    """Whether it is from a release that kept no records."""
    return bool((signed := signature_of(file)) and signed.is_old)


def _taken_over(
    image: Path,
    files: Files,
    outputs: Outputs,
    size: Sequence[int],
    parts: Iterator[tuple[Window, Mask]],
) -> Outputs:
    """Frees the names that an older release's files hold, if its mask equals the new `parts`."""
    if _is_old(files.mask):
        # Two maps may well have the same mask: one that is all background.
        is_elsewhere = files.mask.suffix == ".tif" and not geotiff.lie_alike(image, files.mask)
        if is_elsewhere or is_corrected(files.mask) or not holds(files.mask, size, parts):
            raise UserError(
                f"{files.mask}: is from an older leanseg, and was edited since or is of another "
                f"image or other weights. {FIX}"
            )
        outputs = replace(outputs, overwrite=[files.mask])
    # Nothing shows whether the others were edited.
    set_aside(files.folder, filter(_is_old, [*files.asked[1:], *files.unasked]))
    return outputs


def _predict(
    predictor: Predictor,
    path: Path,
    files: Files,
    outputs: Outputs,
    info: ModelInfo,
    options: PredictConfig,
) -> None:
    def work(image: Raster) -> None:
        if options.format == "png" and image.shape[0] * image.shape[1] > MAX_PIXELS:
            raise UserError(
                f"is over the limit of {MAX_PIXELS // 10**6} megapixels for a PNG mask. "
                "Pass predict.format=geotiff."
            )
        if options.check_units:
            require_units(image, info, "predict.")
        parts = ((window, _ids(mask, options)) for window, mask, _ in predictor.parts(image))
        size = image.shape[:2]
        own = outputs if options.overwrite else _taken_over(path, files, outputs, size, parts)
        step = overlay_step(image.shape)
        small = Thinned(image.shape, step)
        with ExitStack() as stack:
            to_mask, to_probabilities = _writers(stack, path, size, files, own, info, options)
            bar = tqdm(total=max(size), unit="px", delay=5, leave=False, disable=None)
            stack.enter_context(bar)
            for window, mask, shares in predictor.parts(image, options.probabilities):
                to_mask(window, _ids(mask, options))
                if to_probabilities and shares is not None:
                    to_probabilities(window, shares)
                if files.overlay:
                    small.write(window, mask)
                bar.update(min(mask.shape))
        if files.overlay:
            picture = thinned(image, step, bands=3)
            write_overlay(files.overlay, picture, small.values, info.colours, own)

    earlier = signature_of(files.mask)
    try:
        with naming(path), within_memory(options, "predict."):
            work(open_input(path, info))
    except MemoryError:
        raise UserError(f"{path}: does not fit in memory. Save it as a tiled TIFF.") from None
    finally:
        if earlier != signature_of(files.mask):  # they show another mask
            outputs.remove(files.unasked)


def _ids(mask: Mask, options: PredictConfig) -> Mask:
    return cityscapes.to_label_ids(mask) if options.ids == "cityscapes" else mask


def _writers(
    stack: ExitStack,
    path: Path,
    size: Sequence[int],
    files: Files,
    outputs: Outputs,
    info: ModelInfo,
    options: PredictConfig,
) -> tuple[Write, Write | None]:
    """For the mask and the probabilities. Each file gets its name when the stack closes."""
    classes, colours = (info.classes, info.colours) if options.ids == "classes" else ((), ())
    if options.format == "geotiff":
        place = geotiff.place_for_mask(path)
        mask = geotiff.mask_file(files.mask, size, place, classes, colours, outputs)
        shares = partial(geotiff.probabilities_file, size=size, place=place, classes=info.classes)
    else:
        mask = png_file(files.mask, size, classes, colours, outputs)
        shares = partial(array_file, classes=len(info.classes), size=size)
    to_mask = stack.enter_context(mask)
    if files.probabilities is None:
        return to_mask, None
    return to_mask, stack.enter_context(shares(files.probabilities, outputs=outputs))
