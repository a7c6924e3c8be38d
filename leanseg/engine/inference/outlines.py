"""Traces the objects of a mask as polygons with few enough points to edit by hand.

GDAL follows the pixels' edges. The corners of that staircase are cut, which moves no pixel's centre
to the other side, and then points are dropped. How far an outline may move grows with its object's
thickness, so that a thin object loses no greater share of its pixels than a thick one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.features import shapes
from scipy.spatial import KDTree

from leanseg.data.io.gdal import gdal
from leanseg.data.io.windows import histogram
from leanseg.data.source import Mask

# An outline that moves by EXACT pixels passes no pixel's centre. Each further pixel gets about a
# quarter of a pixel wrong for each pixel of its length, so SLACK costs about 1% of an area.
EXACT, SLACK, FURTHEST = 0.3, 0.045, 1.2
INSET = 0.4  # of an outline that is drawn as a part of its object, as LabelMe's are
Ring = NDArray[np.float64]  # points × (x, y); the last joins the first


class Outline(NamedTuple):
    label: int
    rings: list[Ring]  # the outer one, then the holes


def outlines(mask: Mask, outside: int, *, with_outside: bool = False) -> Iterator[Outline]:
    """Yields each object with its holes. Those of the class `outside` are usually left out."""
    slack = _slack(mask, outside)
    for label, corners in _traced(mask, 8, None if with_outside else outside):
        yield Outline(label, _simplified(corners, slack, 0))


def layers(mask: Mask, outside: int) -> list[Outline]:
    """Lists outlines without holes that give the mask if they are painted in order on `outside`."""
    found, slack = [], _slack(mask, outside)
    # Joined only at their sides, the regions in a hole cannot reach out of it.
    for label, corners in _traced(mask, 4, None):
        is_enclosed = ((corners[0] > 0) & (corners[0] < mask.shape[::-1])).all()
        if label != outside or is_enclosed:
            outer = _simplified(corners, slack, INSET)[:1]
            found.append((-abs(signed_area(corners[0])), label, outer))
    return [Outline(*one[1:]) for one in sorted(found, key=lambda one: one[0])]


def joined(rings: list[Ring]) -> Ring:
    """Makes one ring of an outline and its holes, with a cut of no width to each hole."""
    ring = rings[0]
    for hole in sorted(rings[1:], key=lambda hole: hole[:, 0].min()):
        hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
        at = np.square(ring - hole[0]).sum(1).argmin()
        ring = np.vstack([ring[: at + 1], hole, hole[:1], ring[at:]])
    return ring


def signed_area(ring: Ring) -> float:
    """A ring's area, which is positive if it turns from the x axis towards the y axis."""
    near = ring - ring[0]
    return float(_cross(near, np.roll(near, -1, axis=0)).sum() / 2)


def _slack(mask: Mask, outside: int) -> float:
    """Lowers SLACK where the class `outside` is rare, since it gains what all the others lose."""
    pixels = int(histogram(mask)[outside])
    return SLACK * min(1, pixels / max(1, mask.size - pixels))


def _traced(mask: Mask, neighbours: int, outside: int | None) -> Iterator[tuple[int, list[Ring]]]:
    with gdal():
        found = shapes(mask, None if outside is None else mask != outside, neighbours)
        for shape, label in found:
            yield int(label), [np.array(ring[:-1]) for ring in shape["coordinates"]]


def _simplified(corners: list[Ring], slack: float, inset: float) -> list[Ring]:
    """Simplifies an object's rings as far as their thickness allows, and no two edges meet."""
    areas = np.abs([signed_area(ring) for ring in corners])
    lengths = np.array([np.abs(ring - np.roll(ring, 1, axis=0)).sum() for ring in corners])
    thickness = np.minimum(areas / lengths, (areas[0] - areas[1:].sum()) / lengths.sum())
    tolerances = np.minimum(EXACT + slack * thickness, FURTHEST)
    exact = [_cut_corners(ring, inset) for ring in corners]
    rings, redo = list(exact), np.arange(len(exact))
    while len(redo):
        for at in redo:
            near = (exact[at] - exact[at][0]).astype(np.float32)
            few = cv2.approxPolyDP(near, tolerances[at], closed=True)[:, 0] + exact[at][0]
            rings[at] = few if len(few) >= 3 and tolerances[at] > EXACT / 2 else exact[at]
        # Tools that take outlines as parts of their objects have no use for such validity.
        redo = _tangled(rings) if not inset else redo[:0]
        redo = redo[tolerances[redo] > EXACT / 2]
        tolerances[redo] *= 0.7
    return rings


def _cut_corners(corners: Ring, inset: float) -> Ring:
    """Joins the middles of the pixels' edges, after moving them into the ring by `inset`."""
    ends = np.roll(corners, -1, axis=0)
    steps = np.sign(ends - corners)
    inwards = steps[:, ::-1] * (-1, 1) * np.sign(signed_area(corners)) * inset
    points = np.hstack([corners + steps / 2 + inwards, ends - steps / 2 + inwards]).reshape(-1, 2)
    return np.asarray(points[(points != np.roll(points, 1, axis=0)).any(1)])


def _tangled(rings: list[Ring]) -> NDArray[np.intp]:
    """Finds the rings with an edge that meets another. GIS programs and QuPath refuse those."""
    owners = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
    starts, ends = np.vstack(rings), np.vstack([np.roll(ring, -1, axis=0) for ring in rings])
    middles, steps = (starts + ends) / 2, ends - starts
    # If two edges meet, their middles are no further apart than the longer one is long.
    near = KDTree(middles).query_ball_point(middles, np.hypot(*steps.T) + 1e-6)
    a, b = np.repeat(np.arange(len(near)), [len(each) for each in near]), np.concatenate(near)
    meets = (np.abs(middles[a] - middles[b]) <= (np.abs(steps[a]) + np.abs(steps[b])) / 2).all(1)
    for one, other in ((a, b), (b, a)):
        sides = [_cross(steps[one], points[other] - starts[one]) for points in (starts, ends)]
        follows = (starts[one] == ends[other]).all(1) & (owners[one] == owners[other])
        meets &= (sides[0] * sides[1] <= 0) & (one != other) & ~follows
    return np.unique(owners[np.concatenate([a[meets], b[meets]])])


def _cross(one: Ring, other: Ring) -> NDArray[np.float64]:
    return np.asarray(one[:, 0] * other[:, 1] - one[:, 1] * other[:, 0])
