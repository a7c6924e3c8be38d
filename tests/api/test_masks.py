"""Lists of images, measurements and polygons from Python."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from rasterio.features import rasterize

import leanseg
from tests.commands.test_predict_maps import predict
from tests.commands.test_trained import photo, read, save_model

CLASSES = ["background", "pore", "grain"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory, thin_resnet18):
    return save_model(tmp_path_factory.mktemp("model"), tuple(CLASSES))


def sample():
    mask = np.zeros((10, 20), np.uint8)
    mask[1:4, 2:5] = mask[4, 5] = mask[8, 10:14] = 1
    mask[2, 3], mask[:, 18:] = 0, 255
    return mask


def test_a_list_gives_a_list(weights, tmp_path):
    model, path = leanseg.load(weights), tmp_path / "a.png"
    images = [path, photo(path, (30, 50))[::-1], PIL.Image.open(path).resize((20, 40))]
    for method in (model.predict, model.probabilities):
        results = method(images, flip=True)
        assert isinstance(results, list) and method([]) == []
        for image, result in zip(images, results, strict=True):
            np.testing.assert_array_equal(result, method(image, flip=True))
    with pytest.raises(leanseg.UserError, match=r"item 1 of the list: .* has the shape \(3,\)"):
        model.predict([path, np.zeros(3)])
    with pytest.raises(leanseg.UserError, match="is a folder"):
        model.predict(tmp_path)


def test_python_cleans_and_outlines_as_the_command_does(weights, tmp_path):
    model, pixels = leanseg.load(weights), photo(tmp_path / "a.png")
    for kind in ("format=png", "format=geojson"):
        assert predict(weights, tmp_path / "a.png", tmp_path / "out", kind, "min_area=300") == 0
    mask = model.predict(pixels, min_area=300)
    assert (mask == read(tmp_path / "out/a.png")).all() and (mask != model.predict(pixels)).any()
    written = json.loads((tmp_path / "out/a.geojson").read_text())["features"]
    features = leanseg.polygons(mask, model.classes)["features"]
    assert [one["geometry"] for one in features] == [one["geometry"] for one in written]
    with pytest.raises(leanseg.UserError, match="whole number"):
        model.predict(pixels, min_area=0.5)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, PIL.Image.fromarray])
def test_measure(wrap):
    rows = leanseg.measure(wrap(sample()), CLASSES, pixel_size="0.5 mm")
    assert rows[1:] == [
        {"class": "pore", "pixels": 13, "share": pytest.approx(13 / 180), "objects": 2}
        | {"area": 3.25, "unit": "mm"},
        {"class": "grain", "pixels": 0, "share": 0, "objects": 0, "area": 0, "unit": "mm"},
    ]
    objects = leanseg.measure(wrap(sample()), CLASSES, objects=True)
    assert [(row["class"], row["pixels"]) for row in objects] == [
        *(("background", 166), ("background", 1), ("pore", 9), ("pore", 4))
    ]
    assert objects[-1] == {"class": "pore", "pixels": 4, "x": 11.5, "y": 8}


def test_polygons_keep_their_holes():
    features = leanseg.polygons(sample(), CLASSES)["features"]
    pores = [f["geometry"] for f in features if f["properties"]["classification"]["name"] == "pore"]
    assert sorted(len(shape["coordinates"]) for shape in pores) == [1, 2]
    assert (rasterize(pores, (10, 20)) == (sample() == 1)).all()


@pytest.mark.parametrize("function", ["measure", "polygons"])
@pytest.mark.parametrize(
    ("mask", "classes", "advice"),
    [
        (sample(), ["background"], "has the id 1"),
        (sample(), 3, "a list of names"),
        (sample(), "pore", "a list of names"),
        (np.zeros((4, 4, 3)), CLASSES, "neither colours"),
        (np.zeros((0, 4)), CLASSES, "no pixels"),
    ],
)
def test_mistakes_get_advice(function, mask, classes, advice):
    with pytest.raises(leanseg.UserError, match=advice):
        getattr(leanseg, function)(mask, classes)
