"""Windows and missing pixels, against GDAL's reading of the same files."""

import os
import sys

import numpy as np
import PIL.Image
import pytest
import rasterio
import tifffile

from leanseg.data.io import gdal
from leanseg.data.io.masks import read_mask
from leanseg.data.io.rasters import open_raster, read_image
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
    monkeypatch.setattr(gdal, "HELD_BYTES", 5000)
    pixels = land(150, 110, bands, dtype)
    pixels[:100, :70] = 0  # whole tiles, which a sparse file leaves out
    raster = open_raster(write_map(tmp_path / "a.tif", pixels, **layout), bands)
    assert raster.shape == pixels.shape
    for window in windows():
        np.testing.assert_array_equal(raster[window], pixels[window])


def test_jpeg_tiles_and_overviews(tmp_path):
    options = TILED | {"compress": "jpeg", "photometric": "ycbcr"}
    path = write_map(tmp_path / "a.tif", land(150, 110), **options)
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 4])
    raster = open_raster(path, 3)
    for window in windows():
        np.testing.assert_array_equal(raster[window], read_image(path)[window])


@pytest.mark.parametrize("chosen", [None, [3, 1]])
def test_gaps_take_the_mean_of_the_whole_band(tmp_path, chosen):
    pixels = land(150, 110, 3, np.float32)
    pixels[:40], pixels[60, :, 0] = -9999, np.nan
    path = write_map(tmp_path / "a.tif", pixels, nodata=-9999, **TILED)
    whole = pixels[..., np.subtract(chosen or [1, 2, 3], 1)]
    whole[whole == -9999] = np.nan
    whole = np.where(np.isnan(whole), np.nanmean(whole, (0, 1), np.float64), whole)
    raster = open_raster(path, None, chosen)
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
        raster = open_raster(path, bands, chosen)
        absent = absent_in(raster)
        np.testing.assert_array_equal(False if absent is None else absent, expected)


def test_infrared_that_is_marked_as_alpha_hides_nothing(tmp_path):
    pixels = land(150, 110, 4)
    pixels[:9, :, 3] = 0
    path = write_map(tmp_path / "a.tif", pixels, photometric="rgb", alpha="yes")
    for bands, chosen in ((None, None), (4, None), (3, None), (3, [1, 2, 3]), (1, [4])):
        raster = open_raster(path, bands, chosen)
        assert absent_in(raster) is None


def test_a_stack_of_pages_and_a_turned_file_are_read_too(tmp_path):
    pixels = land(20, 30, 5, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(pixels, 2, 0), imagej=True)
    tifffile.imwrite(tmp_path / "b.tif", pixels[..., 0], extratags=[(274, "H", 1, 6, True)])
    for name, expected in (("a", pixels), ("b", np.rot90(pixels[..., :1], -1))):
        raster = open_raster(tmp_path / f"{name}.tif", None)
        np.testing.assert_array_equal(raster[EVERYTHING], expected)


def test_a_cut_off_file_is_refused_at_once(tmp_path):
    path = write_map(tmp_path / "a.tif", land(150, 110), **TILED)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="cut off"):
        open_raster(path, 3)


def random_map(folder, rng):
    """Writes a file in a random profile, with some of its pixels hidden in a random way."""
    driver = rng.choice(["GTiff"] * 5 + ["COG", "JP2OpenJPEG", "PNG"])
    kinds = ["uint8", "uint16"] + ["int16"] * (driver != "PNG")
    kinds += ["int8", "int32", "uint32", "float32", "float64"] * (driver in ("GTiff", "COG"))
    dtype = np.dtype(rng.choice(kinds))
    ways = ["none", "sidecar value", "msk"] + ["alpha"] * (dtype.kind == "u" and dtype.itemsize < 4)
    way = rng.choice(ways + ["value", "value", "mask"] * (driver in ("GTiff", "COG")))
    bands = 3 if way == "alpha" or driver == "PNG" else rng.choice([1, 3, 5])
    pixels = land(150, 110, bands, np.uint8, rng.integers(99)).clip(1, 127).astype(dtype)
    hidden = np.add.outer(np.arange(150), np.arange(110)) < rng.integers(40, 140)
    options = {"driver": str(driver)}
    if driver == "GTiff":
        codecs = ["none", "deflate", "lzw", "zstd", "packbits", "lerc", "lerc_deflate"]
        options |= TILED if rng.random() < 0.5 else {"blockysize": int(rng.integers(1, 99))}
        options |= {"compress": rng.choice(codecs), "interleave": rng.choice(["band", "pixel"])}
        options |= {"sparse_ok": rng.random() < 0.5, "bigtiff": rng.choice(["yes", "no"])}
    limits = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    value = float(rng.choice([0, limits.min, np.nan if dtype.kind == "f" else 0]))
    pixels[hidden] = value
    pixels[-1, :, 0] = value  # where other bands have data, this is still a pixel
    if way == "alpha":  # with a soft edge
        alpha = np.add.outer(np.arange(150), np.arange(110)) - 60
        pixels = np.dstack([pixels, (alpha.clip(0, 9) / 9 * limits.max).astype(dtype)])
        options |= {"photometric": "rgb", "alpha": "yes"} if driver == "GTiff" else {}
    if way == "value":
        options["nodata"] = value
    path = folder / {"JP2OpenJPEG": "a.jp2", "PNG": "a.png"}.get(driver, "a.tif")
    write_map(path, pixels, ~hidden if way == "mask" else None, **options)
    if way == "sidecar value":
        band = f'<PAMRasterBand band="{{}}"><NoDataValue>{value!r}</NoDataValue></PAMRasterBand>'
        each = "".join(band.format(n + 1) for n in range(bands))
        (folder / f"{path.name}.aux.xml").write_text(f"<PAMDataset>{each}</PAMDataset>")
    if way == "msk":
        with rasterio.open(
            write_map(folder / f"{path.name}.msk", ~hidden * np.uint8(255)), "r+"
        ) as file:
            file.update_tags(**{f"INTERNAL_MASK_FLAGS_{n + 1}": 2 for n in range(bands)})
    return path, bands


