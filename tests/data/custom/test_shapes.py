"""COCO, LabelMe and YOLO."""

import base64
import pickle

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from leanseg.data.custom.export import check_export
from leanseg.data.custom.formats.shapes import encoded_runs, paint
from leanseg.data.custom.options import Options
from leanseg.errors import UserError
from tests.data.custom.exports import (
    HEIGHT,
    WIDTH,
    assert_masks,
    masks_by_name,
    names_in,
    photo,
    read,
    save,
    truth,
)

CLASSES = ("background", "cat", "dog")


def boxes(seed):
    """The outlines of `truth`, between its pixels."""
    return [(3, 4, 30, 20 + seed), (34 + seed, 30, 60, 44)]


def corners(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def compressed(mask):
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    return {"size": list(mask.shape), "counts": counts}


def uncompressed(mask):
    edges = np.flatnonzero(np.diff(mask.T.reshape(-1), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *edges, mask.size]).tolist()}


def coco(root, seeds=range(4), shape=None, ids=(3, 90), folder="images"):
    shape = shape or (lambda seed, label: [corners(*boxes(seed)[label - 1])])
    for seed in seeds:
        save(root / folder / f"{seed}.png", photo(seed))
    return {
        "images": [
            {"id": seed, "file_name": f"D:\\x\\{seed}.png", "height": HEIGHT, "width": WIDTH}
            for seed in seeds
        ],
        "categories": [
            {"id": 0, "name": "pets", "supercategory": "none"},
            *(
                {"id": i, "name": n, "supercategory": "pets"}
                for i, n in zip(ids, CLASSES[1:], strict=True)
            ),
        ],
        "annotations": [
            {"image_id": seed, "category_id": ids[label - 1], "segmentation": shape(seed, label)}
            for seed in seeds
            for label in (1, 2)
        ],
    }


def test_run_lengths_agree_with_pycocotools():
    rng = np.random.default_rng(0)
    for share in (0, 0.0005, 0.1, 0.5, 0.9995, 1):
        mask = rng.random((301, 207)) < share
        runs = encoded_runs(compressed(mask)["counts"], *mask.shape)
        np.testing.assert_array_equal(paint([(1, runs)], *mask.shape, 0), mask)


@pytest.mark.parametrize("encode", [None, compressed, uncompressed])
def test_coco(tmp_path, encode):
    shape = encode and (lambda seed, label: encode(truth(seed) == label))
    save(tmp_path / "result.json", coco(tmp_path, shape=shape))
    report = read(tmp_path)
    assert report.data_set.classes == CLASSES
    assert_masks(report, tmp_path)
    assert (pickle.loads(pickle.dumps(report.data_set.val)).load(0)[1] > 0).any()
    ignoring = read(tmp_path, unlabelled="ignore", ignore=["cat"])
    assert_masks(ignoring, tmp_path, lambda seed: np.where(truth(seed) == 2, 0, 255))


def test_coco_splits_may_number_their_categories_differently(tmp_path):
    for name, ids in (("train", (1, 2)), ("valid", (2, 1))):
        save(tmp_path / name / "_annotations.coco.json", coco(tmp_path, (0, 1), None, ids, name))
    masks = masks_by_name(read(tmp_path), tmp_path)
    assert len(masks) == 4 and (masks["valid/1.png"] == truth(1)).all()


def test_a_small_shape_stays_visible_under_a_large_one(tmp_path):
    whole = [corners(0, 0, WIDTH, HEIGHT)]
    shape = lambda seed, label: whole if label == 2 else [corners(*boxes(seed)[0])]  # noqa: E731
    save(tmp_path / "a.json", coco(tmp_path, shape=shape))
    assert_masks(read(tmp_path), tmp_path, lambda seed: np.where(truth(seed) == 1, 1, 2))


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("annotations", {"segmentation": []}, "box but no outline"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd number"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 1e12]]}, "far outside"),
        ("annotations", {"segmentation": {"size": [48, 64], "counts": "52"}}, "does not fill"),
        ("annotations", {"category_id": 5}, "category 5 is unknown"),
        ("annotations", {"image_id": 55}, "does not list: 55"),
        ("images", {"file_name": "gone.png"}, "is missing"),
        ("images", {"width": 70}, "70×48"),
        ("images", {"width": 10**6, "height": 10**6}, "over the limit"),
    ],
)
def test_coco_faults(tmp_path, part, change, words):
    document = coco(tmp_path)
    document[part][0] |= change
    save(tmp_path / "a.json", document)
    report = read(tmp_path)
    assert words in report.errors[0].message
    assert len(masks_by_name(report, tmp_path)) >= 3


