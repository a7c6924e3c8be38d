"""Loading weights: what is taken, what is left new, and which files are refused."""

import argparse
import copy

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from leanseg.errors import UserError
from leanseg.models.pretrained import adapt_bands, load_initial, load_pretrained
from leanseg.models.weights.files import read_state_dict
from tests.models.networks import assert_same, small_model


def save(state, path):
    save_file({key: value.contiguous() for key, value in state.items()}, path)
    return path


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    model = small_model(seed=3)
    return model, save(model.state_dict(), tmp_path_factory.mktemp("run") / "model.safetensors")


@pytest.mark.parametrize(
    ("head", "classes", "same_classes", "new"),
    [
        ("deeplab", 4, True, []),
        ("deeplab", 4, False, ["head.classifier"]),  # as many classes, but other ones
        ("deeplab", 9, False, ["head.classifier"]),
        ("deeplab_plus", 4, True, ["head.reduce", "head.decoder", "head.classifier"]),
    ],
)
def test_init_takes_what_fits_and_names_the_rest(donor, head, classes, same_classes, new):
    model = small_model(head=head, spec={"classes": classes}, norm="standard")
    fresh = copy.deepcopy(model.state_dict())
    message = load_initial(model, donor[1], same_classes)
    assert message.partition("; new: ")[2] == ", ".join(new)
    given = donor[0].state_dict()
    expected = {key: fresh[key] if key.startswith(tuple(new)) else given[key] for key in fresh}
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("bands", [1, 2, 4, 6, 13])
def test_an_adapted_first_convolution_sees_grey_as_before(bands):
    weight, grey = torch.randn(5, 3, 3, 3), torch.randn(1, 1, 6, 6)
    adapted = adapt_bands(weight, bands)
    assert (adapted.abs().sum((0, 2, 3)) > 0).all()
    torch.testing.assert_close(
        F.conv2d(grey.expand(1, bands, 6, 6), adapted), F.conv2d(grey.expand(1, 3, 6, 6), weight)
    )


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50c"])
def test_a_classifiers_file_loads_into_a_model_with_other_bands(backbone, tmp_path):
    source = small_model(backbone, seed=3).backbone.eval()
    path = save(source.state_dict() | {"fc.bias": torch.zeros(9)}, tmp_path / "a b é.safetensors")
    model = small_model(backbone, spec={"bands": 5}).eval()
    assert "from 3 bands to 5" in load_pretrained(model, str(path))
    grey = torch.randn(1, 1, 16, 16)
    got, expected = model.backbone(grey.repeat(1, 5, 1, 1)), source(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(got.high, expected.high, rtol=1e-4, atol=1e-5)


def test_a_unet_is_kept_whole_for_other_bands(tmp_path):
    source = small_model("resnet18", "unet", seed=3).eval()
    model = small_model("resnet18", "unet", spec={"bands": 4}).eval()
    path = save(source.state_dict(), tmp_path / "model.safetensors")
    assert "new:" not in load_initial(model, path, same_classes=True)
    grey = torch.randn(1, 1, 16, 16)
    got, expected = model(grey.repeat(1, 4, 1, 1)), source(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_weights_of_another_network_are_refused(donor, tmp_path):
    with pytest.raises(UserError, match=r"not those of a resnet18.*backbone="):
        load_initial(small_model("resnet18"), donor[1], same_classes=True)
    model, state = small_model(), donor[0].backbone.state_dict()
    for changed, complaint in [
        (state | {"layer3.7.conv1.weight": torch.zeros(1)}, "has no 'layer3.7"),  # a deeper one
        ({k: v for k, v in state.items() if k != "bn1.running_var"}, "running_var is missing"),
        (state | {"bn1.bias": torch.full((64,), torch.nan)}, "NaN"),
        ({"encoder.weight": torch.zeros(1)}, "unknown kind"),
    ]:
        with pytest.raises(UserError, match=complaint):
            load_pretrained(model, str(save(changed, tmp_path / "other.safetensors")))


def test_weights_that_cannot_be_had_are_an_error(monkeypatch, tmp_path):
    asked = []

    def offline(repository, name):
        asked.append(repository)
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    model = small_model()
    with pytest.raises(UserError, match=r"model\.pretrained=FILE"):
        load_pretrained(model, "resnet50.nowhere")
    for missing in ("weights.pth", "runs/model.safetensors", str(tmp_path / "weights")):
        with pytest.raises(UserError, match="does not exist"):
            load_pretrained(model, missing)
    assert asked == ["timm/resnet50.nowhere"]
    assert load_pretrained(model, False) == "random weights"


def test_checkpoints_are_unwrapped_whatever_their_suffix(tmp_path):
    weight = torch.randn(3)
    checkpoint = {
        "model": {"module.a.weight": weight},
        "optimizer": {"state": {0: {"momentum_buffer": weight}}},
        "args": argparse.Namespace(lr=0.1),
    }
    torch.save(checkpoint, tmp_path / "pickle.safetensors")
    save({"_orig_mod.a.weight": weight}, tmp_path / "safe.pth")
    for path in tmp_path.iterdir():
        assert_same(read_state_dict(path), {"a.weight": weight})


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_a_file_cut_off_anywhere_is_refused(form, tmp_path):
    path, state = tmp_path / "weights", {"weight": torch.randn(300)}
    if form == "safetensors":
        save(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut off" if length > 8 else "download"):
            read_state_dict(path)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "weights.pth"
    for content, complaint in [
        (b"<!DOCTYPE html><html>Not found</html>", "not a file of weights"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=complaint):
            read_state_dict(path)
    torch.save([1, 2], path)
    with pytest.raises(UserError, match="no named tensors"):
        read_state_dict(path)
    with pytest.raises(UserError, match="is a folder"):
        read_state_dict(tmp_path)


def test_code_in_a_file_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content in (MakesAFile(), torch.nn.Linear(1, 1)):
        torch.save({"state_dict": content}, tmp_path / "weights.pth")
        with pytest.raises(UserError, match="could run code"):
            read_state_dict(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()
