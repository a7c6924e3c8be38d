"""Unused files that could be labels raise a doubt, and the others do not."""

import re
import shlex

import numpy as np
import PIL.Image
import pytest
import tifffile

from leanseg.errors import UserError
from tests.data.custom.exports import (
    COLOURS,
    HEIGHT,
    WIDTH,
    assert_masks,
    photo,
    read,
    save,
    truth,
    write_pairs,
)

Y, X = np.mgrid[:HEIGHT, :WIDTH]


def view(seed):
    return (Y - 24) ** 2 + (X - 32) ** 2 < 500


def vessels(seed):
    return view(seed) & ((X + Y + seed) % 11 == 0)


def white(marked):
    return lambda seed: marked(seed) * np.uint8(255)


def write(root, path, content, seeds=range(4)):
    for seed in seeds:
        file = root / path.format(seed)
        file.parent.mkdir(parents=True, exist_ok=True)
        {".npy": np.save, ".tif": tifffile.imwrite}.get(file.suffix, save)(file, content(seed))


def ways_out(root):
    """The sets of options that the export's only doubt offers."""
    (doubt,) = [problem for problem in read(root).errors if "is not used" in problem.message]
    offers = re.findall(r"pass (data\.(?:images|masks)=.*?)\.(?: [A-Z]|$)", doubt.message)
    return [dict(word[5:].split("=") for word in shlex.split(offer)) for offer in offers]


@pytest.mark.parametrize(
    ("image", "mask", "other"),
    [
        ("images/e{}.png", "masks/e{}.png", "vessels/e{}.png"),
        ("images/e{}.png", "masks/e{}.png", "edges/e{}_edge.bmp"),
        ("images/{}.png", "masks/{}.png", "second rater/{}.tif"),
        ("images/{}_sat.png", "masks/{}_mask.png", "roads/{}_road.png"),
        ("train/images/{}.png", "train/masks/{}.png", "train/av/{}.png"),
        ("images/2{}_training.png", "mask/2{}_training_mask.gif", "vessels/2{}_training.png"),
        ("case{}/image.png", "case{}/mask.png", "case{}/vessels.png"),
        ("case{}/images/1.png", "case{}/masks/1.png", "case{}/vessels/1.png"),
        ("images/a{}.png", "masks/cat/a{}.png", "masks/dog/a{}_1.png"),
        ("images/a{}.png", "masks/cat/a{}.png", "masks/dog/a{}.npy"),
        ("images/a{}.png", "masks/a{}.png", "cells/a{}/7.png"),
    ],
)
def test_other_labels_raise_a_doubt_with_options_that_work(tmp_path, image, mask, other):
    write_pairs(tmp_path, image, mask, encode=white(view))
    write(tmp_path, other, white(vessels))
    write(tmp_path, "nir/e{}.png", smooth)
    for options, expected in zip(ways_out(tmp_path), (view, vessels), strict=True):
        assert_masks(read(tmp_path, **options), tmp_path, expected, image)


def test_drives_field_of_view_is_no_label(tmp_path):
    write_pairs(
        tmp_path, "images/2{}_training.tif", "mask/2{}_training_mask.gif", encode=white(view)
    )
    write(tmp_path, "1st_manual/2{}_manual1.gif", white(vessels))
    with pytest.raises(UserError, match=r"data\.masks=1st_manual"):
        read(tmp_path)
    assert_masks(read(tmp_path, masks="1st_manual"), tmp_path, vessels, "images/2{}_training.tif")