def test_coco_files_that_cannot_be_used(tmp_path):
    file = save(tmp_path / "a.json", coco(tmp_path, shape=lambda seed, label: []))
    with pytest.raises(UserError, match="no outlines"):
        read(tmp_path)
    file.write_text(file.read_text()[:-30])
    with pytest.raises(UserError, match="cut off"):
        read(tmp_path)
    with file.open("r+b") as stream:
        stream.truncate(2**30 + 2**20)  # sparse, so it takes no room
    with pytest.raises(UserError, match="over the limit of 1,024 MiB"):
        read(tmp_path)


def labelme(root, seed, kind="polygon", folder="images"):
    shapes = []
    for name, (left, top, right, bottom) in zip(CLASSES[1:], boxes(seed), strict=True):
        right, bottom = right - 1, bottom - 1  # LabelMe includes the outline
        points = np.reshape(corners(left, top, right, bottom), (4, 2)).tolist()
        shape = {"label": name, "shape_type": kind, "points": points}
        if kind != "polygon":
            shape["points"] = [points[2], points[0]] if kind == "rectangle" else points[::2]
        if kind == "mask":
            patch = save(
                root / ".patch.png", np.ones((bottom - top + 1, right - left + 1), np.uint8)
            )
            shape["mask"] = base64.b64encode(patch.read_bytes()).decode()
        shapes.append(shape)
    save(root / f"{folder}/{seed}.png", photo(seed))
    return {"shapes": shapes, "imagePath": f"..\\images\\{seed}.png", "imageData": None}


@pytest.mark.parametrize("kind", ["polygon", "rectangle", "mask"])
@pytest.mark.parametrize("file", ["images/{}.json", "annotations/{}.json"])
def test_labelme(tmp_path, kind, file):
    for seed in range(4):
        save(tmp_path / file.format(seed), labelme(tmp_path, seed, kind))
    report = read(tmp_path)
    assert report.data_set.classes == CLASSES
    assert_masks(report, tmp_path)


def listed(root, rows):
    save(root / "mine.csv", "\n".join(["image,mask", *rows]))
    return read(root, pairs="mine.csv")


def test_labelme_files_of_other_names_need_the_table(tmp_path):
    for seed in range(4):
        save(tmp_path / f"json/other{seed}.json", labelme(tmp_path, seed))
    with pytest.raises(UserError, match="no annotation has its image"):
        read(tmp_path)
    rows = [f"images/{seed}.png,json/other{seed}.json" for seed in range(4)]
    assert_masks(listed(tmp_path, rows), tmp_path)


def test_labelme_round_shapes_and_an_image_inside_the_file(tmp_path):
    document = labelme(tmp_path, 0)
    image = tmp_path / "images/0.png"
    document["imageData"] = base64.b64encode(image.read_bytes()).decode()
    image.unlink()
    document["shapes"] = [
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [26, 28]]},
        {"label": "b", "shape_type": "linestrip", "points": [[50, 5], [50, 44]]},
        {"label": "__ignore__", "shape_type": "point", "points": [[20, 20]]},
    ]
    save(tmp_path / "0.json", document)
    pixels, mask = check_export(tmp_path, Options(), all_val=True).data_set.val.load(0)
    assert (pixels == photo(0)).all()
    assert [mask[20, x] for x in (20, 29, 32, 53, 57)] == [255, 1, 0, 2, 0]


