"""Writes one image's mask, overlay and probabilities, part by part as they are predicted."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngInfo
from tqdm import tqdm

from leanseg.config.commands import PredictConfig
from leanseg.data.io.gdal import place_of
from leanseg.data.io.predicted import SIGNATURE, mask_signature, png_palette, png_text
from leanseg.data.io.predicted_shapes import signed_json
from leanseg.data.io.windows import Thinned, thinned
from leanseg.data.official.cityscapes import to_label_ids
from leanseg.data.palette import overlay
from leanseg.data.source import Colour, Image, Mask, Raster, Window
from leanseg.engine.inference.geotiff import Write, mask_file, place_for_mask, probabilities_file
from leanseg.engine.inference.objects import Strips, Tally, cleaned
from leanseg.engine.inference.polygon_files import geojson, labelme
from leanseg.engine.inference.predictor import Part
from leanseg.engine.records.weights import ModelInfo
from leanseg.outputs import Outputs

OVERLAY_PIXELS = 25_000_000  # an overlay is only looked at, so a larger one is thinned out
JPEG_SIDE = 65_500
_SUFFIXES = {"geotiff": ".tif", "labelme": ".json", "geojson": ".geojson"}  # or else .png
_BY_NAME = Outputs()


class Files:
    """The paths of one image's results. `asked` lists those that the options ask for."""

    def __init__(self, image: Path, out: Path, stem: str, options: PredictConfig) -> None:
        mask = _SUFFIXES.get(options.format, ".png")
        array = ".tif" if options.format == "geotiff" else ".npy"
        self.image, self.options = image, options
        self.mask = out / f"{stem}{mask}"
        self.overlay = out / "overlays" / f"{stem}.jpg"
        self.probabilities = out / "probabilities" / f"{stem}{array}"
        extras = {self.overlay: options.overlays, self.probabilities: options.probabilities}
        self.asked = [self.mask, *(path for path, is_asked in extras.items() if is_asked)]


def write_prediction(
    parts: Iterable[Part], image: Raster, info: ModelInfo, files: Files, outputs: Outputs
) -> Tally:
    """Writes the files that were asked for, each named once it is whole. Counts the objects."""
    options, size = files.options, image.shape[:2]
    has_own_ids = options.ids == "classes"
    classes, colours = (info.classes, info.colours) if has_own_ids else ((), ())
    if options.format == "geotiff":
        place = place_for_mask(files.image)
        masks = mask_file(files.mask, size, place, classes, colours, outputs)
        arrays = probabilities_file(files.probabilities, size, place, info.classes, outputs)
    else:
        masks = _whole_file(files, size, classes, colours, outputs)
        arrays = _npy_file(files.probabilities, (len(info.classes), *size), outputs)
    step = math.ceil(max(math.sqrt(math.prod(size) / OVERLAY_PIXELS), max(size) / JPEG_SIDE))
    small, tally = Thinned(size, step), Tally(size, options.objects)
    bar = tqdm(total=max(size), unit="px", delay=5, leave=False, disable=None)
    with bar, masks as to_mask, ExitStack() as stack:
        to_probabilities = stack.enter_context(arrays) if options.probabilities else None

        def strips() -> Strips:
            for window, mask, probabilities in parts:
                if to_probabilities and probabilities is not None:
                    to_probabilities(window, probabilities)
                bar.update(min(mask.shape))
                yield window, mask

        for window, mask in cleaned(strips(), size, options.min_area):
            to_mask(window, mask if has_own_ids else to_label_ids(mask))
            tally.add(mask)
            if options.overlays:
                small.write(window, mask)
    if options.overlays:
        picture = thinned(image, step, bands=3)
        write_overlay(files.overlay, picture, small.values, info.colours, outputs)
    return tally


def write_mask(
    path: Path,
    mask: Mask,
    colours: Sequence[Colour],
    classes: Sequence[str] = (),
    outputs: Outputs = _BY_NAME,
) -> None:
    """Writes class ids as a palette PNG, or without `colours` as a grey one."""
    picture, text = PIL.Image.fromarray(mask), PngInfo()
    text.add_text("Software", mask_signature(mask.shape, [mask]))
    if colours:
        picture.putpalette(png_palette(colours))
    if classes:
        for key, value in png_text(classes, colours).items():
            text.add_text(key, value)
    with outputs.file(path) as file:
        picture.save(file, "PNG", pnginfo=text)


def write_overlay(
    path: Path, image: Image, mask: Mask, colours: Sequence[Colour], outputs: Outputs = _BY_NAME
) -> None:
    picture = PIL.Image.fromarray(overlay(image, mask, colours))
    with outputs.file(path) as file:
        picture.save(file, "JPEG", quality=90, comment=SIGNATURE)


@contextmanager
def _whole_file(
    files: Files,
    size: Sequence[int],
    classes: Sequence[str],
    colours: Sequence[Colour],
    outputs: Outputs,
) -> Iterator[Write]:
    """Gathers a mask in memory, for the formats that cannot be written by window."""
    mask = np.empty(size, np.uint8)
    yield mask.__setitem__
    if files.options.format == "labelme":
        outputs.write(files.mask, signed_json(labelme(mask, classes, files.image, files.mask)))
    elif files.options.format == "geojson":
        place = place_of(files.image) if place_for_mask(files.image) else None
        outputs.write(files.mask, signed_json(geojson(mask, classes, colours, place)))
    else:
        write_mask(files.mask, mask, colours, classes, outputs)


@contextmanager
def _npy_file(path: Path, shape: tuple[int, ...], outputs: Outputs) -> Iterator[Write]:
    """Writes float32 values by window. NumPy ignores the signature that follows them."""
    _, height, width = shape
    with outputs.file(path) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()

        def write(window: Window, values: NDArray[Any]) -> None:
            for label, row in np.ndindex(values.shape[:2]):
                place = (label * height + window[0].start + row) * width + window[1].start
                file.seek(start + 4 * place)
                file.write(values[label, row].astype("<f4").tobytes())

        yield write
        file.seek(start + 4 * math.prod(shape))
        file.write(SIGNATURE.encode())
