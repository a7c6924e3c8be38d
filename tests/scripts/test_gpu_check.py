"""Rehearses the GPU check on the CPU, so that it still works when a GPU comes."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from scripts import gpu_check
from scripts.benchmarks import layer as benchmark_layer
from scripts.benchmarks import step as benchmark_step
from tests.engine.toy import batch, toy_step

OTHER_DEPENDENCIES = "albumentations cv2 hydra omegaconf onnx PIL safetensors timm torchvision tqdm"
QUICKER_INTERPRETER = """
import os
if os.environ.get("LEANSEG_BACKEND") == "triton":
    from tests.ops import triton_interpreter
    triton_interpreter.skip_repeated_patching()
    triton_interpreter.skip_unused_overflow_checks()
"""


def rehearse(out, *parts, **environment):
    script = gpu_check.ROOT / "scripts" / "gpu_check.py"
    command = [
        sys.executable,
        script,
        "--rehearse",
        "--patience",
        "10",
        "--out",
        out,
        "--parts",
        *parts,
    ]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=out.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(out.read_text())


@pytest.mark.slow
def test_the_first_two_parts_need_only_torch_triton_and_pytest(tmp_path):
    for name in OTHER_DEPENDENCIES.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    results = rehearse(tmp_path / "out.json", "tests", "layer", PYTHONPATH=str(tmp_path))
    assert results["rehearsal"] and results["machine"]["backend"] == "triton"
    tests, layer = results["parts"]["tests"], results["parts"]["layer"]
    assert tests["passed"] == tests["collected"] == 2
    [case] = layer["runs"]["cudnn"]["measured"]
    assert case["seconds"].keys() == {"ours", "stock", "floor"}


@pytest.mark.slow
def test_the_steps(tmp_path):
    steps = rehearse(tmp_path / "out.json", "steps")["parts"]["steps"]
    arms = steps["runs"]["resnet18"]["measured"]["arms"]
    assert all(
        arms[name]["peak_bytes"] * arms[name]["step_seconds"] > 0 for name in ("stock", "inplace")
    )


@pytest.mark.slow
def test_the_longer_parts(tmp_path):
    parts = rehearse(tmp_path / "out.json", "others", "rivals")["parts"]
    assert "smp:Unet" in parts["others"]["output"]
    arms = parts["rivals"]["runs"]["resnet18"]["measured"]["arms"]
    assert arms["compiled_0.5"]["first_step_seconds"] > 0


def test_training_through_the_triton_source_has_the_cpu_back_ends_losses(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    losses = {}
    for backend in ("cpu", "triton"):
        monkeypatch.setenv("LEANSEG_BACKEND", backend)
        step = toy_step(optimiser="sgd")
        losses[backend] = [float(step([batch([number])]).loss) for number in range(2)]
    assert losses["triton"] == pytest.approx(losses["cpu"], rel=1e-5)


@pytest.mark.slow
def test_camvid_trains_through_the_triton_source_with_the_cpu_back_ends_losses(tmp_path, real_data):
    (tmp_path / "sitecustomize.py").write_text(QUICKER_INTERPRETER)
    paths = os.pathsep.join([str(tmp_path), str(gpu_check.ROOT), os.environ.get("PYTHONPATH", "")])
    results = rehearse(
        tmp_path / "o.json", "train", "--camvid", real_data / "camvid", PYTHONPATH=paths
    )
    train = results["parts"]["train"]
    assert train["commands"].keys() == {"train", "recompute", "resume", "predict", "fit", "cpu"}
    assert "back end: triton" in train["commands"]["train"]["output"]
    losses = train["figures"]["losses"]
    assert len(losses["cpu"]) == 2 and losses["triton"] == pytest.approx(losses["cpu"], rel=1e-5)
    assert train["figures"]["twin"]["backend"] == "standard"


def test_a_part_that_raises_does_not_stop_the_next(tmp_path, monkeypatch):
    def run_part(name, *_):
        return {"status": {"layer": "passed"}[name]}

    monkeypatch.setattr(gpu_check, "run_part", run_part)
    monkeypatch.setattr(gpu_check, "describe_machine", lambda _: {"backend": "triton"})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    out = tmp_path / "out.json"
    assert gpu_check.main(["--rehearse", "--parts", "tests", "layer", "--out", str(out)]) == 1
    parts = json.loads(out.read_text())["parts"]
    assert (parts["tests"]["status"], parts["layer"]["status"]) == ("failed", "passed")
    assert "KeyError" in parts["tests"]["output"]


def test_the_benchmarks_accept_the_real_flags(monkeypatch):
    class Parsed(Exception):
        pass

    def parsed(*arguments):
        raise Parsed(*arguments)

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    card = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(benchmark_step, "benchmark", parsed)
    sizes = gpu_check.real_sizes()
    assert "stock" in benchmark_layer.parse_arguments(sizes.layer_runs["cudnn"].split()).rivals
    assert benchmark_layer.parse_arguments(sizes.layer_runs["compiled"].split()).rivals == [
        "compiled"
    ]
    for name in ("resnet50", "resnet101"):
        with pytest.raises(Parsed) as caught:
            benchmark_step.main(sizes.step_runs[name].split())
        assert (caught.value.args[0].backbone, caught.value.args[3]) == (name, 768)
    assert sum(gpu_check.LIMITS.values()) < 8 * 60


def test_a_failure_and_a_hang_are_reported():
    [failed] = gpu_check.run_together([["-c", "raise SystemExit('why')"]], time.monotonic() + 600)
    [hung] = gpu_check.run_together([["-c", "import time; time.sleep(600)"]], time.monotonic())
    assert (failed["status"], failed["output"].strip()) == ("failed", "why")
    assert gpu_check.worst([{"status": "passed"}, hung]) == "out of time"


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "--rehearse" in capsys.readouterr().err