@pytest.mark.parametrize(
    ("path", "content", "seeds"),
    [
        ("lesions/{}.jpg", white(lambda seed: truth(seed) == 1), range(4)),
        ("parts/{}.png", lambda seed: COLOURS[truth(seed + 1)], range(4)),
        ("parts/{}.png", lambda seed: np.uint8(Y // 12 * 8 + X // 11), range(4)),
        ("rare/{}.png", lambda seed: vessels(seed) & (seed == 3), range(4)),
        ("masks/dog/{}_1.png", vessels, [2]),
    ],
)
def test_labels_are_known_by_their_content(tmp_path, path, content, seeds):
    write(write_pairs(tmp_path), path, content, seeds)
    assert ways_out(tmp_path)


def test_other_labels_are_doubted_beside_polygons(tmp_path):
    write(tmp_path, "images/{}.png", photo)
    write(tmp_path, "labels/{}.txt", lambda seed: "0 .25 .25 .5 .25 .5 .5 .25 .5")
    write(tmp_path, "vessels/{}.png", vessels)
    polygons, masks = ways_out(tmp_path)
    assert read(tmp_path, **polygons).errors == read(tmp_path, layout="yolo").errors == []
    assert_masks(read(tmp_path, **masks), tmp_path, vessels)


def smooth(seed):
    return np.array(PIL.Image.fromarray(photo(seed)[:4, :4, 0]).resize((WIDTH, HEIGHT)))


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("nir/{}.png", smooth),
        ("night/{}.jpg", photo),
        ("depth/{}.png", lambda seed: np.uint16(1000 + 40 * X)),
        ("depth/{}.png", lambda seed: np.uint8((Y + X // 4) * 4 * (Y > 20))),
        ("lidar/{}.png", lambda seed: np.uint16(smooth(seed)) * 99 * (photo(seed)[..., 0] < 20)),
        ("dapi/{}.png", lambda seed: smooth(seed) * (truth(seed) == 2)),
        ("height/{}.tif", lambda seed: np.float32(X / 7)),
        ("features/{}.npy", lambda seed: photo(seed, 8)),
        ("thumbnails/{}.png", lambda seed: truth(seed)[::4, ::4]),
        ("coloured/{}.png", lambda seed: COLOURS[truth(seed)]),
        ("cache/{}.npy", truth),
        ("instances/{}.png", vessels),
        ("blank/{}.png", lambda seed: truth(seed) * 0),
        ("damaged/{}.png", lambda seed: ""),
        ("test/other/{}.png", vessels),
    ],
)
def test_what_is_plainly_no_other_label_stops_nobody(tmp_path, path, content):
    write(write_pairs(tmp_path), path, content)
    assert_masks(read(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/aug/image_{}_90.png", "train/aug/mask_{}_90.png"),
        ("train_aug/{}_flip.jpg", "train_aug/{}_flip.png"),
        ("before/scans/x{}.png", "before/drawn/x{}.png"),
        ("before/scans/{}.png", "before/drawn/{}.png"),
    ],
)
def test_a_second_set_raises_a_doubt_with_options_that_work(tmp_path, image, mask):
    write_pairs(tmp_path, "train/image/{}.png", "train/label/{}.png", range(5))
    write_pairs(tmp_path, image, mask, encode=lambda seed: truth(seed + 5))
    first, second = ways_out(tmp_path)
    assert_masks(read(tmp_path, **first), tmp_path, image="train/image/{}.png", seeds=range(5))
    assert_masks(read(tmp_path, **second), tmp_path, lambda seed: truth(seed + 5), image)


def test_originals_are_not_hidden_by_more_copies(tmp_path):
    write_pairs(tmp_path, "train/image/{}.png", "train/label/{}.png")
    write_pairs(tmp_path, "train/aug/image_{}_90.png", "train/aug/mask_{}_90.png", range(6))
    assert_masks(read(tmp_path, **ways_out(tmp_path)[1]), tmp_path, image="train/image/{}.png")


def test_two_folders_of_pictures_are_no_second_set(tmp_path):
    write(write_pairs(tmp_path), "extra/left/x{}.png", photo)
    write(tmp_path, "extra/right/x{}.png", smooth)
    assert_masks(read(tmp_path), tmp_path)


def test_many_folders_of_other_labels_are_no_second_set(tmp_path):
    for clip in range(15):
        write_pairs(tmp_path, f"images/c{clip}/{{}}.png", f"masks/c{clip}/{{}}.png", range(2))
        write(tmp_path, f"vessels/c{clip}/{{}}.png", vessels, range(2))
    assert ways_out(tmp_path)[1] == {"images": "images/*", "masks": "vessels/*"}


def test_of_two_files_of_one_name_the_flatter_is_the_mask(tmp_path):
    write_pairs(tmp_path, "a{}.png", "a{}.tif")
    assert_masks(read(tmp_path), tmp_path, image="a{}.png")


def test_a_table_of_pairs_settles_the_doubt(tmp_path):
    write(write_pairs(tmp_path), "vessels/{}.png", vessels)
    save(tmp_path / "mine.csv", "\n".join(map(",".join, read(tmp_path).tables.files["pairs"])))
    assert_masks(read(tmp_path, pairs="mine.csv"), tmp_path)


def test_sidecars_belong_to_their_file(tmp_path):
    write_pairs(tmp_path, "images/a.{}.tif", "masks/a.{}.png")
    others = {"images/a.0.xml", "images/b.tfw", "images/a.0.png.aux.xml"}
    endings = (".tif.aux.xml", ".tif.ovr", ".tif.msk.ovr", ".TFW", ".prj", ".dbf", ".shx", ".cpg")
    for name in (*others, *(f"images/a.0{end}" for end in endings), "masks/a.1.pgw"):
        save(tmp_path / name, "")
    assert {row["file"] for row in read(tmp_path).as_json()["unused"]} == others
