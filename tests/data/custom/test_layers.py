"""Several masks for one image, and what mask files declare beside their values."""

import numpy as np
import pytest
import tifffile

from leanseg.errors import UserError
from tests.data.custom.exports import (
    COLOURS,
    assert_masks,
    masks_by_name,
    palette_picture,
    photo,
    read,
    save,
    truth,
    write_pairs,
)

WHITE = np.uint8(255)


def write_layers(root, masks, seeds=range(4)):
    """`masks` gives, by path, the function from a seed to what that file marks."""
    for path, marked in masks.items():
        write_pairs(root, mask=path, seeds=seeds, encode=lambda s, f=marked: f(s) * WHITE)


def cat(seed):
    return truth(seed) == 1


def dog(seed):
    return truth(seed) == 2


def both(seed):
    return truth(seed) > 0


def write_tiffs(root, encode, **tags):
    (root / "masks").mkdir()
    for seed in range(4):
        save(root / f"images/{seed}.png", photo(seed))
        tifffile.imwrite(root / f"masks/{seed}.tif", encode(seed), **tags)


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value), True)]}


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("masks/Big_cat/{}.png", "masks/dog/{}.png", ("Big_cat", "dog")),
        ("masks/{}_cat.png", "masks/{}_dog.jpg", ("cat", "dog")),
    ],
)
def test_folders_and_endings_name_the_classes(tmp_path, first, second, names):
    write_layers(tmp_path, {first: cat, second: dog})
    report = read(tmp_path)
    assert report.data_set.classes == ("background", *names)
    assert_masks(report, tmp_path)
    assert_masks(read(tmp_path, mask_values="binary"), tmp_path, both)


@pytest.mark.parametrize("paint", [lambda ids: ids, lambda ids: np.uint8(COLOURS)[ids]])
def test_values_outrank_folders_where_an_image_has_one_mask(tmp_path, paint):
    def only(seed):  # a dog among the cats
        return truth(seed) * (cat if seed == 0 else dog)(seed)

    for folder, seeds in (("cat", (0, 1)), ("dog", (2, 3))):
        write_pairs(
            tmp_path, mask=f"masks/{folder}/{{}}.png", seeds=seeds, encode=lambda s: paint(only(s))
        )
    rows = zip(("background", "cat", "dog"), COLOURS, strict=False)
    save(tmp_path / "labelmap.txt", "".join(f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in rows))
    assert_masks(read(tmp_path), tmp_path, only)


def test_a_word_of_an_images_name_stays_in_the_class(tmp_path):
    for seed, stem in enumerate(["big_0", "cat_1", "x_2", "x_3"]):
        save(tmp_path / f"images/{stem}.png", photo(seed))
        save(tmp_path / f"masks/big cat/{stem}.png", cat(seed))
        save(tmp_path / f"masks/cat/{stem}.png", dog(seed))
        save(tmp_path / f"masks/dog/{stem}.png", dog(seed) & False)
    masks = masks_by_name(read(tmp_path), tmp_path)
    np.testing.assert_array_equal(masks["images/big_0.png"], truth(0))


def test_a_class_may_be_called_train(tmp_path):
    write_layers(tmp_path, {"masks/train/{}.png": cat, "masks/bus/{}.png": dog})
    assert_masks(read(tmp_path, classes=["train", "bus"]), tmp_path)


def test_overlaps_are_reported_and_the_smaller_mask_is_on_top(tmp_path):
    write_layers(tmp_path, {"masks/organ/{}.png": both, "masks/tumour/{}.png": dog})
    with pytest.raises(UserError, match=r"share \d+% of what they mark.*data\.classes"):
        read(tmp_path)
    report = read(tmp_path, classes=["organ", "tumour"])
    assert_masks(report, tmp_path)
    pixels = sum(dog(seed).sum() for seed in range(4))
    overlap = f'"organ" and "tumour" overlap in {pixels:,} pixels of 4 images'
    assert [overlap in problem.message for problem in report.problems] == [True]


@pytest.mark.parametrize(
    "names",
    [
        ("masks/{}_1.png", "masks/{}_2.png"),
        ("masks/1/{}.png", "masks/2/{}.png"),
        ("masks/class_1/{}.png", "masks/class_2/{}.png"),
    ],
)
def test_bare_numbers_may_be_classes_or_objects(tmp_path, names):
    write_layers(tmp_path, dict(zip(names, (cat, dog), strict=True)))
    with pytest.raises(UserError, match=r"data\.mask_values=binary.*class column") as stop:
        read(tmp_path)
    assert_masks(read(tmp_path, mask_values="binary"), tmp_path, both)
    save(tmp_path / "mine.csv", "\n".join(map(",".join, stop.value.proposal)))
    report = read(tmp_path, pairs="mine.csv", classes=["background", "cat", "dog"])
    assert_masks(report, tmp_path)


