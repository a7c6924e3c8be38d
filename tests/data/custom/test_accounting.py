"""Every file, column and shape is used, reported as unused, or stops the check."""

import json

import numpy as np
import pytest

from leanseg.engine.inference.predictions import write_mask
from leanseg.errors import UserError
from tests.data.custom.exports import (
    COLOURS,
    assert_masks,
    masks_by_name,
    names_in,
    photo,
    read,
    save,
    truth,
    write_pairs,
)

SQUARE = [4, 4, 24, 4, 24, 14, 4, 14]
LINE = "0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"


def unused(report):
    return {(row["file"], row["part"]): row["reason"] for row in report.as_json()["unused"]}


def pixels(report):
    return {row["name"]: row["pixels"] for row in report.as_json()["classes"]}


def write_photos(root):
    for seed in range(4):
        save(root / f"images/{seed}.png", photo(seed))


def write_coco(root, more=(), categories=((1, "cat"), (2, "sign"))):
    write_photos(root)
    shapes = [{"image_id": n, "category_id": 1, "segmentation": [SQUARE]} for n in range(4)]
    document = {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 48, "width": 64} for n in range(4)],
        "categories": [{"id": key, "name": name} for key, name in categories],
        "annotations": [*shapes, *({"image_id": 1, "category_id": 2, **one} for one in more)],
    }
    save(root / "instances.json", document)


def write_yolo(root, settings, line=LINE):
    for at, part in enumerate(["east", "east", "east", "west", "north", "south"]):
        save(root / f"{part}/images/{part}{at}.jpg", photo(at))
        save(root / f"{part}/labels/{part}{at}.txt", line)
    save(root / "data.yaml", settings)


def write_studio(root, **second):
    write_photos(root)
    tasks = [
        {"data": {"image": f"/data/upload/1/{n}.png"}, "annotations": [outlined()]}
        for n in range(4)
    ]
    tasks[1] |= second
    save(root / "project.json", tasks)


def outlined(**value):
    value = value or {"points": [[0, 0], [50, 0], [50, 50], [0, 50]], "polygonlabels": ["cat"]}
    return {"result": [{"original_width": 64, "original_height": 48, "value": value}]}


def test_what_is_not_used_is_listed_with_its_reason(tmp_path):
    write_pairs(tmp_path)
    write_pairs(tmp_path, mask="SegmentationObject/{}.png")
    save(
        tmp_path / "classes.csv", "My classes\nvalue,name,remark\n0,background,x\n1,cat,x\n2,dog,x"
    )
    save(tmp_path / "notes.txt", "hello")
    save(tmp_path / "extra/9.png", photo(9))
    save(tmp_path / "annotations.xml", "<annotations><image/></annotations>")
    reasons = unused(read(tmp_path))
    assert {key for key in reasons if "Object" not in key[0]} == {
        ("classes.csv", 'column "remark"'),
        ("classes.csv", 'line "My classes"'),
        *((name, "") for name in ("notes.txt", "extra/9.png", "annotations.xml")),
    }
    assert "instance" in reasons["SegmentationObject/3.png", ""]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("via.json", '{"0.png": {"regions": [{"shape_attributes": {}}]}}', "VIA.*as COCO"),
        ("annotations.xml", "<?xml?><annotations></annotations>", "CVAT.*export as"),
        ("ann/0.png.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely.*export as"),
        ("masks/0.mat", "", "MATLAB.*PNG"),
        ("masks/0.nii.gz", "", "NIfTI.*slice"),
        ("scans/0.dcm", "", "DICOM.*slice"),
        ("clip.MP4", "", "video.*frames"),
    ],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, content, words):
    write_photos(tmp_path)
    save(tmp_path / name, content)
    with pytest.raises(UserError, match=words):
        read(tmp_path)


@pytest.mark.parametrize("folder", ["predictions", "images/masks", "labels"])
def test_predictions_are_no_ground_truth(tmp_path, folder):
    write_photos(tmp_path)
    for seed in range(4):
        write_mask(tmp_path / f"{folder}/{seed}.png", truth(seed) // 2, COLOURS.tolist())
    with pytest.raises(UserError, match="leanseg predict"):
        read(tmp_path)
    assert_masks(read(tmp_path, masks=folder), tmp_path, lambda seed: truth(seed) // 2)
    write_pairs(tmp_path, mask="gt/{}.png", seeds=range(3))
    report = read(tmp_path)
    assert (report.pairs, [error.file[-12:] for error in report.errors]) == (3, ["images/3.png"])
    assert "predict" in unused(report)[f"{folder}/3.png", ""]


def test_arrays_beside_other_labels_are_not_masks(tmp_path):
    write_yolo(tmp_path, "names: [cat]")
    for image in tmp_path.rglob("*.jpg"):
        np.save(image.with_suffix(".npy"), photo(0))
    assert pixels(read(tmp_path))["cat"] == 6 * 16 * 12


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("name,seg_id,remark\ncat,1,x\nbackground,0,x\ndog,2,x", 'column "seg_id"'),
        ("no class\ncat\ndog\nbird", "data.first_value"),
        ("id,name,train_id\n0,background,0\n1,cat,2\n2,dog,1", 'column "train_id"'),
    ],
)
def test_a_table_with_two_readings_stops(tmp_path, table, words):
    save(write_pairs(tmp_path) / "classes.csv", table)
    with pytest.raises(UserError, match=words):
        read(tmp_path)


