"""A reading that is hard to believe stops, and each way out that its message offers works."""

import json
import re
import shlex

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.run_tables import Earlier
from leanseg.engine.datasets.opening import checked_data
from leanseg.errors import UserError
from tests.data.custom.exports import (
    HEIGHT,
    WIDTH,
    assert_masks,
    masks_by_name,
    photo,
    read,
    save,
    truth,
    why_it_stops,
    write_pairs,
)

SEEDS = range(6)


def write(root, mask, image=photo, seeds=SEEDS):
    (root / "images").mkdir(parents=True)
    for seed in seeds:
        tifffile.imwrite(root / f"images/{seed}.tif", image(seed))
        save(root / f"masks/{seed}.png", mask(seed))
    return root


def texture(seed):
    coarse = np.random.default_rng(seed).integers(40, 200, (12, 16), np.uint8)
    return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


def cells(seed, count=None):
    mask, rng = np.zeros((HEIGHT, WIDTH), np.uint8), np.random.default_rng(seed)
    for number, place in enumerate(rng.permutation(12)[: count or 6 + seed % 3], 1):
        centre = 16 * (place % 4) + 8, 16 * (place // 4) + 8
        cv2.circle(mask, centre, int(rng.integers(4, 8)), number, -1)
    return mask


def coloured_cells(seed):
    colours = np.random.default_rng(seed).integers(50, 256, (9, 3), np.uint8)
    return colours[cells(seed)] * (cells(seed) > 0)[..., None]


def painted_over(seed):
    return np.where((truth(seed) == 1)[..., None], np.uint8([0, 255, 0]), texture(seed)[..., None])


def odd_level(seed):
    return np.uint8([0, 128 if seed == 2 else 127, 255])[truth(seed)]


def white_with_strays(seed):
    mask = (truth(seed) > 0) * np.uint8(255)
    mask[0, :3] = 1, 2, 2
    return mask


def view(seed):
    return cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), (32, 24), (30, 23), 0, 0, 360, 255, -1)


def filled(value, dtype):
    def image(seed):
        pixels = texture(seed).astype(dtype) + 500
        pixels[:, :4] = value
        return pixels

    return image


def many(seed):
    return np.random.default_rng(seed).integers(0, 30, (12, 16), np.uint8).repeat(4, 0).repeat(4, 1)


DOUBTFUL = {
    "one odd level": (odd_level, photo, "255 is taken for not labelled"),
    "two levels for one": (lambda s: odd_level(s) % 255, photo, "holds 128 where"),
    "low levels": (lambda s: np.uint8([0, 30, 255])[truth(s)], photo, "255 is taken for not"),
    "strays": (white_with_strays, photo, "255 is taken for not labelled"),
    "cells": (cells, photo, "look like instance ids"),
    "as many cells in each": (lambda s: cells(s, 7), photo, "look like instance ids"),
    "a colour for each cell": (coloured_cells, photo, "instance ids"),
    "many classes": (many, photo, "30 classes have no name"),
    "painted over": (painted_over, texture, "own greys"),
    "cells with gaps": (lambda s: cells(s) * (cells(s) != 1 + s % 5), photo, "instance ids"),
    "edges": (lambda s: cv2.Canny(texture(s), 150, 250), texture, "own edges"),
    "a field of view": (view, photo, "field of view"),
    "a fill": (truth, filled(-9999, "f4"), "data.no_data=-9999 "),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_stops_until_its_table_is_passed_back(tmp_path, name):
    mask, image, words = DOUBTFUL[name]
    root = write(tmp_path / "data", mask, image)
    report = read(root)
    (doubt,) = report.doubts
    assert words in doubt.message
    tables = dict(zip(report.tables.files, map(str, report.tables.write(tmp_path)), strict=True))
    other = "pairs" if doubt.confirm == "classes" else "classes"
    assert read(root, **{other: tables[other]}).doubts
    confirmed = read(root, **{doubt.confirm: tables[doubt.confirm]})
    assert confirmed.errors == [] and (confirmed.pixels() == report.pixels()).all()
    report.data_set.tables.write(tmp_path / "run")
    entries = report.data_set.tables.pairs
    earlier = Earlier(entries, entries, tmp_path / "run", binding=True)
    assert check_export(root, Options(), earlier=earlier).errors == []


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (odd_level, {"mask_values": "colours"}, truth),
        (lambda s: odd_level(s) % 255, {"mask_values": "colours"}, lambda s: truth(s) == 1),
        (odd_level, {"mask_values": "binary"}, lambda s: truth(s) > 0),
        (white_with_strays, {"mask_values": "binary"}, lambda s: white_with_strays(s) > 0),
        (white_with_strays, {"ignore": [255]}, white_with_strays),
        (cells, {"mask_values": "binary"}, lambda s: cells(s) > 0),
        (coloured_cells, {"mask_values": "binary"}, lambda s: cells(s) > 0),
        (many, {"mask_values": "indices"}, many),
    ],
)
def test_the_key_that_a_doubt_names_settles_it(tmp_path, mask, options, expected):
    write_pairs(tmp_path, encode=mask, seeds=SEEDS)
    ((key, value),) = options.items()
    assert f"data.{key}={str(value).strip('[]')}" in why_it_stops(tmp_path)
    assert_masks(read(tmp_path, **options), tmp_path, expected, seeds=SEEDS)


