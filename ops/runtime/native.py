"""Builds a C++ kernel on first use, caches it, and loads it onto torch's thread pool."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from leanseg.cache import cache_folder

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
# The order of `with_dtype` in simd.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
# No fast-math: NaN and infinity must come through, and sums must keep their order.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-fPIC",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-Wno-psabi",
)


def addresses(*tensors: torch.Tensor | None) -> list[int | None]:
    """Gives the tensors' addresses as a kernel's arguments, where None is a null pointer."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX"):
        return shlex.split(chosen)
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise RuntimeError("no C++ compiler was found; install g++ or clang++, or set CXX")


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"status {done.returncode}")
        raise RuntimeError(f"{command[0]} failed: {cause}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _load_or_build(folder: Path, stem: str, command: list[str]) -> ctypes.CDLL:
    # A file is named after its own hash, because loading a truncated library kills the process.
    for path in folder.glob(f"{stem}-*.so"):
        if path.stem == f"{stem}-{_digest(path.read_bytes())}":
            return ctypes.CDLL(str(path))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "kernel.so")
        _run([*command, "-shared", "-o", str(built)])
        path = folder / f"{stem}-{_digest(built.read_bytes())}.so"
        built.replace(path)  # atomic, so ranks may build at once
    return ctypes.CDLL(str(path))


def _torch_parallel_for() -> ctypes.c_void_p:
    suffix = "dylib" if sys.platform == "darwin" else "so"
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p)


@cache
def load_library(name: str) -> ctypes.CDLL:
    """Loads a kernel, built for this CPU. Raises RuntimeError or OSError with the cause."""
    if sys.platform == "win32":
        raise RuntimeError("the C++ kernels are not built on Windows")
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*_compiler(), *FLAGS, *shlex.split(os.environ.get("LEANSEG_CXXFLAGS") or this_cpu)]
    source = next(KERNELS.rglob(f"{name}.cpp"))
    # The predefined macros name the compiler's version and the CPU's features.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    texts = [path.read_bytes() for path in (source, *sorted(KERNELS.rglob("*.h")))]
    stem = f"{name}-{_digest(b''.join([shlex.join(compiler).encode(), *macros, *texts]))}"
    command = [*compiler, f"-I{KERNELS}", str(source)]
    try:
        library = _load_or_build(cache_folder("kernels"), stem, command)
    except (OSError, RuntimeError):  # the cache is read-only, full, or may not hold programs
        with tempfile.TemporaryDirectory() as private:
            library = _load_or_build(Path(private), stem, command)
    library.set_parallel_for(_torch_parallel_for())
    return library
