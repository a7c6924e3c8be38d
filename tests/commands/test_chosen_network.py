"""The network, crop and augmentation that data=custom chooses, and what the user names instead."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import leanseg
from leanseg.choices import DINOV2, Transformer
from leanseg.cli import main
from leanseg.config.load import load_config
from leanseg.config.saved import read_config
from leanseg.config.schema import OptimConfig
from leanseg.data.check.report import check
from leanseg.data.demo import open_demo
from leanseg.data.source import Profile
from leanseg.engine.inference.onnx_export import Deployed, checked_onnx
from leanseg.engine.memory.planning.network import choose_network
from leanseg.engine.memory.planning.recipe import RULES, decide
from leanseg.engine.records.weights import load_weights
from leanseg.engine.training.optimiser import build_optimiser
from leanseg.models.spec import ModelSpec
from leanseg.reports.comparison.arms import asked_arms, settled_arms
from tests.commands.training import evaluated, small, write_export
from tests.data.sources import in_memory
from tests.models.networks import on_meta


def chosen(*words, size=(640, 640), upright=True):
    data_set = open_demo((32, 32))
    count = len(data_set.classes)
    profile = Profile(size, (1 / count,) * count, (5,) * count, upright)
    cfg = load_config(["data=custom", "train.device=cpu", "train.steps=300", *words])
    choose_network(cfg, data_set := replace(data_set, profile=profile))
    decide(cfg, data_set, *RULES)
    return cfg


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", ("unet", "dinov2_small", 16)),
        ("backbone=resnet34", ("unet", "resnet34", 16)),
        ("model=deeplab", ("deeplab", "resnet50", 16)),
        ("model=smp", ("smp", "resnet50", 16)),
        ("model=deeplab_plus backbone=dinov2_base", ("deeplab_plus", "dinov2_base", 16)),
        ("model.pretrained=false", ("unet", "resnet18", 32)),
        ("model.pretrained=false model.output_stride=8", ("unet", "resnet18", 8)),
        ("model.pretrained=resnet50.tv2_in1k", ("unet", "resnet50", 16)),
        ("bn.frozen=true", ("deeplab", "resnet50", 16)),
        ("optim=sgd", ("unet", "resnet50", 16)),
        ("optim.lr=0.001", ("unet", "resnet50", 16)),
        ("train.time=10s data.batch=4096", ("unet", "resnet18", 32)),
        ("train.time=1000h", ("unet", "dinov2_small", 16)),
        ("data=demo", ("deeplab", "resnet18", 16)),
        ("data=camvid", ("deeplab", "resnet50", 16)),
    ],
)
def test_what_is_named_wins_and_the_rest_suits_it(words, wanted):
    cfg = chosen(*words.split())
    assert (cfg.model.name, cfg.backbone.name, cfg.model.output_stride) == wanted


def test_the_quick_network_has_a_narrow_head_unless_a_file_or_a_word_sets_its_width(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/wide.yaml").write_text(
        "# @package _global_\nmodel: {head_channels: 64}"
    )
    by_file = f"hydra.searchpath=['file://{tmp_path}']", "experiment=wide"
    for words, width in (((), 128), (["model.head_channels=256"], 256), (by_file, 64)):
        assert chosen("model.pretrained=false", *words).model.head_channels == width


@pytest.mark.parametrize(
    ("steps", "wanted"), [(100, "dinov2_small"), (180, "resnet18"), ("auto", "resnet18")]
)
def test_a_time_that_holds_all_the_steps_keeps_the_best_network(monkeypatch, steps, wanted):
    monkeypatch.setattr("leanseg.engine.memory.planning.network.steps_in_time", lambda *_: 150)
    cfg = load_config(["data=custom", "train.time=1h", f"train.steps={steps}"])
    choose_network(cfg, open_demo((32, 32)))
    assert cfg.backbone.name == wanted


def test_torchvisions_deeplab_as_init_keeps_its_network(tmp_path):
    torch.save({"classifier.0.convs.0.0.weight": torch.zeros(1)}, tmp_path / "deeplab.pth")
    cfg = chosen(f"init={tmp_path / 'deeplab.pth'}")
    assert (cfg.model.name, cfg.backbone.name) == ("deeplab", "resnet50")


@pytest.mark.parametrize(
    ("words", "size", "wanted"),
    [
        ("", (224, 224), 224),
        ("", (100, 120), 128),
        ("", (2000, 3000), 256),
        ("train.device=cuda", (2000, 3000), 512),
        ("train.device=cuda data.longer_side=400", (2000, 3000), 352),
        ("data.crop=512", (224, 224), 512),
        ("data.crop=auto", (224, 224), "auto"),
    ],
)
def test_the_crop_suits_the_images_and_the_device(words, size, wanted):
    assert chosen(*words.split(), size=size).data.crop == wanted


@pytest.mark.parametrize(
    ("words", "upright", "turns"),
    [
        ("", True, set()),
        ("", False, {"D4"}),
        ("data.crop=[64,96]", False, {"VerticalFlip"}),
        ("data.augment=[]", False, set()),
    ],
)
def test_only_images_without_an_up_are_turned(words, upright, turns):
    names = {step["name"] for step in chosen(*words.split(), upright=upright).data.augment}
    assert names & {"D4", "VerticalFlip"} == turns


def test_reasons_claim_no_turns_of_an_oblong_crop_and_no_exact_steps_in_a_time():
    cfg = chosen("data.crop=[64,96]", "train.time=1000h")
    data_set = replace(open_demo((32, 32)), profile=Profile((640, 640), (1,), (5,), False))
    assert RULES["data.augment"](cfg, data_set).reason.startswith("with vertical flips")
    assert "an estimated 300 steps" in RULES["optim.classifier_gain"](cfg, data_set).reason


@pytest.mark.parametrize("cue", ["none", "sky", "light"])
def test_the_check_finds_an_up_in_the_labels_or_in_the_light(cue):
    rng, pairs = np.random.default_rng(0), []
    for _ in range(6):
        image, mask = rng.integers(0, 100, (33, 40, 3), np.uint8), rng.integers(0, 2, (33, 40))
        mask[:10] |= cue == "sky"
        image[:10] += np.uint8(100 * (cue == "light"))
        pairs.append((image, mask.astype(np.uint8)))
    profile = check(in_memory(pairs), cue, fresh=True).data_set.profile
    assert profile.is_upright == (cue != "none")


def test_halves_that_differ_by_chance_are_no_up():
    rng, wrong = np.random.default_rng(0), 0
    for trial in range(10):
        masks = rng.integers(0, 2, (6, 2, 2), np.uint8).repeat(8, 1).repeat(8, 2)
        pairs = [(np.full((16, 16, 3), i, np.uint8), mask) for i, mask in enumerate(masks)]
        wrong += check(in_memory(pairs), f"{trial}", fresh=True).data_set.profile.is_upright
    assert wrong <= 2


@pytest.mark.parametrize("lr", [1e-4, 1.1e-4, 3e-4])
def test_a_higher_rate_for_dinov2_does_not_slow_its_head(lr):
    assert lr * chosen(f"optim.lr={lr}").optim.head_multiplier == pytest.approx(2e-3, rel=0.01)


def test_dinov2_brings_its_recipe_to_any_data():
    for data in ("custom", "camvid"):
        optim = chosen(f"data={data}", "backbone=dinov2_small").optim
        assert (optim.lr, optim.layer_decay, optim.head_multiplier) == (1e-4, 0.8, 20)
    assert chosen("backbone=resnet18").optim.layer_decay == 1
    assert chosen("backbone=dinov2_small", "optim=sgd").optim == chosen("optim=sgd").optim


@pytest.mark.parametrize(
    ("backbone", "layers_after"),
    [
        ("dinov2_small", {"cls_token": 12, "blocks.0.norm1.bias": 11, "blocks.10.ls2.gamma": 1}),
        ("resnet18", {"conv1.weight": 8, "layer1.1.bn2.bias": 6, "layer4.1.conv1.weight": 0}),
    ],
)
def test_each_earlier_layer_learns_more_slowly(backbone, layers_after):
    model = on_meta(ModelSpec(head="unet", backbone=backbone, classes=2)).to_empty(device="cpu")
    optimiser = build_optimiser(OptimConfig(lr=1, head_multiplier=3, layer_decay=0.5), model)
    rates = {one: group["full_lr"] for group in optimiser.param_groups for one in group["params"]}
    for name, count in layers_after.items():
        assert rates[model.backbone.get_parameter(name)] == 0.5**count
    assert {rates[one] for one in model.head.parameters()} == {3}


@pytest.mark.long
def test_a_dinov2_unet_trains_resumes_scores_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(DINOV2, "dinov2_small", Transformer(64, ""))
    monkeypatch.setattr("leanseg.models.backbones.dinov2.DEPTH", 3)
    run, words = tmp_path / "run", ("model=auto", "backbone=dinov2_small", "optim=adamw")
    settings = small(write_export(tmp_path / "data"), run, *words, "optim.layer_decay=0.8")
    assert main(["train", *settings, "train.steps=2"]) == 0
    assert "The backbone has 0 batch norms" in capsys.readouterr().out
    assert main(["train", f"resume={run}", "train.steps=3"]) == 0
    assert read_config(run / "config.yaml").model.name == "unet"
    assert chosen(f"init={run}", "experiment=debug").backbone.name == "dinov2_small"
    tuned = chosen(f"init={run}", "model=auto", "backbone=auto")
    assert (tuned.model.name, tuned.backbone.name) == ("unet", "dinov2_small")
    assert evaluated(run) == pytest.approx(json.loads((run / "summary.json").read_text())["miou"])
    assert leanseg.load(run).predict(np.zeros((75, 41, 3), np.uint8)).shape == (75, 41)

    network, info = load_weights(run)
    images = torch.randn(1, 3, 64, 96)  # six windows of the crop's size
    with torch.no_grad():
        whole, part = network.backbone(images).high, network.backbone(images[..., 32:, 64:]).high
    torch.testing.assert_close(whole[..., 2:, 4:], part, atol=1e-4, rtol=0)
    assert checked_onnx(Deployed(network, info).eval(), info)[1] < 1e-3


@pytest.mark.parametrize("init", ["null", "run"])
@pytest.mark.long
def test_a_comparison_from_before_these_choices_goes_on_with_its_network(tmp_path, init):
    arms = asked_arms(load_config(["data=custom", "data.root=x", f"init={init}"]))
    settled_arms(arms, 1, tmp_path)
    (tmp_path / "standard").mkdir()
    assert load_config(settled_arms(arms, 1, tmp_path)[1].overrides).model.name == "auto"
    light = {"name": "RandomBrightnessContrast", "brightness_limit": 0.2, "contrast_limit": 0.2}
    old = {"model.name": "deeplab", "backbone.name": "resnet50", "data.crop": 512}
    old["data.augment"] = [{"name": "HorizontalFlip", "p": 0.5}, light | {"p": 0.5}]
    record = json.loads((tmp_path / "arms.json").read_text())
    for entry in record.values():
        entry["settings"] |= old
        del entry["settings"]["optim.layer_decay"]
    (tmp_path / "arms.json").write_text(json.dumps(record))
    if init != "null":  # a name would win over that model's own network
        old |= {"model.name": "auto", "backbone.name": "auto"}
    for _ in range(2):  # the second time, the record has been written again
        for cfg in (load_config(arm.overrides) for arm in settled_arms(arms, 1, tmp_path)):
            found = cfg.model.name, cfg.backbone.name, cfg.data.crop, cfg.data.augment
            assert (*found, cfg.optim.layer_decay) == (*old.values(), 1)
