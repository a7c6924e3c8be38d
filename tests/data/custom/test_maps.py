"""Labels with coordinates, and maps that the check reads by window."""

import shlex
import subprocess
import sys
import tracemalloc
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.transform import Affine
from rasterio.warp import calculate_default_transform, transform

from tests.data.custom.exports import COLOURS, assert_recalled, masks_by_name, read, save
from tests.data.maps import PLACE, TILED, all_maps_large, land, write_map

LEFT, TOP, SIDE = 500_000, 4_600_000, 0.3  # as in PLACE


def labels(height=96, width=80, seed=0):
    return land(height, width, 1, seed=seed + 10)[..., 0] % 3


def export(root, write_mask, count=3):
    for seed in range(count):
        write_map(root / f"images/{seed}.tif", land(96, 80, seed=seed))
        write_mask(root / f"masks/{seed}.tif", seed)
    return root


def at_pixel_centres(path):
    """The mask's value under each pixel of the image, point by point. 255 is outside."""
    rows, columns = np.mgrid[:96, :80].reshape(2, -1) + 0.5
    with rasterio.open(path) as file:
        xs, ys = transform(PLACE["crs"], file.crs, LEFT + SIDE * columns, TOP - SIDE * rows)
        rows, columns = np.array(rasterio.transform.rowcol(file.transform, xs, ys))
        inside = (rows >= 0) & (rows < file.height) & (columns >= 0) & (columns < file.width)
        values = file.read(1)[rows * inside, columns * inside]
    return np.where(inside, values, 255).reshape(96, 80)


def in_degrees():
    box = LEFT - 3, TOP - 96 * SIDE - 3, LEFT + 80 * SIDE + 3, TOP + 3
    return calculate_default_transform(PLACE["crs"], "EPSG:4326", 80, 96, *box)[0]


GRIDS = {  # the mask's size, its coordinates, and whether some of the image has no labels
    "shifted": ((96, 80), {"transform": Affine(SIDE, 0, LEFT + 6, 0, -SIDE, TOP)}, True),
    "larger": ((200, 200), {"transform": Affine(SIDE, 0, LEFT - 9, 0, -SIDE, TOP + 6)}, False),
    "coarser": ((32, 27), {"transform": Affine(0.9, 0, LEFT, 0, -0.9, TOP)}, False),
    "finer": ((288, 240), {"transform": Affine(0.1, 0, LEFT, 0, -0.1, TOP)}, False),
    "south up": ((96, 80), {"transform": Affine(SIDE, 0, LEFT, 0, SIDE, TOP - 96 * SIDE)}, False),
    "transposed": ((80, 96), {"transform": Affine(0, SIDE, LEFT, -SIDE, 0, TOP)}, False),
    "turned": (
        (200, 200),
        {"transform": Affine(0.3137, 0.0719, LEFT - 20.003, 0.0719, -0.3137, TOP + 5)},
        False,
    ),
    "in degrees": ((110, 110), {"transform": in_degrees(), "crs": "EPSG:4326"}, False),
}


@pytest.mark.parametrize("by_window", [False, True])
@pytest.mark.parametrize("grid", GRIDS)
def test_a_mask_is_brought_onto_its_images_grid(tmp_path, monkeypatch, grid, by_window):
    size, place, is_partial = GRIDS[grid]
    root = export(tmp_path / "d", lambda path, seed: write_map(path, labels(*size, seed), **place))
    if by_window:
        all_maps_large(monkeypatch)
    report = read(root, resize_masks=True)
    assert report.errors == []
    assert sum("covers about 75%" in one.message for one in report.problems) == 3 * is_partial
    for name, mask in masks_by_name(report, root).items():
        expected = at_pixel_centres(root / name.replace("images", "masks"))
        np.testing.assert_array_equal(mask, expected)
    assert_recalled(report, root, tmp_path / "run", {})


def test_one_mosaic_labels_several_images(tmp_path):
    write_map(tmp_path / "labels.tif", whole := labels(96, 240))
    for n in range(3):
        grid = Affine(SIDE, 0, LEFT + 80 * SIDE * n, 0, -SIDE, TOP)
        write_map(tmp_path / f"{n}.tif", land(96, 80, seed=n), transform=grid)
    save(
        tmp_path / "pairs.csv", "image,mask\n" + "".join(f"{n}.tif,labels.tif\n" for n in range(3))
    )
    masks = masks_by_name(read(tmp_path, pairs="pairs.csv"), tmp_path)
    np.testing.assert_array_equal(np.hstack([masks[f"{n}.tif"] for n in range(3)]), whole)


def test_a_world_file_places_a_png_and_a_change_to_it_is_noticed(tmp_path):
    root = export(tmp_path, lambda path, seed: save(path.with_suffix(".png"), labels(seed=seed)))
    assert read(root).as_json()["ignored_pixels"] == 0
    save(root / "masks/0.pgw", f"{SIDE}\n0\n0\n{-SIDE}\n{LEFT + 10.5 * SIDE}\n{TOP - SIDE / 2}\n")
    report = read(root)
    assert report.as_json()["ignored_pixels"] == 96 * 10
    np.testing.assert_array_equal(
        masks_by_name(report, root)["images/0.tif"][:, 10:], labels()[:, :70]
    )