def write_numbered(root, paths, counts):
    """The first mask of each image marks the cat, and the others share the dog."""
    for seed, count in enumerate(counts):
        save(root / f"images/a{seed}.png", photo(seed))
        for at, path in enumerate(paths[:count]):
            rows = (np.arange(len(cat(seed))) % max(1, count - 1) == at - 1)[:, None]
            save(
                root / "masks" / f"{path.format(f'a{seed}')}.png",
                dog(seed) & rows if at else cat(seed),
            )


@pytest.mark.parametrize(
    ("paths", "counts"),
    [
        (["{}_mask", "{}_mask_1"], [1, 1, 2, 1]),
        (["{}_1", "{}_2", "{}_3"], [1, 3, 2, 1]),
        (["{}/0", "{}/1", "{}/2"], [1, 3, 2, 1]),
        (["{}_obj1", "{}_obj2"], [2, 2, 2, 2]),
    ],
)
def test_masks_that_count_up_are_objects(tmp_path, paths, counts):
    write_numbered(tmp_path, paths, counts)
    expected = [both(seed) if count > 1 else cat(seed) for seed, count in enumerate(counts)]
    assert_masks(read(tmp_path), tmp_path, expected.__getitem__, "images/a{}.png")


@pytest.mark.parametrize(
    ("paths", "counts"),
    [
        (["{}_1", "{}_2"], [1, 2, 2, 1]),
        (["{}_label1", "{}_label2", "{}_label3"], [1, 3, 2, 1]),
        (["{}_grade_1", "{}_grade_2", "{}_grade_3"], [1, 3, 2, 1]),
        (["{}_class_1", "{}_class_2", "{}_class_3"], [1, 3, 2, 1]),
        (["{}_S1", "{}_L1", "{}_L2"], [3, 3, 2, 3]),
        (["crack/{}", "rust_1/{}", "rust_2/{}"], [3, 3, 2, 3]),
    ],
)
def test_numbers_that_may_name_classes_are_not_dropped(tmp_path, paths, counts):
    write_numbered(tmp_path, paths, counts)
    with pytest.raises(UserError, match="class column") as stop:
        read(tmp_path)
    assert len({row[3] for row in stop.value.proposal[1:]}) == len(paths)


def test_an_object_is_a_class_like_any_other(tmp_path):
    write_layers(tmp_path / "a", {"masks/cat/{}.png": cat, "masks/foreign_object/{}.png": dog})
    assert_masks(read(tmp_path / "a"), tmp_path / "a")
    write_layers(tmp_path / "b", {"masks/cat/{}.png": both, "masks/objects/{}.png": dog})
    with pytest.raises(UserError, match=r"data\.masks=cat"):
        read(tmp_path / "b")
    assert_masks(read(tmp_path / "b", masks="cat"), tmp_path / "b", both)


@pytest.mark.parametrize(("photometric", "on"), [("rgb", 1), ("minisblack", 255)])
def test_three_planes_on_one_page_keep_their_order(tmp_path, photometric, on):
    one_hot = np.eye(3, dtype=np.uint8) * np.uint8(on)
    write_tiffs(
        tmp_path, lambda s: one_hot[truth(s)], photometric=photometric, planarconfig="contig"
    )
    assert_masks(read(tmp_path, classes=["background", "cat", "dog"]), tmp_path)
    with pytest.raises(UserError, match="planes mark every pixel"):
        read(tmp_path, mask_values="binary")


def test_a_copy_of_a_mask_is_no_second_object(tmp_path):
    write_layers(tmp_path, {"masks/{}_mask.png": cat})
    save(tmp_path / "masks/2_mask_1.png", np.roll(cat(2), 1))
    assert ["has 2 masks" in problem.message for problem in read(tmp_path).errors] == [True]


def test_a_damaged_layer_is_an_error_of_its_image(tmp_path):
    write_layers(tmp_path, {"masks/cat/{}.png": cat, "masks/dog/{}.png": dog})
    save(tmp_path / "masks/dog/1.png", "")
    save(tmp_path / "masks/dog/2.png", dog(2)[::2])
    assert {error.file[-9:] for error in read(tmp_path).errors} == {"dog/1.png", "dog/2.png"}


