import cv2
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
    masks_by_name,
    palette_picture,
    photo,
    read,
    save,
    truth,
    why_it_stops,
    write_pairs,
)

NAMES = ("background", "cat", "dog")
COLOUR_TABLE = "name,r,g,b\nbackground,0,0,0\ncat,200,30,30\ndog,30,200,60\n"


def binary(seed):
    return (truth(seed) > 0).astype(np.uint8)


def coded(*values, dtype=np.uint8):
    return lambda seed: np.array(values, dtype)[truth(seed)]


def shuffled_palette(seed):
    order = np.roll(np.arange(3), seed)
    return palette_picture(np.argsort(order).astype(np.uint8)[truth(seed)], COLOURS[order])


def slightly_off(seed):
    return (COLOURS[truth(seed)] + np.uint8(seed)).astype(np.uint8)


def on_clear_sheet(seed):
    return np.dstack([coded((9, 90, 9), *COLOURS[1:])(seed), binary(seed) * 255])


@pytest.mark.parametrize(
    ("encode", "table"),
    [
        (truth, "background\ncat\ndog"),
        (truth, COLOUR_TABLE),
        (lambda seed: np.dstack([truth(seed)] * 3), "background\ncat\ndog"),
        (lambda seed: palette_picture(truth(seed), COLOURS[::-1] // 2 + 40), COLOUR_TABLE),
        (lambda seed: palette_picture(truth(seed), np.zeros((3, 3))), "background\ncat\ndog"),
        (lambda seed: palette_picture(2 - truth(seed), COLOURS[::-1]), COLOUR_TABLE),
        (shuffled_palette, COLOUR_TABLE),
        (coded(*COLOURS), COLOUR_TABLE),
        (coded(*COLOURS), "2,dog,30,200,60\n0,background,0,0,0\n1,cat,200,30,30"),
        (slightly_off, COLOUR_TABLE),
        (on_clear_sheet, COLOUR_TABLE),
        (coded(1, 2, 3), "background\ncat\ndog"),
        (coded(0, 128, 255), "background\ncat\ndog"),
        (coded(0, 128, 255), "background,0\ncat,128\ndog,255"),
        (coded(0, 100, 200), "0 0 0 background\n100 100 100 cat\n200 200 200 dog"),
        (coded(0, 1000, 7100, dtype=np.uint16), "0: background\n1000: cat\n7100: dog"),
    ],
)
def test_three_classes_with_a_table(tmp_path, encode, table):
    save(write_pairs(tmp_path, encode=encode) / "classes.txt", table)
    report = read(tmp_path)
    assert report.data_set.classes == NAMES
    assert_masks(report, tmp_path)


@pytest.mark.parametrize(
    ("encode", "mask"),
    [
        (truth, "masks/{}.png"),
        (coded(0, 128, 255), "masks/{}.png"),
        (coded(0, 128, 255), "masks/{}.gif"),
        (coded(0, 38, 75), "masks/{}.bmp"),
        (coded(0, 300, 60000, dtype=np.uint16), "masks/{}.png"),
        (coded(0, 1, 2, dtype=np.float32), "masks/{}.tif"),
        (coded((0, 0, 0), (0, 0, 255), (0, 255, 0)), "masks/{}.png"),
        (coded((0, 0, 0), (1, 0, 0), (2, 0, 0)), "masks/{}.png"),
        (lambda seed: palette_picture(truth(seed), COLOURS), "masks/{}.png"),
    ],
)
def test_three_classes_without_a_table(tmp_path, encode, mask):
    assert_masks(read(write_pairs(tmp_path, mask=mask, encode=encode)), tmp_path)


@pytest.mark.parametrize("encode", [shuffled_palette, slightly_off])
def test_without_a_table_a_colour_is_one_class_in_every_file(tmp_path, encode):
    report = read(write_pairs(tmp_path, encode=encode))
    assert_masks(report, tmp_path, coded(0, 2, 1))  # in the order of their hex codes


@pytest.mark.parametrize(
    ("encode", "mask"),
    [
        (binary, "masks/{}.png"),
        (lambda seed: binary(seed) * (254 + seed % 2), "masks/{}.png"),
        (lambda seed: binary(seed) * 255 if seed % 2 else binary(seed) > 0, "masks/{}.png"),
        (coded(0, 255, 255), "masks/{}.png"),
        (coded(0, 255, 255), "masks/{}.gif"),
        (coded(0, 255, 255), "masks/{}.jpg"),
        (coded((0, 0, 0), (255,) * 3, (255,) * 3), "masks/{}.jpg"),
        (coded(0, 65535, 65535, dtype=np.uint16), "masks/{}.png"),
        (coded(0, 1, 1, dtype=bool), "masks/{}.png"),
        (coded(0, 1, 1, dtype=bool), "masks/{}.tif"),
        (coded((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 255)), "masks/{}.png"),
        (lambda seed: palette_picture(1 - binary(seed), [(255,) * 3, (0,) * 3]), "masks/{}.png"),
        (
            lambda seed: cv2.GaussianBlur(binary(seed) * 255, (3, 3), 0.4 + seed / 20),
            "masks/{}.png",
        ),
    ],
)
def test_white_is_the_foreground(tmp_path, encode, mask):
    report = read(write_pairs(tmp_path, mask=mask, encode=encode))
    assert report.data_set.classes == ("background", "foreground")
    assert_masks(report, tmp_path, binary)


@pytest.mark.parametrize("table", ["crack", "background\ncrack", "0,background\n1,crack"])
def test_a_table_names_the_foreground(tmp_path, table):
    save(write_pairs(tmp_path, encode=coded(0, 255, 255)) / "classes.txt", table)
    report = read(tmp_path)
    assert report.data_set.classes == ("background", "crack")
    assert_masks(report, tmp_path, binary)


@pytest.mark.parametrize(
    ("values", "table"),
    [(COLOURS, COLOUR_TABLE), (COLOURS[[0, 2, 1]], None), ((0, 128, 255), None)],
)
def test_jpeg_blends_are_ignored_and_not_given_to_a_class(tmp_path, values, table):
    write_pairs(tmp_path, mask="masks/{}.jpg", encode=coded(*values))
    if table:
        save(tmp_path / "classes.csv", table)
    report = read(tmp_path)
    assert len(report.data_set.classes) == 3 and report.errors == []
    mask = masks_by_name(report, tmp_path)["images/1.png"]
    assert (mask == truth(1)).mean() > 0.85
    assert ((mask != truth(1)) & (mask != 255)).mean() < 0.002


def test_255_beside_ids_and_negative_values_are_ignored(tmp_path):
    write_pairs(tmp_path / "a", encode=coded(0, 1, 255))
    write_pairs(tmp_path / "b", mask="masks/{}.tif")
    for seed in range(4):
        tifffile.imwrite(tmp_path / f"b/masks/{seed}.tif", coded(0, 1, -1, dtype=np.int16)(seed))
    for name in "ab":
        assert_masks(read(tmp_path / name), tmp_path / name, coded(0, 1, 255))


@pytest.mark.parametrize(
    ("encode", "table", "stray", "word"),
    [
        (truth, "background\ncat\ndog", 3, "value 3"),
        (truth, "sky\ncat\ndog", 3, "value 3"),
        (truth, None, 77, "value 77"),
        (coded(0, 128, 255), "background,0\ncat,128\ndog,255", 127, "value 127"),
        (coded(*COLOURS), COLOUR_TABLE, (9, 9, 250), "colour #0909fa"),
    ],
)
def test_a_stray_value_is_that_files_error(tmp_path, encode, table, stray, word):
    write_pairs(tmp_path, encode=encode)
    if table:
        save(tmp_path / "classes.txt", table)
    mask = encode(2)
    mask[0, :5] = stray
    odd = save(tmp_path / "masks/2.png", mask)
    (error,) = read(tmp_path).errors
    assert error.file == str(odd)
    assert f"unknown {word}" in error.message and "5 pixels" in error.message


@pytest.mark.parametrize(("table", "stray"), [(None, 37), ("background\ncrack", 128)])
def test_a_stray_value_among_black_and_white_is_a_doubt(tmp_path, table, stray):
    write_pairs(tmp_path, encode=coded(0, 255, 255))
    save(tmp_path / "masks/2.png", coded(0, 255, stray)(2))
    if table:
        save(tmp_path / "classes.txt", table)
    assert "data.mask_values=binary" in why_it_stops(tmp_path)
    assert_masks(read(tmp_path, mask_values="binary"), tmp_path, binary)


def test_a_mask_that_is_all_255_among_ids_is_ignored(tmp_path):
    def encode(seed):
        return binary(seed) if seed else np.full((HEIGHT, WIDTH), 255, np.uint8)

    assert_masks(read(write_pairs(tmp_path, encode=encode)), tmp_path, encode)


def blobs(seed):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number in range(1, seed + 2):
        mask[5:15, 10 * number : 10 * number + 8] = number
    return mask


def mixed_whites(seed):
    return binary(seed) * (255 if seed % 2 else 1)


@pytest.mark.parametrize(
    ("encode", "table", "options", "expected"),
    [
        (blobs, None, {"mask_values": "binary"}, lambda seed: blobs(seed) > 0),
        (blobs, None, {"mask_values": "indices"}, blobs),
        (mixed_whites, None, {"mask_values": "binary"}, binary),
        (truth, "cat\ndog", {"first_value": 1, "unlabelled": "background"}, truth),
        (truth, "cat\ndog", {"ignore": [2]}, coded(0, 1, 255)),
        (truth, "Pet survey\nsky\ncat\ndog", {"first_value": -1}, truth),
        (truth, "pets\nbackground\ncat\ndog", {"first_value": -1}, truth),
        (truth, "1,cat\n2,dog", {"unlabelled": "ignore"}, coded(255, 0, 1)),
        (coded(0, 1, 255), "0: void\n1: cat\n2: dog", {"first_value": -1}, coded(0, 1, 255)),
        (coded(*COLOURS), "cat #c81e1e\ndog #1ec83c", {"unlabelled": "background"}, truth),
        (coded(*COLOURS), "sky\ncat\ndog", {"classes": "none"}, coded(0, 2, 1)),
        (
            coded((0, 0, 0), (128, 0, 0), (0, 128, 0)),
            "bg\na\nb",
            {"classes": "none"},
            coded(0, 2, 1),
        ),
    ],
)
def test_doubt_stops_with_the_option_that_settles_it(tmp_path, encode, table, options, expected):
    write_pairs(tmp_path, encode=encode)
    if table:
        save(tmp_path / "classes.txt", table)
    for key, value in options.items():
        assert f"data.{key}={str(value).strip('[]')}" in why_it_stops(tmp_path)
    assert_masks(read(tmp_path, **options), tmp_path, expected)


def test_smoothed_colours_need_the_option(tmp_path):
    def smoothed(seed):
        return np.array(PIL.Image.fromarray(COLOURS[truth(seed)]).rotate(7, PIL.Image.BILINEAR))

    write_pairs(tmp_path, encode=smoothed)
    assert "data.soft_edges=true" in why_it_stops(tmp_path)
    report = read(tmp_path, soft_edges=True)
    assert report.data_set.classes == ("#000000", "#1ec83c", "#c81e1e") and report.errors == []


def test_the_noise_of_jpeg_is_no_class_in_a_png_or_beside_one(tmp_path):
    def once_a_jpeg(seed):
        return cv2.imdecode(cv2.imencode(".jpg", binary(seed) * 255)[1], cv2.IMREAD_GRAYSCALE)

    assert_masks(read(write_pairs(tmp_path / "a", encode=once_a_jpeg)), tmp_path / "a", binary)
    write_pairs(tmp_path / "b", seeds=range(3), encode=coded(0, 255, 255))
    write_pairs(tmp_path / "b", mask="masks/{}.jpg", seeds=[3], encode=coded(0, 255, 255))
    assert_masks(read(tmp_path / "b"), tmp_path / "b", binary)


def test_a_few_greys_along_the_edges_are_not_taken_for_classes(tmp_path):
    def smoothed(seed):
        return cv2.blur(binary(seed) * 255, (3, 1))

    write_pairs(tmp_path, encode=smoothed)
    assert "data.soft_edges=true" in why_it_stops(tmp_path)
    assert_masks(read(tmp_path, soft_edges=True), tmp_path, binary)
    assert len(read(tmp_path, mask_values="colours").data_set.classes) == 4


@pytest.mark.parametrize("bands", [0, slice(None)])
def test_pictures_are_not_taken_for_masks(tmp_path, bands):
    with pytest.raises(UserError, match=r"data\.masks"):
        read(write_pairs(tmp_path, encode=lambda seed: photo(seed)[..., bands]))


def test_small_ids_in_a_jpeg_are_refused(tmp_path):
    with pytest.raises(UserError, match="Export the masks as PNG"):
        read(write_pairs(tmp_path, mask="masks/{}.jpg"))


@pytest.mark.parametrize("ignore", ["CAT", "#c81e1e", [200, 30, 30]])
def test_a_class_is_ignored_by_name_or_colour(tmp_path, ignore):
    save(write_pairs(tmp_path, encode=coded(*COLOURS)) / "classes.csv", COLOUR_TABLE)
    report = read(tmp_path, ignore=[ignore])
    assert report.data_set.classes == ("background", "dog")
    assert_masks(report, tmp_path, coded(0, 255, 1))
    with pytest.raises(UserError, match='"cow" is no class'):
        read(tmp_path, ignore=["cow"])


def test_classes_can_be_given_and_merged_in_the_option(tmp_path):
    write_pairs(tmp_path, encode=coded(7, 3, 9))
    report = read(tmp_path, classes=["pet:3", "floor:7", "pet:9"])
    assert report.data_set.classes == ("pet", "floor")
    assert_masks(report, tmp_path, coded(1, 0, 0))


def test_tables_that_disagree_stop(tmp_path):
    save(write_pairs(tmp_path) / "classes.txt", "background\ncat\ndog")
    save(tmp_path / "labels.txt", "background\ndog\ncat")
    with pytest.raises(UserError, match=r"data\.classes=classes\.txt or data\.classes=labels\.txt"):
        read(tmp_path)
    assert read(tmp_path, classes="labels.txt").data_set.classes == ("background", "dog", "cat")


def test_the_class_limit(tmp_path):
    write_pairs(tmp_path)
    assert len(read(tmp_path, classes=[f"c{n}" for n in range(255)]).data_set.classes) == 255
    with pytest.raises(UserError, match="256 classes, over the limit of 255"):
        read(tmp_path, classes=[f"c{n}" for n in range(256)])


def with_void(seed):
    mask = truth(seed)
    mask[0] = 255
    return mask


@pytest.mark.parametrize("table", [COLOUR_TABLE, COLOUR_TABLE.replace("30,200,60", "255,255,255")])
def test_ids_beside_255_are_not_taken_for_a_tables_black(tmp_path, table):
    save(write_pairs(tmp_path, encode=with_void) / "classes.csv", table)
    assert_masks(read(tmp_path), tmp_path, with_void)


def test_a_palettes_entry_255_is_ignored_when_its_colours_are_read(tmp_path):
    palette = np.concatenate([COLOURS, np.full((253, 3), (224, 224, 192))])
    write_pairs(tmp_path, encode=lambda seed: palette_picture(with_void(seed), palette))
    save(tmp_path / "classes.csv", COLOUR_TABLE)
    assert_masks(read(tmp_path), tmp_path, with_void)


def black_last(seed):
    return palette_picture(1 - binary(seed), [(255, 0, 0), (0, 0, 0)])


def black_on_a_clear_palette(seed):
    picture = palette_picture(binary(seed), [(255,) * 3, (0,) * 3])
    picture.info["transparency"] = 0
    return picture


@pytest.mark.parametrize("mask_values", ["auto", "binary"])
@pytest.mark.parametrize("encode", [black_last, black_on_a_clear_palette])
def test_a_palettes_order_does_not_invert_two_classes(tmp_path, encode, mask_values):
    write_pairs(tmp_path, encode=encode)
    assert_masks(read(tmp_path, mask_values=mask_values), tmp_path, binary)


def test_a_gif_of_red_on_black_is_not_inverted(tmp_path):
    write_pairs(tmp_path, mask="masks/{}.gif", encode=coded((0, 0, 0), (255, 0, 0), (255, 0, 0)))
    assert_masks(read(tmp_path), tmp_path, binary)


def test_black_out_of_place_in_a_palette_stops_a_list_of_names(tmp_path):
    save(write_pairs(tmp_path, encode=black_last) / "classes.txt", "background\ncat")
    with pytest.raises(UserError, match=r"mask_values=indices.*mask_values=colours"):
        read(tmp_path)
    assert_masks(read(tmp_path, mask_values="colours"), tmp_path, binary)
    assert_masks(read(tmp_path, mask_values="indices"), tmp_path, coded(1, 0, 0))


def test_grey_levels_of_which_some_files_have_a_palette(tmp_path):
    def encode(seed):
        greys = np.repeat([[0], [128], [255]], 3, axis=1)
        return coded(0, 128, 255)(seed) if seed % 2 else palette_picture(truth(seed), greys)

    assert_masks(read(write_pairs(tmp_path, encode=encode)), tmp_path)


@pytest.mark.parametrize("values", [(0, 128, 255), ((0, 0, 0), (200, 30, 30), (255, 255, 255))])
def test_a_one_bit_file_among_deeper_ones_is_black_and_white(tmp_path, values):
    write_pairs(tmp_path, encode=lambda seed: coded(*values)(seed) if seed else truth(0) == 2)
    assert_masks(read(tmp_path), tmp_path, lambda seed: truth(seed) if seed else coded(0, 0, 2)(0))


def test_a_clear_white_sheet_without_paint_is_background(tmp_path):
    def painted(seed):
        return binary(seed) * (seed > 0)

    white = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
    write_pairs(tmp_path, encode=lambda seed: np.dstack([white, painted(seed) * 255]))
    assert_masks(read(tmp_path), tmp_path, painted)


@pytest.mark.parametrize("mask", ["masks/{}.png", "masks/{}.jpg"])
def test_a_table_may_make_white_the_background(tmp_path, mask):
    write_pairs(tmp_path, mask=mask, encode=coded(255, 0, 0))
    report = read(tmp_path, classes=["background:255", "crack:0"])
    assert report.data_set.classes == ("crack", "background")
    assert_masks(report, tmp_path, coded(1, 0, 0))


def test_a_table_that_may_be_off_by_one_is_offered_first_value(tmp_path):
    save(write_pairs(tmp_path / "a") / "classes.txt", "1,sky\n2,cat\n3,dog")
    with pytest.raises(UserError, match=r"data\.first_value=0"):
        read(tmp_path / "a")
    assert_masks(read(tmp_path / "a", first_value=0), tmp_path / "a")
    write_pairs(tmp_path / "b", encode=lambda seed: binary(seed) if seed else truth(seed))
    (error,) = read(tmp_path / "b", classes=["cat", "dog"]).errors
    assert "data.first_value=1" in error.message


def write_pets(root, image, mask, top=255):
    for name, seeds in (("cat", (0, 1)), ("dog", (2, 3))):
        write_pairs(
            root, image.replace("*", name), mask.replace("*", name), seeds, coded(0, top, top)
        )


@pytest.mark.parametrize(
    ("mask", "top"),
    [
        ("masks/*/{}.png", 255),
        ("*_masks/{}.jpg", 255),
        ("masks/{}_*.png", 255),
        ("images/{}_*_mask.png", 1),
        ("masks/{}-*.png", 1),
    ],
)
def test_masks_named_by_class_are_merged_or_classes_only_when_asked(tmp_path, mask, top):
    write_pets(tmp_path, "images/{}.png", mask, top)
    with pytest.raises(UserError, match=r"\(cat, dog\).*data\.mask_values=binary"):
        read(tmp_path)
    assert_masks(read(tmp_path, mask_values="binary", classes="none"), tmp_path, binary)
    for classes in (["cat", "dog"], ["background", "cat", "dog"]):
        assert_masks(read(tmp_path, classes=classes), tmp_path, pet)


def test_numbered_folders_are_classes_once_listed_as_the_message_says(tmp_path):
    for name, seeds in (("1", (0, 1)), ("2", (2, 3))):
        write_pairs(tmp_path, mask=f"masks/class_{name}/{{}}.png", seeds=seeds, encode=binary)
    assert "data.classes=[background,class 1,class 2]" in why_it_stops(tmp_path)
    assert_masks(read(tmp_path, classes=["background", "class 1", "class 2"]), tmp_path, pet)


def pet(seed):
    return binary(seed) * (1 if seed < 2 else 2)


def test_folders_that_images_share_are_merged_unless_they_are_the_classes(tmp_path):
    write_pets(tmp_path, "images/*/{}.png", "masks/*/{}.png")
    assert read(tmp_path).data_set.classes == ("background", "foreground")
    assert "(cat, dog)" in why_it_stops(tmp_path, classes=["cat", "bird"])
    masks = masks_by_name(read(tmp_path, classes=["cat", "dog"]), tmp_path)
    np.testing.assert_array_equal(masks["images/dog/3.png"], pet(3))


@pytest.mark.parametrize(
    ("image", "mask", "groups", "options"),
    [
        ("*/images/{}.png", "*/masks/{}.png", ("crack", "clean"), {"classes": ["bg", "crack"]}),
        ("images/{}.png", "masks/*/{}.png", ("batch1", "batch2"), {"mask_values": "binary"}),
        ("images/a{}.png", "masks/a{}/*.png", ("0", "0"), {}),
        ("images/{}.*", "masks/{}.*.png", ("tif", "bmp"), {}),
    ],
)
def test_groups_that_are_no_classes_do_not_stop(tmp_path, image, mask, groups, options):
    for name, seeds in zip(groups, ((0, 1), (2, 3)), strict=True):
        paths = image.replace("*", name), mask.replace("*", name)
        write_pairs(tmp_path, *paths, seeds, coded(0, 255, 255))
    report = read(tmp_path, **options)
    assert (report.pairs, report.errors, len(report.data_set.classes)) == (4, [], 2)


def test_colour_masks_that_leave_no_class_are_refused_with_a_message(tmp_path):
    write_pairs(tmp_path, encode=coded(*COLOURS))
    with pytest.raises(UserError, match="class"):
        read(tmp_path, ignore=["#000000", "#c81e1e", "#1ec83c"])
    with pytest.raises(UserError, match="has no colours"):
        read(tmp_path, classes=["__ignore__"])