def test_naming_the_masks_settles_a_field_of_view(tmp_path):
    assert read(write(tmp_path, view), masks="masks").errors == []


def test_an_edited_table_rescues_a_painted_picture(tmp_path):
    root = write(tmp_path / "data", painted_over, texture)
    header, *rows = read(root).tables.files["classes"]
    lines = [f"{code},{'cat' if code == '#00ff00' else 'rest'}" for code, *_ in rows]
    table = save(tmp_path / "classes.csv", "\n".join([",".join(header[:2]), *lines]))
    report = read(root, classes=str(table))
    cat = report.data_set.classes.index("cat")
    assert report.errors == []
    assert ((masks_by_name(report, root)["images/1.tif"] == cat) == (truth(1) == 1)).all()


def organs(seed):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for label in range(1, 7):
        cv2.circle(mask, (10 * label - 3, 10 + 4 * seed), label // 2 + 2, label, -1)
    return mask


def saturated(seed):
    pixels = texture(seed).astype(np.uint16) * 9
    pixels[:9, 20:30] = 65535
    return pixels


@pytest.mark.parametrize(
    ("mask", "image"),
    [
        (truth, lambda s: truth(s) * 80 + photo(s)[..., 0] % 80),  # a class is a brighter shape
        (lambda s: truth(s) * 100, lambda s: truth(s) * 100),
        (lambda s: truth(0), photo),  # a fixed camera
        (organs, photo),
        (lambda s: np.where(many(s) < 18, np.uint8(255), truth(s)), photo),  # mostly unlabelled
        (truth, saturated),
        (truth, filled(0, "u2")),
        (truth, filled(-1024, "i2")),  # the air around a CT scan
    ],
)
def test_believable_readings_pass(tmp_path, mask, image):
    assert read(write(tmp_path, mask, image)).errors == []


def test_masks_that_are_all_the_same_get_a_warning(tmp_path):
    (problem,) = read(write(tmp_path, lambda seed: truth(0))).problems
    assert "nearly the same" in problem.message and not problem.error


@pytest.mark.parametrize("sign", ["share", "brightness"])
def test_an_inverted_mask_gets_a_warning(tmp_path, sign):
    def right(seed):
        return (
            truth(seed) == 1
            if sign == "share"
            else np.tile(np.arange(WIDTH) < 27 + seed, (HEIGHT, 1))
        )

    def image(seed):
        return (
            photo(seed)
            if sign == "share"
            else photo(seed) // 2 + right(seed)[..., None] * np.uint8(90)
        )

    (problem,) = read(write(tmp_path, lambda s: right(s) ^ (s == 3), image)).problems
    assert problem.file.endswith("3.png") and sign in problem.message and not problem.error


def test_jpeg_masks_that_are_mostly_blends_are_doubted(tmp_path):
    def encode(seed):
        return cv2.blur(
            np.uint8([0, 128, 255])[many(seed) % 3 * (truth(seed) == 0) + truth(seed)], (3, 3)
        )

    assert "blends" in why_it_stops(write_pairs(tmp_path, mask="masks/{}.jpg", encode=encode))


def write_labelme(root, labels, **keys):
    for seed in SEEDS:
        save(root / f"{seed}.jpg", photo(seed), **keys.get("saving", {}))
        corners = [[[7 * at, 5 + seed], [7 * at + 5, 30]] for at in range(len(labels(seed)))]
        shapes = [
            {"label": label, "points": points, "shape_type": "rectangle"}
            for label, points in zip(labels(seed), corners, strict=True)
        ]
        save(
            root / f"{seed}.json",
            {"imagePath": f"{seed}.jpg", "shapes": shapes, **keys.get("size", {})},
        )
    return root


def test_labels_that_count_objects_are_doubted_unless_they_are_listed(tmp_path):
    write_labelme(tmp_path, lambda seed: [f"cell{n}" for n in range(1, 5 + seed % 3)])
    assert "cell1, cell2" in why_it_stops(tmp_path)
    assert read(tmp_path, classes=[f"cell{n}" for n in range(1, 7)]).errors == []


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("masks", {"first_value": 1}),
        ("masks", {"ignore": [2, 9]}),
        ("masks", {"ignore": ["#ff0000"]}),
        ("masks", {"label_field": "kind"}),
        ("masks", {"no_data": -9999.0}),
        ("table", {"unlabelled": "ignore"}),
        ("shapes", {"first_value": 1}),
        ("shapes", {"ignore": [9]}),
        ("shapes", {"mask_values": "binary"}),
        ("shapes", {"mask_suffix": "_gt"}),
        ("shapes", {"soft_edges": True}),
        ("shapes", {"tolerance": 3}),
    ],
)
def test_a_key_without_effect_is_doubted(tmp_path, layout, options):
    root = tmp_path / "data"
    write_labelme(root, lambda seed: ["cat"]) if layout == "shapes" else write_pairs(root)
    if layout == "table":
        save(root / "classes.txt", "background\ncat\ndog")
    report = read(root, **options)
    assert [doubt.file for doubt in report.doubts] == [f"data.{key}" for key in options]
    assert read(root).errors == []
    assert read(root, **options, classes=str(report.tables.write(tmp_path)[1])).errors == []
    scored = check_export(root, Options(**options), earlier=Earlier(run=tmp_path))
    assert scored.errors == []  # a run's keys, on other data


