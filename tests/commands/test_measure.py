"""The measurements and the uncertainty of `leanseg predict`."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from rasterio.transform import from_origin
from scipy.special import softmax

from leanseg.cli import main
from leanseg.engine.inference import predictor
from leanseg.engine.records.weights import load_weights, read_info, save_weights
from tests.commands.test_predict_maps import bands_of, predict
from tests.commands.test_trained import photo, plain_model, read, save_model
from tests.commands.training import small, write_export
from tests.data.custom.exports import save
from tests.data.maps import TILED, land, write_map
from tests.engine.inference.test_objects import scipy_objects, scipy_totals

pytestmark = pytest.mark.usefixtures("thin_resnet18")
CLASSES = ("matrix", "=pore", "grain")
CELLS = ("matrix", "'=pore", "grain")


@pytest.fixture(scope="module")
def weights(tmp_path_factory, thin_resnet18):
    return save_model(tmp_path_factory.mktemp("model"), CLASSES)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def brightest_band(monkeypatch):
    """Each pixel's class is its brightest band, which gives a mask far more objects."""

    def logits(_, images):
        return torch.stack(images).permute(0, 3, 1, 2).float()

    monkeypatch.setattr(predictor.Predictor, "_logits", logits)


def table(name="out/measurements.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert all(None not in (*row, *row.values()) for row in rows)
    return rows


def column(rows, name):
    return [float(row[name]) for row in rows]


@pytest.mark.parametrize("size", [(600, 90), (90, 600)])
@pytest.mark.parametrize("min_area", [0, 100])
def test_a_tiled_map_is_measured_as_its_whole_mask(weights, brightest_band, size, min_area):
    pixels = land(*size)
    pixels[:20, :20] = 0
    write_map(Path("a.tif"), pixels, nodata=0, **TILED)
    words = "format=geotiff", "tile=128", "objects=true", f"min_area={min_area}"
    assert predict(weights, "a.tif", "out", *words) == 0
    mask, rows = bands_of("out/a.tif")[0], table()
    areas, counts = scipy_totals(mask, 3)
    assert [(row["image"], row["class"], row["unit"]) for row in rows] == [
        ("a.tif", name, "m") for name in CELLS
    ]
    assert [column(rows, "pixels"), column(rows, "objects")] == [areas, counts]
    assert column(rows, "share") == pytest.approx(np.divide(areas, 600 * 90 - 400))
    assert column(rows, "area") == pytest.approx(np.multiply(areas, 0.09))
    rows, wanted = table("out/objects.csv"), scipy_objects(mask)
    assert (min(size for _, size, *_ in wanted) >= 100) == bool(min_area) and len(wanted) > 10
    found = [(CELLS.index(r["class"]), *(float(r[k]) for k in ("pixels", "x", "y"))) for r in rows]
    np.testing.assert_allclose(sorted(found), sorted(wanted), atol=0.006)
    discs = math.pi * np.square(column(rows, "diameter")) / 4
    assert discs == pytest.approx(np.multiply(column(rows, "pixels"), 0.09))


@pytest.mark.parametrize(
    ("crs", "corner", "side", "area"),
    [
        ("EPSG:2263", (1e6, 2e5), 2, (2 * 1200 / 3937) ** 2),  # in US survey feet
        ("EPSG:3857", (0, 8_399_738), 2, 1.0034),  # at 60° north, where lengths are doubled
        ("EPSG:4326", (10, 60), 1e-5, 0.558 * 1.1141),
        ("EPSG:4326", (10, 60), 0.5, None),
        (None, (10, 60), 0.5, None),
    ],
)
def test_a_maps_areas_are_those_on_the_ground(weights, crs, corner, side, area):
    write_map(Path("a.tif"), land(40, 50), crs=crs, transform=from_origin(*corner, side, side))
    assert predict(weights, "a.tif", "out") == 0
    if area is None:
        assert "area" not in table()[0]
    else:
        assert sum(column(table(), "area")) == pytest.approx(2000 * area, rel=1e-3)


def test_the_tables_follow_the_masks_in_the_folder(weights):
    photo(Path("in/sub/=a,b.png"))
    photo(Path("-c.png"), seed=1)
    assert predict(weights, "in", "out", "objects=true") == 0
    assert list(table()[0]) == ["image", "class", "pixels", "share", "objects", "uncertainty"]
    assert list(table("out/objects.csv")[0]) == ["image", "class", "pixels", "x", "y"]
    for _ in range(2):
        assert predict(weights, "./-c.png", "out", "pixel_size=0.25um") == 0
    assert [(row["image"], row["unit"]) for row in table()] == [
        *[("sub/=a,b.png", "")] * 3,
        *[("'-c.png", "um")] * 3,
    ]
    areas = np.bincount(read("out/-c.png").ravel(), minlength=3) / 16
    assert column(table()[3:], "area") == pytest.approx(areas)
    assert {row["image"] for row in table("out/objects.csv")} == {"sub/=a,b.png"}
    assert predict(weights, "in", "out", "min_area=50") == 0
    assert len(table()) == 6 and not Path("out/objects.csv").exists()


def test_an_edited_table_is_not_replaced(weights, capsys):
    photo(Path("a.png"))
    assert predict(weights, "a.png", "out", "objects=true") == 0
    for name in ("measurements", "objects"):
        Path(f"out/{name}.csv").write_text("my notes")
    assert predict(weights, "a.png", "out") == 2
    assert "measurements.csv: was edited" in capsys.readouterr().err
    assert Path("out/measurements.csv").read_text() == "my notes"
    assert predict(weights, "a.png", "out", "overwrite=true") == 0
    assert len(table()) == 3 and Path("out/objects.csv").read_text() == "my notes"


def test_an_interrupt_keeps_the_rows_of_the_finished_masks(weights, monkeypatch):
    photo(Path("in/a.png"))
    photo(Path("in/b.png"), (30, 30))
    argmax = predictor.upsample_argmax

    def interrupted(logits, size, **options):
        if size[0] == 30:
            raise KeyboardInterrupt
        return argmax(logits, size, **options)

    monkeypatch.setattr(predictor, "upsample_argmax", interrupted)
    assert predict(weights, "in", "out") == 130
    assert {row["image"] for row in table()} == {"a.png"}


@pytest.mark.parametrize("word", ["pixel_size=0.25", "pixel_size=0mm", "pixel_size=-1m"])
def test_a_pixel_size_needs_a_length_and_a_unit(weights, word, capsys):
    assert predict(weights, "a.png", "out", word) == 2
    assert "predict.pixel_size=0.25um" in capsys.readouterr().err


@pytest.mark.parametrize("words", [(), ("probabilities=true",)])
def test_the_uncertainty_is_one_minus_the_expected_miou_where_there_is_data(weights, words):
    pixels = land(120, 300)
    pixels[:, :100] = 0
    write_map(Path("a.tif"), pixels, nodata=0)
    assert predict(weights, "a.tif", "out", *words) == 0
    shares = softmax(plain_model(weights)(pixels), axis=0)[:, :, 100:]
    masks = shares.argmax(0) == np.arange(3)[:, None, None]
    ious = (shares * masks).sum((1, 2)) / np.maximum(shares, masks).sum((1, 2))
    assert column(table(), "uncertainty") == pytest.approx([1 - ious.mean()] * 3, abs=0.01)


@pytest.mark.parametrize("more", [[], ["evaluate.tile=64"]])
def test_evaluate_finds_the_specks_that_iou_hides(weights, brightest_band, more, capsys):
    truth = np.zeros((80, 300), np.uint8)
    truth[10:30, 240:280], truth[50:55, 20:25] = 1, 1
    guess = truth.copy()
    guess[60:62, 100:103] = guess[70, 5] = guess[2, 2] = 1  # the last is on an ignored pixel
    guess[20, 250], truth[:5, :5] = 0, 255
    for name in "ab":
        save(Path(f"d/images/{name}.png"), 200 * np.eye(3, dtype=np.uint8)[guess])
        save(Path(f"d/masks/{name}.png"), truth)
    save(Path("d/classes.txt"), "\n".join(CLASSES))
    words = "data=custom data.root=d evaluate.split=all evaluate.worst=0 out=out"
    assert main(["evaluate", f"weights={weights}", *words.split(), *more]) == 0
    report, advice = json.loads(Path("out/evaluation.json").read_text()), "predict.min_area=10."
    assert report["class_iou"]["=pore"] > 0.99 and report["best_min_area"] == 10
    assert report["class_count_error"] == {"matrix": 1, "=pore": 1, "grain": None}
    assert report["class_area_error"]["=pore"] == pytest.approx(6 / 825)
    assert [row["count_error"] for row in table("out/class_iou.csv")] == ["1.0", "1.0", ""]
    printed = capsys.readouterr().out
    assert "=pore 4 +0.7% +100.0% +0.0% +0.0%" in " ".join(printed.split())
    assert advice in printed and advice in Path("out/evaluation.html").read_text("utf-8")


def test_the_least_certain_are_named_and_compared_with_val(capsys):
    assert main(["train", *small(write_export(Path("d")), "run", "train.steps=2")]) == 0
    capsys.readouterr()
    assert predict("run", "d/val/images", "out") == 0
    rows = sorted(table()[::3], key=lambda row: -float(row["uncertainty"]))
    printed, val = capsys.readouterr().out, read_info("run").uncertainty
    assert f"Least certain: {rows[0]['image']} (" in printed and "warning" not in printed
    assert val == pytest.approx(np.mean(column(rows, "uncertainty")), abs=1e-3)
    model, info = load_weights("run")
    save_weights(Path("run/model.safetensors"), model, replace(info, uncertainty=val / 3))
    assert predict("run", "d/val/images", "out") == 0
    assert f"where val's was {val / 3:.2f}" in capsys.readouterr().out
