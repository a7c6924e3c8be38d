import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
from torch import nn

from leanseg.api.arguments import configured
from leanseg.cli import main
from leanseg.config.given import Given
from leanseg.config.load import load_config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.estimate.estimator import Footprint
from leanseg.engine.memory.planning import out_of_memory as too_large
from leanseg.engine.memory.planning.auto import prove, resolve_auto
from leanseg.engine.memory.planning.planner import ARMS, FitPlan, Planner, asked_plan
from leanseg.engine.training.step import TrainStep
from leanseg.errors import UserError, is_out_of_memory
from leanseg.sizes import GIB, MIB

SMALL = ["backbone=resnet18", "model.head_channels=16", "optim=sgd", "train.precision=fp32"]
SCENES = open_demo((64, 64))


def config(*overrides):
    return load_config([*SMALL, *overrides])


@pytest.fixture(scope="module")
def planner():
    return Planner(config("train.device=cpu"), SCENES)


def commands(text):
    lines = [shlex.split(line) for line in text.splitlines() if line.startswith("  leanseg train")]
    return [load_config(words[2:]) for words in lines]


def test_the_answers_fit_and_the_next_sizes_do_not(planner):
    asked, budget = FitPlan(ARMS["light"], 4, (128, 256)), 2 * GIB
    by_batch, by_crop = planner.largest_batch(asked, budget), planner.largest_crop(asked, budget)
    assert (
        planner.peak(by_batch) <= budget < planner.peak(by_batch._replace(batch=by_batch.batch + 1))
    )
    height, width = by_crop.crop
    assert (width, by_crop.batch, by_batch.crop) == (2 * height, 4, (128, 256))
    larger = by_crop._replace(crop=(height + 16, width + 32))
    assert planner.peak(by_crop) <= budget < planner.peak(larger)


def test_whole_validation_images_must_fit_too():
    cfg = config("data=camvid", "model.pretrained=false")
    planner = Planner(cfg, replace(SCENES, val=open_demo((600, 800)).val))
    plan = FitPlan(ARMS["max"], 2, (64, 64))
    assert planner.validation_size == (600, 800)
    # The stem's output alone: 64 channels at half the size.
    assert (
        planner.validation(plan.arm)
        > planner.estimator(plan.arm).fixed_bytes * 2 // 3 + 64 * 300 * 400 * 4
    )
    assert planner.largest_batch(plan, planner.validation(plan.arm) - 1) is None


def test_a_card_that_is_not_there(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["memory.budget=11GiB", "train.device=cuda", "data.crop=512", "bn=standard_sync"]
    words += ["data=cityscapes", "model.pretrained=false"]  # nor is the data
    assert main(["fit", *SMALL, *words, "out=my run"]) == 0
    text = capsys.readouterr().out
    rows = re.findall(r"^(stock|in-place|light|max) .*? (\d+) \(.*? (\d+)×", text, re.MULTILINE)
    names, batches, crops = zip(*rows, strict=True)
    assert names == tuple(ARMS)
    for sizes in (batches, crops):
        assert int(sizes[0]) < int(sizes[1]) < int(sizes[2]) <= int(sizes[3])
    assert "19 classes" in text and "Validation of a 1024×2048 image" in text
    assert "estimated from shapes" in text and "No real step was run" in text
    by_batch, by_crop = commands(text)
    assert (by_batch.data.batch, by_batch.data.crop) == (int(batches[1]), 512)
    assert (by_crop.data.crop, by_crop.bn.name) == (int(crops[1]), "inplace_sync")
    assert by_crop.out == "my run"


@pytest.mark.parametrize(
    ("layer", "elements"),
    [
        (nn.Upsample(scale_factor=2), 2**22),
        (nn.Upsample(scale_factor=2, mode="nearest-exact"), 2**22),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 2**22),
        (nn.AdaptiveAvgPool2d(64), 2**20),
        (nn.AvgPool2d(2), 2**18),
        (nn.ReflectionPad2d(0), 2**20),
    ],
)
def test_no_size_is_beyond_what_cuda_can_index(layer, elements):
    """`elements` is the layer's largest limited tensor, for one image."""
    network = nn.Sequential(nn.Conv2d(3, 64, 1), layer, nn.Conv2d(64, len(SCENES.classes), 1))
    words = ["train.device=cuda", "memory.budget=4TiB", "data.crop=128", "train.precision=fp32"]
    cfg = configured(load_config, words, Given(network=network), None)
    planner = Planner(cfg, SCENES)
    asked, budget = asked_plan(cfg), planner.budget().tensors
    assert planner.largest_batch(asked, budget).batch == 2**31 // elements - 1
    assert "2³¹" in planner.notes[0]
    if elements == 2**22:
        assert planner.largest_crop(asked._replace(batch=8), budget).crop == (1008, 1008)
        large = replace(cfg, data=replace(cfg.data, batch=2**13, crop="auto"))
        with pytest.raises(UserError, match="takes no tensor of 2³¹"):
            resolve_auto(large, SCENES)


def test_a_size_that_cuda_refuses_ends_with_advice_that_it_takes(monkeypatch):
    words = (
        "upsample_nearest_nhwc only supports grad_output tensors with less than INT_MAX elements"
    )
    assert is_out_of_memory(RuntimeError(words))
    monkeypatch.setattr(too_large, "free_bytes", lambda device: 4096 * GIB)
    monkeypatch.setattr(too_large, "own_bytes", lambda device: 0)
    network = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Upsample(scale_factor=2), nn.Conv2d(64, 6, 1))
    words = ["train.device=cuda", "data.crop=128", "data.batch=512"]
    cfg = configured(load_config, words, Given(network=network), None)
    advice = too_large.out_of_memory_advice(cfg, replace(SCENES, classes=tuple("abcdef")))
    assert "takes no tensor of 2³¹" in advice and "should fit" not in advice
    assert [(each.data.batch, each.data.crop) for each in commands(advice)] == [
        (511, 128),
        (512, 112),
    ]


