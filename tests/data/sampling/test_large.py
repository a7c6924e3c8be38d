"""Crops of large TIFFs, by window."""

import numpy as np
import pytest

from leanseg.data.custom.pairs import PairSource
from leanseg.data.sampling.crops import TrainingCrops
from tests.data.custom.exports import read, save
from tests.data.maps import TILED, all_maps_large, land, write_map


def write_export(root, bands):
    for seed, split in enumerate(("train", "train", "val")):
        pixels = land(150, 110, bands, np.uint8 if bands == 3 else np.uint16, seed)
        save(root / f"{split}/masks/{seed}.png", (pixels[..., 0] // 100).astype(np.uint8))
        pixels[:30] = 0
        write_map(root / f"{split}/images/{seed}.tif", pixels, nodata=0, **TILED)
    return root


def test_pixels_without_data_are_ignored(tmp_path):
    report = read(write_export(tmp_path, 3))
    expected = land(150, 110, seed=2)[..., 0] // 100
    expected[:30] = 255
    np.testing.assert_array_equal(report.data_set.val.load(0)[1], expected)
    np.testing.assert_array_equal(report.data_set.val.load_mask(0), expected)
    assert report.as_json()["ignored_pixels"] == 3 * 30 * 110


@pytest.mark.parametrize(
    ("kind", "bands", "rows"),
    [("alpha", [1, 2, 3], 30), ("alpha", [1, 2, 3, 4], 0), ("nan", [1, 2], 30), ("nan", [1, 4], 0)],
)
def test_only_the_chosen_bands_and_an_unused_alpha_hide_labels(tmp_path, kind, bands, rows):
    for seed, split in enumerate(("train", "val")):
        pixels = land(150, 110, 4, np.uint8 if kind == "alpha" else np.float32, seed)
        save(tmp_path / f"{split}/masks/{seed}.png", (pixels[..., 0] // 100).astype(np.uint8))
        if kind == "alpha":
            pixels[:30, :, 3], pixels[30:, :, 3] = 0, 255
        else:
            pixels[:30, :, :3] = np.nan
        write_map(tmp_path / f"{split}/images/{seed}.tif", pixels)
    mask = read(tmp_path, bands=bands).data_set.val.load(0)[1]
    assert (mask[:rows] == 255).all() and (mask[rows:] != 255).all()


@pytest.mark.parametrize(
    ("count", "options"), [(3, {}), (5, {}), (5, {"bands": [4, 2]}), (3, {"longer_side": 90})]
)
def test_crops_by_window_are_those_of_the_whole_image(tmp_path, monkeypatch, count, options):
    data_set = read(write_export(tmp_path, count), **options).data_set
    settings = {"class_uniform": 0.5, "max_class_share": 0.6}
    crops = TrainingCrops(data_set, (48, 64), 0, scale=(0.4, 2), **settings)
    expected = [crops[k] for k in range(20)]
    all_maps_large(monkeypatch)
    if "longer_side" not in options:
        monkeypatch.delattr(PairSource, "load")
    for k, (image, mask, _) in enumerate(expected):
        np.testing.assert_allclose(crops[k][0], image, rtol=1e-6)
        np.testing.assert_array_equal(crops[k][1], mask)
