import json
import shutil

import numpy as np
import PIL.Image
import pytest
import scipy.io
import scipy.sparse
from pycocotools.coco import COCO

from leanseg.data.official.ade20k import open_ade20k
from leanseg.data.official.camvid import open_camvid
from leanseg.data.official.coco_stuff import open_coco_stuff
from leanseg.data.official.vistas import open_vistas
from leanseg.data.official.voc import open_voc
from leanseg.data.source import IGNORE
from leanseg.errors import UserError
from tests.data.sources import save, save_camvid, save_pair


def named(data_set, mask):
    return ["ignored" if i == IGNORE else data_set.classes[i] for i in np.ravel(mask)]


def stored(source, index):
    with PIL.Image.open(source.pairs[index][1]) as file:
        return np.asarray(file)


def test_real_camvid(real_data):
    camvid = open_camvid(real_data / "camvid")
    assert (len(camvid.train), len(camvid.val), len(camvid.classes)) == (367, 101, 11)
    image, mask = camvid.train.load(0)
    assert image.shape == (360, 480, 3)
    values = stored(camvid.train, 0)
    assert 11 in values
    np.testing.assert_array_equal(mask, np.where(values == 11, IGNORE, values))


def test_the_original_camvid_has_pngs_a_test_split_and_perhaps_litter(tmp_path):
    save_camvid(tmp_path / "CamVid", ("train", "val", "test"))
    (tmp_path / "CamVid/train/._train0.png").write_bytes(b"AppleDouble")
    assert len(open_camvid(tmp_path).train) == 2
    assert open_camvid(tmp_path, "test").val.name(1).endswith("test1.png")


def test_real_ade20k(real_data):
    ade = open_ade20k(real_data / "formats/ade20k")
    assert len(set(ade.classes)) == 150 and (len(ade.train), len(ade.val)) == (1, 3)
    mask, values = ade.train.load(0)[1], stored(ade.train, 0)
    found = [named(ade, np.unique(mask[values == value])) for value in (0, 1, 13, 150)]
    assert found == [["ignored"], ["wall"], ["person"], ["flag"]]


def test_real_coco_stuff_in_both_label_sets(real_data):
    root = real_data / "formats/coco_stuff"
    official = [line.split(": ")[1] for line in (root / "labels.txt").read_text().splitlines()]
    things, stuff = (
        [
            kind["name"]
            for kind in COCO(real_data / "formats/coco_json/annotations" / f).cats.values()
        ]
        for f in ("instances_val2017.json", "stuff_val2017.json")
    )
    challenge, full = open_coco_stuff(root), open_coco_stuff(root, things=True)
    assert list(challenge.classes) == stuff and list(full.classes) == things + stuff[:-1]
    for index in range(4):
        values, places = np.unique(stored(full.val, index), return_index=True)
        expected = ["ignored" if value == 255 else official[value + 1] for value in values]
        assert named(full, full.val.load(index)[1].ravel()[places]) == expected
        merged = ["other" if name in things else name for name in expected]
        assert named(challenge, challenge.val.load(index)[1].ravel()[places]) == merged


def test_the_stuff_challenges_own_masks_are_preferred(tmp_path):
    for split in ("train2017", "val2017"):
        mask = tmp_path / f"annotations/stuff_{split}_pixelmaps/1.png"
        save(mask, [[0, 92, 182, 183]])
        save(tmp_path / split / "1.jpg", np.zeros((1, 4)))  # a grey photograph
    coco = open_coco_stuff(tmp_path)
    image, mask = coco.val.load(0)
    assert image.shape == (1, 4, 3)
    assert named(coco, mask) == ["ignored", "banner", "wood", "other"]


def test_vistas_with_its_real_label_list(real_data, tmp_path):
    shutil.copy(real_data / "formats/mapillary_vistas/config.json", tmp_path)
    for split in ("training", "validation"):
        mask = np.repeat([[0, 13, 64, 65]] * 20, 10, axis=1)
        save_pair(tmp_path / split / "images/a.jpg", tmp_path / split / "labels/a.png", mask)
    vistas = open_vistas(tmp_path, longer_side=4)
    image, mask = vistas.val.load(0)
    assert len(vistas.classes) == 65 and image.shape == (2, 4, 3)
    assert named(vistas, mask[0]) == ["Bird", "Road", "Ego Vehicle", "ignored"]
    np.testing.assert_array_equal(vistas.val.load_mask(0), mask)


@pytest.mark.parametrize("fault", [{"evaluate": "false"}, {"color": [None, 0, 0]}, {"color": [1]}])
def test_a_changed_vistas_label_list_is_refused(tmp_path, fault):
    for split in ("training", "validation"):
        save_pair(tmp_path / split / "images/a.jpg", tmp_path / split / "labels/a.png", [[0, 1]])
    labels = [
        {"readable": "Void", "color": [0, 0, 0], "evaluate": False},
        {"readable": "Bird ", "color": [165, 42, 42], "evaluate": True},
    ]
    (tmp_path / "config.json").write_text(json.dumps({"labels": labels}))
    vistas = open_vistas(tmp_path)
    assert named(vistas, vistas.val.load_mask(0)) == ["ignored", "Bird"]
    assert vistas.colours == ((165, 42, 42),)
    labels[1] |= fault
    (tmp_path / "config.json").write_text(json.dumps({"labels": labels}))
    with pytest.raises(UserError, match="not Vistas' label list"):
        open_vistas(tmp_path)


