"""`data.bands` and `data.longer_side`, from the files to every use of the trained model."""

import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
import torch.nn.functional as F

import leanseg
from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.records.weights import load_weights, read_info, save_weights
from leanseg.engine.training.loader_settings import training_crops
from leanseg.errors import UserError
from tests.commands.test_trained import plain_model, save_model
from tests.commands.training import evaluated, small
from tests.data.sources import save

pytestmark = pytest.mark.usefixtures("thin_resnet18")
BANDS, TAKEN, SIDE = (5, 1, 3), [4, 0, 2], 42
SIZE, SCALED = (60, 80), (32, 42)  # from 31.5


def scene(seed, bands=5, dtype=np.uint8):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, bands)).astype(dtype)
    image = cells.repeat(10, 0).repeat(10, 1)
    return image, (image[..., -1] > 127).astype(np.uint8)


def write_export(root, bands=5, dtype=np.uint8, suffix="tif"):
    for seed, split in enumerate(("train", "train", "val")):
        image, mask = scene(seed, bands, dtype)
        save(root / split / "masks" / f"{seed}.png", mask)
        path = root / split / "images" / f"{seed}.{suffix}"
        if suffix == "png":
            save(path, image)
        else:
            path.parent.mkdir(exist_ok=True)
            tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig")
    return root


def data_of(root, *words):
    return load_config(["data=custom", f"data.root={root}", *words]).data


def scaled(image):
    planes = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None]
    planes = F.interpolate(planes, SCALED, mode="bilinear")
    return planes[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("count", "dtype", "suffix", "bands"),
    [
        (5, np.uint16, "tif", [5, 1]),
        (5, np.uint8, "tif", [2]),
        (4, np.uint8, "png", [4, 1, 2, 3]),  # infrared in the place of alpha
        (3, np.uint8, "png", [3, 2, 1]),
    ],
)
def test_training_gets_the_bands_at_the_size(tmp_path, count, dtype, suffix, bands):
    root, taken = write_export(tmp_path, count, dtype, suffix), np.subtract(bands, 1)
    image, mask = scene(2, count, dtype)
    checked_data(data_of(root), (32, 32))  # whose cached findings must not be reused
    whole = checked_data(data_of(root, f"data.bands={bands}"), (32, 32))
    np.testing.assert_array_equal(whole.val.load(0)[0], image[..., taken])
    if len(bands) != 3:
        seen = np.stack([scene(seed, count, dtype)[0][..., taken] for seed in range(2)])
        np.testing.assert_allclose(whole.mean, seen.mean((0, 1, 2)))

    data = data_of(root, f"data.bands={bands}", f"data.longer_side={SIDE}")
    data_set = checked_data(data, (32, 32))
    pixels, labels = data_set.val.load(0)
    np.testing.assert_allclose(pixels, scaled(image[..., taken]), atol=1.01)
    rows, columns = (
        ((np.arange(n) + 0.5) * m / n).astype(int) for m, n in zip(SIZE, SCALED, strict=True)
    )
    np.testing.assert_array_equal(labels, mask[rows][:, columns])
    np.testing.assert_array_equal(data_set.val.load_mask(0), labels)
    data.augment = [{"name": "D4"}, {"name": "RandomBrightnessContrast"}]  # as `auto` may choose
    crops = training_crops(data, data_set, (32, 32), seed=0)
    assert {crops[k][0].shape for k in range(6)} == {(32, 32, len(bands))}


@pytest.mark.parametrize("bands", ["[0,1]", "[]", "[1.5]", "[red]", "[true]", "-1"])
def test_band_numbers_that_make_no_sense(bands):
    with pytest.raises(UserError, match=r"data\.bands=.* counted from 1"):
        data_of("export", f"data.bands={bands}")


def test_a_band_that_the_images_lack_is_named(tmp_path):
    with pytest.raises(UserError, match=r"0\.tif: has 5 bands, but data\.bands=\[6\]"):
        checked_data(data_of(write_export(tmp_path), "data.bands=6"), (32, 32))


def test_a_run_records_both_and_its_score_can_be_repeated(tmp_path):
    root, run = write_export(tmp_path / "data"), tmp_path / "run"
    settings = ["data.bands=[5,1]", f"data.longer_side={SIDE}", "train.steps=2"]
    assert main(["train", *small(root, run, *settings)]) == 0
    info = read_info(run)
    assert (info.bands, info.spec.bands, info.longer_side) == ((5, 1), 2, SIDE)
    assert evaluated(run) == pytest.approx(json.loads((run / "summary.json").read_text())["miou"])
    assert main(["train", f"resume={run}", "data.bands=[1,5]"]) == 2


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = save_model(tmp_path_factory.mktemp("model"), ("background", "foreground"))
    model, info = load_weights(path)
    logits = plain_model(path)(scaled(scene(2)[0][..., TAKEN]))
    bias = next(value for value in model.parameters() if value.shape == (2,))
    bias.data[1] += float(np.median(logits[0] - logits[1]))  # so that each class gets a half
    save_weights(path, model, replace(info, bands=BANDS, longer_side=SIDE))
    return path


@pytest.fixture(scope="module")
def wanted(weights):
    """For the validation scene, the mask of a network that is given prepared pixels by hand."""
    model, info = load_weights(weights)
    pixels = torch.from_numpy((scaled(scene(2)[0][..., TAKEN]) - info.mean) / info.std).float()
    with torch.no_grad():
        logits = model(pixels.permute(2, 0, 1)[None]).main
    mask = F.interpolate(logits, SIZE, mode="bilinear")[0].argmax(0).numpy()
    assert 0.05 < mask.mean() < 0.95
    return mask


def test_prediction_prepares_files_and_arrays(weights, wanted, tmp_path):
    file, image = write_export(tmp_path) / "val/images/2.tif", scene(2)[0]
    assert main(["predict", f"weights={weights}", f"input={file}", f"out={tmp_path}"]) == 0
    model = leanseg.load(weights, device="cpu")
    for mask in (PIL.Image.open(tmp_path / "2.png"), model.predict(file), model.predict(image)):
        assert (np.array(mask) == wanted).mean() > 0.99
    unscaled = plain_model(weights)(image[..., TAKEN]).argmax(0)
    assert (model.predict(image, longer_side=0) == unscaled).mean() > 0.99
    assert (unscaled == wanted).mean() < 0.9
    with pytest.raises(UserError, match="needs band 5"):
        model.predict(PIL.Image.fromarray(image[..., :3]))
    with pytest.raises(UserError, match="bands first"):
        model.predict(image.transpose(2, 0, 1))


def test_evaluation_prepares_other_data_and_scores_its_full_masks(weights, wanted, tmp_path):
    words = [f"weights={weights}", "evaluate.match=ids", "evaluate.worst=1", f"out={tmp_path}"]
    export = ["data=custom", f"data.root={write_export(tmp_path / 'data')}"]
    for report in (leanseg.evaluate(words + export), leanseg.evaluate(words, val_set=[scene(2)])):
        assert np.sum(report["confusion"]) == wanted.size
        assert report["pixel_accuracy"] == pytest.approx((wanted == scene(2)[1]).mean(), abs=0.01)


@pytest.mark.long
def test_the_onnx_graph_prepares_images_by_itself(weights, wanted, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", f"weights={weights}", f"out={tmp_path}"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["bands"], metadata["longer_side"]) == ("[5, 1, 3]", "42")
    image = scene(2)[0].transpose(2, 0, 1).astype(np.float32)
    (labels,) = session.run(["labels"], {"image": np.stack([image, image])})
    assert (labels == wanted).mean() > 0.999
