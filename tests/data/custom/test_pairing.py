import os
import re
import shlex

import numpy as np
import pytest

from leanseg.errors import UserError
from tests.data.custom.exports import (
    assert_masks,
    masks_by_name,
    photo,
    read,
    save,
    truth,
    write_pairs,
)

LAYOUTS = [
    ("images/{}.png", "masks/{}.png"),
    ("Images/a b é{}.JPG", "Ground Truth/a b é{}.PNG"),
    ("JPEGImages/x{}.jpg", "SegmentationClass/x{}.png"),
    ("imgs/car{}.jpg", "labels/car{}_mask.gif"),
    ("images/a{}.jpg", "masks/a{}.jpg.png"),
    ("images/img_{}.png", "masks/mask_{}.png"),
    ("images/face_mask_{}.jpg", "annotations/face_mask_{}.png"),
    ("a{}.png", "a{}_mask.png"),
    ("a{}.jpg", "a{}.png"),
    ("a{}.jpg", "a{}_L.png"),
    ("a{}.png", "mask_a{}.png"),
    ("cat{}x.png", "cat{}xmask.png"),
    ("{}_sat.jpg", "{}_mask.png"),
    ("image{}.png", "label{}.png"),
    ("a{}.png", "masks/a{}.png"),
    ("case{}/image.png", "case{}/mask.png"),
    ("case{}/images/1.png", "case{}/masks/1.png"),
    ("images/city{}/1.png", "masks/city{}/1.png"),
    ("images/city{0}/{0}.png", "masks/{0}.png"),
    ("segmentation/scans/{}.png", "segmentation/gt/{}.png"),
    ("labelled images/{}.png", "masks/{}.png"),
    ("images/2{}_training.tif", "1st_manual/2{}_manual1.gif"),
    ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"),
    ("Input/ISIC_{}.jpg", "GroundTruth/ISIC_{}_segmentation.png"),
    ("leftImg8bit/ulm/ulm_{}_leftImg8bit.png", "gtFine/ulm/ulm_{}_gtFine_labelIds.png"),
    ("train_images/img/{}.png", "train_masks/img/{}.png"),
    ("x.v1.{}.jpg", "x.v1.{}_mask.png"),
]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    write_pairs(tmp_path, image, mask)
    assert_masks(read(tmp_path), tmp_path, image=image)


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_files_without_partners_are_reported_and_not_paired_with_others(tmp_path, image, mask):
    write_pairs(tmp_path, image, mask, range(6))
    (tmp_path / image.format(4)).unlink()
    (tmp_path / mask.format(5)).unlink()
    report = read(tmp_path)
    lone = {str(tmp_path / mask.format(4)), str(tmp_path / image.format(5))}
    assert {problem.file for problem in report.errors} == lone
    for seed in range(4):
        np.testing.assert_array_equal(
            masks_by_name(report, tmp_path)[image.format(seed)], truth(seed)
        )


def test_a_number_is_never_taken_for_a_suffix(tmp_path):
    write_pairs(tmp_path, "images/a_{}.png", "masks/a_{}_mask.png")
    save(tmp_path / "images/b.png", photo(9))
    save(tmp_path / "masks/b_2_mask.png", truth(9))
    assert len(read(tmp_path).errors) == 2


def test_litter_and_links_in_a_circle_are_passed_over(tmp_path):
    write_pairs(tmp_path)
    for name in (".DS_Store", "images/._0.png", "masks/Thumbs.db", "__MACOSX/images/0.png"):
        save(tmp_path / name, "litter")
    save(tmp_path / "runs/check/check.json", "{}")
    save(tmp_path / "runs/check/contact_sheet.png", photo(0))
    if os.name == "posix":
        (tmp_path / "images/again").symlink_to(tmp_path)
    assert read(tmp_path).problems == []


def test_accents_match_however_they_are_stored(tmp_path):
    write_pairs(tmp_path, "images/caf\u00e9{}.png", "masks/CAFE\u0301{}.png")
    assert_masks(read(tmp_path), tmp_path, image="images/caf\u00e9{}.png")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("masks/{}_a.png", "masks/{}_b.png"),
        ("masks/{}.png", "masks/{}_v2.png"),
        ("masks/{}.bmp", "masks/{}.png"),
        ("masks/{}.png", "masks_v2/{}.png"),
        ("masks/first rater/{}.png", "masks/second rater/{}.png"),
    ],
)
def test_two_masks_for_each_image_stop_with_options_that_work(tmp_path, first, second):
    write_pairs(tmp_path, mask=first)
    write_pairs(tmp_path, mask=second, encode=lambda seed: truth(seed + 5))
    with pytest.raises(UserError, match="2 masks") as stop:
        read(tmp_path)
    offered = re.search(r"Choose with (.*)\.$", str(stop.value))[1].split(" or ")
    for shift, option in zip((0, 5), offered, strict=True):
        key, value = shlex.split(option)[0].removeprefix("data.").split("=")
        report = read(tmp_path, **{key: value})
        assert_masks(report, tmp_path, lambda seed, shift=shift: truth(seed + shift))


def test_one_image_with_two_masks_is_only_that_images_error(tmp_path):
    write_pairs(tmp_path)
    save(tmp_path / "masks/2 copy.png", truth(0))
    report = read(tmp_path)
    assert [problem.file for problem in report.errors] == [str(tmp_path / "images/2.png")]
    assert report.pairs == 3


def test_folders_with_names_that_say_nothing_need_the_options(tmp_path):
    write_pairs(tmp_path, "A/{}.png", "B/{}.png")
    with pytest.raises(UserError, match=r"4 \.png in A/.*data\.images and data\.masks"):
        read(tmp_path)
    for options in ({"masks": "B"}, {"images": "A"}, {"images": "A", "masks": "B/*.png"}):
        assert_masks(read(tmp_path, **options), tmp_path, image="A/{}.png")


def test_masks_may_lie_outside_the_root(tmp_path):
    write_pairs(tmp_path, "photos/{}.png", "elsewhere/{}.png")
    root = tmp_path / "photos"
    assert_masks(read(root, masks="../elsewhere"), root, image="{}.png")


def test_options_work_under_a_root_with_two_dots(tmp_path):
    root = write_pairs(tmp_path / "export")
    report = read(root / "images" / "..", masks="masks", val="images/1.png")
    assert_masks(report, root.resolve())
    assert len(report.data_set.val) == 1


def test_a_wrong_root_or_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        read(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"data\.masks=nothing names no file"):
        read(write_pairs(tmp_path), masks="nothing")
