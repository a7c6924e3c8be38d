"""Reads the polygons of a GeoJSON file, a GeoPackage or a shapefile, and finds those in a box."""

import io
import re
import struct
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS

from leanseg.data.custom.classes.cells import tidy_name
from leanseg.data.io.cache_files import stamp
from leanseg.data.io.gdal import gdal
from leanseg.data.io.predicted_shapes import MODEL_CLASSES
from leanseg.data.io.text import read_json
from leanseg.errors import UserError

WGS84 = "EPSG:4326"
PREDICTED = "(predicted)"  # a property: the class in a file of leanseg predict
UNCLASSIFIED = "(unclassified)"
HELD_FILES = 32  # that a process keeps parsed
SIGNATURES = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
SIDECARS = (".dbf", ".shx", ".prj", ".cpg")  # of a shapefile
_QUPATH = {"objectType", "object_type", "isLocked"}  # properties that show its files
_NO_CLASS = {*_QUPATH, "color", "measurements"}
_NO_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
_LOCK = threading.Lock()  # or each of the check's threads would parse the same file

Rings = list[NDArray[np.float64]]  # an outline and its holes; none for a point or a line
Box = tuple[float, float, float, float]  # the least x and y, then the greatest
Properties = dict[str, str]


class Features:
    """A file's polygons, each with its feature's properties."""

    def __init__(self, parts: Iterable[tuple[Rings, Properties]], crs: Any, pixels: bool) -> None:
        self.crs, self.in_pixels = crs, pixels
        self.polygons: list[tuple[Rings, Properties]] = []
        self.flat: list[Properties] = []  # of the points and lines
        for rings, properties in parts:
            if rings and len(rings[0]) >= 3:
                self.polygons.append((rings, properties))
            else:
                self.flat.append(properties)
        corners = [(rings[0].min(0), rings[0].max(0)) for rings, _ in self.polygons]
        boxes = np.array(corners).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise ValueError("a coordinate is no number")
        least, most = boxes.min(0, initial=np.inf), boxes.max(0, initial=-np.inf)
        self.extent: Box = least[0], least[1], most[2], most[3]
        self.longest = (boxes[:, 2:] - boxes[:, :2]).max(initial=0)  # side of any polygon's box
        self._boxes = np.ascontiguousarray(boxes.T)

    def within(self, box: Box) -> list[tuple[Rings, Properties]]:
        """The polygons whose own boxes meet this one, in the file's order."""
        return [self.polygons[at] for at in np.flatnonzero(meets(self._boxes, box))]


def meets(one: Any, other: Box) -> Any:
    """Whether two boxes overlap. The first may be an array of boxes."""
    return (one[0] < other[2]) & (one[1] < other[3]) & (one[2] > other[0]) & (one[3] > other[1])


def sidecars(path: Path) -> list[Path]:
    ends = (*SIDECARS, *map(str.upper, SIDECARS)) if path.suffix.lower() == ".shp" else ()
    return [path.with_suffix(end) for end in ends if path.with_suffix(end).exists()]


def stamps(path: Path) -> str:
    """A cache key that changes when the file or one of its sidecars does."""
    return " ".join(map(stamp, (path, *sidecars(path))))


def read_features(path: Path, encoding: str | None) -> Features:
    """Parses a file once in each process, while it is among those last used."""
    with _LOCK:
        features = _parse(path, encoding, stamps(path))
    if isinstance(features, str):
        raise UserError(features)
    return features


