"""Brings a mask with coordinates onto its image's grid."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio.transform import Affine
from rasterio.warp import reproject, transform_bounds

from leanseg.data.io.gdal import TIFF, Place, first_bytes, gdal, place_of, sidecars
from leanseg.data.io.images import IMAGE_SUFFIXES, reading
from leanseg.data.io.stored import image_header
from leanseg.data.io.tiffs import tiff_of
from leanseg.data.io.windows import LARGE_PIXELS, Windowed, by_blocks
from leanseg.data.source import IGNORE, Mask, Raster, Window
from leanseg.errors import UserError

SLACK = 0.25  # pixels by which two grids may differ, and still give each pixel the same label
ANY_CRS = "EPSG:3857"  # for two files without one, which GDAL would not warp


class Grid(NamedTuple):
    """The pixels of a file, and where they lie."""

    size: tuple[int, int]
    place: Place

    def corners(self, window: Window, other: "Grid") -> Any:
        """The box around a window, in the other grid's pixels: its low and its high corner."""
        rows, columns = ((span.start, span.stop) for span in window)
        xs, ys = _applied(self.place.transform, *np.meshgrid(columns, rows))
        if self.place.crs != other.place.crs:
            with gdal():
                box = transform_bounds(
                    self.place.crs, other.place.crs, xs.min(), ys.min(), xs.max(), ys.max()
                )
            xs, ys = np.meshgrid(box[::2], box[1::2])
        points = np.reshape(_applied(~other.place.transform, xs, ys)[::-1], (2, -1))
        return np.nan_to_num([points.min(axis=1), points.max(axis=1)])

    def share_in(self, other: "Grid") -> float:
        """About how much of this grid the other one covers."""
        low, high = other.corners(other.whole, self).clip(0, self.size)
        return float(np.prod((high - low) / self.size))

    @property
    def whole(self) -> Window:
        return slice(0, self.size[0]), slice(0, self.size[1])

    def transform_of(self, window: Window) -> Any:
        a, b, _, d, e, _ = self.place.transform[:6]
        left, top = _applied(self.place.transform, window[1].start, window[0].start)
        return Affine(a, b, left, d, e, top)


def other_grids(mask: Path, image: Path) -> tuple[Grid, Grid] | None:
    """The grids of a mask and its image, if both have coordinates and their pixels differ."""
    if mask.suffix.lower() not in IMAGE_SUFFIXES or _have_same_tags(mask, image):
        return None
    if not ((own := place_of(mask)) and (ground := place_of(image))):
        return None
    (*size, tag), (*ground_size, ground_tag) = image_header(mask), image_header(image)
    crs = own.crs or ground.crs or ANY_CRS
    labels = Grid((size[0], size[1]), Place(own.transform, crs))
    pixels = Grid((ground_size[0], ground_size[1]), Place(ground.transform, ground.crs or crs))
    with reading(mask):
        halves = [(slice(0, 1), slice(0, size[1])), (slice(0, size[0]), slice(0, 1))]
        moves = (labels.corners(w, pixels) - labels.corners(w, labels) for w in halves)
        is_same = size == ground_size and all(np.abs(move).max() < SLACK for move in moves)
    # GIS programs ignore a rotation tag, so coordinates say nothing about the upright picture.
    return None if is_same or (tag, ground_tag) != (1, 1) else (labels, pixels)


def on_grid(ids: Raster, mask: Path, image: Path) -> Raster:
    """A mask's class ids at its image's pixels. Ground that the mask does not cover is ignored."""
    if not (grids := other_grids(mask, image)):
        return ids
    labels, pixels = grids
    if not pixels.share_in(labels):
        raise UserError(
            f"{mask}: by its coordinates, it lies outside {image.name}. {_fix(mask, image)}"
        )

    def read(window: Window) -> Mask:
        result = np.full([span.stop - span.start for span in window], IGNORE, np.uint8)
        low, high = pixels.corners(window, labels)
        low, high = np.clip([np.floor(low) - 1, np.ceil(high) + 1], 0, labels.size).astype(int)
        source = slice(low[0], high[0]), slice(low[1], high[1])
        if np.prod(high - low) > 4 * LARGE_PIXELS and result.size > 1:  # a far finer mask
            return by_blocks(read, (max(result.shape) + 1) // 2, window)
        if (low < high).all():
            with reading(mask), gdal():
                reproject(
                    ids[source],
                    result,
                    labels.transform_of(source),
                    src_crs=labels.place.crs,
                    dst_transform=pixels.transform_of(window),
                    dst_crs=pixels.place.crs,
                    init_dest_nodata=False,
                )
        return result

    return Windowed(pixels.size, read)


def uncovered(mask: Path, image: Path) -> str:
    """A warning for a mask that leaves some of its image without labels, or else ""."""
    grids = other_grids(mask, image)
    if not grids or (share := grids[1].share_in(grids[0])) > 0.99:
        return ""
    return (
        f"by their coordinates, {mask.name} covers about {share:.0%} of it, and the rest is "
        f"ignored. {_fix(mask, image)}"
    )


def _fix(mask: Path, image: Path) -> str:
    command = [
        "rio",
        "edit-info",
        str(mask),
        "--like",
        str(image),
        "--crs=like",
        "--transform=like",
    ]
    return f"If the two match pixel for pixel, correct the mask with: {shlex.join(command)}"


def _have_same_tags(*paths: Path) -> bool:
    """A quick test for the usual case: GDAL takes longer over a CRS than over a small tile."""
    with reading(paths[0]):
        if not all(first_bytes(path) in TIFF and not sidecars(path) for path in paths):
            return False
    one, other = map(tiff_of, paths)
    return one.geo_tags == other.geo_tags and one.shape[:2] == other.shape[:2]


def _applied(transform: Any, xs: Any, ys: Any) -> tuple[Any, Any]:
    a, b, c, d, e, f = transform[:6]
    return a * xs + b * ys + c, d * xs + e * ys + f