def test_the_second_vistas_download_gives_its_version_1_labels(real_data):
    vistas = open_vistas(real_data / "formats/mapillary_vistas/synthetic_layout")
    assert vistas.classes == ("Bird", "Separator", "Bicycle")
    assert "v1.2" in vistas.val.pairs[0][1].parts and len(vistas.val) == 2


def test_real_voc_keeps_palette_indices_and_trains_on_no_val_image(real_data):
    voc = open_voc(real_data / "formats/voc")
    found = named(voc, np.unique(voc.train.load(0)[1]))
    assert found == ["background", "aeroplane", "person", "ignored"]
    assert len(voc.train) == 2 and not set(voc.train.pairs) & set(voc.val.pairs)
    assert "no SBD labels" in voc.notes[0] and "left out" in voc.notes[1]


@pytest.mark.parametrize("form", ["mat", "png"])
def test_sbd_adds_images_but_no_val_image_and_yields_to_vocs_masks(tmp_path, form):
    base, sbd = tmp_path / "VOCdevkit/VOC2012", tmp_path / "benchmark_RELEASE/dataset"
    (base / "ImageSets/Segmentation").mkdir(parents=True)
    for stem, split in (("a", "train"), ("b", "val")):
        (base / f"ImageSets/Segmentation/{split}.txt").write_text(f"{stem}\r\n")
        save(base / f"SegmentationClass/{stem}.png", np.ones((2, 3)))
    for stem in "abc":
        save(base / f"JPEGImages/{stem}.jpg", np.zeros((2, 3, 3)))
    with pytest.raises(UserError, match=r"data\.sbd=false"):
        open_voc(tmp_path, sbd=True)

    labels = np.uint8([[2, 3, 4], [5, 6, 20]])
    (sbd / "cls").mkdir(parents=True)
    for stem in "abc":
        if form == "mat":
            save(sbd / f"img/{stem}.jpg", np.zeros((2, 3, 3)))
            edges = np.array([scipy.sparse.csc_array(labels > 4)] * 20, object)
            record = {"Boundaries": edges, "Segmentation": labels, "CategoriesPresent": [2, 3]}
            scipy.io.savemat(sbd / f"cls/{stem}.mat", {"GTcls": record})
        else:
            save(base / f"SegmentationClassAug/{stem}.png", labels)
    voc = open_voc(tmp_path)
    assert [image.stem for image, _ in voc.train.pairs] == ["a", "c"]
    assert (voc.train.load(0)[1] == 1).all()
    np.testing.assert_array_equal(voc.train.load(1)[1], labels)
    assert len(open_voc(tmp_path, sbd=False).train) == 1


@pytest.mark.parametrize(
    ("head", "row", "encoding"),
    [
        ("", "{}", "utf-16"),
        ("\r\n", " {}\xa0\r\n", "cp1252"),
        ("sep=;\rExport of 2024;\rImage;\r", '"{}";', "utf-8-sig"),
        (",name\n", "7,{}.JPG", "utf-8"),
        ("", "/JPEGImages/{0}.jpg /SegmentationClassAug/{0}.png", "utf-8"),
    ],
)
def test_vocs_lists_as_people_save_them(tmp_path, head, row, encoding):
    lists = {"train": ["2007_000032", "2008_000001"], "val": ["2007_000033"]}
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for split, stems in lists.items():
        text = head + "\r\n".join(row.format(stem) for stem in stems)
        (tmp_path / f"ImageSets/Segmentation/{split}.txt").write_bytes(text.encode(encoding))
    save_pair(tmp_path / "JPEGImages/a.jpg", tmp_path / "SegmentationClass/a.png", np.ones((2, 3)))
    voc = open_voc(tmp_path)
    found = [[image.stem for image, _ in split.pairs] for split in (voc.train, voc.val)]
    assert found == list(lists.values())


@pytest.mark.parametrize(
    ("mark", "encoding"), [("\t", "utf-16"), (";", "utf-8-sig"), (",", "ascii")]
)
def test_ade20ks_names_as_people_save_them(tmp_path, mark, encoding):
    for split in ("training", "validation"):
        files = tmp_path / f"images/{split}/a.jpg", tmp_path / f"annotations/{split}/a.png"
        save_pair(*files, np.ones((2, 3)))
    rows = [f'{n}\t0.1\t7\t7\t"kind {n}, other"' for n in range(150, 0, -1)]
    text = "\r\n".join(["ADE20K", "", "Idx\tRatio\tTrain\tVal\tName", *rows, ""])
    (tmp_path / "objectInfo150.txt").write_bytes(text.replace("\t", mark).encode(encoding))
    assert open_ade20k(tmp_path).classes == tuple(f"kind {n}" for n in range(1, 151))
