"""Writes a mask's polygons as LabelMe, COCO or GeoJSON, for a tool in which to correct them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from rasterio import warp
from rasterio._err import CPLE_BaseError

from leanseg.data.custom.classes.numbering import is_background, outside_class
from leanseg.data.custom.formats.vector_files import WGS84
from leanseg.data.io.gdal import Place, gdal
from leanseg.data.io.predicted_shapes import MODEL_CLASSES, signed_json
from leanseg.data.source import IGNORE, Colour, Mask
from leanseg.engine.inference.outlines import Ring, joined, layers, outlines, signed_area
from leanseg.outputs import Outputs

COCO_FILE = "annotations.json"
Json = dict[str, Any]


def labelme(mask: Mask, classes: Sequence[str], image: Path, file: Path) -> Json:
    """Makes LabelMe's file. It has no holes, so a shape of the class in a hole lies on top."""
    names, plain = _names(classes), {"group_id": None, "shape_type": "polygon", "flags": {}}
    shapes = [
        {"label": names[label], "points": rings[0].round(2).tolist(), **plain}
        for label, rings in layers(mask, classes.index(outside_class(classes)))
    ]
    path = image.parent.resolve() / image.name
    with suppress(ValueError):  # Windows has no relative path to another drive
        path = Path(os.path.relpath(path, file.parent.resolve()))
    return {
        "version": "5.0.1",  # of LabelMe
        "flags": {"checked": False},  # LabelMe saves a file only after a change, such as this tick
        "shapes": shapes,
        "imagePath": path.as_posix(),
        "imageData": None,
        "imageHeight": mask.shape[0],
        "imageWidth": mask.shape[1],
        MODEL_CLASSES: list(classes),
    }


def geojson(
    mask: Mask, classes: Sequence[str], colours: Sequence[Colour] = (), place: Place | None = None
) -> Json:
    """Makes a feature of each object: in a map's coordinates, or else in pixels, as QuPath does."""
    names, outside = _names(classes), outside_class(classes)
    # The first of many classes on a map may be as much of a finding as any other.
    is_drawn = len(classes) > 2 and not is_background(outside)
    found = list(outlines(mask, classes.index(outside), with_outside=is_drawn))
    rings = [ring for one in found for ring in one.rings]
    placed, features = iter(_on_ground(rings, place) if place and rings else rings), []
    for label, own in found:
        kind: Json = {"name": names[label]}
        kind |= {"color": list(colours[label])} if label < len(colours) else {}
        in_pixels = {"objectType": "annotation", "classification": kind}
        coordinates = [_closed(next(placed), is_hole=at > 0) for at in range(len(own))]
        geometry = {"type": "Polygon", "coordinates": coordinates}
        properties = {"class": names[label]} if place else in_pixels
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return {"type": "FeatureCollection", MODEL_CLASSES: list(classes), "features": features}


def _on_ground(rings: list[Ring], place: Place) -> list[Ring]:
    """Moves pixels to longitude and latitude, which GeoJSON asks for, if the map's CRS allows."""
    matrix = np.reshape(place.transform, (3, 3))
    points = np.vstack(rings) @ matrix[:2, :2].T + matrix[:2, 2]
    if place.crs:
        with gdal(), suppress(CPLE_BaseError):
            points = np.transpose(warp.transform(place.crs, WGS84, *points.T))
    return np.split(points.round(10), np.cumsum([len(ring) for ring in rings[:-1]], dtype=int))


def _closed(ring: Ring, is_hole: bool) -> Any:
    """Lists a ring's points in GeoJSON's direction, with the first one again at the end."""
    ring = ring[::-1] if (signed_area(ring) > 0) == is_hole else ring
    return np.vstack([ring, ring[:1]]).tolist()


class Coco:
    """Collects the polygons of many images into one COCO document."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._outside = classes, classes.index(outside_class(classes))
        drawn = [label for label in _names(classes) if label != self._outside]
        self._ids = {label: number for number, label in enumerate(drawn, 1)}
        self.images: list[Json] = []
        self._annotations: list[Json] = []

    def add(self, name: str, mask: Mask) -> None:
        image, found = len(self.images) + 1, list(outlines(mask, self._outside))
        height, width = mask.shape
        self.images.append({"id": image, "file_name": name, "height": height, "width": width})
        for label, rings in found:
            ids = {"id": len(self._annotations) + 1, "image_id": image}
            shape = {
                "category_id": self._ids[label],
                "segmentation": [joined(rings).ravel().tolist()],
                "area": abs(sum(map(signed_area, rings))),
                "bbox": [*rings[0].min(0).tolist(), *np.ptp(rings[0], axis=0).tolist()],
            }
            self._annotations.append(ids | shape | {"iscrowd": 0})

    def document(self) -> Json:
        names, used = _names(self._classes), {one["category_id"] for one in self._annotations}
        categories = [
            {"id": number, "name": names[label], "supercategory": ""}
            for label, number in self._ids.items()
            if label != IGNORE or number in used
        ]
        head = {MODEL_CLASSES: list(self._classes), "info": {}, "licenses": []}
        lists = {"categories": categories, "images": self.images, "annotations": self._annotations}
        return head | lists


@contextmanager
def coco_file(path: Path, classes: Sequence[str], outputs: Outputs) -> Iterator[Coco]:
    """Yields a collection, which is written if it gets an image, and after an interrupt too."""
    coco = Coco(classes)
    try:
        yield coco
    finally:
        if coco.images:
            outputs.write(path, signed_json(coco.document()))


def _names(classes: Sequence[str]) -> dict[int, str]:
    return dict(enumerate(classes)) | {IGNORE: "__ignore__"}
