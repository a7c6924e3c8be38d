"""Brings vector labels onto an image's grid, and rasterises them a window at a time."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.features import rasterize

from leanseg.data.custom.formats import vector_files
from leanseg.data.custom.formats.reading import UNKNOWN_LABEL
from leanseg.data.custom.formats.vector_files import (
    PREDICTED,
    UNCLASSIFIED,
    WGS84,
    Box,
    Features,
    Properties,
    Rings,
)
from leanseg.data.io.gdal import Place, gdal, place_of
from leanseg.data.io.text import fold
from leanseg.data.io.windows import Windowed
from leanseg.data.source import Area, Mask, Raster, Window
from leanseg.errors import UserError

_ONE_AT_A_TIME = threading.Lock()  # rasterio swaps the process's warning filters as it rasterises


class Placed(NamedTuple):
    """A file's features, with the way from an image's pixels to their coordinates."""

    features: Features
    transform: Any
    systems: tuple[Any, Any] | None = None  # the image's CRS and the features', if they differ

    def box(self, area: Area) -> Box:
        """The bounds of a part of the image, in the features' coordinates."""
        corners = np.array([[area.left, area.right] * 2, [area.top] * 2 + [area.bottom] * 2])
        points = _moved(self.transform, corners)
        box = (*points.min(1), *points.max(1))
        if self.systems:
            box = warp.transform_bounds(*self.systems, *box)
        west, south, east, north = box  # across the date line, west is the greater
        return (west, south, east, north) if west <= east else (-180, south, 180, north)

    def polygons(self, area: Area) -> Iterator[tuple[Rings, Properties]]:
        """The polygons that may touch a part of the image, in its pixels."""
        if not (near := self.features.within(self.box(area))):
            return
        rings = [ring for own, _ in near for ring in own]
        points = np.concatenate(rings).T
        if self.systems:
            points = np.array(warp.transform(*self.systems[::-1], *points))
        pixels = _moved(~self.transform, points).T
        moved = iter(np.split(pixels, np.cumsum([len(ring) for ring in rings])))
        yield from (([next(moved) for _ in own], properties) for own, properties in near)


_Layers = list[tuple[Path, str, Placed]]  # each file, with the class of all its features if any


def _moved(transform: Any, points: NDArray[Any]) -> NDArray[Any]:
    matrix = np.reshape(transform, (3, 3))
    return np.asarray(matrix[:2, :2] @ points + matrix[:2, 2:])


def place(features: Features, where: Place | None, whole: Area, own: bool) -> Placed | None:
    """Places features on an image: by their CRS, WGS 84, its CRS or pixels, whichever meets it.

    `own` says that the file is about this image alone, so that it may be in pixels.
    """
    readings = []
    if where and not features.in_pixels:
        in_degrees = (np.abs(features.extent) <= (360, 90, 360, 90)).all()
        crs = features.crs or (WGS84 if in_degrees else None)
        if crs and where.crs and where.crs != crs:
            readings.append(Placed(features, where.transform, (where.crs, crs)))
        if not (readings and features.crs):
            readings.append(Placed(features, where.transform))
    # Degrees may lie within an image's pixels too, but then no polygon spans a pixel.
    if own and (features.longest > 1 or features.in_pixels) and not (where and features.crs):
        is_below = features.extent[1] + features.extent[3] < 0  # QGIS puts a picture below y = 0
        readings.append(Placed(features, Affine.scale(1, -1 if is_below else 1)))
    fitting = [one for one in readings if _overlaps(one, whole)]
    # Pixels may pass for degrees, but the polygons then dwarf the image.
    if len(fitting) > 1 and not features.crs:
        with gdal():
            ratios = [_size(features.extent) / _size(one.box(whole)) for one in fitting]
        if ratios[0] > 100 and ratios[-1] > 0.1:
            return fitting[-1]
    return next(iter(fitting), None)


def _size(box: Box) -> float:
    return max(box[2] - box[0], box[3] - box[1], 1e-12)


def _overlaps(placed: Placed, whole: Area) -> bool:
    try:
        with gdal():
            return bool(vector_files.meets(placed.features.extent, placed.box(whole)))
    except CPLE_BaseError:  # no way leads from the one CRS to the other
        return False


def label_of(properties: Properties, field: str | None) -> str:
    if PREDICTED in properties:
        return properties[PREDICTED]
    return properties.get(field, UNCLASSIFIED) if field else "foreground"


@dataclass(frozen=True)
class VectorShapes:
    """The labels of an image in vector files."""

    files: tuple[tuple[Path, str], ...]  # each with the class of all its features, if it has one
    field: str | None
    ids: dict[str, int]  # by folded label
    outside: int
    encoding: str | None

    @property
    def file(self) -> Path:
        return self.files[0][0]

    def draw(self, height: int, width: int, image: Path) -> Raster:
        where, layers = place_of(image), []
        for path, label in self.files:
            features = vector_files.read_features(path, self.encoding)
            if placed := place(features, where, Area(0, 0, height, width), own=True):
                layers.append((path, label, placed))
            elif features.polygons:
                span = "({:.8g}, {:.8g}) to ({:.8g}, {:.8g})".format(*features.extent)
                fix = "Give it its true CRS, or pair it with its own image"
                if where is None:
                    fix = "That image has no coordinates. Add some, or give the labels in pixels"
                raise UserError(f"{path}: spans {span}, and does not overlap {image.name}. {fix}.")
        return Windowed((height, width), partial(self._rasterise, layers))

    def key(self) -> str:
        files = [(vector_files.stamps(path), label) for path, label in self.files]
        return f"{files} {self.field} {self.ids} {self.outside} {self.encoding}"

    def _rasterise(self, layers: _Layers, window: Window) -> Mask:
        rows, columns = window
        mask = np.full([span.stop - span.start for span in window], self.outside, np.uint8)
        area = Area(rows.start - 1, columns.start - 1, rows.stop + 1, columns.stop + 1)
        with gdal():
            try:
                shapes = sorted(self._shapes(layers, area), key=lambda one: one[0])
            except CPLE_BaseError as error:
                fix = "Clip the labels to the images' region"
                raise UserError(f"{self.file}: cannot be reprojected ({error}). {fix}.") from None
            if shapes and mask.size:
                with _ONE_AT_A_TIME:
                    corner = Affine.translation(columns.start, rows.start)
                    rasterize([shape for _, shape in shapes], out=mask, transform=corner)
        return mask

    def _shapes(self, layers: _Layers, area: Area) -> Iterator[tuple[Any, Any]]:
        """Yields each polygon and its id, with a key that paints unclassified and large first."""
        for path, given, placed in layers:
            for rings, properties in placed.polygons(area):
                label = given or label_of(properties, self.field)
                if (value := self.ids.get(fold(label))) is None:
                    raise UserError(f'{path}: unknown label "{label}". {UNKNOWN_LABEL}')
                closed = [np.concatenate([ring, ring[:1]]) for ring in rings]
                sizes = [abs(r[:-1, 0] @ r[1:, 1] - r[1:, 0] @ r[:-1, 1]) for r in closed]
                shape = {"type": "Polygon", "coordinates": [ring.tolist() for ring in closed]}
                yield (label != UNCLASSIFIED, sum(sizes[1:]) - sizes[0]), (shape, value)
