"""Training and scoring on maps that are read by window."""

import json

import numpy as np
import pytest
import rasterio

from leanseg.cli import main
from leanseg.data.custom.pairs import PairSource
from leanseg.engine.inference import predictor
from tests.commands.training import small
from tests.data.maps import TILED, all_maps_large, land, write_map

pytestmark = pytest.mark.usefixtures("thin_resnet18")


def test_validation_and_evaluate_score_a_map_as_predict_draws_it(tmp_path, monkeypatch):
    for seed, split in enumerate(("train", "train", "val")):
        pixels = land(300, 110, 2, np.int16, seed)
        labels = np.uint8(pixels[..., 0] > 127)
        pixels[:30] = -9999
        write_map(tmp_path / f"d/{split}/images/{seed}.tif", pixels, nodata=-9999, **TILED)
        write_map(tmp_path / f"d/{split}/masks/{seed}.tif", labels, **TILED)
    all_maps_large(monkeypatch)
    monkeypatch.setattr(predictor, "WHOLE_PIXELS", 1000)
    monkeypatch.setattr(predictor, "TILE", 128)
    monkeypatch.delattr(PairSource, "load")
    run = tmp_path / "run"
    assert main(["train", *small(tmp_path / "d", run)]) == 0
    assert main(["evaluate", f"weights={run}"]) == 0
    words = [f"input={tmp_path}/d/val/images", f"out={tmp_path}/out", "predict.format=geotiff"]
    assert main(["predict", f"weights={run}", *words]) == 0
    with rasterio.open(tmp_path / "out/2.tif") as file:
        cells = 2 * labels[30:] + file.read(1)[30:]
    expected = np.bincount(cells.ravel(), minlength=4).reshape(2, 2)
    report = json.loads((run / "evaluation/evaluation.json").read_text())
    assert report["confusion"] == expected.tolist()
    miou = np.mean(expected.diagonal() / (expected.sum(0) + expected.sum(1) - expected.diagonal()))
    assert json.loads((run / "summary.json").read_text())["miou"] == pytest.approx(miou)
