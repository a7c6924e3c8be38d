"""The settings that data=custom chooses, from the check's profile to every use of the model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

import leanseg
from leanseg.cli import main
from leanseg.config.data import CUSTOM_SCALE
from leanseg.config.load import load_config
from leanseg.config.saved import as_yaml, read_config
from leanseg.config.schema import OptimConfig
from leanseg.data.check.report import check
from leanseg.data.demo import open_demo
from leanseg.data.source import Profile
from leanseg.engine.datasets.opening import checked_data
from leanseg.engine.inference.onnx_export import Deployed, checked_onnx
from leanseg.engine.memory.planning.network import choose_network
from leanseg.engine.memory.planning.recipe import RULES, decide
from leanseg.engine.memory.planning.resolve import run_length
from leanseg.engine.records.weights import load_weights, read_info
from leanseg.engine.training.loader_settings import training_crops
from leanseg.engine.training.model import make_model
from leanseg.engine.training.optimiser import build_optimiser
from leanseg.errors import UserError
from leanseg.models.build import build_model
from leanseg.models.spec import ModelSpec
from leanseg.reports.comparison.arms import asked_arms, same_memory_sizes, settled_arms
from tests.commands.training import evaluated, losses, small, write_export
from tests.data.custom.exports import save
from tests.data.maps import land
from tests.data.sources import in_memory

pytestmark = pytest.mark.usefixtures("thin_resnet18")


def planned(*words, size=(640, 640), widths=(300, 100, 100)):
    shares = (0.9, *[0.1 / (len(widths) - 1)] * (len(widths) - 1))
    data_set = replace(
        open_demo((32, 32)),
        classes=tuple("abcde"[: len(widths)]),
        profile=Profile(size, shares, widths),
    )
    common = "data=custom", "model=deeplab_plus", "data.crop=320", "train.steps=300"
    cfg = load_config([*common, *words])
    choose_network(cfg, data_set)
    decide(cfg, data_set, *RULES)
    return cfg


def test_the_check_measures_sizes_shares_and_widths():
    def pair(side):
        mask = np.zeros((side, side), np.uint8)
        mask[8:24, 8:24], mask[:, -2:] = 1, 255
        return np.zeros((side, side, 3), np.uint8), mask

    data_set = replace(in_memory([pair(32), pair(30), pair(28)]), classes=("a", "b", "absent"))
    profile = check(data_set, "squares", fresh=True).data_set.profile
    assert profile.small_size == (29, 29)
    assert profile.shares[1:] == pytest.approx((3 * 256 / (32 * 30 + 30 * 28 + 28 * 26), 0))
    assert profile.widths[1:] == (16, 0)


@pytest.mark.parametrize(
    ("words", "facts", "wanted"),
    [
        ((), {}, 0.6),
        ((), {"size": (3000, 4000), "widths": (2000, 900, 900)}, 0.1),  # photos
        ((), {"size": (256, 256)}, 1),
        ((), {"widths": (300, 9)}, 1),  # vessels, cracks, roads from above
        ((), {"widths": (300, 50)}, 0.8),
        ((), {"widths": (300, 9, 200, 200)}, 1),
        ((), {"widths": (300, 5, 200, 200, 200)}, 0.8),
        ((), {"widths": (300, 0)}, 1),  # so small that no measured line met it
        ((), {"size": (5000, 5000), "widths": (300, 60)}, 1),  # houses on a map
        ((), {"size": (5000, 5000), "widths": (900, 200)}, 0.4),
        (("model=deeplab",), {}, 1),  # its logits are four times as coarse
        (("data.image_scale=0.9",), {}, 0.9),
        (("data.scale=[0.5,2]",), {}, 1),
        (("data.longer_side=500",), {}, 1),
        (("data.crop=auto",), {}, 1),
    ],
)
def test_images_shrink_towards_the_crop_while_their_classes_stay_wide(words, facts, wanted):
    assert planned(*words, **facts).data.image_scale == wanted


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ((), 1e-3),
        (("train.steps=4000",), 5e-4),
        (("train.steps=40000",), 2e-4),
        (("backbone=timm", "backbone.name=resnet50"), 2e-4),
        (("backbone=resnet50c",), 2e-4),
        (("optim=sgd",), 5e-3),
        (("optim.lr=${oc.env:LEANSEG_NO_SUCH_RATE,'3e-5'}",), 3e-5),
    ],
)
def test_the_rate_follows_the_weights_and_the_length(words, wanted):
    assert planned(*words).optim.lr == wanted


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        ("train.steps=300", 2),
        ("train.steps=4000", 4),
        ("train.steps=40000", 5),
        ("optim.lr=0.01", 1),
        ("optim.lr=0", 5),
        ("optim=sgd", 10),
        ("optim.head_multiplier=7", 7),
    ],
)
def test_the_heads_rate_has_a_ceiling(word, wanted):
    assert planned(word).optim.head_multiplier == wanted


@pytest.mark.parametrize(
    ("word", "multiplier", "beta2"),
    [
        ("train.steps=300", 5, 0.95),
        ("train.steps=2500", 2, 0.99),
        ("train.steps=40000", 1, 0.999),
        ("optim.lr=0.01", 1, 0.95),
        ("optim.lr=0", 1, 0.95),
        ("model=smp", 1, 0.95),
        ("optim=sgd", 1, 0.999),
        ("optim.classifier_gain=3", 3, 0.95),
        ("experiment=paper/camvid_small", 1, 0.999),
    ],
)
def test_a_short_run_has_a_fast_classifier_and_a_short_memory(word, multiplier, beta2):
    optim = planned(word).optim
    assert (optim.classifier_gain, optim.beta2) == (multiplier, beta2)


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        ("train.steps=300", (0.8, 0.5, 1)),
        ("train.steps=3000", (0.85, 0.7, 1)),
        ("train.steps=40000", (0.9, 0.9, 1)),
        ("optim.schedule=cosine", (0.8, 0.9, 1)),
        ("optim.momentum=0.9", (0.9, 0.5, 1)),
        ("optim.clip=0", (0.8, 0.5, 0)),
        ("optim=sgd", (0.9, 0.9, 0)),
        ("experiment=paper/camvid_small", (0.9, 0.9, 0)),
    ],
)
def test_a_short_run_has_less_momentum_and_a_later_decay(word, wanted):
    optim = planned(word).optim
    assert (optim.momentum, optim.power, optim.clip) == wanted


def test_the_cpu_recipe_has_the_settings_that_would_be_chosen():
    recipe, chosen = load_config(["experiment=camvid_cpu"]), planned("train.steps=500")
    decide(recipe, open_demo((32, 32)), *RULES)
    assert (recipe.optim, recipe.loss) == (chosen.optim, chosen.loss)
    assert recipe.train.recalibrate == chosen.train.recalibrate


def test_the_gain_scales_only_the_classifiers_first_weights():
    spec, states = ModelSpec(backbone="resnet18", classes=3, head_channels=8, aux=True), []
    for gain in (1, 4):
        torch.manual_seed(0)
        states.append(make_model(load_config([f"optim.classifier_gain={gain}"]), spec).state_dict())
    for name, weight in states[0].items():
        assert torch.equal(states[1][name], weight * (4 if ".classifier." in name else 1)), name


def test_the_classifiers_alone_take_the_higher_rate():
    spec = ModelSpec(backbone="resnet18", classes=3, head_channels=8, aux=True)
    model = build_model(spec)
    rates = {"lr": 0.001, "head_multiplier": 2, "classifier_gain": 10}
    optimiser = build_optimiser(OptimConfig(**rates, beta2=0.95, weight_decay=0), model)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for group in optimiser.param_groups:
        group["lr"] = group["full_lr"]
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimiser.step()
    for name, weight in model.named_parameters():  # Adam's first step is as long as its rate
        rate = 0.02 if ".classifier." in name else 0.001 if name.startswith("backbone") else 0.002
        assert (before[name] - weight).mean().item() == pytest.approx(rate, rel=1e-3), name
        assert optimiser.state[weight]["exp_avg_sq"].mean().item() == pytest.approx(0.05, rel=1e-3)


def test_the_users_files_and_the_papers_recipes_win(tmp_path):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim" / "mine.yaml").write_text("name: adamw\nlr: 0.0002\n")
    assert planned(f"hydra.searchpath=[{tmp_path}]", "optim=mine").optim.lr == 2e-4
    for name, dice in (
        ("resnext101_cityscapes_crop", 0),
        ("mmseg_cityscapes", 0),
        ("camvid_small", 1),
    ):
        cfg = planned(f"experiment=paper/{name}")
        assert (cfg.loss.dice, cfg.train.recalibrate, cfg.data.image_scale) == (dice, 0, 1)
    assert planned().data.scale == list(CUSTOM_SCALE)
    assert (planned().loss.dice, planned("loss.dice=0").loss.dice) == (1, 0)
    assert (planned().train.recalibrate, planned("bn.frozen=true").train.recalibrate) == (17, 0)
    with pytest.raises(UserError, match="Leave one out"):
        planned("data.longer_side=500", "data.image_scale=0.5")


@pytest.mark.parametrize(
    "word", ["optim.lr=fast", "optim.classifier_gain=0", "loss.dice=true", "data.image_scale=0"]
)
def test_values_that_make_no_sense(word):
    with pytest.raises(UserError, match=word.partition("=")[0]):
        planned(word)


def test_crops_are_cut_at_the_image_scale(tmp_path):
    words = "data.image_scale=0.5", "data.scale=[1,1]", "data.augment=[]"
    data = load_config(small(write_export(tmp_path), tmp_path, *words)).data
    image = training_crops(data, checked_data(data, (32, 32)), (32, 32), 0)[0][0]
    assert (image != (124, 116, 104)).any(2).sum() == 20 * 24


@pytest.mark.long
def test_a_scaled_model_is_scored_on_full_masks_and_scales_what_it_is_given(tmp_path, capsys):
    data, run = write_export(tmp_path / "data"), tmp_path / "run"
    assert main(["train", *small(data, run, "data.image_scale=0.7", "model=deeplab_plus")]) == 0
    said = capsys.readouterr().out
    assert "loss.dice=1 " in said
    assert "data.image_scale" not in said
    assert evaluated(run) == pytest.approx(json.loads((run / "summary.json").read_text())["miou"])

    network, info = load_weights(run)
    image = np.random.default_rng(0).uniform(0, 255, (45, 75, 3)).astype(np.uint8)
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    seen = F.interpolate(planes, (32, 53), mode="bilinear")  # from 31.5 and 52.5
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (info.mean, info.std))
    with torch.no_grad():
        wanted = F.interpolate(network((seen - mean) / std).main, (45, 75), mode="bilinear")
        deployed = Deployed(network, info).eval()
        torch.testing.assert_close(deployed(planes)[0], wanted)
    model, wanted = leanseg.load(run), wanted[0].softmax(0).numpy()
    assert np.abs(model.probabilities(image) - wanted).mean() < 0.003
    assert np.abs(model.probabilities(image, longer_side=0) - wanted).mean() > 0.01
    assert checked_onnx(deployed, info)[1] < 1e-4

    assert main(["train", *small(data, tmp_path / "tuned", f"init={run}", "train.steps=1")]) == 0
    assert read_info(tmp_path / "tuned").image_scale == 0.7


def test_a_run_from_before_the_planned_recipe_resumes_with_its_own(tmp_path):
    data, old, alone = write_export(tmp_path / "data"), tmp_path / "old", tmp_path / "alone"
    own = ["loss.dice=0", "train.recalibrate=0", "data.scale=[0.6,1.5]", "optim.schedule=constant"]
    assert main(["train", *small(data, alone, *own, "train.steps=3")]) == 0
    assert main(["train", *small(data, old, *own, "train.steps=2")]) == 0
    values = yaml.safe_load((old / "config.yaml").read_text())
    del values["train"]["recalibrate"], values["data"]["image_scale"]
    values["overrides"] = [word for word in values["overrides"] if word not in own[:3]]
    (old / "config.yaml").write_text(yaml.safe_dump(values))
    assert main(["train", f"resume={old}", "train.steps=3"]) == 0
    assert losses(old) == losses(alone)
    assert read_config(old / "config.yaml").train.recalibrate == 0
    repeat = load_config([f"--config-path={old}", "out=again"])
    assert (repeat.loss.dice, repeat.data.image_scale, repeat.train.recalibrate) == (0, 1, 0)


def test_a_plan_with_a_larger_crop_keeps_the_scale_that_it_was_made_for(tmp_path, capsys):
    for seed, split in enumerate(("train", "val")):
        mask = np.zeros((160, 160), np.uint8)
        mask[seed : 110 + seed, :110] = 1
        save(tmp_path / f"{split}/masks/{seed}.png", mask)
        save(tmp_path / f"{split}/images/{seed}.png", land(160, 160, seed=seed))
    words = small(tmp_path, "run", "model=deeplab_plus", "data.crop=64")
    words = [word for word in words if not word.startswith(("out=", "optim="))]
    assert main(["fit", *words, "memory.budget=2GiB", "fit.prove=false"]) == 0
    assert "data.image_scale=0.5" in capsys.readouterr().out.partition("The largest crop")[2]
    first, *others = asked_arms(load_config([*words, "compare.mode=same_memory"]))
    sizes = same_memory_sizes(first, [arm for arm in others if arm.grows == "crop"])
    assert sizes["inplace_crop"][1:] == ["data.image_scale=0.5"]


def test_the_run_length_counts_the_pixels_that_the_network_sees():
    pair = np.zeros((64, 64, 3), np.uint8), np.zeros((64, 64), np.uint8)
    data_set = in_memory([pair] * 20)
    for scale, wanted in ((1, 30 * 4 * 20), (0.5, 30 * 20)):
        cfg = load_config(["data=custom", "data.crop=32", f"data.image_scale={scale}"])
        assert run_length(cfg, data_set, 1) == wanted


@pytest.mark.parametrize("word", ["data=custom", "experiment=camvid_cpu"])
@pytest.mark.long
def test_a_comparison_from_before_the_gain_goes_on_without_it(word, tmp_path):
    arms = asked_arms(load_config([word, "data.root=x"]))
    assert load_config(settled_arms(arms, 1, tmp_path)[1].overrides).optim.classifier_gain != 1
    record = json.loads((tmp_path / "arms.json").read_text())
    for entry in record.values():
        del entry["settings"]["optim.classifier_gain"], entry["settings"]["optim.beta2"]
        entry["settings"] |= {"optim.momentum": 0.9, "optim.power": 0.9, "optim.clip": 0.0}
    (tmp_path / "arms.json").write_text(json.dumps(record))
    (tmp_path / "standard").mkdir()
    for _ in range(2):  # the second time, the record has the keys
        for arm in settled_arms(arms, 1, tmp_path):
            optim = load_config(arm.overrides).optim
            assert (optim.classifier_gain, optim.beta2) == (1, 0.999)
            assert (optim.momentum, optim.power, optim.clip) == (0.9, 0.9, 0)


@pytest.mark.parametrize("recipe", ["camvid_cpu", "paper/camvid_small"])
def test_an_older_comparison_on_the_demo_keeps_the_demos_optimiser(recipe, tmp_path):
    arms = asked_arms(
        load_config([f"experiment={recipe}", "data=demo", "compare.mode=same_settings"])
    )
    settled_arms(arms, 1, tmp_path)
    record = json.loads((tmp_path / "arms.json").read_text())
    record["standard"]["settings"] |= {"optim.momentum": 0.8, "optim.power": 0.9, "optim.clip": 1.0}
    (tmp_path / "arms.json").write_text(json.dumps(record))
    (tmp_path / "standard").mkdir()
    optim = load_config(settled_arms(arms, 1, tmp_path)[0].overrides).optim
    assert (optim.momentum, optim.power, optim.clip) == (0.8, 0.9, 1)


def test_a_repeat_with_sgd_drops_what_was_chosen_for_adamw(tmp_path):
    (tmp_path / "config.yaml").write_text(as_yaml(planned()))
    optim = load_config([f"--config-path={tmp_path}", "optim=sgd", "out=again"]).optim
    assert (optim.classifier_gain, optim.momentum, optim.power, optim.clip) == (1, 0.9, 0.9, 0)