@pytest.mark.parametrize("options", [{"ignore": [255]}, {"mask_values": "indices"}])
def test_a_key_that_agrees_with_the_reading_is_not_doubted(tmp_path, options):
    assert_masks(read(write_pairs(tmp_path), **options), tmp_path)


@pytest.mark.parametrize("layout", ["masks", "shapes"])
def test_the_table_can_be_added_to_a_command_that_ignores_a_name(tmp_path, layout):
    root = tmp_path / "data"
    write_labelme(root, lambda seed: ["cat", "dog"]) if layout == "shapes" else write_pairs(root)
    report = read(root, ignore=["dog"], classes=["background", "cat", "dog"])
    again = read(root, ignore=["dog"], classes=str(report.tables.write(tmp_path)[1]))
    assert again.errors == [] and (again.pixels() == report.pixels()).all()


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 128, 255], [(0, 0, 0), (0, 99, 0), (99, 0, 0)]])
def test_unlabelled_ignores_zero_without_a_table(tmp_path, values):
    write_pairs(tmp_path, encode=lambda seed: np.uint8(values)[truth(seed)])
    assert_masks(read(tmp_path, unlabelled="ignore"), tmp_path, lambda seed: truth(seed) - 1)


@pytest.mark.parametrize("size", [{}, {"imageHeight": WIDTH, "imageWidth": HEIGHT}])
def test_a_quarter_turn_gets_a_warning_unless_the_labels_have_a_size(tmp_path, size):
    exif = PIL.Image.Exif()
    exif[274] = 6
    write_labelme(tmp_path, lambda seed: ["cat"], saving={"exif": exif}, size=size)
    assert sum("EXIF" in problem.message for problem in read(tmp_path).problems) == 6 * (not size)


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.finfo("f4").min, "f4"), (-32768, "i2"), (65535, "u2"), (-999.9, "f4")]
)
def test_the_printed_no_data_key_takes_the_fill_out(tmp_path, value, dtype):
    root = write(tmp_path, truth, filled(value, dtype))
    word = re.search(r"data\.no_data=\S+", read(root).errors[0].message)[0]
    data = load_config(["data=custom", f"data.root={root}", word]).data
    assert 500 < checked_data(data, (32, 32)).mean[0] < 700


