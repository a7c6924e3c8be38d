import json
import subprocess
import sys
from functools import cache

import pytest
import torch
from torch import nn

from leanseg.engine.memory import meters
from leanseg.engine.memory.measure import PeakMemory, StepMemory, tensor_bytes
from leanseg.errors import UserError
from leanseg.processes import python_environment

DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]
KIB = 1024


def block(kib, device):
    return torch.empty(kib * KIB, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_peak_is_the_most_alive_at_once(device):
    held = block(5, device)
    with PeakMemory(device, [held, held[1:]], alone=False) as memory:
        first = block(100, device)
        second = block(30, device)
        del first
        third = block(90, device)
        third.view(2, -1).zero_(), held.view(5, -1), second[1:]  # views cost nothing
    assert (memory.added_bytes, memory.peak_bytes) == (130 * KIB, 135 * KIB)


@pytest.mark.parametrize("device", DEVICES)
def test_freeing_what_was_held_makes_room(device):
    held = [block(40, device)]
    with PeakMemory(device, held, alone=False) as memory:
        held.clear()
        block(50, device)
    assert memory.peak_bytes == 50 * KIB


def test_a_block_from_an_earlier_measurement_is_not_freed_twice():
    with PeakMemory("cpu"):
        held = [block(40, "cpu")]
    with PeakMemory("cpu", held) as memory:
        held.clear()
        block(50, "cpu")
    assert memory.peak_bytes == 50 * KIB


def test_the_cpu_meter_sees_inside_operators():
    x = torch.randn(100_000)
    with PeakMemory("cpu") as memory:
        x.logsumexp(0)  # one number, by way of a whole copy
    assert memory.added_bytes >= x.nbytes


def test_measuring_prints_nothing_and_survives_an_error(capfd):
    with pytest.raises(ZeroDivisionError), PeakMemory("cpu"):
        raise ZeroDivisionError
    with PeakMemory("cpu") as memory:
        block(1, "cpu")
        with pytest.raises(RuntimeError, match="another profiler"), PeakMemory("cpu"):
            pass
    assert memory.added_bytes == KIB
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("gradients_stay", [False, True])
def test_activations_leave_out_only_the_gradients_that_exist(device, gradients_stay):
    width, rows, depth = 128, 2048, 6
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width, bias=False), nn.ReLU(True))]
    model = nn.Sequential(*layers).to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x = torch.randn(rows, width, device=device)

    def step():
        model(x).sum().backward()
        optimiser.step()
        optimiser.zero_grad(set_to_none=not gradients_stay)

    step()
    with StepMemory(model, optimiser, [x]) as memory:
        step()
    weights = tensor_bytes(model.parameters())
    # x and every output, until the last ReLU has made its gradient and freed its own output.
    assert memory.activation_bytes == pytest.approx(
        (depth + 2) * x.nbytes, abs=weights / depth + 64
    )
    assert memory.peak_bytes - memory.activation_bytes == (3 if gradients_stay else 2) * weights


RESIDENT = """
import json, torch
from leanseg.engine.memory.measure import state_tensors
from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch
from scripts.benchmarks.shared.rivals import RIVALS, Setting, build_step
from leanseg.engine.memory.estimate.estimator import measure_step, noise_batch

def status(key):
    lines = dict(line.split(":") for line in open("/proc/self/status"))
    return 1024 * int(lines[key].split()[0])

results = {}
for arm in ("stock", "max"):
    setting = Setting(backbone="resnet18", stride=16, classes=150)
    step = build_step(setting, RIVALS[arm], torch.device("cpu"))
    batches = [noise_batch(3, (256, 256), setting.classes)]
    measured = measure_step(step, batches).peak_bytes  # also pages in code and cached kernels
    state = state_tensors(step.model, step.optimiser)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the high-water mark
    before = status("VmRSS")
    step(batches)
    results[arm] = measured - sum(t.nbytes for t in state), status("VmHWM") - before
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and tunes glibc's malloc")
@pytest.mark.long
def test_the_measured_peak_agrees_with_resident_memory():
    # Freed blocks then go back to the system at once, so resident memory follows use.
    environment = python_environment() | {"MALLOC_MMAP_THRESHOLD_": "16384"}
    done = subprocess.run(
        [sys.executable, "-c", RESIDENT], env=environment, capture_output=True, text=True
    )
    if "clear_refs" in done.stderr:
        pytest.skip("this kernel cannot reset the high-water mark")
    assert done.returncode == 0, done.stderr
    for arm, (measured, resident) in json.loads(done.stdout).items():
        print(f"{arm}: measured {measured / 2**20:.1f} MiB, resident {resident / 2**20:.1f} MiB")
        # Small blocks come from pages that the heap has already.
        assert measured == pytest.approx(resident, rel=0.05, abs=8 * 2**20), arm


@pytest.mark.parametrize(
    ("device", "owner", "name", "changed"),
    [
        ("cpu", meters, "profiler_roots", lambda profile: []),
        ("cpu", meters, "profiler_roots", lambda profile: profile.gone),
        ("meta", meters.StorageCounter, "_watch", None),
    ],
)
def test_a_meter_that_torch_has_broken_gives_no_figure(monkeypatch, device, owner, name, changed):
    monkeypatch.setattr(meters, "_reads_known_sizes", cache(meters._reads_known_sizes.__wrapped__))
    monkeypatch.setattr(owner, name, changed)
    with pytest.warns(RuntimeWarning, match="memory is not") as caught:
        assert not meters.can_measure(torch.device(device))
        with pytest.raises(UserError, match="Training works without it"), PeakMemory(device):
            pass
    assert sum("memory is not" in str(warning.message) for warning in caught) == 1