def test_an_image_named_like_a_mask_keeps_its_polygons(tmp_path):
    for seed in range(2):
        document = labelme(tmp_path, seed)
        save(tmp_path / f"images/{seed}_dark.png", photo(seed) // 2)
        save(tmp_path / f"images/{seed}.json", document)
        save(tmp_path / f"images/{seed}_dark.json", document)
    report = read(tmp_path, layout="labelme")
    assert (report.pairs, report.errors) == (4, [])


def relabelled(root, *files):
    for seed, labels in enumerate(files):
        document = labelme(root, seed)
        for shape, label in zip(document["shapes"], labels.split(), strict=True):
            shape["label"] = label
        save(root / f"images/{seed}.json", document)


@pytest.mark.parametrize(
    ("files", "options", "classes", "ids"),
    [
        (("car-1 car-2", "car-1 bus-1"), {}, ("bus", "car"), [2, 2]),
        (("car-1 car-2", "car covid-19"), {}, ("car", "covid-19"), [1, 1]),
        (("car-1 car-2", "car-1 bus"), {"ignore": ["car"]}, ("bus",), [255, 255]),
        (("car-1 car-2",) * 2, {"classes": ["car-1", "car-2"]}, ("car-1", "car-2"), [1, 2]),
        (("car1 car_2",) * 2, {"classes": ["car"]}, ("car",), [1, 1]),
        (("car1 car2",) * 2, {}, ("car1", "car2"), [1, 2]),
    ],
)
def test_labelmes_numbered_objects(tmp_path, files, options, classes, ids):
    relabelled(tmp_path, *files)
    report = read(tmp_path, **options)
    assert report.data_set.classes == ("background", *classes)
    mask = masks_by_name(report, tmp_path)["images/0.png"]
    np.testing.assert_array_equal(mask, np.array([0, *ids])[truth(0)])


@pytest.mark.parametrize(("name", "number"), [("burn", 3), ("class", 1), ("Grade", 1)])
def test_numbers_that_do_not_count_each_files_objects_may_be_classes(tmp_path, name, number):
    relabelled(tmp_path, f"{name}-1 {name}-2", f"{name}-{number} épine")
    (doubt,) = read(tmp_path).errors
    assert doubt.confirm == "classes" and "without numbers in data.classes" in doubt.message
    report = read(tmp_path, classes=[name, "épine"])
    assert (report.data_set.classes, report.errors) == (("background", name, "épine"), [])


def test_labelme_faults(tmp_path):
    documents = [labelme(tmp_path, seed) for seed in range(6)]
    documents[0]["shapes"][0]["label"] = "cta"
    documents[1]["shapes"][1]["points"] = [[1, 1], [2, 2]]
    documents[2] = ""
    for seed, document in enumerate(documents[:5]):
        save(tmp_path / f"images/{seed}.json", document)
    save(tmp_path / "labels.txt", "__ignore__\n_background_\nCat\nDog")
    messages = {
        problem.file[-6:].lstrip("/\\"): problem.message for problem in read(tmp_path).errors
    }
    expected = {"0.json": '"cta"', "1.json": "shape 2", "2.png": "no mask", "5.png": "no mask"}
    assert messages.keys() == expected.keys()
    assert all(words in messages[name] for name, words in expected.items())


def yolo(root, image="images/{}.png", label="labels/{}.txt", seeds=range(4)):
    for seed in seeds:
        save(root / image.format(seed), photo(seed))
        rows = [np.array(corners(*box)) / ((WIDTH, HEIGHT) * 4) for box in boxes(seed)]
        lines = [f"{n} {' '.join(f'{x:.6f}' for x in row)}" for n, row in enumerate(rows)]
        save(root / label.format(seed), "\r\n".join(lines))


@pytest.mark.parametrize(
    ("label", "name", "table"),
    [
        ("labels/{}.txt", "data.yaml", "path: /gone\nnames: [cat, dog]"),
        ("labels/{}.txt", "pets.yml", "names:\n  1: dog\n  0: cat"),
        ("labels/{}.txt", "labels/classes.txt", "cat\ndog"),
        ("images/{}.txt", "obj.names", "cat\ndog"),
    ],
)
def test_yolo(tmp_path, label, name, table):
    yolo(tmp_path, label=label)
    save(tmp_path / name, table)
    report = read(tmp_path)
    assert report.data_set.classes == CLASSES
    assert_masks(report, tmp_path)


@pytest.mark.parametrize(
    ("table", "first", "unused"),
    [
        ("pets\ncat\ndog", -1, ()),
        ("Pet survey\ncat\ndog\ncow", -1, ("cow",)),
        ("Übersicht\ncat\ndog\ncow", -1, ("cow",)),
        ("Pet survey\ncat\ndog\nunknown", -1, ("unknown",)),
        ("pets_v2\ncat\ndog\ncow", -1, ("cow",)),
        ("Cat\ndog\ncow", 0, ("cow",)),
    ],
)
def test_yolo_stops_at_a_row_that_may_be_a_title(tmp_path, table, first, unused):
    yolo(tmp_path)
    save(tmp_path / "classes.txt", table)
    with pytest.raises(UserError, match=f"may be a title.*data.first_value={first}"):
        read(tmp_path)
    report = read(tmp_path, first_value=first)
    assert tuple(map(str.lower, report.data_set.classes)) == CLASSES + unused
    assert_masks(report, tmp_path)


@pytest.mark.parametrize(("last", "doubted"), [("cow", True), ("void", False)])
def test_an_unused_last_class_is_at_most_a_note(tmp_path, last, doubted):
    yolo(tmp_path)
    save(tmp_path / "classes.txt", f"cat\ndog\n{last}")
    report = read(tmp_path)
    assert_masks(report, tmp_path)
    assert any("may be a title" in note for note in report.data_set.notes) == doubted


def test_yolos_yaml_vouches_for_a_list_with_an_unused_class(tmp_path):
    yolo(tmp_path)
    save(tmp_path / "classes.txt", "cat\ndog\ncow")
    save(tmp_path / "data.yaml", "names: [cat, dog, cow]")
    assert read(tmp_path).data_set.classes == (*CLASSES, "cow")


def test_yolo_takes_val_from_its_yaml_and_no_file_for_no_object(tmp_path):
    yolo(tmp_path, "images/a/{}.png", "labels/a/{}.txt")
    yolo(tmp_path, "images/b/{}.png", "labels/b/{}.txt", (5, 6))
    save(tmp_path / "data.yaml", "train: images/a\nval: ../images/b\nnames: [cat, dog]")
    empty = save(tmp_path / "images/a/9.png", photo(9))
    report = read(tmp_path)
    assert names_in(report, "val") == {"5", "6"}
    assert [(problem.file, problem.error) for problem in report.problems] == [(str(empty), False)]
    assert not masks_by_name(report, tmp_path)["images/a/9.png"].any()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0 0.5 0.5 0.2 0.2", "line 1 is a box"),
        ("0 0.1 0.1 0.5 0.1 0.5", "cut off"),
        ("0 10 10 50 10 50 40", "far outside"),
        ("2 0.1 0.1 0.5 0.1 0.5 0.5", "unknown class 2"),
        ("0,0.1,0.1,0.5,0.1,0.5,0.5", "as in 0 0.25"),
        ("cat 0.1 0.1 0.5 0.1 0.5 0.5", "not a class number"),
    ],
)
def test_yolo_faults(tmp_path, line, words):
    yolo(tmp_path)
    file = save(tmp_path / "labels/1.txt", line)
    (error,) = read(tmp_path, classes=["cat", "dog"]).errors
    assert error.file == str(file) and words in error.message