def test_training_names_the_check_and_the_check_names_the_words(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my data", cells)
    words = ["data=custom", "data.root=my data", "data.classes=none", "data.ignore=[8]"]
    with pytest.raises(UserError, match="instance ids") as stop:
        checked_data(load_config([*words, "data.skip_bad=true"]).data, (32, 32))
    command = [*shlex.split(str(stop.value).splitlines()[-1])[1:], "data.crop=32", "out=my check"]
    assert main([*command, "data.skip_bad=true"]) == 2
    added = shlex.split(capsys.readouterr().err.rpartition("add: ")[2])
    assert added == ["data.classes=my check/classes.csv"]
    out = tmp_path / "my check"
    (doubt,) = [p for p in json.loads((out / "check.json").read_text())["problems"] if p["error"]]
    assert doubt["confirm"] == "classes" and added[0] in doubt["message"]
    assert "<b>doubt</b>" in (out / "check.html").read_text("utf-8")
    assert (out / "contact_sheet.png").exists()
    assert main([*command, *added]) == 0
    assert len(checked_data(load_config([*words, *added]).data, (32, 32)).classes) == 8


def test_two_classes_by_a_threshold_only_get_a_warning(tmp_path):
    report = read(write(tmp_path, lambda seed: np.uint8(texture(seed) > 150), texture))
    assert not report.errors and any("thresholds" in one.message for one in report.problems)


@pytest.mark.parametrize("value", [-9999, -3.4e38])
def test_a_fill_is_found_beside_its_resampled_edge(tmp_path, value):
    def image(seed):
        heights = np.random.default_rng(seed).uniform(100, 200, truth(0).shape).astype("f4")
        heights[:6], heights[6] = value, np.linspace(value, 100, heights.shape[1])
        return heights

    errors = read(write(tmp_path, truth, image)).errors
    assert errors and all("data.no_data=-" in error.message for error in errors)


def test_minus_one_beside_one_class_is_doubted_and_a_row_makes_it_the_background(tmp_path):
    root = write(tmp_path / "data", truth)
    for seed in SEEDS:
        (root / f"masks/{seed}.png").unlink()
        tifffile.imwrite(root / f"masks/{seed}.tif", np.where(truth(seed), 1, -1).astype("i2"))
    report = read(root)
    assert '"-1,background"' in report.doubts[0].message
    table = report.tables.write(tmp_path)[1]
    table.write_bytes(table.read_bytes() + b"-1,background\n")
    confirmed = read(root, classes=str(table))
    assert not confirmed.errors and confirmed.pixels()[:2].all() and not confirmed.pixels()[255]


def test_a_table_does_not_hide_that_a_key_has_no_effect(tmp_path):
    root = write(tmp_path / "data", truth, photo)
    table = str(read(root).tables.write(tmp_path)[1])
    report = read(root, classes=table, ignore=[22])
    assert not report.errors and [one.file for one in report.problems] == ["data.ignore"]
