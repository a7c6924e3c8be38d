"""Every real export is read right, or stops with the option that settles it."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO

from leanseg.errors import UserError
from tests.data.custom.exports import assert_recalled, masks_by_name, read


def stored(path):
    return np.array(PIL.Image.open(path)).astype(int)


def by_colour(table):
    def ids(path):
        colours = stored(path)
        return np.argmax([(colours == colour).all(axis=2) for colour in table(path)], axis=0)

    return ids


def camvid_colours(path):
    lines = (path.parents[1] / "label_colors.txt").read_text().splitlines()
    return [[int(part) for part in line.split()[:3]] for line in lines]


def ignoring(value, shift=0):
    return lambda path: np.where(stored(path) == value, 255, stored(path) + shift)


CVAT = by_colour(lambda path: [(0, 0, 0), (224, 64, 64), (160, 96, 64)])
VISTAS = {"masks": "v1.2/labels", "classes": "synthetic_layout/config_v1.2.json"}
# Folder: the options that it asks for in turn, pairs, classes, and each mask read without leanseg.
SAMPLES = {
    "ade20k": ({"unlabelled": "ignore"}, 4, 150, ignoring(0, -1)),
    "binary_jpeg_kvasir": ({}, 5, 2, lambda path: stored(path)[..., 0] > 127),
    "binary_png_chase": ({"mask_suffix": "_2ndHO"}, 4, 2, stored),
    "camvid32_rgb": ({}, 3, 33, by_colour(camvid_colours)),
    "coco_json": ({"masks": "annotations/instances_*.json"}, 6, 81, None),
    "coco_stuff": ({"first_value": -1}, 8, 182, stored),
    "cvat_segmentation_mask": ({}, 8, 7, CVAT),
    "labelme": ({"layout": "masks"}, 3, 21, stored),
    "mapillary_vistas": (VISTAS, 3, 3, stored),
    "oxford_pet": ({}, 12, 3, lambda path: stored(path) - 1),
    "roboflow_indoor": ({}, 118, 12, stored),
    "synthetic_datumaro/cityscapes": (
        {},
        4,
        5,
        lambda p: np.searchsorted([3, 11, 14, 16, 19], stored(p)),
    ),
    "synthetic_datumaro/coco_instances": ({}, 2, 4, None),
    "synthetic_datumaro/voc": ({}, 1, 1, lambda path: np.zeros((10, 20))),
    "tiff16_microscopy": ({"mask_values": "binary"}, 1, 2, lambda path: stored(path) > 0),
    "tiff_multiband_sen1floods11": ({"images": "S2"}, 1, 2, ignoring(-1)),
    "voc": ({}, 4, 21, stored),
    "yolo_seg": ({}, 9, 2, None),
}
ERRORS = {"roboflow_indoor": 3, "synthetic_datumaro/coco_instances": 1}  # the second has only a box


def test_no_sample_is_left_out(real_data):
    folders = {folder.name for folder in (real_data / "formats").iterdir() if folder.is_dir()}
    assert folders == {name.split("/")[0] for name in SAMPLES}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(real_data, name, tmp_path):
    root = real_data / "formats" / name
    asked, pairs, classes, expected = SAMPLES[name]
    options = {}
    for key, value in asked.items():
        with pytest.raises(UserError) as stop:
            read(root, **options)
        assert f"data.{key}={value}" in str(stop.value).replace("'", "")
        options[key] = value
    report = read(root, **options)
    assert (report.pairs, len(report.data_set.classes)) == (pairs, classes)
    assert len(report.errors) == ERRORS.get(name, 0)
    assert_recalled(report, root, tmp_path, options)
    for split in report.splits.values() if expected else ():
        for index in list(split.good)[:8]:
            pair = split.source.source.pairs[split.source.indices[index]]
            assert (
                pair.labels.file.stem[-2:] == "2d" or pair.image.stem[:9] in pair.labels.file.stem
            )
            wanted = expected(pair.labels.file)[pair.area.window if pair.area else ...]
            np.testing.assert_array_equal(split.source.load_mask(index), wanted)


def test_roboflows_three_wrong_masks_are_found(real_data):
    root = real_data / "formats/roboflow_indoor"
    wrong = {path for path in root.glob("*/*.png") if PIL.Image.open(path).size != (640, 640)}
    report = read(root)
    assert {Path(problem.file) for problem in report.errors} == wrong and len(wrong) == 3
    assert (len(report.data_set.train), len(report.data_set.val)) == (66, 24)
    assert report.data_set.classes[6] == "fire extinguisher"


def test_labelme_polygons_match_labelmes_own_masks(real_data):
    root = real_data / "formats/labelme"
    masks = masks_by_name(read(root, layout="labelme"), root)
    assert len(masks) == 3
    for name, mask in masks.items():
        theirs = stored(root / "data_dataset_voc/SegmentationClass" / f"{Path(name).stem}.png")
        assert (mask != theirs).sum() <= 1  # one pixel on an outline differs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' use of NumPy
@pytest.mark.parametrize("kind", ["instances", "stuff"])
def test_coco_matches_pycocotools(real_data, kind):
    root = real_data / "formats/coco_json"
    report = read(root, masks=f"{kind}_*.json")
    masks, coco = masks_by_name(report, root), COCO(root / f"annotations/{kind}_val2017.json")
    for image in coco.imgs.values():
        expected = np.zeros((image["height"], image["width"]))
        shapes = [(coco.annToMask(one), one["category_id"]) for one in coco.imgToAnns[image["id"]]]
        for covered, category in sorted(shapes, key=lambda shape: -int(shape[0].sum())):
            expected[covered > 0] = report.data_set.classes.index(coco.cats[category]["name"])
        np.testing.assert_array_equal(masks[f"val2017/{image['file_name']}"], expected)


def test_yolo_matches_matplotlibs_polygons(real_data):
    from matplotlib.path import Path as Outline

    root = real_data / "formats/yolo_seg"
    centres = (np.mgrid[0:640:4, 0:640:4][::-1].reshape(2, -1).T + 0.5) / 640
    for name, mask in masks_by_name(read(root), root).items():
        lines = (root / name.replace("images", "labels")).with_suffix(".txt").read_text()
        outlines = [np.array(line.split()[1:], float).reshape(-1, 2) for line in lines.splitlines()]
        inside = np.any([Outline(points).contains_points(centres) for points in outlines], axis=0)
        assert inside.any() and (mask[::4, ::4].reshape(-1) != inside).mean() < 0.002