@pytest.mark.parametrize("folders", [("train", "valid"), ("north", "south")])
def test_a_missing_coco_image_is_not_taken_from_another_folder(tmp_path, folders):
    for name in folders:
        save(tmp_path / name / "result.json", coco(tmp_path, folder=name))
    (tmp_path / folders[0] / "1.png").unlink()
    report = read(tmp_path)
    (error,) = report.errors
    assert "is missing" in error.message and report.pairs == 7


@pytest.mark.parametrize("file", ["{}/result.json", "annotations/instances_{}.json"])
def test_a_coco_split_without_images_does_not_take_anothers(tmp_path, file):
    for name in ("train", "val"):
        save(tmp_path / file.format(name), coco(tmp_path, folder=name))
    for image in tmp_path.glob("val/*.png"):
        image.unlink()
    report = read(tmp_path)
    assert ["is missing" in error.message for error in report.errors] == [True] * 4
    assert names_in(report, "train").isdisjoint(names_in(report, "val"))


def test_a_coco_file_in_a_splits_folder_does_not_take_the_unlabelled_test_images(tmp_path):
    save(tmp_path / "train/result.json", coco(tmp_path, (4, 5), folder="train"))
    save(tmp_path / "valid/result.json", coco(tmp_path, (0, 1), folder="test"))
    report = read(tmp_path)
    assert (report.pairs, len(report.errors)) == (2, 2)


