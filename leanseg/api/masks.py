"""`leanseg.measure` and `leanseg.polygons`, for a mask that is in memory."""

from collections.abc import Sequence
from typing import Any

from leanseg.config.commands import parse_pixel_size
from leanseg.data.io.arrays import mask_of
from leanseg.data.io.windows import histogram
from leanseg.data.source import IGNORE, MAX_CLASSES, Mask
from leanseg.engine.inference.measurements import class_rows, object_rows
from leanseg.engine.inference.objects import Tally
from leanseg.engine.inference.polygon_files import geojson
from leanseg.errors import UserError


def measure(
    mask: Any, classes: Sequence[str], *, pixel_size: str | None = None, objects: bool = False
) -> list[dict[str, Any]]:
    """Measures a mask, and returns a dict for each class, with the columns of measurements.csv.

    classes: their names, in the order of their ids.
    pixel_size: a pixel's side and its unit, such as "0.25um". It adds areas.
    objects: gives a dict for each object instead, with the columns of objects.csv.
    """
    ids, names = _checked(mask, classes, "measure")
    size, tally = parse_pixel_size(pixel_size, "pixel_size"), Tally(ids.shape, objects)
    tally.add(ids)
    return list((object_rows if objects else class_rows)(tally, names, size))


def polygons(mask: Any, classes: Sequence[str]) -> dict[str, Any]:
    """Outlines a mask's objects, as the GeoJSON in pixels that `predict.format=geojson` writes."""
    return geojson(*_checked(mask, classes, "polygons"))


def _checked(mask: Any, classes: Sequence[str], function: str) -> tuple[Mask, list[str]]:
    ids, is_list = mask_of(mask, function), hasattr(classes, "__len__") and type(classes) is not str
    if not ids.size:
        raise UserError(f"{function}: the mask has no pixels. Give height × width class ids.")
    if not (is_list and 0 < len(classes) <= MAX_CLASSES):
        raise UserError(f"{function}: give the classes as a list of names, such as model.classes.")
    if (unknown := histogram(ids)[len(classes) : IGNORE].nonzero()[0]).size:
        raise UserError(
            f"{function}: the mask has the id {len(classes) + unknown[0]}, and the classes' last "
            f"is {len(classes) - 1}. Give all their names, such as model.classes."
        )
    return ids, list(map(str, classes))
