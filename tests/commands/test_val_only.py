"""An official data set of which only the validation split is on the disk."""

import json
import pickle

import pytest

from leanseg.cli import main
from leanseg.config.data import DataConfig
from leanseg.data.official import download
from leanseg.engine.datasets.opening import check_data, open_data
from leanseg.errors import UserError
from tests.commands.test_trained import save_model
from tests.data.sources import save, save_camvid, save_cityscapes, save_pair

pytestmark = pytest.mark.usefixtures("thin_resnet18")
MASK = [[1, 2] * 20] * 32


def camvid(root):
    save_camvid(root, ["val"])
    return 2


def cityscapes(root):
    save_cityscapes(root, "val", "a", [[7, 8] * 20] * 32)
    save(root / "gtFine/train/ulm/b_gtFine_labelIds.png", MASK)  # one archive has all the labels


def voc(root):
    save_pair(root / "JPEGImages/a.jpg", root / "SegmentationClass/a.png", MASK)
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("a\n")


def voc_with_both_lists(root):
    voc(root)
    (root / "ImageSets/Segmentation/train.txt").write_text("2007_000032\n")


def ade20k(root):
    save_pair(root / "images/validation/a.jpg", root / "annotations/validation/a.png", MASK)
    rows = "".join(f"{value}\t0.1\t1\t1\tthing {value}\n" for value in range(1, 151))
    (root / "objectInfo150.txt").write_text("Idx\tRatio\tTrain\tVal\tName\n" + rows)


def coco_stuff(root):
    save_pair(root / "val2017/a.jpg", root / "annotations/val2017/a.png", MASK)


def stuff_challenge(root):
    mask_file = root / "annotations/stuff_val2017_pixelmaps/a.png"
    save_pair(root / "val2017/a.jpg", mask_file, [[92, 183] * 20] * 32)


def vistas(root):
    save_pair(root / "validation/images/a.jpg", root / "validation/labels/a.png", MASK)
    labels = [{"readable": name, "color": [1, 2, 3], "evaluate": True} for name in "abc"]
    (root / "config.json").write_text(json.dumps({"labels": labels}))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (camvid, "data=camvid"),
        (cityscapes, "data=cityscapes data.coarse=true"),
        (voc, "data=voc data.sbd=true"),
        (voc_with_both_lists, "data=voc"),
        (ade20k, "data=ade20k"),
        (coco_stuff, "data=coco_stuff"),
        (stuff_challenge, "data=coco_stuff"),
        (vistas, "data=vistas data.longer_side=64"),
    ],
)
def test_it_is_checked_and_scored_but_not_trained_on(write, words, tmp_path, capsys):
    count = write(tmp_path / "data") or 1
    data = [*words.split(), f"data.root={tmp_path / 'data'}"]
    assert main(["check", *data, f"out={tmp_path}"]) == 0
    report = json.loads((tmp_path / "check.json").read_text())
    assert (report["splits"], report["problems"]) == ({"train": 0, "val": count}, [])
    assert "Found no training split" in capsys.readouterr().out

    weights = save_model(tmp_path, tuple(each["name"] for each in report["classes"]))
    evaluate = ["evaluate", f"weights={weights}", "evaluate.worst=0", *data]
    if write is camvid:  # the others' confusion matrices take long to draw
        assert main(evaluate) == 0
        assert f"Scored {count} image" in capsys.readouterr().out
    train = ["train", *data, "model.pretrained=false", f"out={tmp_path / 'run'}"]
    for command in (train, [*evaluate, "evaluate.split=train"]):
        assert main(command) == 2
        message = capsys.readouterr().err
        assert " train" in message.splitlines()[0] and "enough for leanseg check" in message


def test_only_scoring_spares_the_download_of_the_training_split(tmp_path, monkeypatch):
    coco_stuff(tmp_path)
    fetched = []
    monkeypatch.setattr(download, "fetch", lambda archive, _: fetched.append(archive.url))
    data = DataConfig(name="coco_stuff", root=str(tmp_path), download=True)
    assert len(open_data(data, (32, 32), needs_train=False).val) == 1 and not fetched
    with pytest.raises(UserError):
        check_data(data, (32, 32), fresh=True)
    assert any(url.endswith("/train2017.zip") for url in fetched)


def test_the_refusal_can_be_sent_to_other_ranks(tmp_path):
    camvid(tmp_path)
    with pytest.raises(UserError) as refusal:
        open_data(DataConfig(name="camvid", root=str(tmp_path)), (32, 32))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
