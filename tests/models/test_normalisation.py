"""A run's mean and deviation, against timm's own records of its weights."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import tifffile
import timm
import torch
from safetensors.torch import save_file

from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.data.source import IMAGENET_MEAN, IMAGENET_STD
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.memory.planning.resolve import settled
from leanseg.engine.records.weights import read_info, save_weights
from leanseg.engine.training.model import make_model, model_spec
from leanseg.engine.training.trainer import Trainer
from leanseg.engine.training.world import RunContext, join_world
from leanseg.signals import StopRequest
from tests.commands.training import small, write_export

pytestmark = pytest.mark.usefixtures("thin_resnet18")
IMAGENET, HALVES = (IMAGENET_MEAN, IMAGENET_STD), ((127.5,) * 3,) * 2
CONFIG = {
    "architecture": "resnet18",
    "pretrained_cfg": {"mean": [0.2, 0.4, 0.6], "std": [0.4] * 3, "license": "cc-by-nc-sa-4.0"},
}
CONFIGURED = (51, 102, 153), (102,) * 3
TEST_RESNET = "backbone=timm", "backbone.name=test_resnet"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture
def hub(data, tmp_path, monkeypatch):
    """A folder with a ResNet's weights and their config.json, which every repository holds."""
    cfg, folder = load_config(small(data, tmp_path)), tmp_path / "hub"
    state = make_model(cfg, model_spec(cfg, checked_data(cfg.data, (32, 32)))).backbone.state_dict()
    folder.mkdir()
    save_file({key: state[key].contiguous() for key in state}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: folder / name)
    return folder


@pytest.fixture
def start(data, tmp_path):
    """Makes the trainer of a new run, with these words in place of the usual ones."""

    def trainer(*words, **options):
        keys = {word.partition("=")[0] for word in words}
        usual = [w for w in small(data, tmp_path / "new") if w.partition("=")[0] not in keys]
        cfg = load_config([*usual, *words])
        data_set = checked_data(cfg.data, (32, 32))
        cfg, world = settled(cfg, data_set, CPU, 1), join_world(CPU)
        return Trainer.build(
            cfg, data_set, RunContext(tmp_path / "new", world, StopRequest()), **options
        )

    return trainer


def of(trainer):
    """The normalisation that is saved, which must be the one that the step applies."""
    info, applied = trainer.scorer.info, trainer.step.normalise
    np.testing.assert_allclose([applied.mean, applied.std], [info.mean, info.std], rtol=1e-6)
    return info.mean, info.std


@pytest.mark.parametrize(
    ("name", "is_non_commercial"),
    [
        ("resnet34.ra4_e3600_r224_in1k", False),
        ("timm/resnet34.ra4_e3600_r224_in1k", False),
        ("resnet18.fb_swsl_ig1b_ft_in1k", True),
        ("true", False),
    ],
)
def test_timms_weights_get_timms_figures(hub, start, capsys, name, is_non_commercial):
    record = timm.get_pretrained_cfg("resnet18" if name == "true" else name.removeprefix("timm/"))
    found = of(start(f"model.pretrained={name}"))
    np.testing.assert_allclose(found, 255 * np.array([record.mean, record.std]))
    assert ("is non-commercial" in capsys.readouterr().out) == is_non_commercial


def test_an_smp_encoder_gets_them_too(hub, start):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, hub / "model.safetensors")
    words = *TEST_RESNET, "model=smp", "model.arch=FPN"
    assert of(start(*words, "model.pretrained=owner/repository")) == CONFIGURED


def test_a_config_json_counts_if_it_is_timms_for_this_network(hub, start, capsys):
    file = f"model.pretrained={hub}/model.safetensors"
    for source in ("model.pretrained=owner/repository", file):
        assert of(start(source)) == CONFIGURED
        assert "cc-by-nc-sa-4.0, is non-commercial" in capsys.readouterr().out
    no_deviation = CONFIG | {"pretrained_cfg": {"mean": [0] * 3, "std": [0] * 3}}
    for other in (CONFIG | {"architecture": "vit"}, no_deviation, {"model_type": "resnet"}, []):
        (hub / "config.json").write_text(json.dumps(other))
        assert of(start(file)) == IMAGENET
        assert "No config.json" in capsys.readouterr().out


def test_the_users_figures_win_even_if_they_are_imagenets(start):
    given = f"data.mean={list(IMAGENET_MEAN)}".replace(" ", "")
    assert of(start(*TEST_RESNET, given)) == (IMAGENET_MEAN, HALVES[1])


def test_deep_images_keep_their_own(hub, start, data, tmp_path):
    deep = shutil.copytree(data, tmp_path / "deep")
    for path in list(deep.glob("*/images/*.png")):
        pixels = np.random.default_rng(0).integers(1000, 3000, (40, 48, 3), np.uint16)
        tifffile.imwrite(path.with_suffix(".tif"), pixels)
        path.unlink()
    mean, _ = of(start(f"data.root={deep}", "model.pretrained=owner/repository"))
    assert mean == pytest.approx(pixels.mean((0, 1)))


def test_crops_are_padded_with_the_mean(hub, start):
    trainer = start("model.pretrained=owner/repository", "data.crop=96", "data.augment=[]")
    image, mask, _ = trainer.loader.samples[0]
    assert tuple(np.median(np.asarray(image)[np.asarray(mask) == 255], 0)) == CONFIGURED[0]


def test_a_models_own_figures_go_on_in_its_resume_twin_and_heirs(hub, start, data, tmp_path):
    run = tmp_path / "run"
    words = [word for word in small(data, run) if "pretrained" not in word and "steps" not in word]
    assert main(["train", *words, "model.pretrained=owner/repository", "train.steps=1"]) == 0
    shutil.rmtree(hub)
    assert main(["train", f"resume={run}", "train.steps=2"]) == 0
    info = read_info(run)
    assert (info.mean, info.std) == CONFIGURED
    assert of(start(twin_of=run)) == CONFIGURED
    assert of(start(f"model.pretrained={run}/model.safetensors")) == CONFIGURED
    heir = start(f"init={run}")
    assert of(heir) == CONFIGURED

    for mean, std in ((9000, 2000), (0.4, 0.2)):  # a model of 16-bit images, and one of fractions
        other = replace(info, mean=(mean,) * 3, std=(std,) * 3, levels=(mean, mean))
        save_weights(run / "model.safetensors", heir.step.model, other)
        assert of(start(f"init={run}")) == IMAGENET
