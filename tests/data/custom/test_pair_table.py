"""data.pairs, and the tables that `leanseg check` writes for it."""

import errno
import json
import os

import numpy as np
import pytest

from leanseg.cli import main
from leanseg.errors import UserError
from tests.data.custom.exports import (
    assert_masks,
    masks_by_name,
    names_in,
    read,
    save,
    truth,
    write_pairs,
)


def listed(root, header="image,mask", tail="", seeds=range(4), **options):
    write_pairs(root, "images/{}.png", "drawn/x{}y.png", seeds)
    tails = [tail] * len(seeds) if isinstance(tail, str) else tail
    rows = (f"images/{s}.png,drawn/x{s}y.png{end}" for s, end in zip(seeds, tails, strict=True))
    save(root / "mine.csv", "\n".join([header, *rows]))
    return read(root, pairs="mine.csv", **options)


def check(root, out, *words):
    return main(["check", "data=custom", f"data.root={root}", f"out={out}", "data.crop=32", *words])


def test_the_table_pairs_what_names_cannot_and_gives_the_splits(tmp_path):
    report = listed(tmp_path, "image,mask,split", [",train", ",Valid", ",", ",test"])
    assert_masks(report, tmp_path)
    assert [names_in(report, split) for split in report.splits] == [{"0", "2"}, {"1"}, {"3"}]
    with pytest.raises(UserError, match=r"pass data\.pairs=mine\.csv"):
        read(tmp_path)


@pytest.mark.parametrize("split", ["", "train"])
def test_whole_groups_are_held_out(tmp_path, split):
    tails = [f",{split},patient {seed % 4}" for seed in range(12)]
    report = listed(tmp_path, "image,mask,split,group", tails, range(12))
    train, val = ({int(name) % 4 for name in names_in(report, key)} for key in ("train", "val"))
    assert (len(train), len(val), train & val) == (3, 1, set())


@pytest.mark.parametrize(
    ("header", "tails", "options", "words"),
    [
        ("image,mask,split,group", [",train,a", ",val,a", ",,b", ",,b"], {}, '"a" is in both'),
        ("image,mask,group", [",a", ",a", ",b", ",b"], {"val": "images/0.png"}, '"a" is in both'),
        ("image,mask,group", ",a", {}, "one group"),
        ("image,mask,split", ",fold 1", {}, "train, val or test"),
        ("image,mask,class", ",cat", {}, "several values"),
        ("image,mask,mask2", ",x", {}, '"mask2" is none of'),
        ("left,right", "", {}, "columns image and mask"),
    ],
)
def test_a_table_that_cannot_be_followed_stops(tmp_path, header, tails, options, words):
    with pytest.raises(UserError, match=words):
        listed(tmp_path, header, tails, **options)


def test_bad_rows_are_errors_and_none_is_an_image_without_objects(tmp_path):
    write_pairs(tmp_path, seeds=range(6))
    masks = ["masks/0.png", "masks/1.png", "none", "", "masks/9.png"]
    save(
        tmp_path / "mine.csv",
        "image,mask\n" + "".join(f"images/{n}.png,{m}\n" for n, m in enumerate(masks)),
    )
    report = read(tmp_path, pairs="mine.csv")
    assert [error.message[:6] for error in report.errors] == ["line 5", "line 6"]
    assert not masks_by_name(report, tmp_path)["images/2.png"].any()
    assert ("images/5.png", "", "is not in data.pairs") in report.tables.files["unused"]


def test_a_table_in_the_export_that_disagrees_with_the_names_stops(tmp_path):
    save(write_pairs(tmp_path) / "index.csv", "image,mask\nimages/0.png,masks/1.png")
    (doubt,) = read(tmp_path).errors
    assert doubt.confirm == "pairs" and "pass data.pairs=index.csv" in doubt.message
    save(tmp_path / "index.csv", "image,mask\nimages/0.png,masks/1.png\nimages/1.png,masks/0.png")
    assert_masks(read(tmp_path, pairs="index.csv"), tmp_path, lambda s: truth(1 - s), seeds=(0, 1))


def test_edited_tables_decide_and_are_never_replaced(tmp_path):
    root, out = write_pairs(tmp_path / "export"), tmp_path / "out"
    assert check(root, out) == 0
    pairs, classes = out / "pairs.csv", out / "classes.csv"
    pairs.write_bytes(b"".join(r for r in pairs.read_bytes().splitlines(True) if b"/2." not in r))
    edited = (
        classes.read_bytes()
        .replace(b'"1","1"', b'"1","cat"')
        .replace(b'"2","2"', b'"2","__ignore__"')
    )
    classes.write_bytes(edited)
    assert check(root, out, f"data.pairs={pairs}", f"data.classes={classes}") == 0
    report = json.loads((out / "check.json").read_text())
    assert (report["pairs"], [row["name"] for row in report["classes"]]) == (3, ["0", "cat"])
    assert report["ignored_pixels"] == sum(np.sum(truth(seed) == 2) for seed in (0, 1, 3))
    assert check(root, out) == 0
    assert classes.read_bytes() == edited
    assert b"/2." in (out / "pairs.new.csv").read_bytes()


def test_tables_written_into_the_export_are_not_read_as_its_own(tmp_path):
    save(write_pairs(tmp_path) / "classes.csv", "background\ncat\ndog")
    assert [check(tmp_path, tmp_path), check(tmp_path, tmp_path)] == [0, 0]
    assert (tmp_path / "classes.csv").read_text() == "background\ncat\ndog"


def test_a_refused_layout_ends_with_the_way_out_and_a_table_to_start_from(tmp_path, capsys):
    root = write_pairs(tmp_path / "export", "left/{}.png", "right/x{}y.png")
    assert check(root, tmp_path / "out") == 2
    assert capsys.readouterr().err.strip().endswith("data.pairs=FILE.")
    assert '"left/3.png",""' in (tmp_path / "out/pairs.csv").read_text()


@pytest.mark.parametrize("name", ["check.json", "pairs.csv", "contact_sheet.png"])
def test_a_full_disk_is_one_line(tmp_path, monkeypatch, capsys, name):
    def replace(source, target, real=os.replace):
        if str(target).endswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    assert check(write_pairs(tmp_path / "export"), tmp_path / "out") == 2
    assert "No space left" in capsys.readouterr().err


def test_none_is_the_background_wherever_the_table_has_it(tmp_path):
    save(tmp_path / "classes.csv", "value,name\n0,cat\n1,dog\n2,background")
    listed(tmp_path)
    table = tmp_path / "mine.csv"
    save(table, table.read_text().replace("drawn/x0y.png", "none"))
    assert (masks_by_name(read(tmp_path, pairs="mine.csv"), tmp_path)["images/0.png"] == 2).all()


def test_a_groups_letter_case_does_not_count(tmp_path):
    with pytest.raises(UserError, match='"P1" is in both'):
        listed(tmp_path, "image,mask,split,group", [",train,P1", ",val,p1", ",train,2", ",val,3"])
