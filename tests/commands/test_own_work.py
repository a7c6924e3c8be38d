"""The commands replace their own work, and nobody else's."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import rasterio
import safetensors
import safetensors.torch
from matplotlib.figure import Figure
from PIL.PngImagePlugin import PngInfo

import leanseg
from leanseg.cli import main
from leanseg.commands import evaluate as evaluate_command
from leanseg.commands import export, sample
from leanseg.data.custom import layout
from leanseg.engine.inference import evaluation_report
from leanseg.errors import UserError
from leanseg.outputs import RECORDS
from tests.commands.test_trained import names, photo, read, save_model
from tests.data.custom import exports
from tests.data.maps import land, write_map
from tests.test_files import room_for

pytestmark = pytest.mark.usefixtures("thin_resnet18")
OLD_SIGNATURE = "leanseg predict"
EVALUATE = "evaluate weights=run data=custom data.root=d evaluate.match=ids evaluate.split=all"
CHECK = "check data=custom data.root=d data.crop=32"
PREDICT = "predict weights=run input=photos predict.probabilities=true"
EXPORT = "export weights=run export.onnx=false"


@pytest.fixture(scope="module")
def weights(tmp_path_factory, thin_resnet18):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def project(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(weights.parent, "run")
    exports.write_pairs(Path("d"))
    photo(Path("photos/a.png"))


def command(*lines):
    return main(" ".join(lines).split())


def train_on(run="run"):
    """Gives the run other weights."""
    path = Path(run, "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    changed = {
        key: value.flip(0) if value.shape[:1] == (3,) else value for key, value in tensors.items()
    }
    path.write_bytes(safetensors.torch.save(changed, metadata))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def save_again(path, rows=0, software=None):
    """As an editor that keeps a PNG's text. It paints the top rows with another class."""
    with PIL.Image.open(path) as picture:
        text = PngInfo()
        text.add_text("Software", software or picture.text["Software"])
        picture.paste((picture.getpixel((0, 0)) + 1) % 3, (0, 0, picture.width, rows))
        picture.save(path, pnginfo=text, compress_level=1)


def paint_map(path):
    with rasterio.open(path, "r+") as file:
        file.write((file.read() + 1) % 3)


def paint_array(path):
    np.load(path, mmap_mode="r+")[0, 0] = 7


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("a.png", lambda path: save_again(path, rows=8)),
        ("probabilities/a.npy", paint_array),
        (
            "overlays/a.jpg",
            lambda path: (
                PIL.Image.open(path)
                .rotate(180)
                .save(path, comment=PIL.Image.open(path).info["comment"])
            ),
        ),
    ],
)
def test_an_edited_prediction_stays_until_it_is_overwritten_on_purpose(name, edit, capsys):
    assert command(PREDICT) == 0
    edit(Path("predictions", name))
    before = contents("predictions")
    assert command(PREDICT) == 2 and contents("predictions") == before
    assert "predict.overwrite=true" in capsys.readouterr().err
    assert command(PREDICT, "predict.overwrite=true") == command(PREDICT) == 0


def test_a_photo_is_known_by_its_content():
    assert command(PREDICT) == 0
    before = contents("predictions")
    photo(Path("other/a.jpg"), seed=1)
    assert command("predict weights=run input=other") == 2 and contents("predictions") == before
    Path("photos").rename("moved")
    Path("predictions").rename("masks")
    again = "predict weights=run input=moved out=masks predict.overlays=false"
    assert command(again) == 0 and len(list(Path("masks").rglob("a.*"))) == 3
    train_on()
    assert command(again) == 0  # the overlay and the probabilities would show the earlier mask
    assert list(Path("masks").rglob("a.*")) == [Path("masks/a.png")]
    assert Path("masks/a.png").read_bytes() != before[Path("predictions/a.png")]


def test_predictions_are_not_predicted():
    assert command(PREDICT, "out=photos/first") == command(PREDICT) == 0
    assert names(Path("predictions")) == {"a.png"}


def test_a_new_picture_loses_what_gdal_kept_of_the_old():
    write_map(Path("photos/b.tif"), land(40, 40))
    for words, name in (("predict.format=geotiff", "b.tif"), ("", "a.png")):
        assert command(PREDICT, words) == 0
        stale = [Path(f"predictions/{name}.{ending}") for ending in ("ovr", "aux.xml", "msk")]
        for path in stale:
            path.touch()
        assert command(PREDICT, words) == 0 and not any(map(Path.exists, stale))


