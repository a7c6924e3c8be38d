"""The files are mostly packed by hand, and the answers come from the formats' definitions."""

import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile

from leanseg.data.io.images import upright
from leanseg.data.io.rasters import read_image
from leanseg.data.io.stored import image_header
from leanseg.errors import UserError

HEIGHT, WIDTH = 6, 10


def noise(top, bands):
    values = np.random.default_rng(0).integers(0, top + 1, (HEIGHT, WIDTH, bands))
    values[0, 0], values[0, 1] = 0, top
    return values


def assert_reads(path, values, top):
    """Up to 8 bits fill 0 to 255 as RGB, and deeper values stay as they are."""
    image = read_image(path)
    assert image.dtype == (np.uint8 if top < 256 else np.float32)
    if top < 256:
        values = np.rint(values * 255 / top).repeat(3 if values.shape[2] == 1 else 1, axis=2)
    np.testing.assert_array_equal(image, values)
    assert image_header(path) == (HEIGHT, WIDTH, 1)


def packed_rows(values, bits):
    digits = values.reshape(len(values), -1, 1) >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1)


def save_tiff(path, strip, bits, photometric, tags=None):
    """Big-endian, with one strip. `bits` has a number for each band, and a float is a fraction."""
    tags = {256: [WIDTH], 257: [HEIGHT], 258: bits, 259: [1], 273: [8], 277: [len(bits)]} | {
        278: [HEIGHT],
        279: [len(strip)],
        **({} if photometric is None else {262: [photometric]}),
        **(tags or {}),
    }
    body, entries = strip + bytes(len(strip) % 2), b""
    for code, values in sorted(tags.items()):
        kind, raw = 3, b""
        for value in values:
            kind = 5 if isinstance(value, float) else 3
            raw += struct.pack(">II", round(value * 1e4), 10**4) if kind == 5 else value.to_bytes(2)
        if len(raw) > 4:
            body, raw = body + raw, struct.pack(">I", 8 + len(body))
        entries += struct.pack(">HHI4s", code, kind, len(values), raw)
    head = struct.pack(">4sI", b"MM\0*", 8 + len(body))
    path.write_bytes(head + body + len(tags).to_bytes(2) + entries + bytes(4))
    return path


def tiff_of(folder, values, bits, photometric, tags=None):
    strip = packed_rows(values, bits).tobytes()
    return save_tiff(folder / "a.tif", strip, [bits] * values.shape[2], photometric, tags)


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["black", "white", "untagged", "rgb"])
def test_tiffs_of_every_depth(tmp_path, bits, kind):
    top = 2**bits - 1
    values = noise(top, 3 if kind == "rgb" else 1)
    stored = top - values if kind == "white" else values
    photometric = {"white": 0, "black": 1, "rgb": 2}.get(kind)
    assert_reads(tiff_of(tmp_path, stored, bits, photometric), values, top)


def test_white_as_zero_spares_alpha_and_the_no_data_value(tmp_path):
    grey = noise(255, 1)
    alpha = np.where(grey > 99, 255, 0)
    path = tiff_of(tmp_path, np.dstack([255 - grey, alpha]), 8, 0, {338: [2]})
    np.testing.assert_array_equal(read_image(path, 2), np.dstack([grey, alpha]))
    band = np.array([[65534, 0], [65532, 65533]], np.uint16)
    tifffile.imwrite(path, band, photometric="miniswhite", extratags=[(42113, "s", 0, "0")])
    assert read_image(path)[..., 0].tolist() == [[1, 2], [3, 2]]


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_palette_tiffs(tmp_path, bits):
    indices = noise(2**bits - 1, 1)
    palette = np.random.default_rng(1).integers(0, 256, (2**bits, 3))
    path = tiff_of(tmp_path, indices, bits, 3, {320: (257 * palette).T.ravel().tolist()})
    assert_reads(path, palette[indices[..., 0]], 255)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("alpha", [0, 1])
def test_cmyk_tiffs(tmp_path, bits, alpha):
    top = 2**bits - 1
    inks = noise(top, 4 + alpha)
    light = (1 - inks[..., :3] / top) * (1 - inks[..., 3:4] / top)
    image = read_image(tiff_of(tmp_path, inks, bits, 5, {338: [2]} if alpha else {}))
    np.testing.assert_allclose(image, light * max(top, 255), atol=1)