def test_coco_files_without_images_do_not_take_the_test_images(tmp_path):
    for name, seeds in (("train", (0, 1)), ("val", (2, 3))):
        save(tmp_path / name / "result.json", coco(tmp_path, seeds, folder="test"))
    with pytest.raises(UserError, match="missing"):
        read(tmp_path)


@pytest.mark.parametrize("folder", ["trainval", "train_images"])
def test_a_coco_file_in_val_needs_the_table_for_images_in_train(tmp_path, folder):
    for name, seeds in (("train", (0, 1)), ("val", (2, 3))):
        save(tmp_path / name / "result.json", coco(tmp_path, seeds, folder=folder))
    assert sum("data.pairs" in error.message for error in read(tmp_path).errors) == 2
    rows = [f"{folder}/{n}.png,{'train' if n < 2 else 'val'}/result.json" for n in range(4)]
    assert_masks(listed(tmp_path, rows), tmp_path, image=folder + "/{}.png")


def test_a_coco_file_with_only_anothers_images_is_painted_when_listed(tmp_path):
    for name, label in (("north", 0), ("south", 1)):
        document = coco(tmp_path, folder="north")
        document["annotations"] = document["annotations"][label::2]
        save(tmp_path / name / "result.json", document)
    assert ["another file's" in error.message for error in read(tmp_path).errors] == [True] * 4
    assert read(tmp_path, masks="south").errors == []
    rows = [f"north/{n}.png,{name}/result.json" for n in range(4) for name in ("north", "south")]
    assert_masks(listed(tmp_path, rows), tmp_path, image="north/{}.png")


def test_coco_files_of_one_name_that_label_the_same_images_need_a_choice(tmp_path):
    for name in ("first", "second"):
        save(tmp_path / name / "result.json", coco(tmp_path))
    with pytest.raises(UserError, match=r"data\.masks=second/result\.json"):
        read(tmp_path)
    assert_masks(read(tmp_path, masks="second/result.json"), tmp_path)


def test_a_coco_file_may_list_an_image_twice(tmp_path):
    document = coco(tmp_path)
    document["images"].append(document["images"][0] | {"id": 9})
    document["annotations"][0]["image_id"] = 9
    save(tmp_path / "a.json", document)
    assert_masks(read(tmp_path), tmp_path)


def test_over_255_coco_categories_need_a_list_of_those_in_use(tmp_path):
    document = coco(tmp_path)
    document["categories"] += [{"id": n, "name": f"kind {n}"} for n in range(100, 400)]
    save(tmp_path / "a.json", document)
    with pytest.raises(UserError, match="over the limit of 255"):
        read(tmp_path)
    assert_masks(read(tmp_path, classes=["cat", "dog"]), tmp_path)


def test_a_missing_labelme_image_is_not_taken_from_another_folder(tmp_path):
    for name in ("train/0", "train/1", "val/1"):
        save(tmp_path / f"{name}.png", photo(0))
        save(tmp_path / f"{name}.json", {"shapes": [], "imagePath": f"{name[-1]}.png"})
    (tmp_path / "train/1.png").unlink()
    assert [error.file for error in read(tmp_path).errors] == [str(tmp_path / "train/1.json")]


def test_yolo_files_that_are_mostly_empty_and_named_like_lists(tmp_path):
    for number in range(40):
        save(tmp_path / f"images/train_{number:02}.png", photo(number)[:4, :4])
        save(tmp_path / f"labels/train_{number:02}.txt", "0 0.0 0.0 1 0 1 1 0 1" * (number == 1))
    report = read(tmp_path)
    assert (report.errors, report.pairs, report.pixels()[1]) == ([], 40, 16)
