import pytest

from leanseg.errors import UserError
from tests.data.custom.exports import assert_masks, names_in, photo, read, save, truth, write_pairs


def splits(report):
    return {name: "".join(sorted(names_in(report, name))) for name in report.splits}


@pytest.mark.parametrize(
    ("image", "mask", "names"),
    [
        ("{s}/images/{{}}.png", "{s}/masks/{{}}.png", ("train", "valid", "test")),
        ("images/{s}/{{}}.png", "labels/{s}/{{}}.png", ("Training", "Validation", "Testing")),
        ("{s}/{{}}.png", "{s}annot/{{}}.png", ("train", "val", "test")),
        ("{s}_images/{{}}.png", "{s}_masks/{{}}.png", ("train2017", "val2017", "test2017")),
        ("img_dir/{s}/{{}}.png", "ann_dir/{s}/{{}}.png", ("train", "val", "test")),
    ],
)
def test_folders_give_the_splits_though_names_repeat(tmp_path, image, mask, names):
    for shift, name in enumerate(names):
        encode = lambda seed, shift=shift: truth(seed + 3 * shift)  # noqa: E731
        write_pairs(tmp_path, image.format(s=name), mask.format(s=name), range(3 - shift), encode)
    report = read(tmp_path)
    assert splits(report) == {"train": "012", "val": "01", "test": "0"}
    assert (report.data_set.val.load_mask(1) == truth(4)).all()


@pytest.mark.parametrize(
    "row",
    [
        "{}",
        " {}.PNG ",
        "C:\\data\\images\\{}.jpg",
        "images/{0}.png masks/{0}.png",
        '"{}";cat',
        "9,{}.png",
    ],
)
def test_lists_give_the_splits(tmp_path, row):
    write_pairs(tmp_path, seeds=range(5))
    save(tmp_path / "images/unlabelled.png", photo(9))
    for name, seeds in (("Train.txt", "012"), ("val_list.csv", "3")):
        lines = "\r\n".join(["filename", "", *(row.format(seed) for seed in seeds)])
        (tmp_path / name).write_bytes(lines.encode("utf-16"))
    report = read(tmp_path)
    assert splits(report) == {"train": "012", "val": "3"}
    (problem,) = report.problems
    assert "1 pair in no list" in problem.message and not problem.error


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",image\n0,5\n1,3", "35"),
        ("\tfile\n0\t5", "5"),
        ("id;image_id\n1;5\n2;3", "35"),
        ("name,class\n5,0\n3,1", "35"),
        ("row,image\n-,-\nn/a,5\n1,3\n2,4", "345"),
        ("image,mask\n5,gt/five.png\n3,gt/three.png", "35"),
        ("class,image\n0,5\n0,3\n1,4", "345"),
        ("row image\n0 5\n1 3", "35"),
        ("# fold 2\n5", "5"),
        ("Fold 2 of 4\n5\n3", "35"),
    ],
)
def test_other_numbers_in_a_list_are_not_taken_for_images(tmp_path, text, expected):
    save(write_pairs(tmp_path, seeds=range(6)) / "val.txt", text)
    report = read(tmp_path)
    assert (splits(report)["val"], report.errors) == (expected, [])


@pytest.mark.parametrize(
    "text",
    [
        "0,5",
        "0 5\n1 3",
        "0,5\n0,3\n1,4",
        "5 0 1\n3 0 1",
        "5,17\n3,28",
        "0,77\n1,78",
        "3.png, 4.png, 5.png",
    ],
)
def test_a_line_that_may_name_several_images_stops(tmp_path, text):
    save(write_pairs(tmp_path, seeds=range(6)) / "val.txt", text)
    with pytest.raises(UserError, match="one image a line, or add a header"):
        read(tmp_path)


def test_an_empty_list_is_reported(tmp_path):
    file = save(write_pairs(tmp_path) / "val.txt", "image\n")
    assert [problem.file for problem in read(tmp_path).problems] == [str(file)]


def test_a_row_number_does_not_stand_in_for_a_missing_image(tmp_path):
    save(write_pairs(tmp_path) / "val.txt", "0,3.png\n1,77.png")
    report = read(tmp_path)
    (error,) = report.errors
    assert splits(report)["val"] == "3" and "77.png" in error.message


