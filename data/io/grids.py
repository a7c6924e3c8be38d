"""Brings a mask with coordinates onto its image's grid."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.warp import transform

from leanseg.data.io.gdal import TIFF, Place, first_bytes, gdal, is_map, place_of, sidecars
from leanseg.data.io.images import IMAGE_SUFFIXES, reading
from leanseg.data.io.stored import image_header
from leanseg.data.io.tiffs import tiff_of
from leanseg.data.io.windows import LARGE_PIXELS, Windowed, by_blocks
from leanseg.data.source import IGNORE, Mask, Raster, Window
from leanseg.errors import UserError

SLACK = 0.25  # pixels by which two grids may differ, and still give each pixel the same label
STRAIGHT = 16  # pixels over which a change of CRS is taken to be linear


class Grid(NamedTuple):
    """A file's height and width in pixels, and its coordinates."""

    size: Sequence[int]
    place: Place

    def seen_in(self, other: "Grid", rows: Any, columns: Any) -> NDArray[np.float64]:
        """Maps a lattice of this grid's rows and columns to the other's rows and columns."""
        xs, ys = _applied(self.place.transform, *np.meshgrid(columns, rows))
        if self.place.crs and other.place.crs and self.place.crs != other.place.crs:
            with gdal():
                points = transform(self.place.crs, other.place.crs, xs.ravel(), ys.ravel())
            xs, ys = np.reshape(points, (2, *xs.shape))
        return np.nan_to_num(_applied(~other.place.transform, xs, ys)[::-1], nan=-1).clip(-1e9, 1e9)

    def lattice(self) -> list[Any]:
        return [np.linspace(0, side, 9) for side in self.size]

    def share_in(self, other: "Grid") -> float:
        """Estimates the share of this grid that the other one covers."""
        points = self.seen_in(other, *self.lattice()).reshape(2, -1).T
        low, high = points.min(axis=0), points.max(axis=0)
        inside = high.clip(0, other.size) - low.clip(0, other.size)
        return float(np.prod(inside / np.maximum(high - low, 1e-9)))


def other_grids(mask: Path, image: Path) -> tuple[Grid, Grid] | None:
    """The grids of a mask and its image, if both have coordinates and their pixels differ."""
    is_raster = mask.suffix.lower() in IMAGE_SUFFIXES
    if not (is_raster and is_map(mask)) or _have_same_tags(mask, image):
        return None
    if not ((own := place_of(mask)) and (ground := place_of(image))):
        return None
    (*size, tag), (*ground_size, ground_tag) = image_header(mask), image_header(image)
    labels, pixels = Grid(size, own), Grid(ground_size, ground)
    try:
        there, here = (pixels.seen_in(grid, *pixels.lattice()) for grid in (labels, pixels))
    except Exception as error:  # rasterio keeps GDAL's error classes private
        message = f"its coordinates cannot be turned into those of {image.name} ({error})"
        raise UserError(f"{mask}: {message}. {_fix(mask, image)}") from None
    is_same = size == ground_size and np.abs(there - here).max() < SLACK
    is_same = is_same or (_is_placeholder(labels) and _are_apart(labels, pixels))
    # GIS programs ignore a rotation tag, so coordinates say nothing about the upright picture.
    return None if is_same or (tag, ground_tag) != (1, 1) else (labels, pixels)


def _is_placeholder(grid: Grid) -> bool:
    """Whether the coordinates only count pixels, as those that scripts give a plain array do."""
    a, b, c, d, e, f = grid.place.transform[:6]
    return (a, b, c, d, abs(e)) == (1, 0, 0, 0, 1) and abs(f) in (0, grid.size[0])


def _are_apart(labels: Grid, pixels: Grid) -> bool:
    """Whether two grids do not overlap, or have one size but cover very different areas."""
    span = np.ptp(pixels.seen_in(labels, *pixels.lattice()), axis=(1, 2))
    is_dwarfed = labels.size == pixels.size and span.prod() < np.prod(labels.size) / 1000
    return bool(is_dwarfed or pixels.share_in(labels) < 1e-9)


def on_grid(ids: Raster, mask: Path, image: Path) -> Raster:
    """Gives each pixel of an image the class id under its centre, or IGNORE outside the mask."""
    if not (grids := other_grids(mask, image)):
        return ids
    labels, pixels = grids
    if _are_apart(labels, pixels):
        message = f"by its coordinates, it lies outside {image.name}, or dwarfs it"
        raise UserError(f"{mask}: {message}. {_fix(mask, image)}")

    def read(window: Window) -> Mask:
        rows, columns = np.floor(_centres(pixels, labels, window)).astype(np.intp)
        inside = (rows >= 0) & (rows < labels.size[0]) & (columns >= 0) & (columns < labels.size[1])
        result = np.full(inside.shape, IGNORE, np.uint8)
        rows, columns = rows[inside], columns[inside]
        if len(rows):
            top, left, bottom, right = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
            if (bottom - top) * (right - left) > 4 * LARGE_PIXELS:  # a far finer mask
                return by_blocks(read, (max(result.shape) + 1) // 2, window)
            result[inside] = ids[top:bottom, left:right][rows - top, columns - left]
        return result

    return Windowed(pixels.size, partial(by_blocks, read, 512))


def _centres(grid: Grid, other: Grid, window: Window) -> NDArray[np.float64]:
    """Maps a window's pixel centres to another grid, by interpolating in a coarse lattice."""
    lines = [np.divmod(np.arange(span.start, span.stop), STRAIGHT) for span in window]
    lattice = (np.arange(cells[0], cells[-1] + 2) * STRAIGHT + 0.5 for cells, _ in lines)
    points = grid.seen_in(other, *lattice)
    for axis, (cells, rests) in enumerate(lines, 1):
        first, step = (p.take(cells - cells[0], axis) for p in (points, np.diff(points, axis=axis)))
        points = first + step * np.expand_dims(rests / STRAIGHT, 2 - axis)
    return points + 1e-6  # so that rounding does not decide for a centre that lies on an edge


def uncovered(mask: Path, image: Path) -> str:
    """Words a warning if a mask covers only a part of its image, and otherwise returns ""."""
    grids = other_grids(mask, image)
    if not grids or (share := grids[1].share_in(grids[0])) > 0.99:
        return ""
    return (
        f"by their coordinates, {mask.name} covers about {share:.0%} of it, and the rest is "
        f"ignored. {_fix(mask, image)}"
    )


def _fix(mask: Path, image: Path) -> str:
    crs = ["--crs=like"] if (place := place_of(image)) and place.crs else []
    command = ["rio", "edit-info", str(mask), "--like", str(image), "--transform=like", *crs]
    return (
        "If the two match pixel for pixel, save the mask without coordinates, or correct them "
        f"with: {shlex.join(command)}"
    )


def _have_same_tags(*paths: Path) -> bool:
    """Whether two TIFFs have the same coordinate tags: far quicker than asking GDAL for a CRS."""
    with reading(paths[0]):
        if not all(first_bytes(path) in TIFF and not sidecars(path) for path in paths):
            return False
    one, other = map(tiff_of, paths)
    return one.geo_tags == other.geo_tags and one.shape[:2] == other.shape[:2]


def _applied(affine: Any, xs: Any, ys: Any) -> tuple[Any, Any]:
    a, b, c, d, e, f = affine[:6]
    return a * xs + b * ys + c, d * xs + e * ys + f
