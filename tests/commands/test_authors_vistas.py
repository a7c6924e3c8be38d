"""The commands on a generated file in the layout of the authors' Vistas model."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.data.official.vistas import CLASSES, COLOURS, open_vistas
from leanseg.engine.inference import evaluation_report
from leanseg.engine.normalise import Normalise
from leanseg.engine.records import published
from leanseg.engine.training.model import load_first_weights, make_model, model_spec
from leanseg.models.layers import Conv, Norms
from tests.models.authors import Checkpoint, vistas_logits

MEAN = torch.tensor([0.41738699, 0.45732192, 0.46886091], dtype=torch.float64)
STD = torch.tensor([0.25685097, 0.26509955, 0.29067996], dtype=torch.float64)


def thin(channels):
    return 3 * channels // 64 if channels % 64 == 0 else channels


@pytest.fixture
def thin_layers(monkeypatch):
    """The real network has 136 million weights. This keeps its layout, with 3 channels in 64."""
    conv, norm = Conv.__init__, Norms.__call__
    monkeypatch.setattr(
        Conv, "__init__", lambda self, i, o, *a, **k: conv(self, thin(i), thin(o), *a, **k)
    )
    monkeypatch.setattr(Norms, "__call__", lambda self, c, **k: norm(self, thin(c), **k))


def photo(height, width):
    coarse = torch.rand(1, 3, height // 8, width // 8)
    fine = F.interpolate(coarse, (height, width), mode="bilinear")
    return (255 * fine[0].permute(1, 2, 0)).byte().numpy()


def normalised(image):
    return ((torch.tensor(image).double() / 255 - MEAN) / STD).permute(2, 0, 1)[None]


def save(state, path):
    parts = {"body": {}, "head": {}, "cls": {}}
    for key, value in state.items():
        part, _, name = key.partition(".")
        parts[part][name] = value
    torch.save({"state_dict": parts}, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    torch.manual_seed(0)
    net = Checkpoint()
    vistas_logits(net, normalised(photo(48, 64)), thin)
    return net, save(net.state, tmp_path_factory.mktemp("authors") / "vistas.pth.tar")


def authors_mask(net, image):
    """The mean of the probabilities over the flip."""
    x, total = normalised(image), 0
    for flip in ([], [3]):
        logits = vistas_logits(net, x.flip(flip), thin)
        total += F.interpolate(logits, x.shape[2:], mode="bilinear").flip(flip).softmax(1)
    return total[0].argmax(0).byte().numpy()


def write_vistas(root, image, mask, order=range(65)):
    """Returns the image as its JPEG file gives it."""
    for split in ("training", "validation"):
        for kind, name, pixels in (("images", "a.jpg", image), ("labels", "a.png", mask)):
            (root / split / kind).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(pixels).save(root / split / kind / name)
    labels = [{"readable": CLASSES[i], "color": COLOURS[i], "evaluate": True} for i in order]
    labels.append({"readable": "Unlabeled", "color": [0, 0, 0], "evaluate": False})
    (root / "config.json").write_text(json.dumps({"labels": labels}))
    return np.array(PIL.Image.open(root / "validation/images/a.jpg"))


def test_the_classes_are_those_of_the_real_label_list(real_data):
    listing = json.loads((real_data / "formats/mapillary_vistas/config.json").read_text())
    labels = [(label["readable"], tuple(label["color"])) for label in listing["labels"]]
    assert list(zip(CLASSES, COLOURS, strict=True)) == labels[:65]


@pytest.mark.parametrize("width", [thin, pytest.param(int, marks=pytest.mark.slow)])
def test_the_logits_are_the_authors(width, request, tmp_path):
    if width is thin:
        request.getfixturevalue("thin_layers")
    net, image = Checkpoint(), photo(24, 720)  # wider than the pooling window
    expected = vistas_logits(net, normalised(image), width)
    counted = net.state | {"body.bn_out.num_batches_tracked": torch.tensor(1)}
    model, info = published.load_published(save(counted, tmp_path / "no suffix"))
    with torch.no_grad():
        got = model(Normalise(info.mean, info.std)(torch.tensor(image)[None])).main
    assert (got - expected).abs().max() < 1e-4 * expected.abs().max()


def test_predict_and_evaluate_give_the_authors_labels(authors, thin_layers, tmp_path, capsys):
    (net, path), root, image = authors, tmp_path / "vistas", photo(48, 64)
    expected = authors_mask(net, write_vistas(root, image, np.zeros((48, 64), np.uint8)))
    assert len(np.unique(expected)) > 5
    views = ["longer_side=64", "flip=true"]
    settings = [f"weights={path}", f"out={tmp_path / 'out'}"]
    predict = [f"input={root / 'validation/images'}", *(f"predict.{view}" for view in views)]
    assert main(["predict", *settings, *predict]) == 0
    mask = PIL.Image.open(tmp_path / "out/a.png")
    assert (np.array(mask) != expected).sum() <= 1  # a tie
    assert mask.getpalette()[3 * 13 : 3 * 14] == [128, 64, 128]
    assert "13=Road" in capsys.readouterr().out

    truth = np.array(mask)
    truth[:10], truth[10:14] = 13, 65
    scored = truth != 65
    pairs = [(truth[scored] == i, np.array(mask)[scored] == i) for i in range(65)]
    miou = np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs if (a | b).any()])
    # A label list in another order is matched by its names.
    write_vistas(root, image, np.where(scored, 64 - truth, truth), order=range(64, -1, -1))
    data = ["data=vistas", f"data.root={root}", "data.longer_side=null", "evaluate.worst=0"]
    with pytest.MonkeyPatch.context() as patch:  # a figure of 65 × 65 cells takes seconds
        patch.setattr(evaluation_report, "_confusion_figure", lambda *_: Figure())
        assert main(["evaluate", *settings, *data, *(f"evaluate.{view}" for view in views)]) == 0
    assert json.loads((tmp_path / "out/evaluation.json").read_text())["miou"] == pytest.approx(miou)


def test_only_the_published_file_gets_no_warning(authors, thin_layers, monkeypatch, capsys):
    net, path = authors
    export = ["export", f"weights={path}", "export.onnx=false"]
    assert main(export) == 0
    assert "not the file that the authors published" in capsys.readouterr().err
    monkeypatch.setattr(published, "AUTHORS_VISTAS_MD5", hashlib.md5(path.read_bytes()).hexdigest())
    assert main(export) == 0
    assert not capsys.readouterr().err
    exported = torch.load(path.with_name("vistas.pth_state_dict.pt"))
    assert torch.equal(exported["head.classifier.bias"], net.state["cls.bias"])


def test_fine_tuning_keeps_the_classifier_only_for_the_same_classes(authors, thin_layers, tmp_path):
    (net, path), root = authors, tmp_path / "vistas"
    write_vistas(root, photo(32, 32), np.zeros((32, 32), np.uint8))
    cfg = load_config(["experiment=paper/wide_resnet38_vistas_best", f"init={path}"])
    vistas = open_vistas(root)
    for data_set in (vistas, replace(vistas, classes=CLASSES[::-1])):
        model = make_model(cfg, model_spec(cfg, data_set))
        load_first_weights(cfg, model, data_set)
        kept = torch.equal(model.head.classifier.bias, net.state["cls.bias"])
        assert kept == (data_set is vistas)


def test_other_files_are_refused_with_their_cause(authors, thin_layers, tmp_path, capsys):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    state, path = authors[0].state, tmp_path / "other.pth.tar"
    without = {key: value for key, value in state.items() if key != "head.red_bn.running_var"}
    for write, cause in [
        (lambda: save(state | {"cls.weight": state["cls.weight"][:19]}, path), "shape (19,"),
        (lambda: save(without, path), "head.red_bn.running_var is missing"),
        (lambda: save(state | {"head.more": torch.ones(1)}, path), "head.more is extra"),
        (lambda: torch.save({"mod1.conv1.weight": torch.ones(1)}, path), "model.pretrained="),
        (lambda: path.write_bytes(authors[1].read_bytes()[:-9]), "cut off"),
        (lambda: path.write_text("<!DOCTYPE html>"), "check that its download worked"),
        (lambda: torch.save({"state_dict": Code()}, path), "could run code"),
    ]:
        write()
        assert main(["export", f"weights={path}", "export.onnx=false"]) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