@lru_cache(maxsize=HELD_FILES)
def _parse(path: Path, encoding: str | None, version: str) -> Features | str:
    """Parses a file. An error is returned as text, so that it is cached too."""
    read = _with_pyogrio if path.suffix.lower() in SIGNATURES else _geojson
    try:
        with gdal():
            return read(path, encoding)
    except UserError as error:
        return str(error)
    except (LookupError, TypeError, AttributeError, ValueError, OSError, RuntimeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        return f"{path}: its features cannot be read: {fault}. Export it again."


def _geojson(path: Path, encoding: str | None) -> Features:
    document = read_json(path, encoding=encoding)
    if isinstance(document, list):  # as QuPath's scripts write it
        document = {"features": document}
    parts, pixels = [], False
    for feature in document.get("features", [document]):
        own = feature.get("properties") or {}
        if _QUPATH & own.keys():
            pixels, own = True, {key: own[key] for key in own if key not in _NO_CLASS}
        texts = _texts(own)
        if MODEL_CLASSES in document:  # whichever property the export's other files use
            texts = {PREDICTED: texts.get("class", texts.get("classification.name", UNCLASSIFIED))}
        parts += [(rings, texts) for rings in _parts(feature.get("geometry", feature))]
    return Features(parts, _named_crs(document.get("crs")), pixels)


def _named_crs(member: Any) -> Any:
    """Reads GeoJSON's `crs` member: only a code, since GDAL would follow a link or a path."""
    if not member:
        return None
    if "CRS84" in (text := str(member).upper()):
        return CRS.from_string(WGS84)
    if not (code := re.search(r"(EPSG|ESRI)\b.*?\b(\d{4,6})\b", text)):
        raise ValueError("its crs member has no EPSG code")
    return CRS.from_authority(*code.groups())


def _texts(properties: dict[str, Any], prefix: str = "") -> Properties:
    """The properties that have a value, as text. A nested one is named as in a.b."""
    texts: Properties = {}
    for key, value in properties.items():
        if isinstance(value, dict):
            texts |= _texts(value, f"{prefix}{key}.")
        elif isinstance(value, list):  # QuPath shows a derived class as "Tumor: Positive"
            texts[prefix + key.replace("names", "name")] = ": ".join(map(tidy_name, value))
        elif value == value:  # NaN stands for an empty number
            texts[prefix + key] = tidy_name(value).removesuffix(".0" * isinstance(value, float))
    return {key: text for key, text in texts.items() if text}


def _parts(shape: Any) -> Iterator[Rings]:
    """Yields the rings of each part of a GeoJSON geometry."""
    kind = shape and shape["type"]
    if kind == "GeometryCollection":
        yield from (rings for part in shape["geometries"] for rings in _parts(part))
    elif kind in ("Polygon", "MultiPolygon"):
        polygons = [shape["coordinates"]] if kind == "Polygon" else shape["coordinates"]
        for polygon in filter(any, polygons):
            yield [np.array(ring, np.float64)[:, (0, 1)] for ring in polygon if ring]
    elif kind in _NO_AREA:
        yield []
    elif kind:
        raise ValueError(f"{kind} is no geometry")


def _with_pyogrio(path: Path, encoding: str | None) -> Features:
    """Reads a GeoPackage or a shapefile."""
    try:
        import pyogrio
    except ImportError:
        message = "GeoPackages and shapefiles need an extra: run pip install 'leanseg[geo]'"
        raise UserError(f"{path}: {message}") from None
    # GDAL picks its driver by a file's first bytes, and other drivers follow links to other files.
    name, suffix = str(path.absolute()), path.suffix.lower()
    with path.open("rb") as file:
        if not (head := file.read(100)).startswith(SIGNATURES[suffix]):
            raise ValueError(f"it is no {suffix} file")
    if pyogrio.util.vsi_path(name) != name:
        raise UserError(f"{path}: GDAL takes a ! or ; in its path for an archive's. Rename it.")
    if suffix == ".shp":  # GDAL reads what is left of one without complaint
        if 2 * int.from_bytes(head[24:28]) > path.stat().st_size:
            raise ValueError("it is cut off")
        if not {".dbf", ".shx"} <= {one.suffix.lower() for one in sidecars(path)}:
            raise ValueError("its .dbf or .shx file is missing")
    layers = [layer for layer, kind in pyogrio.list_layers(name) if kind]
    if len(layers) != 1:
        raise UserError(f"{path}: has {len(layers)} layers. Save the labels' layer alone.")
    given = encoding if suffix == ".shp" else None
    meta, _, shapes, columns = pyogrio.raw.read(name, layers[0], given, force_2d=True)
    parts = []
    for shape, *values in zip(shapes, *(column.tolist() for column in columns), strict=True):
        own = _texts(dict(zip(meta["fields"], values, strict=True)))
        parts += [(rings, own) for rings in _wkb_parts(io.BytesIO(shape))] if shape else []
    crs = meta["crs"] and CRS.from_user_input(meta["crs"])
    return Features(parts, crs if crs and (crs.is_projected or crs.is_geographic) else None, False)


def _wkb_parts(stream: io.BytesIO) -> Iterator[Rings]:
    """The parts of a geometry in the "well-known binary" form, with two dimensions."""
    order = "<" if stream.read(1) == b"\1" else ">"

    def count() -> int:
        return int(struct.unpack(f"{order}I", stream.read(4))[0])

    def points(number: int) -> NDArray[np.float64]:
        return np.frombuffer(stream.read(16 * number), f"{order}f8").reshape(-1, 2)

    if (kind := count()) in (1, 2):  # a point or a line
        points(1 if kind == 1 else count())
        yield []
    elif kind == 3:
        yield [points(count()) for _ in range(count())]
    else:
        for _ in range(count()):
            yield from _wkb_parts(stream)
