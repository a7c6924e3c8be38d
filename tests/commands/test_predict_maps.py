"""`leanseg predict` on GeoTIFFs, and its probabilities and threshold."""

import json
import os
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from scipy.special import softmax

import leanseg
from leanseg.cli import main
from leanseg.data.io.predicted import is_predicted
from leanseg.engine.inference import predictor
from leanseg.engine.inference.geotiff import coordinates
from leanseg.outputs import RECORDS
from leanseg.processes import python_command, python_environment
from tests.commands.test_trained import CLASSES, photo, plain_model, read, save_model
from tests.data.maps import PLACE, TILED, land, write_map


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def predict(weights, source, out, *words):
    settings = [f"predict.{word}" for word in words]
    return main(["predict", f"weights={weights}", f"input={source}", f"out={out}", *settings])


def bands_of(path):
    with rasterio.open(path) as file:
        return file.read()


def test_the_mask_lies_where_its_image_does(weights, tmp_path):
    pixels = land(70, 90)
    pixels[:9] = 0
    source = write_map(tmp_path / "a.tif", pixels, nodata=0)
    for _ in range(2):  # an earlier prediction is replaced
        assert (
            predict(weights, source, tmp_path / "out", "format=geotiff", "probabilities=true") == 0
        )
    shares = softmax(plain_model(weights)(pixels), axis=0)
    expected = shares.argmax(0)
    expected[:9], shares[:, :9] = 255, np.nan
    assert len(np.unique(expected)) > 2
    with rasterio.open(tmp_path / "out/a.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (*PLACE.values(), 255)
        assert (file.block_shapes, file.compression.name) == ([(256, 256)], "deflate")
        assert file.colormap(1)[1] == (128, 0, 0, 255)
        assert json.loads(file.tags()["classes"]) == list(CLASSES)
        assert (file.read(1) != expected).sum() <= 1  # a tie
    with rasterio.open(tmp_path / "out/probabilities/a.tif") as file:
        assert (file.transform, file.descriptions) == (PLACE["transform"], CLASSES)
        np.testing.assert_allclose(file.read(), shares, atol=1e-4)
    files = sorted(p.relative_to(tmp_path / "out").as_posix() for p in tmp_path.glob("out/**/*.*"))
    files = [file for file in files if not file.startswith((RECORDS, "measurements.csv"))]
    assert files == ["a.tif", "overlays/a.jpg", "probabilities/a.tif"]
    assert all(is_predicted(tmp_path / "out" / file) for file in files)
    assert not is_predicted(source)


@pytest.mark.parametrize("size", [(530, 100), (100, 530)])
@pytest.mark.parametrize("views", [{}, {"scales": [0.6, 1.3], "flip": True}])
def test_windows_give_the_mask_of_the_array(weights, tmp_path, monkeypatch, size, views):
    monkeypatch.setattr(predictor, "WHOLE_PIXELS", 1000)
    pixels = land(*size)
    pixels[:330, :330] = 0
    source = write_map(tmp_path / "a.tif", pixels, nodata=0, **TILED)
    words = [f"{key}={value}".replace(" ", "") for key, value in views.items()]
    passes, logits = [], predictor.Predictor._logits
    monkeypatch.setattr(
        predictor.Predictor, "_logits", lambda *a: passes.extend(a[1]) or logits(*a)
    )
    assert predict(weights, source, tmp_path / "out", "format=geotiff", "tile=128", *words) == 0
    by_window = len(passes)
    expected = leanseg.load(weights).predict(pixels, tile=128, **views)
    assert by_window < len(passes) - by_window  # tiles without data are skipped
    expected[:330, :330] = 255
    np.testing.assert_array_equal(bands_of(tmp_path / "out/a.tif")[0], expected)


def test_png_masks_mention_the_key_once_and_keep_no_data(weights, tmp_path, capsys):
    pixels = land(300, 40)
    pixels[:9] = 0
    for name in "ab":
        write_map(tmp_path / f"in/{name}.tif", pixels, nodata=0)
    photo(tmp_path / "wide.png", (40, 300))
    assert predict(weights, tmp_path / "in", tmp_path / "out", "probabilities=true") == 0
    assert capsys.readouterr().out.count("predict.format=geotiff") == 1
    assert ((read(tmp_path / "out/a.png") == 255) == (pixels[..., 0] == 0)).all()
    for _ in range(2):
        assert predict(weights, tmp_path / "wide.png", tmp_path / "out", "probabilities=true") == 0
    assert "geotiff" not in capsys.readouterr().out
    for name, image in (("a", pixels), ("wide", read(tmp_path / "wide.png"))):
        expected = softmax(plain_model(weights)(image), axis=0)
        expected[:, :9] *= np.nan if name == "a" else 1
        found = np.load(tmp_path / f"out/probabilities/{name}.npy")
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_other_kinds_of_coordinates(weights, tmp_path):
    points = [GroundControlPoint(row, column, column, -row) for row in (0, 9) for column in (0, 7)]
    write_map(tmp_path / "in/points.tif", land(40, 40), transform=None, gcps=points)
    photo(tmp_path / "in/world.png")
    (tmp_path / "in/world.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    photo(tmp_path / "in/plain.jpg")
    assert predict(weights, tmp_path / "in", tmp_path / "out", "format=geotiff") == 0
    with rasterio.open(tmp_path / "out/points.tif") as file:
        assert ([p.y for p in file.gcps[0]], file.gcps[1]) == ([0, 0, -9, -9], PLACE["crs"])
    with rasterio.open(tmp_path / "out/world.tif") as file:
        assert file.transform[:6] == (2, 0, 100, 0, -2, 200)
    assert bands_of(tmp_path / "out/plain.tif").shape == (1, 45, 70)


def test_the_threshold_is_on_the_second_class(weights, tmp_path, capsys):
    two, pixels = save_model(tmp_path, ("land", "water")), photo(tmp_path / "a.png")
    water = softmax(plain_model(two)(pixels), axis=0)[1]
    threshold = np.quantile(water, 0.8)
    assert predict(two, tmp_path / "a.png", tmp_path / "out", f"threshold={threshold}") == 0
    assert (read(tmp_path / "out/a.png") != (water > threshold)).sum() <= 2
    assert predict(weights, tmp_path / "a.png", tmp_path / "out", "threshold=0.5") == 2
    assert "two classes" in capsys.readouterr().err


def test_no_file_has_its_name_before_it_is_whole(weights, tmp_path, monkeypatch):
    source, parts, seen = (
        write_map(tmp_path / "a.tif", land(530, 40)),
        predictor.Predictor.strips,
        [],
    )

    def watched(*arguments):
        for part in parts(*arguments):
            yield part
            seen.extend(path.suffix for path in tmp_path.glob("out/**/*.*"))

    monkeypatch.setattr(predictor.Predictor, "strips", watched)
    assert predict(weights, source, tmp_path / "out", "format=geotiff", "probabilities=true") == 0
    assert set(seen) == {".partial"}


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of a file")
def test_a_full_disk_leaves_no_mask(weights, tmp_path):
    import resource

    write_map(tmp_path / "a.tif", land(300, 300))
    words = f"weights={weights}", "input=a.tif", "predict.format=geotiff", "predict.overlays=false"
    result = subprocess.run(
        python_command("leanseg", "predict", *words),
        cwd=tmp_path,
        env=python_environment() | {"LEANSEG_BACKEND": "torch"},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
    )
    assert (result.returncode, "Cannot write" in result.stderr) == (2, True), result.stderr
    assert not os.listdir(tmp_path / "predictions")


def test_somebody_elses_file_stays(weights, tmp_path):
    source = write_map(tmp_path / "a.tif", land(40, 40))
    labels = write_map(tmp_path / "out/a.tif", land(40, 40, 1)).read_bytes()
    assert predict(weights, source, tmp_path / "out", "format=geotiff") == 2
    assert (tmp_path / "out/a.tif").read_bytes() == labels


def test_a_mask_that_was_corrected_in_place_is_not_replaced(weights, tmp_path, capsys):
    image, mask = write_map(tmp_path / "a.tif", land(40, 50)), tmp_path / "out" / "a.tif"
    words = [f"weights={weights}", f"input={image}", f"out={mask.parent}", "predict.format=geotiff"]
    assert main(["predict", *words]) == main(["predict", *words]) == 0
    with rasterio.open(mask, "r+") as file:
        file.write(np.full((1, 40, 50), 255, np.uint8))
    corrected = mask.read_bytes()
    assert main(["predict", *words]) == 2
    assert "edited since" in capsys.readouterr().err
    assert mask.read_bytes() == corrected


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_jpeg_2000_with_coordinates_is_recognised(tmp_path):
    for name, place in (("a.jp2", PLACE), ("b.jp2", {})):
        shape = {"height": 40, "width": 50, "count": 1, "dtype": "uint8"}
        with rasterio.open(tmp_path / name, "w", "JP2OpenJPEG", **shape, **place) as file:
            file.write(np.zeros((1, 40, 50), np.uint8))
        assert bool(coordinates(tmp_path / name)) == bool(place)


def test_a_process_that_has_not_used_gdal_yet_keeps_the_coordinates(weights, tmp_path):
    image = write_map(tmp_path / "a.tif", land(40, 50))
    words = f"weights={weights}", f"input={image}", f"out={tmp_path}/out", "predict.format=geotiff"
    command = python_command("leanseg", "predict", *words)
    subprocess.run(command, env=python_environment(), check=True)
    with rasterio.open(tmp_path / "out" / "a.tif") as mask:
        assert (mask.crs, mask.transform) == (PLACE["crs"], PLACE["transform"])


ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lat_p=39.25 +o_lon_p=0 +lon_0=18 +R=6371229"


@pytest.mark.parametrize("crs", [ROTATED_POLE, "+proj=eqearth +lon_0=11 +datum=WGS84"])
def test_a_crs_that_needs_a_sidecar_is_kept_and_a_stale_one_removed(weights, tmp_path, crs):
    source, out = write_map(tmp_path / "a.tif", land(40, 50), crs=crs), tmp_path / "out"
    assert (tmp_path / "a.tif.aux.xml").exists()
    for _ in range(2):
        assert predict(weights, source, out, "format=geotiff", "probabilities=true") == 0
        for path in (out / "a.tif", out / "probabilities/a.tif"):
            with rasterio.open(source) as image, rasterio.open(path) as file:
                assert file.crs == image.crs == rasterio.CRS.from_string(crs)
                assert file.transform == image.transform
    (tmp_path / "a.tif.aux.xml").unlink()
    write_map(source, land(40, 50))
    assert predict(weights, source, out, "format=geotiff", "overwrite=true") == 0
    assert not [*out.glob("*.xml"), *out.glob("**/*partial*")]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_control_points_need_no_crs(weights, tmp_path):
    points = [GroundControlPoint(row, column, column, -row) for row in (0, 9) for column in (0, 7)]
    place = {"transform": None, "gcps": points, "crs": rasterio.CRS()}
    source = write_map(tmp_path / "a.tif", land(40, 40), **place)
    assert predict(weights, source, tmp_path / "out", "format=geotiff") == 0
    with rasterio.open(tmp_path / "out/a.tif") as file:
        assert [point.y for point in file.gcps[0]] == [0, 0, -9, -9] and not file.gcps[1]


def test_pillows_warnings_stay_off_the_terminal(weights, tmp_path, recwarn):
    cut_off = b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01"
    PIL.Image.fromarray(land(40, 50)).save(tmp_path / "a.jpg", exif=cut_off)
    assert predict(weights, tmp_path / "a.jpg", tmp_path / "out") == 0
    assert not [one for one in recwarn if "PIL" in one.filename]
    with pytest.warns(UserWarning, match="Corrupt EXIF"):
        PIL.Image.open(tmp_path / "a.jpg").getexif()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_a_hundred_megapixels_fit_in_three_gibibytes(tmp_path):
    weights = save_model(tmp_path, tuple(map(str, range(150))), head_channels=256)
    photo(tmp_path / "huge.jpg", (10_000, 10_000))
    words = "predict", f"weights={weights}", "input=huge.jpg", "train.device=cpu"
    command = python_command("leanseg", *words)
    with subprocess.Popen(command, cwd=tmp_path, env=python_environment()) as child:
        _, status, usage = os.wait4(child.pid, 0)
    print(f"peak resident memory: {usage.ru_maxrss / 2**20:.2f} GiB")
    assert status == 0
    assert usage.ru_maxrss * 1024 < 3 * 2**30
