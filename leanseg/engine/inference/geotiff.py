"""Writes masks and probabilities as GeoTIFFs that lie where their image does."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import tifffile
from numpy.typing import NDArray

from leanseg.data.io.gdal import gdal, is_map, open_map
from leanseg.data.io.images import reading
from leanseg.data.io.predicted import SIGNATURE, stored_signature
from leanseg.data.io.stored import image_header
from leanseg.data.source import IGNORE, Colour, Window
from leanseg.engine.inference.predictor import PART
from leanseg.errors import UserError
from leanseg.outputs import Outputs

CACHE_BYTES = 2**26  # GDAL's own default is a share of the machine's memory
Write = Callable[[Window, NDArray[Any]], None]  # puts values into a window of a file


def coordinates(path: Path) -> dict[str, Any]:
    """Reads an image's place on the ground, as rasterio's arguments. Empty if it has none."""
    if not is_map(path):
        return {}
    with reading(path), gdal(), open_map(path) as image:
        points, crs = image.gcps
        place = {"crs": image.crs, "rpcs": image.rpcs}
        place |= {} if image.transform.is_identity else {"transform": image.transform}
    place = {key: value for key, value in place.items() if value}
    if points and "transform" not in place:  # a GeoTIFF holds only one of the two
        place |= {"gcps": points, "crs": crs or rasterio.CRS()}
    return place


def place_for_mask(path: Path) -> dict[str, Any]:
    """Reads the coordinates for an image's mask, and refuses those that would be ambiguous."""
    if (place := coordinates(path)) and image_header(path)[2] != 1:
        raise UserError(
            f"{path}: has both coordinates and a rotation tag, which GIS programs ignore. "
            "Remove the tag, as gdal_translate does."
        )
    return place


@contextmanager
def mask_file(
    path: Path,
    size: Sequence[int],
    place: dict[str, Any],
    classes: Sequence[str],
    colours: Sequence[Colour],
    outputs: Outputs,
) -> Iterator[Write]:
    options = {"count": 1, "dtype": "uint8", "nodata": IGNORE, **place}
    with outputs.path(path) as partial:
        with _created(partial, size, **options) as (file, write):
            if colours:
                file.write_colormap(1, dict(enumerate(colours)) | {IGNORE: (255, 255, 255, 0)})
            if classes:
                file.update_tags(classes=json.dumps(list(classes)))
                file.update_tags(1, **{f"CLASS_{i}": name for i, name in enumerate(classes)})
            yield lambda window, mask: write(window, mask[None])
        signature = stored_signature(partial)
        with tifffile.TiffFile(partial, mode="r+") as tiff:
            tiff.pages.first.tags["Software"].overwrite(signature)


@contextmanager
def probabilities_file(
    path: Path, size: Sequence[int], place: dict[str, Any], classes: Sequence[str], outputs: Outputs
) -> Iterator[Write]:
    options = {"dtype": "float32", "nodata": np.nan, "predictor": 3, "interleave": "band"}
    with (
        outputs.path(path) as partial,
        _created(partial, size, count=len(classes), **options, **place) as (file, write),
    ):
        file.descriptions = tuple(classes)
        yield write


@contextmanager
def _created(path: Path, size: Sequence[int], **options: Any) -> Iterator[tuple[Any, Write]]:
    options |= {"height": size[0], "width": size[1], "compress": "deflate", "bigtiff": "if_safer"}
    options |= {"tiled": True, "blockxsize": PART, "blockysize": PART, "driver": "GTiff"}
    # A CRS that GeoTIFF's own keys cannot hold goes into a sidecar, which is GDAL's "PAM".
    settings = rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_PAM_ENABLED=True)
    with settings, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path.absolute(), "w", **options) as file:
            file.update_tags(TIFFTAG_SOFTWARE=SIGNATURE)

            def write(window: Window, values: NDArray[Any]) -> None:
                file.write(values, window=rasterio.windows.Window.from_slices(*window))

            yield file, write
        _require_all_tiles(path)


def _require_all_tiles(path: Path) -> None:
    """Raises if tiles are missing: GDAL writes the last on closing, where failures are silent."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            ends = np.add(page.dataoffsets, page.databytecounts)
            is_whole = min(page.databytecounts) > 0 and ends.max() <= tiff.filehandle.size
    except (ValueError, IndexError):
        is_whole = False
    if not is_whole:
        raise OSError("some of its tiles could not be written")