@pytest.mark.parametrize(
    ("axes", "stack", "words"),
    [("ZYX", (cat, dog), "volume"), ("CYX", (cat, both), "multi-label")],
)
def test_volumes_and_overlapping_planes_are_refused_by_name(tmp_path, axes, stack, words):
    tags = {"imagej": True, "metadata": {"axes": axes}}
    write_tiffs(tmp_path, lambda seed: np.stack([f(seed) for f in stack]) * WHITE, **tags)
    assert [words in error.message for error in read(tmp_path).errors] == [True] * 4


@pytest.mark.parametrize("on", [1, 255])
def test_overlapping_colour_channels_are_multi_label(tmp_path, on):
    def encode(seed):
        return np.dstack([cat(seed), np.roll(cat(seed), 5, 0), dog(seed)]) * np.uint8(on)

    with pytest.raises(UserError, match="multi-label"):
        read(write_pairs(tmp_path, encode=encode))


@pytest.mark.parametrize("values", ["auto", "binary"])
@pytest.mark.parametrize("encode", [dog, lambda seed: ~dog(seed), lambda seed: ~dog(seed) * WHITE])
def test_white_is_zero_tiffs_keep_the_object_in_front(tmp_path, encode, values):
    write_tiffs(tmp_path, encode, photometric="miniswhite")
    assert_masks(read(tmp_path, mask_values=values), tmp_path, dog)


def test_a_little_black_on_white_has_two_readings(tmp_path):
    write_pairs(tmp_path, encode=lambda s: palette_picture(np.uint8(dog(s)), [[255] * 3, [0] * 3]))
    with pytest.raises(UserError, match=r"mask_values=indices.*mask_values=colours"):
        read(tmp_path)
    assert_masks(read(tmp_path, mask_values="indices"), tmp_path, dog)
    assert_masks(read(tmp_path, mask_values="colours"), tmp_path, lambda seed: ~dog(seed))


@pytest.mark.parametrize(
    ("tag", "dtype"), [(15, "u1"), (2, "u1"), (9999, "u2"), (-9, "i2"), (7, "f4")]
)
@pytest.mark.parametrize("classes", [None, ["land", "water"]])
def test_a_no_data_tag_is_ignored(tmp_path, tag, dtype, classes):
    write_tiffs(tmp_path, lambda seed: np.array([0, 1, tag], dtype)[truth(seed)], **no_data(tag))
    report = read(tmp_path, classes=classes)
    assert_masks(report, tmp_path, lambda seed: np.uint8([0, 1, 255])[truth(seed)])


@pytest.mark.parametrize("tag", [0, 255])
def test_a_no_data_tag_does_not_take_one_of_two_classes(tmp_path, tag):
    write_tiffs(tmp_path, lambda seed: dog(seed) * WHITE, **no_data(tag))
    report = read(tmp_path)
    assert_masks(report, tmp_path, dog)
    assert any(f"call {tag} no data. It is the class" in note for note in report.data_set.notes)


def test_zero_as_no_data_has_two_readings(tmp_path):
    write_tiffs(tmp_path, truth, **no_data(0))
    with pytest.raises(UserError, match=r"unlabelled=ignore.*unlabelled=background"):
        read(tmp_path)
    assert_masks(read(tmp_path, unlabelled="background"), tmp_path)
    assert_masks(read(tmp_path, unlabelled="ignore"), tmp_path, lambda seed: truth(seed) - 1)


def test_masks_are_resized_only_when_asked_and_in_proportion(tmp_path):
    write_pairs(tmp_path, encode=lambda seed: truth(seed)[::2, ::2])
    assert "data.resize_masks=true" in read(tmp_path).errors[0].message
    doubled = read(tmp_path, resize_masks=True)
    assert_masks(doubled, tmp_path, lambda seed: truth(seed)[::2, ::2].repeat(2, 0).repeat(2, 1))
    save(tmp_path / "masks/1.png", truth(1)[::2])
    assert len(read(tmp_path, resize_masks=True).errors) == 1


def test_a_table_of_other_colours_stops_with_those_of_the_masks(tmp_path):
    write_pairs(tmp_path, encode=lambda seed: COLOURS[truth(seed)])
    save(tmp_path / "classes.csv", "name,r,g,b\nbackground,0,0,0\ncat,30,30,200\ndog,60,200,30")
    with pytest.raises(UserError, match=r"not the masks'.*\(200, 30, 30\)"):
        read(tmp_path)