@pytest.mark.parametrize("tag", range(1, 9))
def test_cmyk_tiffs_with_any_rotation(tmp_path, tag):
    inks = noise(255, 4)
    rgb = (255 - inks[..., :3]) * (1 - inks[..., 3:] / 255)
    image = read_image(tiff_of(tmp_path, inks, 8, 5, {274: [tag]}))
    np.testing.assert_allclose(image, upright(rgb, tag), atol=1)


def ycbcr(rgb, red=0.299, blue=0.114):
    luma = rgb @ [red, 1 - red - blue, blue]
    return luma, (rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)


@pytest.mark.parametrize("tag", range(1, 9))
def test_ycbcr_tiffs_with_any_rotation(tmp_path, tag):
    rgb = noise(255, 3)
    stored = np.rint(np.dstack(ycbcr(rgb)) + np.array([0, 128, 128])).clip(0, 255).astype(int)
    image = read_image(tiff_of(tmp_path, stored, 8, 6, {274: [tag], 530: [1, 1]}))
    np.testing.assert_allclose(image, upright(rgb, tag), atol=2)


def test_subsampled_ycbcr_with_the_coefficients_and_range_of_video(tmp_path):
    rgb = noise(255, 3)[::2, ::2]
    luma, blue, red = ycbcr(rgb, 0.2126, 0.0722)
    blocks = [16 + luma * 219 / 255] * 4 + [128 + each * 224 / 255 for each in (blue, red)]
    strip = np.rint(np.dstack(blocks)).astype(np.uint8).tobytes()
    tags = {529: [0.2126, 0.7152, 0.0722], 532: [16.0, 235.0, 128.0, 240.0, 128.0, 240.0]}
    image = read_image(save_tiff(tmp_path / "a.tif", strip, [8] * 3, 6, tags | {530: [2, 2]}))
    np.testing.assert_allclose(image, rgb.repeat(2, 0).repeat(2, 1), atol=3)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg", "tifffile's jpeg"])
def test_ycbcr_is_converted_once_whatever_the_compression(tmp_path, compression):
    picture, path = PIL.Image.new("RGB", (32, 16), (200, 40, 90)), tmp_path / "a.tif"
    if compression == "tifffile's jpeg":
        tifffile.imwrite(path, np.array(picture), compression="jpeg")
    else:
        picture.convert("YCbCr").save(path, compression=compression)
    np.testing.assert_allclose(read_image(path), picture, atol=4)


@pytest.mark.parametrize("tag", [1, 3, 6])
def test_lab_tiffs(tmp_path, tag):
    lab = noise(255, 3) - np.array([0, 128, 128])
    y = (lab[..., 0] / 2.55 + 16) / 116
    f = np.dstack([y + lab[..., 1] / 500, y, y - lab[..., 2] / 200])
    xyz = np.where(f > 6 / 29, f**3, (f - 4 / 29) * 108 / 841) * [0.9642, 1, 0.8249]  # D50
    primaries = [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]
    light = (xyz @ np.linalg.inv(primaries).T).clip(0, 1)
    rgb = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    stored = lab % 256
    image = read_image(tiff_of(tmp_path, stored, 8, 8, {274: [tag]}))
    errors = np.abs(image - 255 * upright(rgb, tag))
    assert errors.mean() < 1 and errors.max() < 20  # Pillow interpolates in a table


@pytest.mark.parametrize(
    ("bands", "bits", "photometric", "tags", "cause"),
    [
        (3, 16, 8, {}, "CIELAB"),
        (3, 8, 10, {}, "ITULAB"),
        (3, 16, 6, {530: [1, 1]}, "YCBCR"),
        (4, 8, 5, {332: [2]}, "SEPARATED"),
        (4, 32, 5, {339: [3] * 4}, "SEPARATED"),
        (1, 16, 32803, {}, "CFA"),
        (1, 64, 1, {339: [6]}, "complex"),
        (3, 8, 9, {}, "ICCLAB"),
        (4, 4, 5, {}, "SEPARATED"),
        (1, 8, 1, {259: [34661]}, "codec"),
    ],
)
def test_tiffs_that_cannot_be_converted_say_why(tmp_path, bands, bits, photometric, tags, cause):
    with pytest.raises(UserError, match=rf"a\.tif: .*cannot read .*{cause}.* Save it as"):
        read_image(tiff_of(tmp_path, noise(1, bands), bits, photometric, tags))


