"""The C++ back end's build, cache, threads and fallback."""

import ctypes
import platform
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from leanseg.ops.abn import backends
from leanseg.ops.abn.backends import backend_name, cpu_backend
from leanseg.ops.loss import backends as loss_choice
from leanseg.ops.runtime import native
from tests.ops.reference import ACTIVATIONS, DTYPES, assert_matches, channels_last, make_layer, run

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def unloaded(monkeypatch):
    """As in a new process."""
    caches = backends._choose, backends._backend_for, cpu_backend.library, native.load_library
    caches += (loss_choice._chosen,)
    monkeypatch.delenv("LEANSEG_BACKEND", raising=False)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def build_tiny(tmp_path, monkeypatch):
    """Loads a kernel that builds in no time, past the process's own cache."""
    (tmp_path / "threads.h").write_text((native.KERNELS / "threads.h").read_text())
    source = '#include "threads.h"\nextern "C" int answer() { return 42; }'
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/tiny.cpp").write_text(source)
    monkeypatch.setattr(native, "KERNELS", tmp_path)
    monkeypatch.setenv("LEANSEG_CACHE", str(tmp_path / "cache"))
    return lambda: native.load_library.__wrapped__("tiny")


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_same_bits_on_any_number_of_threads(layout, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "cpu")
    tensors = [layout(torch.randn(5, 24, 47, 53)) for _ in range(3)]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(run(make_layer(24), *tensors))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounds_as_torch_does(dtype, monkeypatch):
    monkeypatch.setenv("LEANSEG_BACKEND", "cpu")
    layer = make_layer(1, ("identity", 0.0), eps=0.0, affine=False).eval()
    layer.reset_running_stats()
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, -1)
    residual = x.roll(3, 2)
    torch.testing.assert_close(
        layer(x.clone(), residual), x + residual, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 targets")
@pytest.mark.parametrize(
    ("target", "register"),
    [
        ("x86-64-v3", "ymm"),
        pytest.param("x86-64-v4", "zmm", marks=pytest.mark.slow),
        pytest.param("x86-64", "xmm", marks=pytest.mark.slow),
    ],
)
def test_other_vector_widths(unloaded, monkeypatch, target, register):
    widths = ["DEFAULT", "AVX2", "AVX512"]
    if widths.index(torch.backends.cpu.get_cpu_capability()) < "xyz".index(register[0]):
        pytest.skip(f"this CPU cannot run {target}")
    monkeypatch.setenv("LEANSEG_CXXFLAGS", f"-march={target}")
    assert backend_name("cpu") == "cpu"
    for dtype, activation in zip(DTYPES * 2, ACTIVATIONS + ACTIVATIONS[::-1], strict=True):
        for layout in (torch.Tensor.contiguous, channels_last):
            layer = make_layer(19, activation, dtype=dtype)
            x = layout(torch.randn(3, 19, 5, 7).to(dtype))
            assert_matches(layer, x)
            nn.init.zeros_(layer.weight[:2])
            assert_matches(layer, x, torch.randn_like(x))
    if shutil.which("objdump"):
        code = subprocess.check_output(["objdump", "-d", cpu_backend.library()._name], text=True)
        assert sum("mulps" in line and register in line for line in code.splitlines()) > 20


def test_without_a_compiler_it_falls_back_and_says_so_once(unloaded, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches(make_layer(4), torch.randn(3, 4, 5))
        assert backend_name("cpu") == "torch"
    assert len(caught) == 1 and "no-such-compiler" in str(caught[0].message)


def test_a_forced_back_end_never_falls_back(unloaded, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("LEANSEG_BACKEND", "cpu")
    with pytest.raises(RuntimeError, match="Unset LEANSEG_BACKEND"):
        backend_name("cpu")
    monkeypatch.setenv("LEANSEG_BACKEND", "cuda")
    with pytest.raises(ValueError, match="choose one of triton, cpu, torch"):
        backend_name("cpu")


def test_a_second_load_comes_from_the_cache(build_tiny, tmp_path):
    build_tiny()
    (built,) = (tmp_path / "cache/kernels").iterdir()
    stamp = built.stat().st_mtime_ns
    assert build_tiny().answer() == 42 and built.stat().st_mtime_ns == stamp


def test_a_changed_source_is_built_again(build_tiny, tmp_path):
    build_tiny()
    source = tmp_path / "tiny" / "tiny.cpp"
    source.write_text(source.read_text().replace("42", "43"))
    assert build_tiny().answer() == 43


def test_a_damaged_cache_is_built_again(build_tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # cutting a loaded library would kill this process
        patch.setattr(native, "_torch_parallel_for", lambda: None)
        patch.setattr(ctypes, "CDLL", lambda path: mock.Mock())
        build_tiny()
    (built,) = (tmp_path / "cache/kernels").iterdir()
    built.write_bytes(built.read_bytes()[:5000])
    assert build_tiny().answer() == 42


def test_a_cache_that_cannot_be_written_is_passed_by(build_tiny, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert build_tiny().answer() == 42


def test_several_builders_at_once(build_tiny, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: build_tiny().answer(), range(4))) == [42] * 4
    assert {path.suffix for path in (tmp_path / "cache/kernels").iterdir()} == {".so"}
