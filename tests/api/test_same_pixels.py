"""A network gets the same pixels from a training crop, validation, `predict` and ONNX."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
import safetensors.torch
import tifffile
import torch
import torch.nn.functional as F
from torch import nn

import leanseg
from leanseg.cli import main
from tests.data.sources import save

SEEN = []  # each input of a `Probe`, with whether it was training
NETWORK = ["model=custom", f"+model.network._target_={__name__}.Probe"]
PLAIN = [
    *("data=custom", "data.scale=[1,1]", "data.augment=[]", "data.batch=2", "data.workers=0"),
    *("train.steps=1", "train.recalibrate=1", "train.precision=fp32", "baseline=none"),
]


class Probe(nn.Module):
    def __init__(self, bands=3):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(bands, 2, 1), nn.BatchNorm2d(2)

    def forward(self, images):
        if type(images) is torch.Tensor and not (images.is_meta or torch.compiler.is_exporting()):
            SEEN.append((self.norm.training, images.detach().permute(0, 2, 3, 1).numpy().copy()))
        return self.norm(self.convolution(images))


def write_map(path, pixels, no_data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [] if no_data is None else [(42113, "s", 0, str(no_data), True)]
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig", extratags=tags)


def draw_case(seed):
    """An image, its no-data value, and settings. Seeds in a row cover each kind and each filter."""
    rng = np.random.default_rng(seed)
    kind, no_data = [("u1", None), ("u2", 0), ("f4", np.nan), ("u1", 0), ("i2", -9999)][seed % 5]
    count, size = int(rng.integers(3, 7)), rng.integers(70, 130, 2)
    image = rng.uniform(1, 255, (*size, count)).astype(kind)
    if no_data is not None:
        image[: size[0] // 4, : size[1] // 3] = no_data
        image[50:55, 40:47, 0] = no_data  # in one band only
    bands = rng.permutation(count)[: rng.integers(1, count + 1)] + 1
    scale = [rng.uniform(0.5, 1), rng.uniform(0.25, 0.5), rng.uniform(1, 1.6)][seed % 3]
    words = [f"data.image_scale={scale:.2f}"]
    if seed % 4 == 2:
        words = [f"data.longer_side={round(scale * size.max())}"]
    words += [f"data.bands={bands.tolist()}".replace(" ", ""), f"data.antialias={seed % 7 == 3}"]
    return image, no_data, words, len(bands)


def onnx_input(path, image):
    """What the graph gives its first convolution, and its labels."""
    model = onnx.load(path)
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    planes = image.astype(np.float32).transpose(2, 0, 1)[None]
    pixels, labels = session.run([name, "labels"], {"image": planes})
    return pixels[0].transpose(1, 2, 0), labels[0]


def is_window_of(whole, crop, tolerance):
    windows = np.lib.stride_tricks.sliding_window_view(whole, crop.shape)
    starts = np.argwhere(np.abs(windows[:, :, 0, 0, 0] - crop[0, 0]).max(axis=2) <= tolerance)
    return any(np.abs(windows[y, x, 0] - crop).max() <= tolerance for y, x in starts)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 60))]
)
def test_every_way_gives_the_network_the_same_pixels(tmp_path, seed):
    image, no_data, words, bands = draw_case(seed)
    for split in ("train", "val"):
        write_map(tmp_path / f"data/{split}/images/a.tif", image, no_data)
        save(tmp_path / f"data/{split}/masks/a.png", np.indices(image.shape[:2])[0] % 2)
    run, file = tmp_path / "run", tmp_path / "data/val/images/a.tif"
    network = [*NETWORK, f"+model.network.bands={bands}"]
    SEEN.clear()
    leanseg.train(
        [*PLAIN, *network, *words, f"data.root={tmp_path}/data", "data.crop=16", f"out={run}"]
    )
    validated = SEEN[-1][1][0]
    crops = [batch for training, batch in SEEN if training and batch.shape[1:3] == (16, 16)][-1]
    model = leanseg.load(run, network=Probe(bands))
    # A window may round a tie of 8-bit levels the other way, and ONNX does not round at all.
    tolerance = (1.001 if image.dtype == np.uint8 else 0.01) / min(model.std)
    assert all(is_window_of(validated, crop, tolerance) for crop in crops)

    mask = model.predict(file)
    np.testing.assert_array_equal(SEEN[-1][1][0], validated)
    np.testing.assert_array_equal(model.predict(image), mask)
    np.testing.assert_allclose(SEEN[-1][1][0], validated, atol=1e-5)
    assert (
        main(["predict", f"weights={run}", f"input={file}", f"out={tmp_path}/out", *network]) == 0
    )
    np.testing.assert_array_equal(SEEN[-1][1][0], validated)

    assert main(["export", f"weights={run}", *network]) == 0
    pixels, labels = onnx_input(run / "model.onnx", image)
    np.testing.assert_allclose(pixels, validated, atol=tolerance * 0.52)
    np.testing.assert_array_equal(labels == 255, mask == 255)
    assert (mask == 255).any() == (no_data is not None)


@pytest.mark.parametrize("setting", ["image_scale=0.7", "image_scale=0.3", "longer_side=70"])
def test_a_model_of_format_2_is_scaled_as_it_was_trained(tmp_path, setting):
    image = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)
    items = {"train_set": [(image, image[..., 0] > 127)] * 2, "classes": 2}
    run = leanseg.train([*PLAIN[1:], "data.crop=16", f"out={tmp_path}"], network=Probe(), **items)
    file = run.folder / "model.safetensors"
    with safetensors.safe_open(file, "pt") as stored:
        metadata = {k: v for k, v in stored.metadata().items() if k not in ("antialias", "deep")}
    metadata |= {"format_version": "2", **dict([setting.split("=")])}
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()), file, metadata)
    model = leanseg.load(file, network=Probe())
    model.predict(image)
    if setting.startswith("longer_side"):
        planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
        wanted = F.interpolate(planes, 70, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    else:
        side, way = (70, cv2.INTER_LINEAR) if "0.7" in setting else (30, cv2.INTER_AREA)
        wanted = cv2.resize(image, (side, side), interpolation=way)
    np.testing.assert_allclose(SEEN[-1][1][0] * model.std + model.mean, wanted, atol=1.01)


def test_no_data_does_not_reach_the_saved_mean_and_deviation(tmp_path):
    """The images' data is 200 ± 20. Two have wide margins, and one is smaller than a crop."""
    rng = np.random.default_rng(0)
    for name, side, margin in (
        ("train/a", 40, 90),
        ("train/b", 24, 70),
        ("train/c", 12, 0),
        ("val/a", 40, 9),
    ):
        image = rng.normal(200, 20, (side, side, 3)).clip(1, 255).astype("u2")
        file = tmp_path / "data" / name.replace("/", "/images/")
        write_map(file.with_suffix(".tif"), np.pad(image, [(margin,), (margin,), (0,)]), 0)
        save(
            tmp_path / "data" / f"{name.replace('/', '/masks/')}.png",
            np.pad((image[..., 0] > 200).astype("u1"), margin),
        )
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, 1))
    words = ["data.crop=32", "data.batch=3", f"out={tmp_path}/run"]
    leanseg.train([*PLAIN, *words, f"data.root={tmp_path}/data"], network=network)
    model = leanseg.load(tmp_path / "run", network=network)
    np.testing.assert_allclose([model.mean, model.std], [[200] * 3, [20] * 3], atol=1.5)


def test_a_deep_model_refuses_other_units_but_not_a_dark_image(tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, top, (32, 32, 1)).astype(np.uint16) for top in (16000, 9000, 4000)]
    items = {"train_set": [(image, image[..., 0] > 3000) for image in images], "classes": 2}
    leanseg.train([*PLAIN[1:], "data.crop=16", f"out={tmp_path}"], network=Probe(1), **items)
    model, hot = leanseg.load(tmp_path, network=Probe(1)), np.tile(images[0] // 64, (3, 3, 1))
    hot[0, 0] = 65535
    for image in (images[2] // 4, images[0] * 4, images[0] * 0):
        assert model.predict(image).shape == (32, 32)
    for image in (hot, images[0] * 16.0, images[0] / 65535, (images[0] // 64).astype(np.uint8)):
        with pytest.raises(leanseg.UserError, match="units of the training images"):
            model.predict(image)
        assert model.predict(image, check_units=False).shape == image.shape[:2]
    with pytest.raises(leanseg.UserError, match=r"val_set\[1\].*units"):
        val_set = [(image, np.eye(32, dtype=int)) for image in (images[0], images[0] // 64)]
        leanseg.evaluate([f"weights={tmp_path}"], network=Probe(1), val_set=val_set)
