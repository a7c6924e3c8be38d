"""`predict`, `evaluate` and `export`, from the command line, on nothing but a weights file."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
import torch.nn.functional as F
import torchvision

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.config.saved import as_yaml
from leanseg.data.official import cityscapes
from leanseg.data.palette import default_colours
from leanseg.data.source import IMAGENET_MEAN, IMAGENET_STD
from leanseg.engine.inference import onnx_export, predictor
from leanseg.engine.records.weights import ModelInfo, load_weights, save_weights
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.ops import ABN

pytestmark = pytest.mark.usefixtures("thin_resnet18")
CLASSES = ("background", "=1+1", "caf\u00e9 $\\x$ \u9053")


def save_model(folder, classes=CLASSES, precision="fp32", **design):
    """Random weights, with running statistics that make the masks depend on the image."""
    torch.manual_seed(0)
    small = {"head": "deeplab_plus", "backbone": "resnet18", "head_channels": 16}
    spec = ModelSpec(classes=len(classes), **small | design)
    model = build_model(spec, norm="standard", lean=False)
    for norm in model.modules():
        if isinstance(norm, ABN):
            norm.momentum = 1
            norm.weight.data.uniform_(0.5, 1)
    with torch.no_grad():
        model(F.interpolate(torch.randn(4, spec.bands, 6, 6), (48, 48)))
    mean, std = (IMAGENET_MEAN * 2)[: spec.bands], (IMAGENET_STD * 2)[: spec.bands]
    info = ModelInfo(spec, classes, default_colours(len(classes)), mean, std, (64, 64))
    info = replace(info, precision=precision)
    save_weights(folder / "model.safetensors", model, info)
    return folder / "model.safetensors"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain_logits(weights):
    return plain_model(weights)


def plain_model(weights):
    model, info = load_weights(weights)

    @torch.no_grad()
    def run(pixels):
        x = torch.from_numpy((pixels - info.mean) / info.std).float().permute(2, 0, 1)[None]
        return F.interpolate(model(x).main, pixels.shape[:2], mode="bilinear")[0].numpy()

    return run


def photo(path, size=(45, 70), seed=0, **options):
    blotches = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    picture = PIL.Image.fromarray(blotches).resize(size[::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return np.asarray(picture)


def read(path):
    with PIL.Image.open(path) as picture:
        return np.asarray(picture)


def names(folder, pattern="*.png"):
    return {path.relative_to(folder).as_posix() for path in folder.rglob(pattern)}


def predict(weights, source, out, *more):
    return main(["predict", f"weights={weights}", f"input={source}", f"out={out}", *more])


def test_an_image_in_other_units_gets_no_mask(weights, tmp_path, capsys):
    pixels = photo(tmp_path / "in/usual.png")
    for name, scale in (("deep", 257), ("fractions", 1 / 255), ("same", 1)):
        tifffile.imwrite(tmp_path / f"in/{name}.tif", pixels * np.float32(scale), photometric="rgb")
    assert predict(weights, tmp_path / "in", tmp_path / "out") == 2
    deep, fractions = (line for line in capsys.readouterr().err.split("\n") if "8-bit" in line)
    assert "deep.tif" in deep and "fractions.tif" in fractions
    assert names(tmp_path / "out") == {"usual.png", "same.png"}
    assert predict(weights, tmp_path / "in", tmp_path / "out", "predict.check_units=false") == 0


def test_predict_a_folder_with_bad_files(weights, plain_logits, tmp_path, capsys):
    source, out = tmp_path / "my photos", tmp_path / "my photos" / "masks"
    pixels = photo(source / "sub" / "été.v2.PNG")
    turn = PIL.Image.Exif()
    turn[274] = 6
    photo(source / "turned.jpg", exif=turn)
    for name in ("same.jpg", "same.png", "cut.jpg"):
        photo(source / name)
    photo(source / "dot.png", (1, 1))
    (source / "cut.jpg").write_bytes((source / "cut.jpg").read_bytes()[:700])
    for name in ("._same.jpg", "notes.txt"):
        (source / name).write_text("not a picture")

    for _ in range(2):  # the second run replaces its own files, and does not read them
        assert predict(weights, source, out) == 2
        assert names(out) == {
            *("sub/été.v2.png", "turned.png", "dot.png", "same.jpg.png", "same.png.png")
        }
        printed = capsys.readouterr()
        assert "cut.jpg" in printed.err
        assert "1 of 6 images" in printed.err
        assert "notes.txt" in printed.out
    with PIL.Image.open(out / "sub" / "été.v2.png") as mask:
        assert (mask.mode, mask.getpalette()[:9]) == ("P", [0, 0, 0, 128, 0, 0, 0, 128, 0])
        assert len(np.unique(mask)) > 1
        assert (np.asarray(mask) == plain_logits(pixels).argmax(0)).mean() > 0.999
    assert read(out / "turned.png").shape == (70, 45)
    assert read(out / "overlays" / "turned.jpg").shape == (70, 45, 3)


def test_predict_replaces_neither_labels_nor_inputs(weights, tmp_path, capsys):
    photo(tmp_path / "images" / "a.png")
    label = photo(tmp_path / "masks" / "a.png", seed=1)
    assert predict(weights, tmp_path / "images", tmp_path / "masks") == 2
    assert "predict.overwrite=true" in capsys.readouterr().err
    for source in (tmp_path / "masks", tmp_path / "masks" / "a.png"):
        assert predict(weights, source, tmp_path / "masks", "predict.overwrite=true") == 2
    assert np.array_equal(read(tmp_path / "masks" / "a.png"), label)
    options = "predict.overwrite=true", "predict.overlays=false"
    assert predict(weights, tmp_path / "images" / "a.png", tmp_path / "masks", *options) == 0
    assert read(tmp_path / "masks" / "a.png").ndim == 2
    shown = {path.name for path in (tmp_path / "masks").glob("[!.]*")}
    assert shown == {"a.png", "measurements.csv"}


def test_an_image_that_does_not_fit_gets_advice(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(predictor, "upsample_argmax", lambda *_, **__: torch.empty(2**55))
    photo(tmp_path / "a.png")
    assert predict(weights, tmp_path / "a.png", tmp_path / "out") == 2
    assert (
        "a.png: out of memory. Use smaller tiles, as in predict.tile=512" in capsys.readouterr().err
    )


def test_evaluate_alone_repeats_the_runs_validation(tmp_path):
    quick = "experiment=debug", "model.head_channels=8", "train.steps=1", "data.workers=0"
    assert main(["train", *quick, "data.crop=48", f"out={tmp_path}"]) == 0
    assert main(["evaluate", f"weights={tmp_path}", "evaluate.worst=0"]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    report = json.loads((tmp_path / "evaluation" / "evaluation.json").read_text())
    assert report["miou"] == pytest.approx(summary["miou"], abs=1e-4)


def test_data_keys_apply_to_the_runs_own_data(weights, tmp_path):
    for split, count in (("train", 1), ("val", 2), ("test", 3)):
        for seed in range(count):
            pixels = photo(tmp_path / f"data/{split}/images/{split}{seed}.png", seed=count + seed)
            (tmp_path / f"data/{split}/masks").mkdir(exist_ok=True)
            mask = PIL.Image.fromarray(pixels.argmax(2).astype(np.uint8))
            mask.save(tmp_path / f"data/{split}/masks/{split}{seed}.png")
    saved = load_config(["data=custom", f"data.root={tmp_path / 'data'}", "data.classes=[a,b,c]"])
    (tmp_path / "config.yaml").write_text(as_yaml(saved))
    words = ["evaluate", f"weights={shutil.copy(weights, tmp_path)}", "evaluate.match=ids"]
    for more, images, out in (([], 2, "evaluation"), (["data.val=test"], 3, "evaluation/test")):
        assert main([*words, "evaluate.worst=0", *more]) == 0
        assert json.loads((tmp_path / out / "evaluation.json").read_text())["images"] == images


def test_predict_cityscapes_label_ids(tmp_path):
    weights = save_model(tmp_path, cityscapes.CLASSES)
    photo(tmp_path / "a.png")
    assert predict(weights, tmp_path / "a.png", tmp_path / "plain") == 0
    assert predict(weights, tmp_path / "a.png", tmp_path / "ids", "predict.ids=cityscapes") == 0
    labels = pytest.importorskip("cityscapesscripts.helpers.labels").trainId2label
    wanted = np.vectorize(lambda i: labels[i].id)(read(tmp_path / "plain" / "a.png"))
    assert np.array_equal(read(tmp_path / "ids" / "a.png"), wanted)


def test_predict_deep_bands_in_tiles_at_two_scales(tmp_path, capsys):
    weights = save_model(tmp_path, bands=5)
    photo(tmp_path / "in" / "rgb.png")
    bands = np.random.default_rng(0).integers(300, size=(5, 70, 100), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "in" / "deep.tif", bands)
    options = "predict.tile=64", "predict.scales=[0.5,1]", "train.precision=bf16"
    assert predict(weights, tmp_path / "in", tmp_path / "out", *options) == 2
    assert "rgb.png: has 3 bands" in capsys.readouterr().err
    assert read(tmp_path / "out" / "deep.png").shape == (70, 100)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("predict {weights}", "input=photos/"),
        ("predict input=a.png", "weights=runs"),
        ("predict {weights} input=nowhere", "does not exist"),
        ("predict {weights} input=empty", "holds no images"),
        ("predict weights=a.png input=a.png", "no safetensors file"),
        ("predict {weights} input=a.png out=a.png", "is a file"),
        ("predict {weights} input=a.png predict.ids=cityscapes", "19 classes"),
        ("predict predict.scales=[0]", "from 0.01 to 8"),
        ("evaluate evaluate.tile=8", "from 64"),
        ("evaluate {weights}", "data.root="),
        ("evaluate {weights} data.val=test", "name the data set too"),
        ("evaluate weights=nowhere data.val=test", "no file nowhere"),
        ("export", "weights=runs"),
    ],
)
def test_mistakes_get_advice(words, advice, weights, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photo(tmp_path / "a.png")
    (tmp_path / "empty").mkdir()
    assert main([word.format(weights=f"weights={weights}") for word in words.split()]) == 2
    assert advice in capsys.readouterr().err


def test_evaluate_scores_and_reports(weights, plain_logits, tmp_path, capsys):
    """The data lists the classes in another order than the model does."""
    root, out, counts = tmp_path / "export", tmp_path / "report", np.zeros((3, 3), int)
    for seed, name in enumerate(("train/t", "val/a", "val/b", "val/c")):
        split, stem = name.split("/")
        pixels = photo(root / split / "images" / f"{stem}.png", seed=seed)
        guess = plain_logits(pixels).argmax(0)
        truth = guess.copy()
        rows = {"a": 5, "b": 30}.get(stem, 0)
        truth[:rows] = (truth[:rows] + 1) % 3
        mask = (2 - truth).astype(np.uint8)
        mask[:, :7] = 255
        (root / split / "masks").mkdir(exist_ok=True)
        PIL.Image.fromarray(mask).save(root / split / "masks" / f"{stem}.png")
        if split == "val":
            np.add.at(counts, (truth[:, 7:], guess[:, 7:]), 1)
    (root / "classes.txt").write_text("\n".join(CLASSES[::-1]), encoding="utf-8")

    words = ["evaluate", f"weights={weights}", "data=custom", f"data.root={root}", f"out={out}"]
    assert main([*words, "evaluate.worst=1"]) == 0
    report = json.loads((out / "evaluation.json").read_text())
    iou = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    assert np.abs(report["confusion"] - counts).sum() <= 4  # near ties
    assert [report["class_iou"][name] for name in CLASSES] == pytest.approx(iou, abs=2e-3)
    assert f"mIoU {100 * report['miou']:.1f}" in capsys.readouterr().out
    assert names(out / "worst", "*") == {"001.jpg"}
    assert read(out / "confusion.png").std() > 0

    def table(name):
        return list(csv.DictReader((out / name).read_text("utf-8-sig").splitlines()))

    assert [row["name"][-5] for row in table("images.csv")] == ["b", "a", "c"]
    assert float(table("images.csv")[0]["wrong"]) == pytest.approx(30 / 45, abs=1e-3)
    assert [row["name"] for row in table("class_iou.csv")] == [CLASSES[0], "'=1+1", CLASSES[2]]

    assert main([*words, "evaluate.split=all", "evaluate.worst=0"]) == 0
    assert len(table("images.csv")) == 4
    assert main([*words, "data.classes=[x,y,z]"]) == 2
    assert "evaluate.match=ids" in capsys.readouterr().err
    assert main([*words, "data.classes=[x,y,z]", "evaluate.match=ids", "evaluate.worst=0"]) == 0
    by_ids = json.loads((out / "evaluation.json").read_text())
    assert by_ids["confusion"] == report["confusion"][::-1]


@pytest.mark.parametrize(
    "design",
    [
        {},
        pytest.param({"head": "deeplab", "aux": True, "activation": "elu"}, marks=pytest.mark.slow),
        pytest.param(
            {"head": "deeplab_mapillary", "pooling_size": 4, "bands": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_export_to_onnx(design, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    weights, out = save_model(tmp_path, **design), tmp_path / "out"
    assert main(["export", f"weights={weights}", f"out={out}"]) == 0
    assert {path.name for path in out.glob("model*")} == {"model.onnx", "model_state_dict.pt"}
    content = (out / "model.onnx").read_bytes()
    assert b"leanseg/models" not in content  # no stack traces
    session = onnxruntime.InferenceSession(content)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    assert session.get_outputs()[1].shape == ["batch", "height", "width"]
    pixels = photo(tmp_path / "a.png", (131, 47))[..., : design.get("bands", 3)]
    logits, labels = session.run(None, {"image": np.float32(pixels.transpose(2, 0, 1)[None])})
    wanted = plain_model(weights)(pixels)
    assert np.abs(logits[0] - wanted).max() < 1e-3 * np.abs(wanted).max()
    assert np.array_equal(labels, logits.argmax(1))

    other = onnx_export.Deployed(*load_weights(weights)).eval()
    other.mean += 3
    with pytest.raises(UserError, match="differs from PyTorch's"):
        onnx_export.largest_error(content, other)


def test_the_state_dict_runs_in_torchvision(tmp_path):
    design = {"head": "deeplab", "backbone": "resnet50", "output_stride": 8, "head_channels": 256}
    weights = save_model(tmp_path, **design)
    assert main(["export", f"weights={weights}", "export.onnx=false"]) == 0
    with torch.device("meta"):
        stock = torchvision.models.segmentation.deeplabv3_resnet50(
            weights_backbone=None, num_classes=3, aux_loss=False
        )
    stock.load_state_dict(torch.load(tmp_path / "model_torchvision.pt"), assign=True)
    pixels = photo(tmp_path / "a.png", (40, 48))
    x = torch.from_numpy((pixels - IMAGENET_MEAN) / IMAGENET_STD).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        logits = stock.eval()(x)["out"][0].numpy()
    assert np.abs(logits - plain_model(weights)(pixels)).max() < 1e-3 * np.abs(logits).max()


def test_export_without_its_extra_says_how_to_get_it(weights, monkeypatch, capsys):
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: name != "onnxscript")
    assert main(["export", f"weights={weights}"]) == 2
    assert (
        "needs onnxscript: run pip install onnx onnxruntime onnxscript" in capsys.readouterr().err
    )
