"""Exports in which formats label different images."""

import itertools
import random

import numpy as np
import pytest

from leanseg.data.custom.export import check_export
from leanseg.data.custom.options import Options
from leanseg.data.io.tables import csv_bytes
from leanseg.data.run_tables import Earlier, RunTables
from leanseg.errors import UserError
from tests.data.custom import writers
from tests.data.custom.exports import (
    assert_masks,
    masks_by_name,
    photo,
    read,
    save,
    truth,
    write_pairs,
)
from tests.data.custom.test_round_trip import assert_known
from tests.data.custom.test_shapes import CLASSES, labelme, yolo
from tests.data.custom.test_vector import assert_tables_repeat, feature, ring


def masks(root, scenes, rng):
    for scene in scenes:  # in another order than the other formats'
        save(root / f"masks/{scene.stem}.png", np.uint8([0, 2, 1])[scene.mask()])
    save(root / "classes.txt", "background\ndog\ncat")


def vector(root, scenes, rng):
    for scene in scenes:
        shapes = [feature([ring(box[1:])], {"class": CLASSES[box[0]]}) for box in scene.boxes]
        save(root / f"images/{scene.stem}.geojson", shapes)


WRITERS = [masks, writers.coco, writers.labelme, writers.yolo, writers.label_studio, vector]
WRITERS.append(writers.mask_for_each_class)
COUPLES = [two for two in itertools.permutations(WRITERS, 2) if {*two} != {masks, WRITERS[-1]}]


def write_scenes(root, write, numbers):
    shapes = [[(1, 2, 3, 20 + n, 30), (2, 40, 5 + n, 60, 40)] for n in numbers]
    scenes = [
        writers.Scene(f"images/a{n}.png", f"a{n}", b) for n, b in zip(numbers, shapes, strict=True)
    ]
    for number, scene in zip(numbers, scenes, strict=True):
        save(root / scene.image, photo(number))
    write(root, scenes, random.Random(0))
    return scenes


def as_run(root, run, **options):
    entries = RunTables.read(run).pairs
    return check_export(
        root, Options(**options), earlier=Earlier(entries, entries, run, binding=True)
    )


@pytest.mark.parametrize(("old", "new"), COUPLES, ids=lambda write: write.__name__)
@pytest.mark.long
def test_one_image_in_another_format_is_used_also_by_an_earlier_run(tmp_path, old, new):
    root, run = tmp_path / "data", tmp_path / "run"
    scenes = write_scenes(root, old, range(5))
    run.mkdir()
    (before := read(root).data_set).tables.write(run)
    scenes += write_scenes(root, new, [5])
    report = read(root)
    assert_known(report, root, scenes)
    assert sorted(report.data_set.classes) == list(CLASSES)
    assert_tables_repeat(report, root, tmp_path / "out")
    if old is writers.yolo and new in (masks, writers.mask_for_each_class):  # both hold numbers
        with pytest.raises(UserError, match="start a new run"):
            as_run(root, run)
        return
    for _ in range(2):  # the second time, by the tables that the first has stored
        resumed = as_run(root, run)
        assert resumed.data_set.classes == before.classes
        assert_known(resumed, root, scenes)
        resumed.data_set.tables.write(run)


def write_both(root, encode=truth):
    write_pairs(root, seeds=range(3), encode=encode)
    save(root / "images/3.json", labelme(root, 3))
    return root


@pytest.mark.parametrize("encode", [truth, lambda seed: (truth(seed) == 1) * np.uint8(255)])
def test_unnamed_values_beside_names_are_a_doubt(tmp_path, encode):
    report = read(write_both(tmp_path / "data", encode))
    assert [error.confirm for error in report.errors] == ["classes"]
    names = {"0": "background", "1": "cat", "foreground": "cat", "2": "dog"}
    rows = [(row[0], names.get(row[1], row[1])) for row in report.tables.files["classes"]]
    (table := tmp_path / "classes.csv").write_bytes(csv_bytes(rows))
    again = read(tmp_path / "data", classes=str(table))
    assert again.data_set.classes == CLASSES
    assert_masks(again, tmp_path / "data", lambda n: truth(n) if n == 3 else encode(n) % 254)


