import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL import ImageOps

from leanseg.data.io.rasters import read_image
from leanseg.data.io.stored import image_header
from leanseg.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 60000, (40, 50, 7), np.uint16)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_8_bit_files_become_rgb(tmp_path, mode, suffix):
    picture = PIL.Image.fromarray(RGB).convert(mode)
    picture.save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.dtype == np.uint8 and image.flags.c_contiguous and image.flags.writeable
    np.testing.assert_array_equal(image, picture.convert("RGB"))


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk(tmp_path, suffix):
    PIL.Image.new("CMYK", (8, 8), (200, 40, 0, 51)).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}")[4, 4], (44, 172, 204), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_rotation_tags_are_applied_as_viewers_do(tmp_path, tag, suffix):
    exif = PIL.Image.Exif()
    exif[274] = tag
    path = tmp_path / f"a.{suffix}"
    PIL.Image.fromarray(RGB).save(path, exif=exif)
    expected = np.array(ImageOps.exif_transpose(PIL.Image.open(path)))
    np.testing.assert_array_equal(read_image(path), expected)
    assert image_header(path) == (*expected.shape[:2], tag)


@pytest.mark.parametrize(("bands", "kept"), [(1, 1), (3, 3), (4, 3)])
def test_16_bit_png_keeps_its_depth(tmp_path, bands, kept):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., :bands].copy()))
    image = read_image(tmp_path / "a.png")
    assert image.dtype == np.float32
    np.testing.assert_array_equal(image, DEEP[..., :kept])


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP, {"planarconfig": "contig", "compression": "lzw"}),
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (DEEP.transpose(2, 0, 1), {}),  # a page for each band
        (DEEP, {}),  # a page for each row
    ],
)
def test_every_band_of_a_tiff_is_read(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), DEEP)
    assert image_header(tmp_path / "a.tif") == (40, 50, 1)


def test_infrared_marked_as_alpha_is_kept(tmp_path):
    four = np.dstack([RGB, RGB[..., 0]])
    tifffile.imwrite(tmp_path / "a.tif", four, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), four)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", bands=3), RGB)


def test_pixels_without_data_take_their_bands_mean(tmp_path):
    band = np.array([[1, np.nan], [-9999, 3]], np.float32)
    tifffile.imwrite(tmp_path / "a.tif", band, extratags=[(42113, "s", 0, "-9999")])
    assert read_image(tmp_path / "a.tif")[..., 0].tolist() == [[1, 2], [2, 3]]


def test_other_bands_than_expected_are_refused(tmp_path):
    PIL.Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="3 bands where 13 are expected"):
        read_image(tmp_path / "a.png", bands=13)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_cut_off_file_is_refused_by_name(tmp_path, suffix, share):
    whole = cv2.imencode(f".{suffix}", RGB)[1].tobytes()
    (tmp_path / f"a.{suffix}").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UserError, match=rf"a\.{suffix}: .*cut off"):
        read_image(tmp_path / f"a.{suffix}")


def test_a_png_with_a_hole_in_it_is_refused(tmp_path):
    whole = cv2.imencode(".png", RGB)[1].tobytes()
    (tmp_path / "a.png").write_bytes(whole[:500] + whole[3000:])
    with pytest.raises(UserError, match="damaged"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(("side", "allowed"), [(20_000, True), (30_000, False)])
def test_the_pixel_limit_needs_only_the_header(tmp_path, side, allowed):
    png = cv2.imencode(".png", RGB)[1].tobytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path = tmp_path / "a.png"
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    if allowed:
        assert image_header(path) == (side, side, 1)
    else:
        with pytest.raises(UserError, match="over the limit of 500 megapixels"):
            read_image(path)