@pytest.mark.parametrize("row", ["b/images/{0} b/masks/{0}", "b/images/{}", '7,"b/images/{}",cat'])
def test_a_listed_path_picks_one_folders_image(tmp_path, row):
    for folder in "ab":
        write_pairs(tmp_path / folder, "images/x, y {}.png", "masks/x, y {}.png", range(2))
    save(tmp_path / "val.txt", row.format("x, y 1.png"))
    val = read(tmp_path).data_set.val
    assert (len(val), val.name(0)) == (1, str(tmp_path / "b/images/x, y 1.png"))


def test_a_list_takes_val_out_of_the_training_folder(tmp_path):
    write_pairs(tmp_path, "train/{}.png", "train/{}_mask.png", range(5))
    write_pairs(tmp_path, "test/{}.png", "test/{}_mask.png", [3])
    save(tmp_path / "val.txt", "2\n3\n4")
    assert splits(read(tmp_path)) == {"train": "01", "val": "234", "test": "3"}


def test_a_listed_image_must_exist_and_have_a_mask(tmp_path):
    write_pairs(tmp_path)
    save(tmp_path / "images/7.png", photo(7))
    save(tmp_path / "ImageSets/Segmentation/train.txt", "0\n1\n2\n7\n8")
    save(tmp_path / "ImageSets/Segmentation/val.txt", "3")
    save(tmp_path / "ImageSets/Main/train.txt", "3")
    missing, lone = read(tmp_path).errors
    assert 'lists "8"' in missing.message and lone.file.endswith("7.png")


def test_the_made_split_is_stable(tmp_path):
    def held_out(root, count):
        for number in range(count):
            save(root / f"images/{number}_jpg.rf.a.png", photo(number)[::8, ::8])
            save(root / f"images/{number}_jpg.rf.b.png", photo(100 + number)[::8, ::8])
        for image in (root / "images").iterdir():
            save(root / "masks" / image.name, truth(0)[::8, ::8])
        return names_in(read(root), "val")

    few, more = held_out(tmp_path / "here", 40), held_out(tmp_path / "there", 60)
    assert 8 <= len(few) <= 24
    assert few == {stem for stem in more if int(stem.split("_")[0]) < 40}
    assert few == {stem[:-1] + copy for stem in few for copy in "ab"}  # copies stay together


@pytest.mark.parametrize("seed", range(3))
def test_a_bad_pair_never_empties_a_made_split(tmp_path, seed):
    write_pairs(tmp_path, seeds=range(3))
    save(tmp_path / f"masks/{seed}.png", truth(0)[:9])
    report = read(tmp_path)
    assert (len(report.data_set.train), len(report.data_set.val), report.pairs) == (1, 1, 3)


def test_options_choose_the_splits(tmp_path):
    write_pairs(tmp_path, "train/a/{}.png", "train/a/{}_mask.png", range(3))
    write_pairs(tmp_path, "train/b/{}.png", "train/b/{}_mask.png", (3, 4))
    write_pairs(tmp_path, "test/{}.png", "test/{}_mask.png", (5,))
    save(tmp_path / "mine.txt", "0\n4")
    assert names_in(read(tmp_path), "test") == {"5"}
    assert splits(read(tmp_path, val="test")) == {"train": "01234", "val": "5"}
    assert splits(read(tmp_path, val="train/b")) == {"train": "012", "val": "34", "test": "5"}
    assert splits(read(tmp_path, val="mine.txt")) == {"train": "123", "val": "04", "test": "5"}
    assert splits(read(tmp_path, train="b", val="test")) == {"train": "34", "val": "5"}
    with pytest.raises(UserError, match="takes every pair"):
        read(tmp_path, val="*.png")


def test_test_images_need_no_masks(tmp_path):
    write_pairs(tmp_path, "train/images/{}.png", "train/masks/{}.png")
    save(tmp_path / "test/images/0.png", photo(9))
    report = read(tmp_path)
    assert report.problems == []
    assert_masks(report, tmp_path, image="train/images/{}.png")
