"""Writes masks and probabilities as GeoTIFFs that lie where their image does."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from leanseg.data.io.images import image_header, is_tiff, reading
from leanseg.data.io.predicted import SIGNATURE, stored_signature
from leanseg.data.source import IGNORE, Colour, Window
from leanseg.engine.inference.predictions import Write
from leanseg.engine.inference.predictor import PART
from leanseg.errors import UserError
from leanseg.outputs import Outputs

CACHE_BYTES = 2**26  # GDAL's own default is a share of the machine's memory
_GEO_TAGS = (33922, 34264, 50844)  # tie points, a transform, RPCs
_GEO_BOXES = (bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"gml.root-instance")  # JPEG 2000
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "GIF", "WEBP"]
_WORLD_FILES = (".tfw", ".jgw", ".pgw", ".j2w", ".wld")


def require_rasterio() -> None:
    try:
        import rasterio  # noqa: F401
    except ImportError:
        raise UserError(
            "predict.format=geotiff needs rasterio. Install it with: pip install 'leanseg[geo]'"
        ) from None


def is_georeferenced(path: Path) -> bool:
    """Needs no rasterio, since it is asked of those who may not have it."""
    if any(path.with_suffix(suffix).exists() for suffix in _WORLD_FILES):
        return True
    if not is_tiff(path):
        with path.open("rb") as file:
            head = file.read(2**16)
        return any(box in head for box in _GEO_BOXES)
    with tifffile.TiffFile(path) as tiff:
        return any(tag in tiff.pages.first.tags for tag in _GEO_TAGS)


def place_of(path: Path) -> dict[str, Any]:
    """As rasterio's arguments. Empty for an image without coordinates."""
    import rasterio

    with rasterio.Env(), warnings.catch_warnings():  # Env registers GDAL's drivers
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            # The driver is named, so that no file can stand for others, as a VRT does.
            with rasterio.io.DatasetReader(path.absolute(), driver=_DRIVERS) as image:
                points, crs = image.gcps
                place = {"crs": image.crs or crs, "gcps": points, "rpcs": image.rpcs}
                place |= {} if image.transform.is_identity else {"transform": image.transform}
        except rasterio.errors.RasterioIOError as error:
            if is_georeferenced(path):
                raise UserError(
                    f"{path}: GDAL cannot read its coordinates ({error}). Save it as a GeoTIFF."
                ) from None
            return {}  # a format that carries none
    place = {key: value for key, value in place.items() if value}
    if place and _is_turned(path):
        raise UserError(
            f"{path}: has both coordinates and a rotation tag, which GIS programs ignore. "
            "Remove the tag, as gdal_translate does."
        )
    return place


def lie_alike(one: Path, other: Path) -> bool:
    """Whether two files have the same transform, or both have none."""
    return bool(place_of(one).get("transform") == place_of(other).get("transform"))


def _is_turned(path: Path) -> bool:
    if not is_tiff(path):
        return image_header(path)[2] != 1
    with reading(path), tifffile.TiffFile(path) as tiff:  # which may be past the limit on size
        return bool(tiff.pages.first.tags.valueof("Orientation", 1) != 1)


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
    import rasterio

    options |= {"height": size[0], "width": size[1], "compress": "deflate", "bigtiff": "if_safer"}
    options |= {"tiled": True, "blockxsize": PART, "blockysize": PART, "driver": "GTiff"}
    # Without PAM, GDAL puts nothing in a second file, which the renaming would leave behind.
    settings = rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_PAM_ENABLED=False)
    with settings, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path.absolute(), "w", **options) as file:
            file.update_tags(TIFFTAG_SOFTWARE=SIGNATURE)

            def write(window: Window, values: NDArray[Any]) -> None:
                file.write(values, window=rasterio.windows.Window.from_slices(*window))

            yield file, write
        _require_all_tiles(path)


def _require_all_tiles(path: Path) -> None:
    """GDAL writes its last tiles on closing, and rasterio does not report a failure there."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            ends = np.add(page.dataoffsets, page.databytecounts)
            is_whole = min(page.databytecounts) > 0 and ends.max() <= tiff.filehandle.size
    except (ValueError, IndexError):
        is_whole = False
    if not is_whole:
        raise OSError("some of its tiles could not be written")
