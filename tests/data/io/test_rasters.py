"""Windows and missing pixels, against GDAL's reading of the same files."""

import numpy as np
import pytest
import rasterio
import tifffile

from leanseg.data.io import tiff_windows
from leanseg.data.io.images import read_bands, read_image
from leanseg.data.io.rasters import open_raster
from leanseg.data.source import EVERYTHING, absent_in
from leanseg.errors import UserError
from tests.data.maps import TILED, land, write_map

LAYOUTS = [
    {},
    {"interleave": "band"},
    {"endianness": "big"},
    {"compress": "lzw", "predictor": 2, "blockysize": 7},
    {"compress": "zstd", "bigtiff": "yes", "interleave": "band"},
    TILED,
    TILED | {"compress": "none", "interleave": "band"},
    TILED | {"sparse_ok": True},
]


def windows(count=12):
    rng = np.random.default_rng(0)
    for _ in range(count):
        ends = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (150, 110))
        yield tuple(slice(*map(int, pair)) for pair in ends)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bands", "dtype"), [(3, np.uint8), (5, np.uint16), (1, np.int16)])
def test_every_window_is_that_of_the_array(tmp_path, monkeypatch, layout, bands, dtype):
    monkeypatch.setattr(tiff_windows, "HELD_BYTES", 5000)
    pixels = land(150, 110, bands, dtype)
    pixels[:100, :70] = 0  # whole tiles, which a sparse file leaves out
    with open_raster(write_map(tmp_path / "a.tif", pixels, **layout), bands) as raster:
        assert raster.shape == pixels.shape
        for window in windows():
            np.testing.assert_array_equal(raster[window], pixels[window])


def test_jpeg_tiles_and_overviews(tmp_path):
    options = TILED | {"compress": "jpeg", "photometric": "ycbcr"}
    path = write_map(tmp_path / "a.tif", land(150, 110), **options)
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 4])
    with open_raster(path, 3) as raster:
        for window in windows():
            np.testing.assert_array_equal(raster[window], read_image(path)[window])


@pytest.mark.parametrize("chosen", [None, [3, 1]])
def test_gaps_take_the_mean_of_the_whole_band(tmp_path, chosen):
    pixels = land(150, 110, 3, np.float32)
    pixels[:40], pixels[60, :, 0] = -9999, np.nan
    path = write_map(tmp_path / "a.tif", pixels, nodata=-9999, **TILED)
    whole = read_bands(path, chosen) if chosen else read_image(path)
    with open_raster(path, None, chosen) as raster:
        for window in windows():
            np.testing.assert_allclose(raster[window], whole[window], rtol=1e-6)


@pytest.mark.parametrize("kind", ["tag", "deep tag", "nan", "alpha", "mask", "none"])
def test_absent_pixels_are_those_of_gdals_mask(tmp_path, kind):
    pixels = land(150, 110, 3, {"deep tag": np.uint16, "nan": np.float32}.get(kind, np.uint8))
    shown = np.add.outer(np.arange(150), np.arange(110)) > 80
    pixels[~shown] = np.nan if kind == "nan" else 0
    pixels[100, :, 0] = 0  # one band at the no-data value is still a pixel
    options = {
        "tag": {"nodata": 0},
        "deep tag": {"nodata": 0},
        "nan": {"nodata": np.nan},
        "alpha": {"photometric": "rgb", "alpha": "yes"},
        "mask": {"shown": shown},
    }.get(kind, {})
    pixels = np.dstack([pixels, shown * np.uint8(255)]) if kind == "alpha" else pixels
    path = write_map(tmp_path / "a.tif", pixels, **TILED, **options)
    with rasterio.open(path) as file:
        expected = file.dataset_mask() == 0
    assert expected.any() == (kind != "none")
    for bands, chosen in ((None, None), (3, None), (2, [3, 1])):
        with open_raster(path, bands, chosen) as raster:
            absent = absent_in(raster)
        np.testing.assert_array_equal(False if absent is None else absent, expected)


def test_infrared_that_is_marked_as_alpha_hides_nothing(tmp_path):
    pixels = land(150, 110, 4)
    pixels[:9, :, 3] = 0
    path = write_map(tmp_path / "a.tif", pixels, photometric="rgb", alpha="yes")
    for bands, chosen in ((None, None), (4, None), (3, None), (3, [1, 2, 3]), (1, [4])):
        with open_raster(path, bands, chosen) as raster:
            assert absent_in(raster) is None


def test_a_stack_of_pages_and_a_turned_file_are_read_too(tmp_path):
    pixels = land(20, 30, 5, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(pixels, 2, 0), imagej=True)
    tifffile.imwrite(tmp_path / "b.tif", pixels[..., 0], extratags=[(274, "H", 1, 6, True)])
    for name, expected in (("a", pixels), ("b", np.rot90(pixels[..., :1], -1))):
        with open_raster(tmp_path / f"{name}.tif", None) as raster:
            np.testing.assert_array_equal(raster[EVERYTHING], expected)


def test_a_cut_off_file_is_refused_at_once(tmp_path):
    path = write_map(tmp_path / "a.tif", land(150, 110), **TILED)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="cut off"), open_raster(path, 3):
        pass
