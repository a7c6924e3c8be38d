import importlib.util
import os
import shutil
import sys

import pytest
import torch

from leanseg.ops.abn.backends import backend_name

if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from tests.ops.triton_interpreter import skip_repeated_patching, skip_unused_overflow_checks

    skip_repeated_patching()
    skip_unused_overflow_checks()


@pytest.fixture(params=["cpu", "torch", "triton"])
def backend(request, monkeypatch):
    """Forces each back end in turn."""
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton, which is not installed")
    if request.param == "cpu":
        monkeypatch.delenv("LEANSEG_BACKEND", raising=False)
        if backend_name("cpu") != "cpu" and not has_compiler():
            pytest.skip("needs a C++ compiler")
    monkeypatch.setenv("LEANSEG_BACKEND", request.param)
    return request.param


@pytest.fixture
def device(backend):
    """A GPU if there is one and the back end can use it. Otherwise Triton is interpreted."""
    return torch.device("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu")


def has_compiler():
    return sys.platform != "win32" and any(map(shutil.which, ("c++", "g++", "clang++")))
