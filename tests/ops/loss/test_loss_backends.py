"""The loss's back ends from below: machine code, stores, the self-check and the fallback."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from leanseg.ops import upsample_cross_entropy
from leanseg.ops.loss import backends as loss_choice
from leanseg.ops.loss.backends import cpu_backend as loss_cpu
from leanseg.ops.loss.backends import torch_backend as loss_torch
from leanseg.ops.loss.backends.interface import Call, Focus
from leanseg.ops.loss.backends.self_check import Variant, self_check
from leanseg.ops.runtime import native

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VARIANT = Variant(torch.device("cpu"), torch.bfloat16, torch.uint8, 3)
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
TASKS = ("cross_entropy", "focal", "dice_sums", "dice_gradient", "argmax")
QUICK = [
    (75, "cross_entropy", 2, "float16"),
    (80, "cross_entropy", 19, "bfloat16"),
    (80, "focal", 150, "float32"),
    (86, "dice_sums", 19, "float32"),
    (89, "dice_gradient", 65, "bfloat16"),
    (90, "cross_entropy", 150, "float32"),
    (90, "focal", 19, "bfloat16"),
    (100, "argmax", 1024, "bfloat16"),
    (120, "cross_entropy", 19, "float64"),
]
ALL = [
    (architecture, task, *kind)
    for architecture in ARCHITECTURES
    for task in TASKS
    for kind in ((2, "float16"), (19, "bfloat16"), (150, "float32"), (1024, "float64"))
]


@pytest.fixture
def loss_triton():
    pytest.importorskip("triton")
    from leanseg.ops.loss.backends import triton_backend as loss_triton

    return loss_triton


@pytest.mark.parametrize("cases", [QUICK, pytest.param(ALL, marks=pytest.mark.slow)])
def test_triton_compiles_once_without_atomics_or_spills(loss_triton, cases, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.loss_mock_gpu", json.dumps(cases)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for case, result in zip(cases, json.loads(done.stdout), strict=True):
        assert (result["binaries"], result["target"]) == (1, str(case[0])), case
        assert result["atomics"] == 0, case
        assert result["conversions"] == 0 or version("triton").startswith("3.6."), case
        assert result["stack"] == result["local"] == 0 or case[3] == "float64", case


def test_no_two_cells_of_a_launch_write_one_gradient(loss_triton, monkeypatch):
    """The interpreter runs programs in turn, so a race shows only in the addresses."""
    if DEVICE == "cuda":
        pytest.skip("watches the interpreter")
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    launches = []
    run, store = GridExecutor.__call__, interpreter_builder.create_masked_store

    def watched_run(*arguments, **options):
        launches.append([])
        return run(*arguments, **options)

    def watched_store(pointers, value, mask, *rest):
        launches[-1] += pointers.data[mask.data].tolist()
        return store(pointers, value, mask, *rest)

    monkeypatch.setattr(GridExecutor, "__call__", watched_run)
    monkeypatch.setattr(interpreter_builder, "create_masked_store", watched_store)
    logits, target = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 8, 10))
    gradient = torch.zeros_like(logits)
    loss_triton.run(Call("dice_gradient", logits, target, 255, torch.rand(3, 2), gradient))
    assert len(launches) == 4
    assert all(len(addresses) == len(set(addresses)) for addresses in launches)
    start = gradient.data_ptr()
    assert set().union(*launches) == set(range(start, start + gradient.nbytes, 4))


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_nothing_is_written_outside_the_results(name, request):
    backend = loss_cpu if name == "cpu" else request.getfixturevalue("loss_triton")
    device = "cpu" if name == "cpu" else DEVICE
    logits = torch.randn(1, 3, 2, 17, device=device)
    bytes_around = torch.full((500,), 99, dtype=torch.uint8, device=device)
    labels = bytes_around[200 : 200 + 3 * 19].view(1, 3, 19)
    backend.run(Call("argmax", logits, labels))
    assert (bytes_around != 99).sum() == labels.numel()
    around = torch.full((3, 5, 4, 40), -0.0, device=device)  # adding even 0 clears the sign
    gradient = around[1:2, 1:4, 1:3, 2:19]
    backend.run(
        Call("cross_entropy", logits, labels, 255, torch.ones(3, 3, device=device), gradient)
    )
    assert gradient.all()
    gradient.fill_(-0.0)
    backend.run(
        Call("focal", logits, labels, 255, torch.ones(3, 3, device=device), gradient, Focus(2.0))
    )
    assert gradient.all()
    gradient.fill_(-0.0)
    assert around.signbit().all()
    assert not around.any()


@pytest.mark.parametrize("focal", [False, True])
def test_the_self_check_passes_triton_and_leaves_the_random_state(loss_triton, focal):
    state = torch.get_rng_state()
    self_check(loss_triton.run, VARIANT._replace(device=torch.device(DEVICE), focal=focal))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("task", TASKS)
def test_the_self_check_notices_a_wrong_kernel(task):
    def mirrored(call):
        return loss_cpu.run(
            call._replace(logits=call.logits.flip(3)) if call.task == task else call
        )

    variant = VARIANT._replace(focal=task == "focal")
    self_check(loss_cpu.run, variant._replace(classes=300))
    with pytest.raises(RuntimeError, match="self-check failed"):
        self_check(mirrored, variant)


@pytest.mark.parametrize("field", Focus._fields)
def test_a_focal_kernel_that_drops_an_option_falls_back_alone(field, monkeypatch):
    def forgetful(call, real=loss_cpu.run):
        return real(call._replace(focus=call.focus._replace(**{field: getattr(Focus(), field)})))

    monkeypatch.setattr(loss_cpu, "run", forgetful)
    start = loss_choice._started.__wrapped__
    assert start("cpu", VARIANT, None) is loss_cpu.run
    with pytest.warns(RuntimeWarning, match="the focal loss is off"):
        assert start("cpu", VARIANT._replace(focal=True), None) is loss_torch.run


def test_the_self_check_lets_a_tie_fall_either_way():
    def last_of_the_largest(call):
        sums = loss_cpu.run(call)
        if call.task == "argmax":
            first = call.target.clone()
            loss_cpu.run(call._replace(logits=call.logits.flip(1)))
            call.target.copy_(call.logits.shape[1] - 1 - call.target)
            assert not torch.equal(first, call.target)
        return sums

    self_check(last_of_the_largest, VARIANT._replace(classes=40))


def test_a_failed_check_falls_back_once_unless_the_back_end_is_forced(monkeypatch):
    def wrong(call, real=loss_cpu.run):
        return call.target.zero_() if call.task == "argmax" else real(call)

    monkeypatch.setattr(loss_cpu, "run", wrong)
    variant = VARIANT._replace(classes=4)  # that no other test has started
    with pytest.warns(RuntimeWarning, match="the argmax is off") as caught:
        assert all(loss_choice._started("cpu", variant, None) is loss_torch.run for _ in range(2))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="Unset LEANSEG_BACKEND"):
        loss_choice._started("cpu", variant, "cpu")


def test_too_many_classes_for_triton_take_the_torch_path(loss_triton, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "triton")
    logits = torch.zeros(1, 1025, 1, 1, device=DEVICE)
    assert loss_choice.loss_backend(logits, logits[0].long()) is loss_torch.run


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-march=x86-64-v2", "-march=x86-64-v3"])
def test_narrower_vectors(flags, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 processor with AVX2")
    monkeypatch.setenv("LEANSEG_CXXFLAGS", flags)
    library = native.load_library.__wrapped__("loss")
    monkeypatch.setattr(loss_cpu, "load_library", lambda name: library)
    for dtype in native.DTYPE_CODES:
        self_check(loss_cpu.run, VARIANT._replace(dtype=dtype, classes=19))
        self_check(loss_cpu.run, VARIANT._replace(dtype=dtype, classes=19, focal=True))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"focal": 2.0, "ohem": 0.7, "reduction": "scaled_sum"}])
def test_the_host_never_waits_for_the_gpu(options):
    logits = torch.randn(2, 19, 9, 9, device="cuda", requires_grad=True)
    target = torch.randint(19, (2, 65, 65), device="cuda")
    upsample_cross_entropy(logits, target, **options)  # the self-check does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        upsample_cross_entropy(logits, target, **options).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.grad.isfinite().all()
