import json

import pytest
import torch
from PIL import Image

from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.memory.planning.planner import FitPlan
from scripts import benchmark_step, capacity_table, memory_chart, memory_table
from scripts.step_arms import RIVALS, Setting, build_step


def test_the_checkpointed_rival_computes_stocks_gradients():
    setting = Setting(model="deeplab_plus", backbone="resnet18", stride=16)
    gradients = []
    for arm in ("stock", "checkpoint"):
        step = build_step(setting, RIVALS[arm], torch.device("cpu"))
        step.forward_backward([noise_batch(2, (48, 48), setting.classes)])
        gradients.append([weight.grad for weight in step.model.parameters()])
    torch.testing.assert_close(*gradients)


def test_the_benchmark_and_the_table_make_a_chart(tmp_path, monkeypatch):
    steps, memory, chart = (str(tmp_path / name) for name in ("s.json", "m.json", "chart.png"))
    arms = ["--arms", "stock", "max"]
    tiny = "--backbone resnet18 --stride 16 --crop 48 --repeats 1 --device cpu"
    benchmark_step.main([*tiny.split(), *arms, "--json", steps])
    monkeypatch.setitem(memory_table.SETTINGS, "tiny", Setting(backbone="resnet18", stride=16))
    memory_table.main(["--settings", "tiny", *arms, "--json", memory])
    memory_chart.main(["--memory", memory, "--steps", steps, "--out", chart])

    timed, counted = (json.loads((tmp_path / name).read_text()) for name in ("s.json", "m.json"))
    assert all(0 < arm["activation_bytes"] < arm["peak_bytes"] for arm in timed["arms"].values())
    stock, ours = memory_chart.points(counted, [timed])
    assert (stock.time, stock.memory) == (1, 1) and ours.memory < 0.5
    assert Image.open(chart).width > 800


@pytest.mark.parametrize(("backbone", "least"), [("resnext101", 1.75), ("wide_resnet38", 1.4)])
def test_in_place_allows_the_papers_larger_batch(backbone, least):
    planner = capacity_table.make_planner(backbone)
    plans = [
        FitPlan(capacity_table.COMPARED[arm], 6, (512, 512)) for arm in ("standard", "in-place")
    ]
    standard, ours = (planner.largest_batch(plan, 11 * 2**30).batch for plan in plans)
    assert ours >= least * standard
