import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import leanseg
from leanseg import UserError
from leanseg.cli import main
from tests.api.objects import CLASSES, Net, everything, pairs, seeded_net, small

IMAGE = pairs(1, seed=5, size=(9, 14))[0][0]
LEARNING = ("train.steps=30", "optim.lr=0.05")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return leanseg.train(small(tmp_path_factory.mktemp("run"), *LEARNING), **everything()).folder


@pytest.fixture(scope="module")
def model(folder):
    return leanseg.load(folder, network=Net())


def plain_probabilities(folder, image):
    network = Net().double().eval()
    state = load_file(folder / "model.safetensors")
    network.load_state_dict({key.removeprefix("network."): state[key] for key in state})
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = network(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    return F.interpolate(logits, image.shape[:2], mode="bilinear").softmax(1)[0].detach().numpy()


@pytest.mark.parametrize("image", [IMAGE, IMAGE.swapaxes(0, 1)], ids=["wide", "tall"])
def test_against_plain_pytorch(folder, model, image):
    expected = plain_probabilities(folder, image)
    probabilities, mask = model.probabilities(image), model.predict(image)
    assert (probabilities.dtype, mask.dtype) == (np.float32, np.uint8)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(mask, expected.argmax(0))
    assert (mask == image.argmax(2)).mean() > 0.7
    mirrored = plain_probabilities(folder, image[:, ::-1])[..., ::-1]
    both = model.probabilities(image, flip=True)
    np.testing.assert_allclose(both, (expected + mirrored) / 2, atol=1e-5)
    assert model.classes == CLASSES and type(model.network) is Net


def test_options_are_the_commands(folder, model, tmp_path):
    PIL.Image.fromarray(IMAGE).save(tmp_path / "a.png")
    words = ["model=custom", "+model.network._target_=tests.api.objects.Net", f"out={tmp_path}/out"]
    words += ["predict.scales=[1,1.5]", "predict.flip=true", "predict.tile=64"]
    words += ["predict.overlap=0.5", "predict.longer_side=128"]
    assert main(["predict", f"weights={folder}", f"input={tmp_path / 'a.png'}", *words]) == 0
    expected = np.array(PIL.Image.open(tmp_path / "out/a.png"))
    options = {"flip": True, "tile": np.int64(64), "overlap": 0.5, "longer_side": 128}
    np.testing.assert_array_equal(model.predict(IMAGE, scales=(1, 1.5), **options), expected)
    probabilities = model.probabilities(tmp_path / "a.png", scales=[1, 1.5], **options)
    np.testing.assert_array_equal(probabilities.argmax(0), expected)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert (model.predict(IMAGE) != expected).any()


def test_arrays_of_any_layout_and_type(model):
    frozen = IMAGE.copy()
    frozen.flags.writeable = False
    expected = model.probabilities(IMAGE)
    same = [frozen, np.asfortranarray(IMAGE), np.flip(np.flip(IMAGE).copy())]
    same += [IMAGE.repeat(2, 1)[:, ::2], torch.from_numpy(IMAGE), IMAGE.tolist()]
    same += [IMAGE.astype(kind) for kind in (np.int64, ">u2", np.float16, np.float64)]
    for image in same:
        np.testing.assert_array_equal(model.probabilities(image), expected)
    grey = model.probabilities(IMAGE[..., [0, 0, 0]])
    for image in (IMAGE[..., 0], IMAGE[..., :1]):
        np.testing.assert_array_equal(model.probabilities(image), grey)
    row = IMAGE[:1][::-1]  # NumPy calls this contiguous, though its stride is negative
    np.testing.assert_array_equal(model.predict(row), model.predict(IMAGE[:1]))


def test_gaps_are_filled_in_a_copy(model):
    image = IMAGE.astype(np.float32)
    image[:4] = np.nan
    expected = model.predict(image)
    assert np.isnan(image[:4]).all()
    hidden = np.ma.masked_equal(np.nan_to_num(image, nan=-9999), -9999)
    np.testing.assert_array_equal(model.predict(hidden), expected)


@pytest.mark.parametrize("mode", [mode for mode in PIL.Image.MODES if ";" not in mode] + ["I;16"])
def test_pil_images_of_every_mode(model, mode):
    through = {"La": "LA", "RGBa": "RGBA", "PA": "P", "I;16": "L"}.get(mode, "RGB")
    picture = PIL.Image.fromarray(IMAGE).convert(through).convert(mode)
    shown = np.array(picture.convert(through if mode != "RGB" else mode).convert("RGB"))
    assert (model.predict(picture) == model.predict(shown)).mean() > (0.9 if mode == "F" else 0.999)


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_photo_is_seen_upright_and_its_mask_lies_on_what_was_given(model, tmp_path, tag):
    exif = PIL.Image.Exif()
    exif[274] = tag
    PIL.Image.fromarray(IMAGE).save(tmp_path / "a.png", exif=exif)
    with PIL.Image.open(tmp_path / "a.png") as picture:
        upright = model.predict(np.array(PIL.ImageOps.exif_transpose(picture)))
        mask = PIL.Image.fromarray(model.predict(picture))
        assert model.probabilities(picture).shape == (3, *IMAGE.shape[:2])
    np.testing.assert_array_equal(model.predict(str(tmp_path / "a.png")), upright)
    mask.getexif()[274] = tag
    np.testing.assert_array_equal(PIL.ImageOps.exif_transpose(mask), upright)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (IMAGE / 255, {}, "to 1, but the model was trained on 8-bit images"),
        (IMAGE / 250, {}, "8-bit images"),
        (IMAGE / 127.5 - 1, {}, "from -1 to 1"),
        ((IMAGE - 120.0) / 58, {}, "8-bit images"),
        (IMAGE - 128.0, {}, "8-bit images"),
        (IMAGE.astype(np.uint16) * 257, {}, "to 65535"),
        (IMAGE[..., [0, 1, 2, 0]], {}, "4 bands where 3"),
        (IMAGE[..., :2], {}, "2 bands where 3"),
        (IMAGE.transpose(2, 0, 1), {}, "bands first"),
        (IMAGE[None], {}, "Give one image"),
        (IMAGE[:0], {}, "Give one image"),
        (None, {}, "is a NoneType"),
        ("missing.png", {}, "is missing"),
        (IMAGE, {"tiles": 64}, "no option tiles"),
        (IMAGE, {"tile": 3}, "^tile=3 makes no sense"),
        (IMAGE, {"tile": "large"}, "^tile: "),
        (IMAGE, {"scales": []}, "^scales="),
    ],
)
def test_mistakes_are_named(model, image, options, message):
    for method in (model.predict, model.probabilities):
        with pytest.raises(UserError, match=message):
            method(image, **options)