def test_an_overlay_that_does_not_fit_gets_no_name():
    words = "predict weights=run input=photos"
    assert command(words, "out=whole") == 0
    with room_for(Path("whole/overlays/a.jpg").stat().st_size - 200):
        assert command(words) == 2
    assert not contents("predictions/overlays")


def test_an_older_releases_mask_stays_until_it_is_overwritten_on_purpose(capsys):
    assert command(PREDICT) == 0
    save_again("predictions/a.png", software=OLD_SIGNATURE)
    before = contents("predictions")
    assert command(PREDICT) == 2 and contents("predictions") == before
    assert "predict.overwrite=true" in capsys.readouterr().err
    assert command(PREDICT, "predict.overwrite=true") == command(PREDICT) == 0


def old_geotiff(path, mask):
    with rasterio.open(write_map(path, mask), "r+") as file:
        file.update_tags(TIFFTAG_SOFTWARE=OLD_SIGNATURE)
    return path


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (EVALUATE, "images.csv"),
        (EVALUATE, "evaluation.json"),
        (EVALUATE, "evaluation.html"),
        (EVALUATE, "worst/002.jpg"),
        (CHECK, "check.json"),
        (CHECK, "check.html"),
        (CHECK, "contact_sheet.png"),
        (EXPORT, "model_state_dict.pt"),
        ("export weights=run", "model.onnx"),
    ],
)
def test_a_users_file_is_refused_before_the_work(words, name, capsys, monkeypatch):
    monkeypatch.setattr(evaluate_command, "evaluate", None)
    path = exports.save(Path("mine", name), "{}")
    assert command(words, "out=mine") == 2 and contents("mine") == {path: b"{}"}
    assert f"{path}: " in capsys.readouterr().err


def test_evaluate_again_leaves_its_new_report_and_the_users_files():
    exports.save(Path("run/evaluation/worst/123.jpg"), "mine")
    assert command(EVALUATE, "evaluate.worst=1") == 0
    worst = Path("run").rename("moved") / "evaluation/worst"
    shutil.copy(worst / "001.jpg", worst / "002.jpg")
    found = leanseg.evaluate([*EVALUATE.replace("=run", "=moved").split()[1:], "evaluate.worst=0"])
    assert found == json.loads((worst.parent / "evaluation.json").read_text())
    assert names(worst, "*") == {"002.jpg", "123.jpg"}


def test_an_older_releases_report_is_kept_beside_the_new():
    out = Path("run/evaluation")
    exports.save(out / "evaluation.json", {"miou": 1, "confusion": [], "settings": {}})
    for name in ("images.csv", "worst/001.jpg", "worst/123.jpg"):
        exports.save(out / name, "perhaps edited")
    assert command(EVALUATE, "evaluate.worst=0") == 0
    assert names(out / "earlier", "*.*") == {"evaluation.json", "images.csv", "worst/001.jpg"}
    assert names(out / "worst", "*") == {"123.jpg"}


def test_check_takes_over_an_older_releases_folder_and_leaves_no_stale_table():
    out = Path("runs/check")
    exports.save(out / "check.json", {"pairs": 1, "ignored_pixels": 0, "problems": []})
    exports.save(out / "check.html", "old")
    exports.save(out / "classes.csv", "edited")
    assert command(CHECK) == 0
    assert names(out / "earlier", "*") == {"check.json", "check.html"}
    tables = {path.name for path in out.glob("*.csv")}
    assert tables == {"pairs.csv", "classes.csv", "classes.new.csv", "unused.csv"}

    exports.save(Path("d/classes.txt"), "1,cat\n2,dog")  # which stops the check
    assert command(CHECK, f"data.pairs={out}/pairs.csv") == 2
    left = {path.name for path in out.iterdir()} - {RECORDS, "earlier"}
    assert left == {"check.json", "check.html", "pairs.csv", "classes.csv"}
    assert (out / "classes.csv").read_text() == "edited"


def report_in(folder):
    paths = (path for path in Path(folder).iterdir() if path.is_file())
    return {path.name: path.read_bytes() for path in paths}


def test_evaluate_keeps_the_report_of_other_weights_or_data(capsys, monkeypatch):
    monkeypatch.setattr(evaluation_report, "_confusion_figure", lambda *_: Figure((1, 1)))
    words = EVALUATE, "evaluate.worst=0 out=rep"
    assert command(*words) == 0
    train_on()
    Path("d").rename("moved")
    assert command(*words, "data.root=moved evaluate.flip=true") == 0
    assert not Path("rep/earlier").exists()
    train_on(shutil.copytree("run", "other"))
    exports.write_pairs(Path("d"), seeds=range(4, 8))
    for home, more in (("earlier", "data.root=moved"), ("earlier_2", "")):
        before = report_in("rep")
        assert command(*words, "weights=other", more) == 0
        assert report_in(f"rep/{home}") == before and report_in("rep").keys() == before.keys()
        assert f"move to {Path('rep', home)}" in capsys.readouterr().out


