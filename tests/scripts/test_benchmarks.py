import json
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F

from leanseg.engine.memory.estimate.estimator import noise_batch
from leanseg.engine.memory.planning.planner import FitPlan
from scripts.benchmarks import capacity, memory
from scripts.benchmarks.__main__ import BENCHMARKS, main
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step
from scripts.benchmarks.shared.timing import take_turns


def test_the_command_lists_each_benchmark_with_its_summary(capsys):
    main([])
    lines = capsys.readouterr().out.splitlines()[-len(BENCHMARKS) :]
    summaries = dict(line.split(maxsplit=1) for line in lines)
    assert summaries.keys() == BENCHMARKS.keys() >= {"layer", "loss", "step"}
    assert all(summary.endswith(".") for summary in summaries.values())


def test_an_unknown_benchmark_is_refused():
    with pytest.raises(SystemExit, match=r"no benchmark 'steps'.* step\b"):
        main(["steps"])


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_help(name, capsys):
    if name == "host":
        pytest.importorskip("triton")
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m scripts.benchmarks {name}")


@pytest.mark.parametrize(
    ("alternate", "expected"),
    [(False, {"a": [0, 2, 4], "b": [1, 3, 5]}), (True, {"a": [0, 3, 4], "b": [1, 2, 5]})],
)
def test_rivals_take_turns(alternate, expected):
    place = iter(range(6)).__next__
    assert take_turns({"a": place, "b": place}, 3, alternate=alternate) == expected


def test_stubbed_operators_are_real_again_afterwards():
    pytest.importorskip("triton")
    from scripts.benchmarks.host import stub_convolutions

    def results():
        x = torch.arange(2.0 * 64 * 64).view(1, 2, 64, 64).requires_grad_()
        y = F.conv2d(x, torch.ones(1, 2, 3, 3))
        return y, torch.autograd.grad(y.sum(), x), x.double()

    expected = results()
    with ExitStack() as stack:
        stub_convolutions(stack)
        assert results()[0].shape[2:] == (64, 64)  # the stub takes the padding for granted
    torch.testing.assert_close(results(), expected)


def test_the_checkpointed_rival_computes_stocks_gradients():
    setting = Setting(model="deeplab_plus", backbone="resnet18", stride=16)
    gradients = []
    for arm in ("stock", "checkpoint"):
        step = build_step(setting, RIVALS[arm], torch.device("cpu"))
        step.forward_backward([noise_batch(2, (48, 48), setting.classes)])
        gradients.append([weight.grad for weight in step.model.parameters()])
    torch.testing.assert_close(*gradients)


def test_the_step_benchmark_writes_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the benchmark sets it
    path = tmp_path / "new" / "steps.json"
    tiny = "--backbone resnet18 --stride 16 --crop 48 --repeats 1 --device cpu --arms stock max"
    main(["step", *tiny.split(), "--json", str(path), "--chart", str(tmp_path / "chart.png")])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    arms = json.loads(path.read_text())["arms"]
    assert list(arms) == ["stock", "max"]
    for arm in arms.values():
        assert 0 < arm["activation_bytes"] < arm["peak_bytes"]
        assert arm["times"] == [arm["step_seconds"]]


def test_the_memory_benchmark_writes_its_results(tmp_path, monkeypatch):
    monkeypatch.setitem(memory.SETTINGS, "tiny", Setting(backbone="resnet18", stride=16))
    path = tmp_path / "memory.json"
    main(["memory", "--settings", "tiny", "--arms", "stock", "max", "--json", str(path)])
    [result] = json.loads(path.read_text())
    assert result["arms"]["max"]["image_bytes"] < 0.5 * result["arms"]["stock"]["image_bytes"]


@pytest.mark.parametrize(("backbone", "least"), [("resnext101", 1.75), ("wide_resnet38", 1.4)])
def test_in_place_allows_the_papers_larger_batch(backbone, least):
    planner = capacity.make_planner(backbone)
    plans = [FitPlan(capacity.COMPARED[arm], 6, (512, 512)) for arm in ("standard", "in-place")]
    standard, ours = (planner.largest_batch(plan, 11 * 2**30).batch for plan in plans)
    assert ours >= least * standard