@pytest.mark.parametrize("top", [1, 255, 4095])
def test_a_model_takes_only_its_own_range(tmp_path, top):
    def scaled(image, top):
        image = image[..., [0, 1, 2, 0]]
        return image if top == 255 else image / 255 * top

    items = [(scaled(image, top), mask) for image, mask in pairs(6)]
    given = everything(network=seeded_net(bands=4), train_set=items, val_set=None)
    run = leanseg.train(small(tmp_path, "train.steps=1"), **given)
    model = leanseg.load(run.folder, network=Net(bands=4))
    for image in (IMAGE, IMAGE // 8, IMAGE * 0, IMAGE * 0 + 255):
        assert model.predict(scaled(image, top)).shape == IMAGE.shape[:2]
    for other in {1, 255, 4095, 65535} - {top}:
        with pytest.raises(UserError, match="trained on values around"):
            model.predict(scaled(IMAGE, other))
    with pytest.raises(UserError, match="3 bands where 4"):
        model.predict(IMAGE)
    with pytest.raises(UserError, match=r"val_set\[0\].*trained on values around"):
        wrong = [(scaled(image, 65535), mask) for image, mask in pairs(1)]
        leanseg.evaluate([f"weights={run.folder}"], network=Net(bands=4), val_set=wrong)


def test_what_load_refuses(folder, tmp_path):
    for arguments, message in (
        ({}, r"leanseg\.load\(path, network="),
        ({"network": Net(width=4)}, "do not fit Net"),
        ({"network": Net(), "device": "cuda"}, "Choices: auto, cpu"),
    ):
        with pytest.raises(UserError, match=message):
            leanseg.load(folder, **arguments)
    with pytest.raises(UserError, match="There is no file"):
        leanseg.load(tmp_path)
