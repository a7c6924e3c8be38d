"""GeoTIFFs as GDAL writes them."""

import numpy as np
import rasterio
from rasterio.transform import from_origin

from leanseg.data import source
from leanseg.data.io import stored, windows

PLACE = {"crs": "EPSG:32633", "transform": from_origin(500_000, 4_600_000, 0.3, 0.3)}
TILED = {"tiled": True, "blockxsize": 32, "blockysize": 48, "compress": "deflate"}


def land(height, width, bands=3, dtype=np.uint8, seed=0):
    """Blotches without a 0."""
    cells = np.random.default_rng(seed).integers(1, 256, (height // 8 + 1, width // 8 + 1, bands))
    return cells.repeat(8, 0).repeat(8, 1)[:height, :width].astype(dtype)


def write_map(path, pixels, shown=None, **options):
    """`shown` becomes GDAL's mask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, bands = np.atleast_3d(pixels).shape
    shape = {"height": height, "width": width, "count": bands, "dtype": pixels.dtype}
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(path, "w", **shape, **{"driver": "GTiff", **PLACE, **options}) as file,
    ):
        file.write(np.moveaxis(np.atleast_3d(pixels), 2, 0))
        if shown is not None:
            file.write_mask(shown)
    return path


def all_maps_large(monkeypatch):
    """Has even small maps read by window, in blocks of 32 pixels, and never whole."""
    monkeypatch.setattr(windows, "LARGE_PIXELS", 100)
    monkeypatch.setattr(stored, "LARGE_PIXELS", 100)
    monkeypatch.setattr(source.blocks, "__defaults__", (32,))