def test_a_stack_of_palette_images_is_not_taken_for_its_first(tmp_path):
    stack, colours = np.zeros((2, 40, 50), np.uint8), np.zeros((3, 256), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="palette", colormap=colours)
    with pytest.raises(UserError, match="stack of 2"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("top", [1, 15, 101, 255, 256, 1000, 4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_with_any_maxval(tmp_path, magic, top):
    values = noise(top, 3 if magic in ("P3", "P6") else 1)
    body = values.astype(">u2" if top > 255 else "u1").tobytes()
    if magic in ("P2", "P3"):
        body = " ".join(map(str, values.ravel())).replace(" ", " # 7\n", 1).encode()
    path = tmp_path / "a.ppm"
    path.write_bytes(f"{magic}\n# made by hand\n{WIDTH} {HEIGHT}\n{top}\n".encode() + body)
    assert_reads(path, values, top)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="cut off"):
        read_image(path)


def save_jpeg2000(path, values, bits, codec="jp2"):
    kind = np.int16 if values.min() < 0 else np.uint16 if bits > 8 else np.uint8
    options = {"codecformat": codec, "bitspersample": bits, "planar": False}
    path.write_bytes(imagecodecs.jpeg2k_encode(values.astype(kind), reversible=True, **options))
    return path


@pytest.mark.parametrize("bits", [1, 4, 8, 9, 12, 16])
@pytest.mark.parametrize("bands", [1, 3, 4, 6])
@pytest.mark.parametrize("codec", ["jp2", "j2k"])
def test_jpeg_2000_keeps_its_depth_and_bands(tmp_path, bits, bands, codec):
    values = noise(2**bits - 1, bands)
    path = save_jpeg2000(tmp_path / "a.jp2", values, bits, codec)
    assert_reads(path, values[..., :3] if (bits, bands) == (1, 4) else values, 2**bits - 1)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_jpeg_2000_loses_true_alpha(tmp_path, bits):
    top = 2**bits - 1
    values, shown = np.dstack([noise(top, 3), top * noise(1, 1)]), noise(1, 1)[..., 0] > 0
    image = read_image(save_jpeg2000(tmp_path / "a.jp2", values, bits))
    np.testing.assert_array_equal(image[shown], values[shown, :3])


def test_signed_jpeg_2000(tmp_path):
    values = noise(4095, 1) - 1024
    assert_reads(save_jpeg2000(tmp_path / "a.jp2", values, 16), values, 65535)


@pytest.mark.parametrize("share", [0.05, 0.2, 0.8])
def test_a_cut_off_jpeg_2000_is_refused(tmp_path, share):
    path = save_jpeg2000(tmp_path / "a.jp2", noise(65535, 3), 16)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match="cut off"):
        read_image(path)


@pytest.mark.parametrize("top", [255, 65535])
def test_cmyk_in_jpeg_2000(tmp_path, top):
    path = save_jpeg2000(tmp_path / "a.jp2", inks := noise(top, 4), top.bit_length())
    raw = bytearray(path.read_bytes())
    raw[raw.index(b"colr") + 10] = 12
    path.write_bytes(raw)
    light = (1 - inks[..., :3] / top) * (1 - inks[..., 3:] / top)
    np.testing.assert_allclose(read_image(path), light * top, atol=1)


ADAM7 = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)


@pytest.mark.parametrize(("bits", "bands"), [(2, 1), (4, 1), (16, 1), (16, 2), (16, 3), (16, 4)])
@pytest.mark.parametrize("extra", ["none", "interlace", "gamma", "clear colour"])
def test_pngs_of_every_depth(tmp_path, bits, bands, extra):
    values, interlaced = noise(2**bits - 1, bands), extra == "interlace"
    passes = [*ADAM7, (1, 0, 2, 1)] if interlaced else [(0, 0, 1, 1)]
    parts = [packed_rows(values[y::down, x::across], bits) for y, x, down, across in passes]
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[bands]
    chunks = [b"IHDR" + struct.pack(">IIBBxxB", WIDTH, HEIGHT, bits, kind, interlaced)]
    chunks += [b"gAMA" + (100_000).to_bytes(4)] * (extra == "gamma")
    chunks += [b"tRNS" + bytes(2 * bands)] * (extra == "clear colour" and bands in (1, 3))
    rows = b"".join(b"\0" + row.tobytes() for part in parts for row in part)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = ((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert_reads(tmp_path / "a.png", values[..., : 1 if bands < 3 else 3], 2**bits - 1)