def test_a_programs_settings_are_no_class_table(tmp_path):
    save(write_pairs(tmp_path) / "args.yaml", "epochs: 3\nclasses: null\n")
    save(tmp_path / "config.json", '{"classes": 3}')
    assert_masks(read(tmp_path), tmp_path)
    save(tmp_path / "config.json", '{"classes": [3]}')
    with pytest.raises(UserError, match=r"config\.json.*data\.classes=none"):
        read(tmp_path)
    assert_masks(read(tmp_path, classes="none"), tmp_path)


def test_another_encoding_is_named_with_the_names_and_can_be_overridden(tmp_path):
    table = "id,name\r\n0,背景\r\n1,道路\r\n2,建筑\r\n".encode("gbk")
    (write_pairs(tmp_path) / "classes.csv").write_bytes(table)
    assert any("not UTF-8" in n and "背景, 道路, 建筑" in n for n in read(tmp_path).data_set.notes)
    assert read(tmp_path, encoding="latin-1").data_set.classes[0] == "±³¾°"


def test_half_a_character_in_a_name_is_escaped(tmp_path):
    save(write_pairs(tmp_path) / "classes.json", json.dumps(["background", "cat\ud83d", "dog"]))
    assert read(tmp_path).data_set.classes[1] == r"cat\ud83d"


@pytest.mark.parametrize(
    ("shape", "words"),
    [({"segmentation": [[30, 30, 40, 40]]}, "two corners"), ({"bbox": [1, 1, 5, 5]}, "no outline")],
)
def test_coco_objects_do_not_vanish(tmp_path, shape, words):
    write_coco(tmp_path, [shape])
    assert [words in error.message for error in read(tmp_path).errors] == [True]


def test_the_box_of_an_ignored_class_is_ignored_beneath_the_outlines(tmp_path):
    write_coco(tmp_path, [{"segmentation": [], "bbox": [20, 10, 10, 10]}])
    mask = masks_by_name(read(tmp_path, ignore=["sign"]), tmp_path)["images/1.png"]
    assert ((mask == 1).sum(), (mask == 255).sum()) == (200, 100 - 16)


def test_a_category_id_with_two_names_stops(tmp_path):
    write_coco(tmp_path, categories=[(1, "cat"), (1, "dog")])
    with pytest.raises(UserError, match="both have the category id 1"):
        read(tmp_path)


@pytest.mark.parametrize(
    "content",
    ["", '{"info": {"year": 20', '{"annotations": [{"segmentation": [], "category_id": 1}]}'],
)
def test_a_second_coco_file_that_is_damaged_stops(tmp_path, content):
    write_coco(tmp_path)
    save(tmp_path / "valid.json", content)
    with pytest.raises(UserError, match=r"valid\.json"):
        read(tmp_path)


def test_a_box_before_a_yolo_polygon_is_an_error(tmp_path):
    write_yolo(tmp_path, "names: [cat]", "0 0.375 0.375 0.25 0.25" + LINE[1:])
    assert ["box before" in error.message for error in read(tmp_path).errors] == [True] * 6


def test_an_image_with_labels_of_another_format_is_not_background(tmp_path):
    write_yolo(tmp_path, "names: [cat]")
    (tmp_path / "east/labels/east1.txt").rename(tmp_path / "east/labels/east1.xml")
    assert ["east1.xml" in error.message for error in read(tmp_path).errors] == [True]


@pytest.mark.parametrize(
    ("val", "options"),
    [
        ("[west/images, ../north/images]", {}),
        ("\n  - C:\\sets\\west\\images\n  - north", {}),
        ("mine.txt", {}),
        ("nowhere", {"val": ["west", "north"]}),
    ],
)
def test_several_places_make_up_the_validation_split(tmp_path, val, options):
    write_yolo(tmp_path, f"train: east/images\nval: {val}\nnames: [cat]")
    save(tmp_path / "mine.txt", "./west/images/west3.jpg\n./north/images/north4.jpg")
    assert names_in(read(tmp_path, **options), "val") == {"west3", "north4"}