def test_real_steps_prove_the_answer(capsys):
    assert main(["fit", *SMALL, "train.device=cpu", "memory.budget=170MiB", "data.batch=4"]) == 0
    text = capsys.readouterr().out
    proofs = re.findall(
        r"batch (\d+) of (\d+)×\d+: measured (\d+) MiB.*\((.*)%\)$", text, re.MULTILINE
    )
    final = [(cfg.data.batch, cfg.data.crop) for cfg in commands(text)[-2:]]
    assert [(int(batch), int(crop)) for batch, crop, _, _ in proofs] == final
    assert all(150 < int(peak) <= 170 and abs(float(error)) < 5 for _, _, peak, error in proofs)


@pytest.mark.parametrize("fails_by", ["running out", "measuring more"])
def test_a_step_that_does_not_fit_lowers_the_answer(planner, monkeypatch, fails_by):
    budget = GIB

    def hungrier(plan):
        peak = int(1.1 * planner.step(plan).peak_bytes)
        return None if peak > budget and fails_by == "running out" else Footprint(peak, 0)

    monkeypatch.setattr(planner, "measure", hungrier)
    first = planner.largest_batch(FitPlan(ARMS["in-place"], 8, (256, 256)), budget)
    proved = prove(planner, "in-place", first, planner.largest_batch, budget)
    assert 0.9 * budget < hungrier(proved).peak_bytes <= budget


def test_an_auto_batch_that_nothing_fits_is_refused():
    keys = "data.batch=auto", "memory.budget=50MiB", "train.device=cpu", "fit.prove=false"
    with pytest.raises(UserError, match=r"Nothing fits.*memory\.recompute=max needs"):
        resolve_auto(config(*keys), SCENES)
    with pytest.raises(UserError, match="of which weights, their average, gradients"):
        resolve_auto(config(*keys, "train.ema=0.9"), SCENES)


def test_an_auto_crop_stops_at_the_images_and_leaves_the_seed_alone():
    keys = "data=camvid", "model.pretrained=false", "data.crop=auto", "data.batch=auto"
    state = torch.get_rng_state()
    cfg = config(*keys, "train.device=cpu", "memory.budget=168MiB")
    resolved = resolve_auto(cfg, open_demo((70, 90)))
    assert resolved.data.crop == 64 and resolved.data.batch > 8
    assert torch.equal(torch.get_rng_state(), state)


def test_a_run_with_an_auto_batch_stays_in_its_budget_and_records_it(tmp_path):
    keys = ["data.batch=auto", "data.crop=32", "memory.budget=165MiB", "train.device=cpu"]
    assert main(["train", *SMALL, *keys, "train.steps=3", "baseline=none", f"out={tmp_path}"]) == 0
    assert (
        160 * MIB < json.loads((tmp_path / "summary.json").read_text())["peak_bytes"] <= 165 * MIB
    )
    assert re.search(r"^  batch: \d+$", (tmp_path / "config.yaml").read_text(), re.MULTILINE)


def test_a_budget_that_nothing_is_chosen_for_is_not_ignored_in_silence(capsys):
    cfg = config("memory.budget=100MiB", "train.device=cpu", "memory.recompute=none")
    assert resolve_auto(cfg, SCENES) == cfg
    assert "may not fit in 100 MiB" in capsys.readouterr().out


def test_running_out_of_memory_ends_with_advice(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        TrainStep, "__call__", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    monkeypatch.setattr(too_large, "free_bytes", lambda device: 1040 * MIB)  # 320 MiB for tensors
    monkeypatch.setattr("leanseg.commands.train.surely_too_large", lambda *_: False)
    keys = ["data.batch=8", "data.crop=384", "train.device=cpu", f"out={tmp_path}"]
    assert main(["train", *SMALL, *keys]) == 2
    advice = capsys.readouterr().err
    assert "Out of memory on cpu" in advice and "Traceback" not in advice
    for cfg in commands(advice):
        assert Planner(cfg, SCENES).step(asked_plan(cfg)).peak_bytes < 400 * MIB
    assert commands(advice)


def test_a_run_far_beyond_the_machine_is_stopped_before_the_system_kills_it():
    huge = "data.batch=4096", "data.crop=4096", "train.device=cpu"
    assert too_large.surely_too_large(config(*huge), SCENES)
    assert too_large.surely_too_large(config(*huge, "memory.budget=1GiB"), SCENES)
    assert not too_large.surely_too_large(config(*huge, "memory.budget=1000TiB"), SCENES)
    assert not too_large.surely_too_large(config("train.device=cpu"), SCENES)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["memory.budget=11"], "not a size"),
        (["fit.reserve=some"], "fit.reserve=some is not a size"),
        (["memory.budget=1GiB", "fit.reserve=2GiB"], "leaves nothing"),
        (["memory.budget=20MiB", "train.device=cpu"], "smaller backbone"),
    ],
)
def test_mistakes(words, message, capsys):
    assert main(["fit", *SMALL, *words]) == 2
    assert message in capsys.readouterr().err
