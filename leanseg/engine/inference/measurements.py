"""Turns the objects of masks into measurements.csv and objects.csv, in real units."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
from filelock import FileLock
from rasterio import warp
from rasterio._err import CPLE_BaseError

from leanseg.config.commands import PixelSize
from leanseg.data.io.gdal import gdal, place_of
from leanseg.data.io.tables import csv_bytes
from leanseg.engine.inference.objects import SPOOLED_BYTES, Tally
from leanseg.files import writing
from leanseg.outputs import RECORDS, Outputs

MEASUREMENTS, OBJECTS = "measurements.csv", "objects.csv"
COLUMNS = {  # those of every row, and those that a pixel size adds
    MEASUREMENTS: (
        ("image", "class", "pixels", "share", "objects", "uncertainty"),
        ("area", "unit"),
    ),
    OBJECTS: (("image", "class", "pixels", "x", "y"), ("area", "diameter", "unit")),
}
EQUAL_AREA = "EPSG:6933"
DISTORTION = 0.02  # the share by which a map's pixels may differ in area, and still have one size
_FIRST_CELL = re.compile(rb'"(?:[^"]|"")*"')
Row = dict[str, Any]


def class_rows(tally: Tally, classes: Sequence[str], size: PixelSize | None) -> Iterator[Row]:
    """Yields each class's measurements. Its share is of the pixels that have data."""
    pixels, objects = tally.totals()[:, : len(classes)].tolist()
    total = max(1, sum(pixels))
    for name, own, count in zip(classes, pixels, objects, strict=True):
        row = {"class": name, "pixels": own, "share": _rounded(own / total), "objects": count}
        yield row | ({"area": _rounded(own * size.side**2), "unit": size.unit} if size else {})


def object_rows(tally: Tally, classes: Sequence[str], size: PixelSize | None) -> Iterator[Row]:
    """Yields each object's measurements. Its diameter is that of a disc of the same area."""
    for label, pixels, x, y in tally.objects():
        row = {"class": classes[label], "pixels": pixels, "x": round(x, 2), "y": round(y, 2)}
        if size:
            area = pixels * size.side**2
            diameter = 2 * math.sqrt(area / math.pi)
            row |= {"area": _rounded(area), "diameter": _rounded(diameter), "unit": size.unit}
        yield row


def _rounded(value: float) -> float:
    return float(f"{value:.10g}")


def map_pixel_size(path: Path, shape: Sequence[int]) -> PixelSize | None:
    """Finds the size of a map's pixels on the ground, if it has a CRS and they have one size."""
    place = place_of(path)
    if not (place and place.crs and (place.crs.is_projected or place.crs.is_geographic)):
        return None
    # The pixels at the centre and the corners, each with a step along its row and its column.
    spots = np.array([(0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1)]) * shape[1::-1]
    points = (spots[:, None] + [(0, 0), (1, 0), (0, 1)]).reshape(-1, 2)
    points = np.column_stack([points, np.ones(len(points))]) @ np.reshape(place.transform, (3, 3)).T
    try:
        with gdal():
            ground = np.transpose(warp.transform(place.crs, EQUAL_AREA, *points.T[:2]))
    except CPLE_BaseError:
        return None
    steps = ground.reshape(-1, 3, 2)
    areas = np.abs(np.linalg.det(steps[:, 1:] - steps[:, :1]))
    # The map's own figure is the one that a GIS shows. Web Mercator's is far from the truth.
    unit = place.crs.linear_units_factor[1] if place.crs.is_projected else 0
    for area in (abs(place.transform.determinant) * unit**2, areas[0]):
        if (np.abs(areas - area) <= DISTORTION * area).all():
            return PixelSize(math.sqrt(area), "m")
    return None


class Table:
    """The new rows of a CSV file. Earlier rows of other images stay, as their masks do."""

    def __init__(self, path: Path, spool: IO[bytes]) -> None:
        self._path, self._spool = path, spool
        self._plain, self._sized = COLUMNS[path.name]
        self.images: set[bytes] = set()

    def add(self, image: str, rows: Iterable[Row]) -> None:
        self.images.add(_lines([[image]]).rstrip())
        columns = (*self._plain[1:], *self._sized)
        cells = ([image, *(row[key] for key in columns if key in row)] for row in rows)
        with writing(self._path):
            while batch := list(islice(cells, 10_000)):
                self._spool.write(_lines(batch))

    def write(self, outputs: Outputs) -> None:
        """Writes the file, or removes it if all its rows are about masks that were replaced."""
        has_earlier = Outputs().owns(self._path)
        if not (has_earlier or self._spool.tell()):
            return
        # Only the unit is text at a row's end, so a closing quote shows a row that has one.
        are_sized = {line.endswith(b'"') for line in self._rows(has_earlier)}
        if not are_sized:
            outputs.remove([self._path])
            return
        sized = self._sized * any(are_sized)
        with outputs.file(self._path) as file:
            file.write(csv_bytes([(*self._plain, *sized)]))
            for line in self._rows(has_earlier):
                file.write(line + b"," * len(sized) * (not line.endswith(b'"')) + b"\r\n")

    def _rows(self, with_earlier: bool) -> Iterator[bytes]:
        if with_earlier:
            with open(self._path, "rb") as file:
                for line in islice(file, 1, None):
                    if (cell := _FIRST_CELL.match(line)) and cell[0] not in self.images:
                        yield line.rstrip(b",\r\n")
        self._spool.seek(0)
        yield from (line.rstrip() for line in self._spool)


@contextmanager
def tables(out: Path, outputs: Outputs) -> Iterator[tuple[Table, Table]]:
    """Yields the tables of classes and of objects. They are written after an interrupt too."""
    with ExitStack() as stack:
        spools = (stack.enter_context(SpooledTemporaryFile(SPOOLED_BYTES)) for _ in COLUMNS)
        classes, objects = map(Table, (out / name for name in COLUMNS), spools)
        try:
            yield classes, objects
        finally:
            if classes.images:
                # Several commands may fill one folder at once.
                with writing(out), FileLock(out / RECORDS / "tables.lock"):
                    classes.write(outputs)
                    objects.write(outputs)


def _lines(rows: Iterable[Sequence[object]]) -> bytes:
    return csv_bytes(rows).removeprefix(csv_bytes([]))  # which is the byte-order mark