def test_check_keeps_the_report_of_other_data():
    out = Path("runs/check")
    assert command(CHECK) == 0
    before = report_in(out)
    Path("d").rename("moved")
    Path("empty").mkdir()
    for root in ("d", "typo", "empty"):
        assert command(CHECK, f"data.root={root}") == 2 and report_in(out) == before
    assert command(CHECK, "data.root=moved") == 0
    exports.write_pairs(Path("moved"), seeds=[4])
    assert command(CHECK, "data.root=moved") == 0 and not (out / "earlier").exists()
    before = report_in(out)
    exports.write_pairs(Path("d"), seeds=range(5, 9))
    assert command(CHECK, f"data.classes={out}/classes.csv") == 0
    assert report_in(out)["classes.csv"] == before.pop("classes.csv")
    assert report_in(out / "earlier") == before
    assert command(CHECK, "data.masks=typo") == 2 and not (out / "check.json").exists()


def test_export_follows_its_run_and_spares_anothers(monkeypatch):
    monkeypatch.setattr(export, "require_packages", lambda: None)
    monkeypatch.setattr(export, "checked_onnx", lambda *_: (b"graph", 0.0, [(64, 64)]))
    assert command("export weights=run") == command(EXPORT) == 0
    assert Path("run/model.onnx").exists() and command(EXPORT, "out=deploy") == 0
    shutil.copytree("run", "other")
    train_on("other")
    assert command("export weights=other export.onnx=false") == 0
    assert not Path("other/model.onnx").exists()  # it held the earlier weights
    assert command("export weights=other export.onnx=false out=deploy") == 2
    train_on()
    assert command(EXPORT, "out=deploy") == 0


def test_the_sample_can_be_written_again(monkeypatch):
    monkeypatch.setattr(sample, "PAIRS", {"train": 2, "val": 1})
    assert command("sample") == 0
    whole = contents("sample")
    shutil.rmtree("sample/photos")
    assert command("sample") == 0 and contents("sample") == whole
    table = exports.save(Path("sample/export/classes.csv"), "edited")
    assert command("sample") == 2 and table.read_text() == "edited"


def labels(**options):
    report = exports.read(Path("d").absolute(), **options)
    found = exports.masks_by_name(report, Path("d").absolute())
    return {Path(name).stem: mask for name, mask in found.items()}


@pytest.mark.parametrize("folder", ["masks", "predictions"])
def test_a_corrected_mask_is_a_label_and_an_untouched_one_only_if_named(folder, monkeypatch):
    for seed in (4, 5, 6):
        exports.save(Path(f"d/images/{seed}.png"), exports.photo(seed))
    assert command("predict weights=run input=d/images predict.probabilities=true out=new") == 0
    for seed in range(4):
        Path(f"new/{seed}.png").unlink()
    shutil.copytree("new", f"d/{folder}", dirs_exist_ok=True)
    save_again(f"d/{folder}/4.png", rows=8)
    save_again(f"d/{folder}/5.png")
    found = labels()
    assert found.keys() == set("01234") and (found["4"] == read(f"d/{folder}/4.png")).all()
    assert labels(masks=folder).keys() == set("0123456" if folder == "masks" else "456")
    monkeypatch.setattr(layout, "is_corrected", None)  # no mask is decoded twice
    assert labels().keys() == found.keys()
    for others in ("overlays", "probabilities"):
        with pytest.raises(UserError, match="no labelled image"):
            labels(masks=f"{folder}/{others}")


def test_a_corrected_map_is_a_label_and_one_with_overviews_is_not():
    shutil.rmtree("d")
    for seed in range(5):
        write_map(Path(f"d/images/{seed}.tif"), land(48, 64, seed=seed))
    words = "predict.format=geotiff predict.probabilities=true"
    assert command("predict weights=run input=d/images out=d/masks", words) == 0
    old_geotiff(Path("d/masks/4.tif"), exports.truth(4))
    for name in ("0", "1", "3"):
        paint_map(f"d/masks/{name}.tif")
    for name in ("2", "probabilities/2"):
        with rasterio.open(f"d/masks/{name}.tif", "r+") as file:
            file.build_overviews([2])
            file.update_tags(seen="yes")
    assert labels().keys() == set("013")