@pytest.mark.parametrize(
    "place",
    [
        {"crs": "EPSG:32634"},
        {"transform": Affine(99, 0, LEFT, 0, -99, TOP)},
        {"transform": Affine(SIDE, 0, LEFT + 80 * SIDE, 0, -SIDE, TOP)},
    ],
)
def test_a_mask_of_other_ground_is_an_error_whose_fix_works(tmp_path, place):
    root = export(tmp_path / "my data", lambda path, seed: write_map(path, labels(seed=seed)))
    write_map(root / "masks/1.tif", labels(seed=1), **place)
    (error,) = read(root).errors
    assert error.file.endswith("1.tif") and "lies outside" in error.message
    program, *words = shlex.split(error.message.partition("with: ")[2])
    subprocess.run([Path(sys.executable).with_name(program), *words], check=True)
    np.testing.assert_array_equal(masks_by_name(read(root), root)["images/1.tif"], labels(seed=1))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(("crs", "top"), [(None, 0), (None, 96), ("EPSG:4326", 96)])
def test_coordinates_that_only_count_pixels_are_none(tmp_path, crs, top):
    place = {"crs": crs, "transform": Affine(1, 0, 0, 0, -1, top)}
    root = export(tmp_path, lambda path, seed: write_map(path, labels(seed=seed), **place))
    np.testing.assert_array_equal(masks_by_name(read(root), root)["images/0.tif"], labels())


@pytest.mark.parametrize("way", ["mask", "mask and tag", "alpha"])
def test_a_masks_own_mask_is_ignored(tmp_path, way):
    shown = np.arange(96)[:, None].repeat(80, 1) >= 40

    def write(path, seed):
        ids = np.where(shown, labels(seed=seed), np.uint8(77))
        if way == "alpha":
            write_map(path, np.dstack([ids, shown * np.uint8(255)]), alpha="yes")
        elif way == "mask":
            write_map(path, ids, shown)
        else:
            write_map(path, ids, shown | (np.arange(80) < 9), nodata=77)

    report = read(export(tmp_path, write))
    assert report.data_set.classes == ("0", "1", "2")
    expected = np.where(shown, labels(), 255)
    np.testing.assert_array_equal(masks_by_name(report, tmp_path)["images/0.tif"], expected)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_the_key_gives_untagged_images_their_no_data_value(tmp_path, suffix):
    for seed in range(3):
        image = land(96, 80, 1, np.uint16, seed)[..., 0]
        image[:9] = 9999
        save(tmp_path / f"images/{seed}.{suffix}", image)
        save(tmp_path / f"masks/{seed}.png", labels(seed=seed))
    report = read(tmp_path, no_data=9999)
    assert report.as_json()["ignored_pixels"] == 3 * 9 * 80
    assert report.data_set.no_data == 9999 and report.data_set.mean[0] < 255
    assert (report.data_set.train.load_mask(0)[:9] == 255).all()


def corner(seed):
    """Most blocks are all 0, so that alone they would pass for grey or for an empty layer."""
    return np.pad(labels(40, 40, seed), ((0, 56), (0, 40)))


ENCODINGS = {
    "ids": lambda path, ids: write_map(path, ids, **TILED),
    "floats": lambda path, ids: write_map(path, ids.astype(np.float32)),
    "colours": lambda path, ids: write_map(path, COLOURS[ids]),
    "layer": lambda path, ids: write_map(
        path, np.dstack([COLOURS[ids], (ids > 0) * np.uint8(255)])
    ),
    "planes": lambda path, ids: write_map(path, np.uint8(np.dstack([ids == 1, ids == 2]))),
    "classes": lambda path, ids: [
        write_map(path.parent / name / path.name, np.uint8(ids == n + 1))
        for n, name in enumerate(("roof", "tree"))
    ],
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_check_finds_the_same_by_window(tmp_path, monkeypatch, encoding):
    for seed in range(3):
        image = land(96, 80, 2, np.int16, seed)
        image[70:] = -9999
        write_map(tmp_path / f"images/{seed}.tif", image, nodata=-9999, **TILED)
        ENCODINGS[encoding](tmp_path / f"masks/{seed}.tif", corner(seed))
    whole = read(tmp_path)
    all_maps_large(monkeypatch)
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / ".other"))
    parts = read(tmp_path)
    assert parts.as_json() == whole.as_json() and not whole.errors
    expected = np.bincount(np.ravel([corner(seed)[:70] for seed in range(3)]))
    assert sorted(one["pixels"] for one in parts.as_json()["classes"]) == sorted(expected)
    for one, other in zip(*(r.splits["train"].good.values() for r in (whole, parts)), strict=True):
        assert one.mean + one.variance == pytest.approx(other.mean + other.variance)
        apart = dict.fromkeys(("mean", "variance", "digest", "lines"))
        np.testing.assert_equal(asdict(replace(one, **apart)), asdict(replace(other, **apart)))


def test_the_check_never_holds_a_large_map_or_its_mask(tmp_path):
    side = 8192
    for kind, pixels in (("images", land(512, 512)), ("masks", labels(512, 512)[..., None])):
        (tmp_path / kind).mkdir()
        form = {"width": side, "height": side, "count": pixels.shape[2], "dtype": "uint8", **PLACE}
        with rasterio.open(
            tmp_path / kind / "a.tif", "w", **form, tiled=True, sparse_ok=True
        ) as file:
            file.write(np.moveaxis(pixels, 2, 0), window=((0, 512), (0, 512)))
    tracemalloc.start()
    try:
        report = read(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(one["pixels"] for one in report.as_json()["classes"]) == side**2
    assert peak < side**2


def test_each_classs_mask_is_held_to_its_image(tmp_path):
    for seed in range(3):
        write_map(tmp_path / f"images/{seed}.tif", land(96, 80, seed=seed))
        write_map(tmp_path / f"masks/roof/{seed}.tif", np.uint8(labels(seed=seed) == 1))
        write_map(tmp_path / f"masks/tree/{seed}.tif", np.uint8(labels(seed=seed) == 2)[:48])
    assert sum("covers about 50%" in one.message for one in read(tmp_path).problems) == 3
