"""Writes a mask's polygons as LabelMe, COCO or GeoJSON, for a tool in which to correct them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from rasterio import warp
from rasterio._err import CPLE_BaseError

from leanseg.data.custom.classes.numbering import is_background, outside_class
from leanseg.data.custom.formats.vector_files import WGS84
from leanseg.data.io.gdal import Place, gdal
from leanseg.data.io.predicted_shapes import MODEL_CLASSES
from leanseg.data.source import IGNORE, Colour, Mask
from leanseg.engine.inference.outlines import Ring, joined, layers, outlines, signed_area

COCO_FILE = "annotations.json"
Json = dict[str, Any]


def labelme(mask: Mask, classes: Sequence[str], image: Path, file: Path) -> Json:
    """Makes LabelMe's file. It has no holes, so a shape of the class in a hole lies on top."""
    names = _names(classes)
    shapes = [
        {"label": names[label], "points": rings[0].round(2).tolist(), "shape_type": "polygon"}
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


def coco(masks: Iterable[tuple[str, Mask]], classes: Sequence[str]) -> Json:
    """Makes one COCO document of many masks, each of which comes with its image's name."""
    names, outside = _names(classes), classes.index(outside_class(classes))
    ids = {label: label + (label < outside) for label in names if label != outside}  # from 1
    images: list[Json] = []
    shapes: list[Json] = []
    for image, (name, mask) in enumerate(masks, 1):
        images += [{"id": image, "file_name": name, "height": len(mask), "width": mask.shape[1]}]
        for label, rings in outlines(mask, outside):
            one: Json = {"id": len(shapes) + 1, "image_id": image, "category_id": ids[label]}
            one["segmentation"] = [joined(rings).ravel().tolist()]
            one["bbox"] = [*rings[0].min(0).tolist(), *np.ptp(rings[0], axis=0).tolist()]
            shapes.append(one | {"area": abs(sum(map(signed_area, rings))), "iscrowd": 0})
    if all(one["category_id"] != IGNORE for one in shapes):
        del ids[IGNORE]
    categories = [{"id": ids[label], "name": names[label], "supercategory": ""} for label in ids]
    head = {MODEL_CLASSES: list(classes), "info": {}, "licenses": []}
    return head | {"categories": categories, "images": images, "annotations": shapes}


def _names(classes: Sequence[str]) -> dict[int, str]:
    return dict(enumerate(classes)) | {IGNORE: "__ignore__"}