@pytest.mark.parametrize("seed", range(150))
def test_any_profile_has_gdals_pixels_and_mask(tmp_path, seed):
    path, bands = random_map(tmp_path, np.random.default_rng(seed))
    with rasterio.open(path) as file:
        stored, valid = (np.moveaxis(x[:bands], 0, 2) for x in (file.read(), file.read_masks() > 0))
        if file.count > bands:  # GDAL writes JPEG 2000 without saying that its alpha is that
            valid = valid & (file.read(file.count) > 0)[..., None]
    valid = valid & (stored == stored)
    with np.errstate(over="ignore"):
        known = valid & np.isfinite(stored.astype(np.float32))
    raster = open_raster(path)
    assert raster.shape[2] == (3 if (bands, stored.dtype) == (1, np.uint8) else bands)
    for window in [EVERYTHING, *windows(4)]:
        pixels, absent = raster[window][..., :bands], absent_in(raster, window)
        own = known[window]
        np.testing.assert_array_equal(pixels[own], stored[window][own].astype(pixels.dtype))
        np.testing.assert_array_equal(False if absent is None else absent, ~valid[window].any(2))
        assert np.isfinite(pixels).all()


def test_a_no_data_tag_with_few_digits_means_the_lowest_float(tmp_path):
    band = np.array([[1, np.finfo(np.float32).min, 3]], np.float32)
    tifffile.imwrite(tmp_path / "a.tif", band, extratags=[(42113, "s", 0, "-3.40282e+38", True)])
    raster = open_raster(tmp_path / "a.tif")
    assert raster[EVERYTHING].ravel().tolist() == [1, 2, 3]
    assert absent_in(raster).tolist() == [[False, True, False]]
    untagged = open_raster(write_map(tmp_path / "b.tif", band), no_data=raster.no_data)
    assert absent_in(untagged).tolist() == [[False, True, False]]


@pytest.mark.parametrize("internal", [True, False])
def test_a_label_files_own_mask_hides_whatever_it_holds_there(tmp_path, internal):
    labels, shown = np.ones((20, 30), np.float32), np.arange(600).reshape(20, 30) > 99
    labels[~shown] = 0.5
    path = write_map(tmp_path / "a.tif", labels)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal), rasterio.open(path, "r+") as file:
        file.write_mask(shown)
    raw = read_mask(tmp_path / "a.tif")
    np.testing.assert_array_equal(raw.hidden, ~shown)
    assert (raw.values == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep names in Unicode")
def test_a_name_that_is_not_utf_8(tmp_path):
    path = write_map(tmp_path / "a.tif", land(20, 30)).rename(
        tmp_path / os.fsdecode(b"for\xeat.tif")
    )
    np.testing.assert_array_equal(read_image(path), land(20, 30))


def test_a_file_cannot_stand_for_another(tmp_path):
    other = write_map(tmp_path / "b.tif", land(9, 9))
    source = f"<SimpleSource><SourceFilename>{other}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand band="1">{source}</VRTRasterBand>'
    (tmp_path / "a.tif").write_text(
        f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTDataset>'
    )
    with pytest.raises(UserError, match="not an image"):
        read_image(tmp_path / "a.tif")


def test_libraries_log_nothing_about_a_readable_file(tmp_path, caplog, capfd):
    picture = PIL.Image.fromarray(land(20, 30, 4))
    picture.save(tmp_path / "a.tif", description='{"shape": [20, 30, 3]}', tiffinfo={65000: "x"})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), picture)
    assert not caplog.records and not capfd.readouterr().err
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:  # the user's own calls still log
        assert tiff.series and caplog.records


def test_a_copy_of_one_channel_keeps_an_ome_description_of_three(tmp_path):
    planes = np.moveaxis(land(20, 30, 3, np.uint16), 2, 0)
    tifffile.imwrite(
        tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata={"axes": "CYX"}
    )
    description = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.imwrite(tmp_path / "b.tif", planes[1], description=description.encode(), metadata=None)
    assert read_image(tmp_path / "a.ome.tif").shape == (20, 30, 3)
    np.testing.assert_array_equal(read_image(tmp_path / "b.tif"), planes[1][..., None])


def test_a_sidecar_of_statistics_changes_neither_a_pngs_bands_nor_its_labels(tmp_path):
    PIL.Image.fromarray(land(20, 30, 4)).save(tmp_path / "a.png")
    PIL.Image.fromarray(land(20, 30, 1)[..., 0] % 3).convert("P").save(
        tmp_path / "b.png", transparency=0
    )
    for name in "ab":
        (tmp_path / f"{name}.png.aux.xml").write_text("<PAMDataset></PAMDataset>")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), land(20, 30, 4)[..., :3])
    assert read_mask(tmp_path / "b.png").no_data is read_mask(tmp_path / "b.png").hidden is None


def test_a_palettes_no_data_value_is_an_index_and_no_colour(tmp_path):
    path = write_map(tmp_path / "a.tif", np.uint8([[0, 1, 2]]), nodata=0, photometric="palette")
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {0: (9, 9, 9), 1: (0, 0, 0), 2: (200, 0, 0)})
    raster = open_raster(path)
    assert absent_in(raster).tolist() == [[True, False, False]] and raster.no_data is None