@pytest.mark.parametrize("classes", [None, ["cat"]])
def test_settings_that_do_not_parse_stop(tmp_path, classes):
    write_yolo(tmp_path, 'path: "C:\\Users\\me"\nval: west/images\nnames: [cat]')
    with pytest.raises(UserError, match=r"data\.yaml: is not valid YAML"):
        read(tmp_path, classes=classes)


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ([outlined(), outlined()], "several annotations"),
        ([outlined(x=1, y=1, width=5, height=5, rectanglelabels=["cat"])], "no outline"),
        ([outlined(x=1, y=1, radiusX=5, radiusY=5, ellipselabels=["cat"])], "neither a polygon"),
        ([outlined(points=[[0, 0], [9, 0], [9, 9]])], "0 labels"),
        ([outlined(rle=[0, 0, 48], brushlabels=["cat"])], "cut off"),
        ([outlined() | {"was_cancelled": True}], "has no mask or annotation"),
    ],
)
def test_label_studio_tasks_that_give_no_mask_are_errors(tmp_path, annotations, words):
    write_studio(tmp_path, annotations=annotations)
    assert [words in error.message for error in read(tmp_path).errors] == [True]


def test_label_studios_ground_truth_wins_and_predictions_are_no_labels(tmp_path):
    empty = {"result": [], "ground_truth": True}
    write_studio(tmp_path, annotations=[outlined(), empty], predictions=[outlined()])
    report = read(tmp_path)
    assert (report.errors, pixels(report)["cat"]) == ([], 3 * 32 * 24)


def test_coco_polygons_that_cover_nothing_are_reported(tmp_path):
    line, beside, fractions = [4, 4, 9, 4], [v + 64 for v in SQUARE], [v / 64 for v in SQUARE]
    write_coco(tmp_path, [{"segmentation": [line]}, {"segmentation": [beside]}])
    assert sum("2 objects left out" in one.message for one in read(tmp_path).problems) == 1
    write_coco(tmp_path, [{"segmentation": [fractions]}])
    assert ["in fractions" in error.message for error in read(tmp_path).errors] == [True]


def test_one_polygon_that_starts_like_a_box_is_a_polygon(tmp_path):
    loose = "0 0.38 0.37 0.26 0.25" + LINE[1:]
    write_yolo(tmp_path, "names: [cat]")
    save(tmp_path / "east/labels/east0.txt", loose)
    assert read(tmp_path).errors == []
    write_yolo(tmp_path, "names: [cat]", loose)
    with pytest.raises(UserError, match="box before"):
        read(tmp_path)


def test_yolos_settings_may_add_folders_to_a_val_folder(tmp_path):
    write_yolo(tmp_path, "train: east/images\nval: [val/images, north/images]\nnames: [cat]")
    (tmp_path / "west").rename(tmp_path / "val")
    assert names_in(read(tmp_path), "val") == {"west3", "north4"}


def test_label_studio_regions_do_not_vanish(tmp_path):
    first = outlined()["result"][0] | {"id": "x", "to_name": "photo"}
    second = outlined(points=[[50, 50], [100, 50], [100, 100], [50, 100]], polygonlabels=["cat"])
    results = [first, first | second["result"][0]]
    data = {"before": "elsewhere.png", "photo": "1.png"}
    write_studio(tmp_path, data=data, annotations=[{"result": results}])
    with pytest.raises(UserError, match=r"several images.*Keep only the field"):
        read(tmp_path)
    write_studio(tmp_path, data={"photo": "1.png"}, annotations=[{"result": results}])
    assert pixels(read(tmp_path))["cat"] == 5 * 32 * 24
    write_studio(tmp_path, annotations=[{"result": [first, {"value": first["value"]}]}])
    assert ["original_width" in error.message for error in read(tmp_path).errors] == [True]


def test_arrays_that_are_not_named_as_masks_need_data_masks(tmp_path):
    write_photos(tmp_path)
    (tmp_path / "depth").mkdir()
    for seed in range(4):
        np.save(tmp_path / f"depth/{seed}.npy", truth(seed))
    with pytest.raises(UserError, match="no labelled image"):
        read(tmp_path)
    assert_masks(read(tmp_path, masks="depth"), tmp_path)
    np.save(tmp_path / "depth/0.npy", {"masks": truth(0)})
    assert ["Cellpose" in error.message for error in read(tmp_path, masks="depth").errors] == [True]


@pytest.mark.parametrize("settings", ["nc: 1\rnames: [cat]\r", "{nc: 1, names: [cat]}"])
def test_settings_are_found_in_any_style(tmp_path, settings):
    write_yolo(tmp_path, settings)
    assert read(tmp_path).data_set.classes == ("background", "cat")