def test_a_list_of_classes_names_both_and_either_may_have_one_to_ignore(tmp_path):
    assert_masks(read(write_both(tmp_path), classes=CLASSES), tmp_path)
    save(tmp_path / "masks/classes.txt", "\n".join(CLASSES))
    document = labelme(tmp_path, 3)
    document["shapes"][0]["label"] = "bird"
    save(tmp_path / "images/3.json", document)
    found = masks_by_name(read(tmp_path, ignore=["bird", "dog"]), tmp_path)
    np.testing.assert_array_equal(found["images/0.png"], np.uint8([0, 1, 255])[truth(0)])
    np.testing.assert_array_equal(found["images/3.png"], np.uint8([0, 255, 255])[truth(3)])
    with pytest.raises(UserError, match="is no class"):
        read(tmp_path, ignore=["bird", "dgo"])


def test_a_run_on_unnamed_masks_does_not_guess_at_new_labels(tmp_path):
    root = write_pairs(tmp_path / "data", seeds=range(3))
    read(root).data_set.tables.write(tmp_path)
    with pytest.raises(UserError, match="start a new run"):
        as_run(write_both(root), tmp_path)


def test_formats_that_share_an_image_need_a_choice(tmp_path):
    root = write_both(tmp_path / "data")
    save(root / "images/2.json", labelme(root, 2))
    with pytest.raises(
        UserError, match=r"images/2\.png.*layout=masks or data.layout=labelme"
    ) as stop:
        read(root)
    assert [read(root, layout=name).pairs for name in ("masks", "labelme")] == [3, 2]
    rows = [row for row in stop.value.proposal if row[1] != "masks/2.png"]
    (table := tmp_path / "pairs.csv").write_bytes(csv_bytes(rows))
    assert_masks(read(root, pairs=str(table), classes=CLASSES), root)
    table.write_bytes(csv_bytes(stop.value.proposal))
    assert len(read(root, pairs=str(table), classes=CLASSES).errors) == 1


def test_a_mixed_table_of_classes_also_reads_one_of_its_formats(tmp_path):
    root = write_both(tmp_path / "data")
    table = str(read(root, classes=CLASSES).tables.write(tmp_path / "out")[1])
    (root / "images/3.json").unlink()
    (root / "images/3.png").unlink()
    assert_masks(read(root, classes=table), root, seeds=range(3))


def test_an_image_without_labels_among_masks_is_not_yolos_background(tmp_path):
    write_pairs(tmp_path, seeds=range(2))
    yolo(tmp_path, seeds=(2, 3))
    lone = save(tmp_path / "images/9.png", photo(9))
    save(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert {error.confirm for error in read(tmp_path).errors} == {"classes", ""}
    save(tmp_path / "data.yaml", "names: [cat, dog]")
    assert [error.file for error in read(tmp_path).errors] == [str(lone)]


def test_one_name_in_two_formats_needs_the_table_of_pairs(tmp_path):
    root, table = tmp_path / "data", tmp_path / "pairs.csv"
    write_pairs(root / "old", seeds=range(3))
    save(root / "new/0.json", labelme(root, 0, folder="new"))
    save(root / "new/0.png", photo(9))
    with pytest.raises(UserError, match="several formats") as stop:
        read(root, classes=CLASSES)
    table.write_bytes(csv_bytes(stop.value.proposal))
    report = read(root, pairs=str(table), classes=CLASSES)
    assert (report.pairs, report.errors) == (4, [])


def test_one_file_of_another_format_for_a_labelled_image_needs_a_choice(tmp_path):
    write_pairs(tmp_path, seeds=range(6))
    save(tmp_path / "images/2.json", labelme(tmp_path, 2))
    with pytest.raises(UserError, match=r"data\.layout=masks"):
        read(tmp_path)
    assert_masks(read(tmp_path, layout="masks"), tmp_path, seeds=range(6))
